"""Groups in a document table: the documents of one row that stay in one pack.

The members of a group have a `group_size`, and the same source, row and copy. Every table that a
task holds has whole groups.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from thdpack.packing.pack import rows_alone
from thdpack.pipelines.corpus.spill import DocumentTable


def group_rows(table: DocumentTable) -> NDArray[np.int64]:
    """The `row` column, in which each member has the value of its group's first."""
    rows: NDArray[np.int64] = table["row"]
    grouped = table["group_size"] > 0
    return np.where(grouped, rows_alone(rows), rows) if grouped.any() else rows


def find_groups(table: DocumentTable) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The places of all members, group after group and in order, and the size of each group."""
    places = np.flatnonzero(table["group_size"])
    own = table[places]
    keys = np.stack([own["copy"], rows_alone(own["row"]), own["source"]])
    order = np.lexsort((own["row"], *keys))
    starts = np.flatnonzero(np.diff(keys[:, order], prepend=-1).any(axis=0))
    return places[order], np.diff(starts, append=len(places))


def first_members(table: DocumentTable) -> NDArray[np.intp]:
    """For each document, the place of its group's first member, or its own if it has no group."""
    return over_groups(None, np.arange(len(table)), table)


def over_groups(
    combine: np.ufunc | None, values: NDArray[Any], table: DocumentTable
) -> NDArray[Any]:
    """For each document, its group's values combined, such as their sum. None takes the first.

    A document in no group keeps its own value.
    """
    if not table["group_size"].any():
        return values
    places, sizes = find_groups(table)
    starts, own, result = np.cumsum(sizes) - sizes, values[places], values.copy()
    result[places] = np.repeat(combine.reduceat(own, starts) if combine else own[starts], sizes)
    return result
