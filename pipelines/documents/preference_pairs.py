"""Making a group of two documents, the chosen and the rejected one, of each preference row.

The targets are those of TRL's DPOTrainer. The prompt is tokenized by itself, as the model is given
it, and all that follows the ids which it shares with both sides is their completions.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thdpack.packing.format.extras import WEIGHT
from thdpack.pipelines.documents.encoded import Encoded
from thdpack.pipelines.documents.fields import PreferenceFields
from thdpack.pipelines.documents.messages.preference import without_reply
from thdpack.pipelines.rows import RowError

_PROMPT = 2  # its number among a row's documents


def as_pairs(encoded: Encoded, names: PreferenceFields) -> Encoded:
    """From each good row's chosen side, rejected side and prompt, the two sides as a group."""
    rows, within_row = encoded.origins()
    assert encoded.loss_mask is not None
    targets: NDArray[Any] = encoded.loss_mask.copy()
    bounds = [0, *encoded.lengths.cumsum().tolist()]
    sizes, errors = np.zeros(len(rows), np.uint8), dict[int, RowError]()
    for at in np.flatnonzero(within_row == _PROMPT).tolist():
        *sides, prompt = (slice(*bounds[own : own + 2]) for own in range(at - _PROMPT, at + 1))
        row, ids = int(rows[at]), [encoded.ids[side] for side in sides]
        length = min(_common_length(encoded.ids[prompt], own) for own in ids)
        for name, side in zip((names.chosen, names.rejected), sides, strict=True):
            targets[side][:length] = False
            if not targets[side][1:].any():
                errors.setdefault(row, without_reply(name))
        encoded.remarks.notes.add("identical_sides", row, np.array_equal(ids[0], ids[1]))
        sizes[at - _PROMPT : at] = len(sides)
    if WEIGHT in encoded.values:
        targets = targets * encoded.values[WEIGHT]
    pairs = replace(encoded, group_sizes=sizes).with_targets(targets)
    return pairs.without(within_row == _PROMPT).rejecting(errors)


def _common_length(one: NDArray[Any], other: NDArray[Any]) -> int:
    length = min(len(one), len(other))
    differs = one[:length] != other[:length]
    return int(differs.argmax()) if differs.any() else length
