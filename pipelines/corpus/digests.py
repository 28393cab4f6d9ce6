"""A 128-bit hash of all that a document gives to training, by which duplicates are found.

It covers the ids, the loss mask, the weights and the kept fields. It does not depend on how a spill
stores them, so a document has the same digest in every source, packed or not.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from thdpack.packing.format.extras import WEIGHT
from thdpack.pipelines.corpus.groups import find_groups
from thdpack.pipelines.corpus.spill import NOT_TARGET, DocumentTable, Values, starts_of
from thdpack.pipelines.corpus.spill_set import SpillSet, chunks

_DOCUMENTS_AT_A_TIME = 1 << 16  # since each has a few Python objects meanwhile
# A seed for each kind of content, so that no document's tokens can spell another kind.
_TOKENS, _VALUES, _GROUP = range(3)


def digest_documents(spill_set: SpillSet, table: DocumentTable) -> NDArray[np.uint64]:
    """Each document's digest, as two numbers. A group's members all get one of the whole group."""
    digests = np.empty((len(table), 2), dtype="<u8")
    with spill_set.reader(table) as reader:
        for first, stop in chunks(table["length"]):
            for at in range(first, stop, _DOCUMENTS_AT_A_TIME):
                run = slice(at, min(at + _DOCUMENTS_AT_A_TIME, stop))
                tokens, values = reader.end_to_end(table[run]), reader.values(table[run])
                digests[run] = _digests(tokens, values, table["length"][run])
    members, sizes = find_groups(table)
    for start, size in zip(starts_of(sizes), sizes, strict=True):
        group = members[start : start + size]
        digests[group] = np.frombuffer(xxh3_128_digest(digests[group].tobytes(), _GROUP), "<u8")
    return digests


def _digests(tokens: NDArray[Any], values: Values, lengths: NDArray[Any]) -> NDArray[np.uint64]:
    """For documents that lie end to end. The arrays are changed."""
    tokens, starts = tokens.astype("<u4", copy=False), starts_of(lengths)
    tokens[starts] &= ~NOT_TARGET  # a first token is never a target, whatever its mask says
    spans, view = list(map(slice, starts.tolist(), (starts + lengths).tolist())), tokens.data
    digests = [xxh3_128_digest(view[span], _TOKENS) for span in spans]
    for name, own in sorted(values.items()):
        if name == WEIGHT:
            own[starts] = 1
        given = own != 1 if name == WEIGHT else ~np.isnan(own)
        own[np.isnan(own)], own[own == 0] = np.nan, 0  # each has several bit patterns
        label = xxh3_128_digest(name.encode())
        # A value that a document lacks must not count, since other spills do not list it at all.
        for at in np.flatnonzero(np.logical_or.reduceat(given, starts)).tolist():
            digests[at] = xxh3_128_digest(digests[at] + label + own[spans[at]].tobytes(), _VALUES)
    return np.frombuffer(b"".join(digests), dtype="<u8").reshape(-1, 2)
