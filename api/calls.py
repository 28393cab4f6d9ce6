"""`build`, `plan` and `open`: the command line's work as functions."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from thdpack.packing.dataset import Dataset
from thdpack.packing.errors import ThdpackError
from thdpack.packing.layout import Layout
from thdpack.packing.options import check_switch
from thdpack.packing.storage import Location

if TYPE_CHECKING:
    from thdpack.pipelines.driver.compare_layouts import LayoutCost

StrPath = str | os.PathLike[str]
Sources = StrPath | Dataset | Mapping[str, Any] | Iterable[Any]


def build(
    sources: Sources,
    *,
    out: StrPath,
    pack_size: int,
    backend: str,
    cp_size: int = 1,
    align: int = 1,
    max_documents: int | None = None,
    overwrite: bool = False,
    **options: Any,
) -> Dataset:
    """Tokenize and pack `sources` into the folder or URL `out`, and return the open dataset.

    `sources` is what the command line takes, or a `datasets.Dataset`, an `IterableDataset` or any
    iterable of rows. A list of strings is a list of paths, and a list of dicts is rows. A dict is
    a recipe, in which a source may have `rows` in place of a `path`.
    `options` are the other flags of `thdpack build`, with underscores: `text_field="body"`.
    """
    from thdpack.pipelines.config.request import make_request
    from thdpack.pipelines.driver.build import run_build

    layout = Layout(
        backend=backend,
        pack_size=pack_size,
        cp_size=cp_size,
        align=align,
        max_documents=max_documents,
    )
    overwrite = check_switch("overwrite", overwrite)
    return run_build(make_request(sources, options), layout, Location(out), overwrite=overwrite)


def plan(
    sources: Sources | None = None,
    *,
    lengths: StrPath | Iterable[int] | None = None,
    pack_sizes: Sequence[int],
    backends: Sequence[str] = ("te", "magi"),
    cp_sizes: Sequence[int] = (1,),
    align: int = 1,
    max_documents: int | None = None,
    dp_size: int = 8,
    global_batch: int = 32,
    **options: Any,
) -> "list[LayoutCost]":
    """What each pack size, CP size and backend would cost, for `sources` or for bare `lengths`.

    `dp_size` and `global_batch` describe the run whose waiting is modelled.
    """
    from thdpack.pipelines.driver.compare_layouts import compare_layouts

    return compare_layouts(
        sources,
        lengths=lengths,
        pack_sizes=pack_sizes,
        backends=backends,
        cp_sizes=cp_sizes,
        align=align,
        max_documents=max_documents,
        dp_size=dp_size,
        global_batch=global_batch,
        **options,
    )


def open(path: StrPath) -> Dataset:
    """Open the dataset in a folder or at a URL. Only its manifest is read."""
    from thdpack.packing.blend_file import is_blend

    if is_blend(path):
        raise ThdpackError(
            "thdpack.open takes one dataset, and was given a blend. Give a dataset's folder, or "
            "give the blend to thdpack.load, whose `blend.datasets` are the open datasets."
        )
    return Dataset(path)
