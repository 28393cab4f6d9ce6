"""Rows that come from Python: a dataset of the `datasets` library, a table, or any iterable."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from thdpack.packing.errors import ThdpackError
from thdpack.pipelines.sources.saved_datasets import train_split

_ROWS_AT_A_TIME = 1000


def rows_of(source: Any) -> Iterator[Any]:
    """Each row as a dict. An item that is no row passes as it is, for `as_batches` to name."""
    if _is_a(source, "datasets", "DatasetDict", "IterableDatasetDict"):
        source = source[train_split(source, "The DatasetDict", "Pass the split to use.")]
    if _has_tables(source):
        tables = source.with_format("arrow").iter(_ROWS_AT_A_TIME)
        return _table_rows(batch for table in tables for batch in table.to_batches())
    if _is_a(source, "pyarrow", "Table"):
        return _table_rows(source.to_batches())
    if _is_a(source, "pandas", "DataFrame"):  # iterating one gives the names of its columns
        rows = source.astype(object).where(source.notna(), None).itertuples(index=False, name=None)
        return (_as_row(dict(zip(source.columns, row, strict=True))) for row in rows)
    if isinstance(source, str):
        source = [source]
    if isinstance(source, Mapping | bytes) or not _is_iterable(source):
        raise ThdpackError(
            f"A source of type {type(source).__name__} is not a sequence of rows. Pass a path, a "
            "datasets.Dataset, or an iterable of dicts or strings."
        )
    return map(_as_row, source)


def _has_tables(source: Any) -> bool:
    """Whether a dataset's rows are typed, and so can be had as Arrow with nothing decoded."""
    if _is_a(source, "datasets", "Dataset"):
        return bool(source.format["type"] != "custom")
    return _is_a(source, "datasets", "IterableDataset") and source.features is not None


def _is_a(value: object, module: str, *classes: str) -> bool:
    """isinstance without the import: no instance exists of a library that is not loaded."""
    library = sys.modules.get(module)
    return library is not None and isinstance(value, tuple(getattr(library, c) for c in classes))


def _is_iterable(value: object) -> bool:
    return hasattr(value, "__iter__") or hasattr(value, "__getitem__")


def _table_rows(batches: Iterable[Any]) -> Iterator[Any]:
    from thdpack.pipelines.sources.arrow_rows import rows_in

    for batch in batches:
        columns = {name: at for at, name in enumerate(batch.schema.names)}
        for rows in rows_in(batch, columns):
            yield from rows


def _as_row(item: Any) -> Any:
    if isinstance(item, str):
        return {"text": item}
    return _copied(item, depth=8) if isinstance(item, Mapping) else item


def _copied(value: Any, depth: int) -> Any:
    """Rows wait in a batch, and a generator may go on to change what it has yielded."""
    if isinstance(value, str) or not depth:
        return value
    if isinstance(value, Mapping):
        return {key: _copied(item, depth - 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        is_flat = value and isinstance(value[0], int)
        return list(value) if is_flat else [_copied(item, depth - 1) for item in value]
    if _is_a(value, "torch", "Tensor"):
        return value.tolist() if value.is_floating_point() else value.numpy(force=True).copy()
    return value.copy() if isinstance(value, np.ndarray) else value
