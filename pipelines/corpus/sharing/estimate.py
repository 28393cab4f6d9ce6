"""An estimate of what sharing would save, cheap enough for every build to make.

It sorts a few runs of neighbouring rows. So it finds a prompt that many rows have, or that
neighbours have, and misses one that a few scattered rows have: it errs low.
"""

import numpy as np

from thdpack.packing.pack import rows_alone
from thdpack.pipelines.corpus.sharing.sorting import SHORTEST_PREFIX, sort_by_ids, with_common_head
from thdpack.pipelines.corpus.spill import DocumentTable, starts_of
from thdpack.pipelines.corpus.spill_set import SpillSet

_RUNS = 4
_ROWS_A_RUN = 64
_TOKENS_A_RUN = 1 << 18


def estimate_saving(spill_set: SpillSet, table: DocumentTable, pack_size: int) -> float:
    """The share of these documents' tokens that trees would not store. `table` is in key order."""
    firsts = np.arange(0, len(table), max(_ROWS_A_RUN, -(-len(table) // _RUNS)))
    saved = tokens = 0
    for first in firsts.tolist():
        run = _run_from(table, first)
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


def _run_from(table: DocumentTable, first: int) -> DocumentTable:
    """The documents of some neighbouring rows. A row's later documents lie far from its first."""
    near = table[first : first + _ROWS_A_RUN]
    near = near[near["source"] == near["source"][0]]
    rows, low = rows_alone(table["row"]), rows_alone(near["row"][0])
    is_near = (rows >= low) & (rows <= rows_alone(near["row"]).max())
    run = table[is_near & (table["source"] == near["source"][0])]
    run = run[np.lexsort((rows_alone(run["row"]), run["copy"]))][: 16 * _ROWS_A_RUN]
    return run[starts_of(run["length"]) < _TOKENS_A_RUN]
