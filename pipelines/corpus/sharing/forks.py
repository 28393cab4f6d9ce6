"""Gathering forks: let long branches that part a few tokens from each other part at one place.

After a system prompt, conversations often agree on a word or two. Stored once, those words are a
segment that every token below it attends to, and an attention kernel spends a whole tile of 128
keys on it. For a long branch it is cheaper to repeat the words.
"""

import numpy as np

from thdpack.packing.folding import is_fork
from thdpack.packing.planner.histogram import Ints
from thdpack.pipelines.corpus.sharing.sorting import SHORTEST_PREFIX

LONG_BRANCH = 512  # tokens


def gather_forks(lengths: Ints, shared: Ints) -> Ints:
    """`shared` for documents in a plan's order, lowered by less than SHORTEST_PREFIX."""
    forks = np.flatnonzero(is_fork(lengths, shared))
    slots = np.cumsum(shared == 0)[forks]
    order = np.lexsort((shared[forks], slots))
    forks, slots, depths = forks[order], slots[order], shared[forks][order]
    # Each run of forks with small gaps gathers at its first, and every SHORTEST_PREFIX from there.
    starts = (np.diff(slots, prepend=0) != 0) | (np.diff(depths, prepend=0) >= SHORTEST_PREFIX)
    repeated = (depths - depths[starts][np.cumsum(starts) - 1]) % SHORTEST_PREFIX
    gathered = shared.copy()
    gathered[forks] -= np.where(lengths[forks] - depths >= LONG_BRANCH, repeated, 0)
    return gathered
