"""Python sources: a dataset of the `datasets` library, a table, or any iterable of rows."""

import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from thdpack.packing.errors import ThdpackError
from thdpack.pipelines.sources.bare_lists import is_bare_list
from thdpack.pipelines.sources.formats.columns import column_keys
from thdpack.pipelines.sources.values import TYPED, bytes_as_text, typed_as_text

_ROWS_AT_A_TIME = 1000


def rows_of(source: Any) -> Iterator[Any]:
    """Iterate over the rows as dicts. Other items pass unchanged, and `as_batches` rejects them."""
    if has_splits(source):
        source = source[train_split(source, "The DatasetDict", "Pass the split to use.")]
    if _has_tables(source):
        tables = source.with_format("arrow").iter(_ROWS_AT_A_TIME)
        return _table_rows(batch for table in tables for batch in table.to_batches())
    if _is_a(source, "pyarrow", "Table"):
        return _table_rows(source.to_batches())
    if _is_a(source, "pandas", "DataFrame"):  # iterating one gives the names of its columns
        return _frame_rows(source)
    if isinstance(source, str):
        source = [source]
    if isinstance(source, Mapping | bytes) or not is_iterable(source):
        raise ThdpackError(
            f"A source of type {type(source).__name__} is not a sequence of rows. Pass a path, a "
            "datasets.Dataset, an iterable of dicts or strings, or a recipe with the key `sources`."
        )
    return map(_as_row, source)


def has_splits(source: Any) -> bool:
    """Whether it is one of the `datasets` library's dicts of splits."""
    return _is_a(source, "datasets", "DatasetDict", "IterableDatasetDict")


def train_split(splits: Collection[str], source: object, remedy: str) -> str:
    """Return "train", or raise if there is no such split: any other might be the test set."""
    if "train" not in splits:
        listed = ", ".join(map(str, splits)) or "none"
        raise ThdpackError(f"{source} has no split named 'train'. Its splits: {listed}. {remedy}")
    return "train"


def _has_tables(source: Any) -> bool:
    """Whether the source is a dataset that can give its rows as Arrow tables."""
    if _is_a(source, "datasets", "Dataset"):
        return bool(source.format["type"] != "custom")
    return _is_a(source, "datasets", "IterableDataset") and source.features is not None


def _is_a(value: object, module: str, *classes: str) -> bool:
    """Like `isinstance`, but without importing a library that the program has not loaded."""
    library = sys.modules.get(module)
    return library is not None and isinstance(value, tuple(getattr(library, c) for c in classes))


def is_iterable(value: object) -> bool:
    """An Arrow table and a map-style torch dataset count, though they have no `__iter__`."""
    return hasattr(value, "__iter__") or hasattr(value, "__getitem__")


def _table_rows(batches: Iterable[Any]) -> Iterator[Any]:
    from thdpack.pipelines.sources.arrow_rows import rows_in

    for batch in batches:
        columns = {name: at for at, name in enumerate(column_keys(batch.schema.names))}
        for rows in rows_in(batch, columns):
            yield from rows


def _frame_rows(frame: Any) -> Iterator[Any]:
    """The rows of a pandas DataFrame. An index that has a name is a column too."""
    if any(frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    keys = column_keys(list(frame.columns))
    rows = frame.astype(object).where(frame.notna(), None).itertuples(index=False, name=None)
    return (_as_row(dict(zip(keys, row, strict=True))) for row in rows)


def _as_row(item: Any) -> Any:
    if isinstance(item, str):
        return {"text": item}
    if is_bare_list(item):
        item = {"messages": item}
    if not isinstance(item, Mapping):
        return item
    try:
        return {key: v if isinstance(v, TYPED) else _copied(v) for key, v in item.items()}
    except RecursionError:  # the spool rejects it
        return dict(item)


def _copied(value: Any) -> Any:
    """Copy a value, since a generator may change what it yielded while that waits in a batch."""
    if isinstance(value, str):
        return value
    if isinstance(value, Mapping):
        return {key: _copied(item) for key, item in value.items()}
    if isinstance(value, np.ndarray) and value.dtype == object:  # a list, in pandas
        return _copied(value.tolist())
    if isinstance(value, list | tuple):
        is_flat = value and isinstance(value[0], int)
        return list(value) if is_flat else [_copied(item) for item in value]
    if isinstance(value, bytes):
        return bytes_as_text(value)
    if isinstance(value, TYPED):
        return typed_as_text(value)
    if _is_a(value, "torch", "Tensor"):
        return value.tolist() if value.is_floating_point() else value.numpy(force=True).copy()
    return value.copy() if isinstance(value, np.ndarray) else value
