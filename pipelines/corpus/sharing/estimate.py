"""An estimate of what sharing would save, cheap enough for every build to make.

It sorts a few runs of neighbouring rows. So it finds a prompt that many rows have, or that
neighbours have, and misses one that a few scattered rows have: it errs low.
"""

from collections.abc import Iterator

import numpy as np

from thdpack.packing.pack import numbers_in_row, rows_alone
from thdpack.pipelines.corpus.sharing.sorting import SHORTEST_PREFIX, sort_by_ids, with_common_head
from thdpack.pipelines.corpus.spill import DocumentTable, starts_of
from thdpack.pipelines.corpus.spill_set import SpillSet

_RUNS = 4
_DOCUMENTS_A_RUN = 64
_TOKENS_A_RUN = 1 << 19


def estimate_saving(spill_set: SpillSet, table: DocumentTable, pack_size: int) -> float:
    """The share of these documents' tokens that trees would not store. `table` is in key order."""
    saved = tokens = 0
    for run in _runs(table):
        with spill_set.reader(run) as reader:
            related = np.flatnonzero(with_common_head(reader, run))
            order, common = sort_by_ids(reader, run, related)
        filled = 0  # a tree that outgrows a pack starts again, with nothing shared
        for length, shared in zip(run["length"][order].tolist(), common.tolist(), strict=True):
            if shared >= SHORTEST_PREFIX and filled + length - shared < pack_size:
                filled, saved = filled + length - shared + 1, saved + shared - 1
            else:
                filled = length
        tokens += int(run["length"].sum(dtype=np.int64))
    return saved / max(tokens, 1)


def _runs(table: DocumentTable) -> Iterator[DocumentTable]:
    """Evenly spaced runs of the documents, in the order of their rows."""
    places = np.flatnonzero(table["copy"] == 0)
    if numbers_in_row(table["row"]).any():
        places = places[np.lexsort((rows_alone(table["row"][places]), table["source"][places]))]
    for first in range(0, len(places), max(_DOCUMENTS_A_RUN, -(-len(places) // _RUNS))):
        run = table[places[first : first + _DOCUMENTS_A_RUN]]
        yield run[starts_of(run["length"]) < _TOKENS_A_RUN]
