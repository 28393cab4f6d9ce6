"""Rows that are already token ids. They are checked, and only their padding is removed.

A row that another trainer has packed is taken apart into its documents.
"""

import json
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from thdpack.pipelines.documents import fields
from thdpack.pipelines.documents.encoded import Document, Encoded
from thdpack.pipelines.documents.fields import DetectedFormat
from thdpack.pipelines.documents.messages.loss_flags import as_number
from thdpack.pipelines.documents.messages.values import is_blank
from thdpack.pipelines.documents.packed_rows import (
    BOUNDARIES_BY_DOCUMENT,
    BOUNDARIES_BY_TOKEN,
    POSITIONS,
    STARTS,
    find_documents,
)
from thdpack.pipelines.documents.weights import NEGATIVE_REMEDY, check_range
from thdpack.pipelines.remarks import Remarks
from thdpack.pipelines.rows import Row, RowError

# Names for the ids that count only in rows of no other format, where `tokens` may be words.
OTHER_ID_FIELDS = ("token_ids", "tokens")

_MASKS = ("loss_mask", "completion_mask", "assistant_masks")
_OTHER_MASKS = (
    *("loss_masks", "completion_masks", "assistant_mask", "assistant_tokens_mask"),
    *("label_mask", "labels_mask", "token_mask", "token_loss_mask"),
)
_ROW_WEIGHTS = ("loss_weight", "loss_scale")  # a list, as in ms-swift, or one for the whole row
_RARER_WEIGHTS = ("weights", "weight")  # Tinker's; read only if there is one for each id
_WEIGHTS = ("loss_weights", "token_weights", "label_weights", *_ROW_WEIGHTS, *_RARER_WEIGHTS)
_MASKS_WITH_WEIGHTS = ("loss_mask", "loss_masks", "token_loss_mask")  # if they hold floats
_FIRST_TARGET = "answer_start_idx"  # NeMo's, in a row that is not packed
_BOUNDARIES = (*BOUNDARIES_BY_DOCUMENT, *BOUNDARIES_BY_TOKEN)
# These are read only if they hold a list: a `seq_idx` of 7 is the row's number, for example.
_IF_LISTS = frozenset((*_OTHER_MASKS, *_BOUNDARIES, *_WEIGHTS))
OPTIONAL_TOKEN_FIELDS = (
    *("labels", *_MASKS, "attention_mask"),
    *(*_OTHER_MASKS, _FIRST_TARGET, *_BOUNDARIES, *_WEIGHTS),
)

_IGNORED_LABEL = -100
_ID_LIMIT = 1 << 31  # a spill keeps the mask in the top bit


def holds_ids(value: Any) -> bool:
    """Whether a field's value is a list of whole numbers."""
    with suppress(RowError):
        return len(_integers("", value)) > 0
    return False


class _Layout(NamedTuple):
    """Where a row's documents are, and its loss mask or weights, which may be `shifted`."""

    ids: NDArray[Any]
    spans: list[slice]
    mask: NDArray[Any] | None = None
    labels: NDArray[Any] | None = None
    shifted: bool = False

    def cut(self, values: NDArray[Any], first: Any) -> list[NDArray[Any]]:
        """Each document's part of a list that is laid out as the mask is.

        Undoing a shift leaves no value for a document's first token, which gets `first`.
        """
        if not self.shifted:
            return [values[span] for span in self.spans]
        parts = zip(self.spans, self.documents(), strict=True)
        return [np.append(first, values[span])[: len(ids)] for span, ids in parts]

    def documents(self) -> list[NDArray[Any]]:
        """Each one's ids. Shifting left the last only in the labels, so a target is put back."""
        if not self.shifted or self.labels is None or self.mask is None:
            return [self.ids[span] for span in self.spans]
        return [
            np.append(self.ids[span], self.labels[span][-1:][self.mask[span][-1:] != 0])
            for span in self.spans
        ]


class TokenRowEncoder:
    """Encodes rows whose ids are in the format's first field. The others are optional."""

    def __init__(self, row_format: DetectedFormat, vocab_size: int | None) -> None:
        names, named = row_format.fields, row_format.loss_field
        own = {fields.plain_name(named)} - {"labels", "attention_mask"} if named else ()
        self._row_weights = frozenset((*_ROW_WEIGHTS, *own))
        self._ids_field, self._vocab_size = names[0], vocab_size
        self._optional = {fields.plain_name(name): name for name in names[1:]}

    def encode(self, rows: list[Row]) -> Encoded:
        results: list[Document | list[Document] | RowError] = []
        remarks = Remarks()
        for number, row in enumerate(rows):
            try:
                results.append(self.documents(row, number, remarks))
            except RowError as error:
                results.append(error)
        return Encoded.join(results, remarks)

    def places(self, row: Row) -> tuple[int, NDArray[np.int64]]:
        """A good row's number of ids, and where its lists have the value for each token, or -1."""
        layout = self._layout(row, 0, Remarks())
        return len(layout.ids), np.concatenate(layout.cut(np.arange(len(layout.ids)), -1))

    def documents(self, row: Row, number: int, remarks: Remarks) -> Document | list[Document]:
        """A row's document, or a packed row's several."""
        layout = self._layout(row, number, remarks)
        if len(layout.spans) == 1 and not layout.shifted:  # the usual row
            span, mask = layout.spans[0], layout.mask
            return self._checked(layout.ids[span]), None if mask is None else mask[span]
        ids = list(map(self._checked, layout.documents()))
        remarks.notes.add("packed_row", number, len(ids) > 1)
        remarks.notes.add("shifted_targets", number, layout.shifted)
        if layout.mask is None:
            return [(own, None) for own in ids]
        return list(zip(ids, layout.cut(layout.mask, False), strict=True))

    def _layout(self, row: Row, number: int, remarks: Remarks) -> _Layout:
        ids = _integers(self._ids_field, fields.required(row, self._ids_field))
        columns = self._columns(row, len(ids), number, remarks)
        if not columns:
            return _Layout(ids, [slice(0, len(ids))])
        labels = columns.pop("labels", None)
        bounds = {n: columns.pop(n) for n in list(columns) if n in _BOUNDARIES}
        is_packed = bool(bounds)
        attention = columns.pop("attention_mask", None)
        if attention is not None and (attention != 1).any():
            bounds["attention_mask"] = attention
            is_packed |= attention.max() > 1
        masks = [*columns.values(), *([] if labels is None else [labels != _IGNORED_LABEL])]
        mask = np.logical_and.reduce(masks) if masks else None
        weights = [own for own in columns.values() if own.dtype.kind == "f"]

        spans = [slice(0, len(ids))]
        if bounds:
            found = find_documents(ids, bounds, mask)
            spans = found.spans
            remarks.notes.add("positions_skip", number, found.positions_skip)
        if labels is None:  # NeMo's and Megatron-Bridge's loaders read a loss mask as shifted
            shifted = STARTS in bounds and "loss_mask" in columns
        elif (at := _wrong_label(labels, ids, spans)) is None:
            shifted = False
        elif is_packed and _are_shifted(labels, ids, spans, usually="seq_lens_padded" in bounds):
            shifted = True
        else:
            raise RowError(
                "bad_labels",
                f"labels[{at}] is {labels[at]} where the id is {ids[at]}. Each label must be "
                f"its own id or {_IGNORED_LABEL}: do not shift labels, as the loader does that.",
            )
        if weights:
            with np.errstate(over="ignore"):
                mask = np.where(np.asarray(mask), np.prod(weights, axis=0), 0)
            check_range(mask)
        return _Layout(ids, spans, mask, labels, shifted)

    def _columns(
        self, row: Row, length: int, number: int, remarks: Remarks
    ) -> dict[str, NDArray[Any]]:
        """The optional fields that the row has, checked, under their plain names."""
        keys: dict[str, str] = {}
        for key in row:
            name = fields.plain_name(key)
            if name in self._optional and (name not in keys or key == self._optional[name]):
                keys[name] = key
        columns = {}
        for name, key in keys.items():
            if (value := row[key]) is None:
                continue
            if name in self._row_weights:
                if not is_blank(value):
                    weight = as_number(value)
                    listed = value if weight is None else np.full(length, weight)
                    columns[name] = _weights(name, listed, length)
            elif (name in _IF_LISTS and not _is_list(value, flat=name in POSITIONS)) or (
                name in _RARER_WEIGHTS and len(_parsed(value)) != length
            ):
                remarks.ignored.add(key, number)
            elif name == _FIRST_TARGET:
                columns[name] = np.arange(length) >= _integers(name, [_parsed(value)])[0]
            else:
                columns[name] = _column(name, value, length)
        return columns

    def _checked(self, ids: NDArray[Any]) -> NDArray[np.uint32]:
        lowest, highest = (int(ids.min()), int(ids.max())) if len(ids) else (0, 0)
        if lowest < 0 or highest >= _ID_LIMIT:
            raise RowError(
                "bad_token_id",
                f"{self._ids_field} holds {lowest if lowest < 0 else highest}, but ids run from 0 "
                f"to {_ID_LIMIT - 1}. To leave a token out of the loss, use labels or loss_mask.",
            )
        if self._vocab_size is not None and highest >= self._vocab_size:
            raise RowError(
                "bad_token_id",
                f"{self._ids_field} holds {highest}, but the tokenizer ends at id "
                f"{self._vocab_size - 1}. Give the tokenizer that made these rows, or none.",
            )
        return ids.astype(np.uint32, copy=False)


def _parsed(value: Any) -> Any:
    """A value that may be JSON text, as a cell of a CSV file is."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _is_list(value: Any, *, flat: bool) -> bool:
    """Whether it is a list, and with `flat` not one of lists, as positions on several axes are."""
    value, kinds = _parsed(value), (list, tuple, np.ndarray)
    return isinstance(value, kinds) and not (flat and len(value) and isinstance(value[0], kinds))


def _integers(name: str, value: Any, *, flags: bool = False) -> NDArray[Any]:
    """A field's value as a flat array of whole numbers. With `flags`, booleans are allowed."""
    array, items = None, _parsed(value)
    with suppress(ValueError, TypeError, RecursionError):
        if flags or not isinstance(items, list) or bool not in set(map(type, items)):
            array = np.asarray(items)
    if array is None or array.ndim != 1 or array.dtype.kind not in ("biuf" if flags else "iuf"):
        raise RowError(
            "wrong_type",
            f"{name} must be a flat list of integers below 2^31, but is "
            f"{fields.describe(value)}. Correct the row.",
        )
    if array.dtype.kind == "f":
        broken = array[~np.isfinite(array) | (array != np.floor(array))]
        if len(broken):
            raise RowError(
                "wrong_type", f"{name} holds {broken[0]}, which is no integer. Correct the row."
            )
    return array


def _column(name: str, value: Any, length: int) -> NDArray[Any]:
    """A mask, the labels or a field of boundaries, checked against the number of ids."""
    if name in _MASKS_WITH_WEIGHTS and not isinstance(value, np.ndarray):
        value = value if (numbers := _numbers(value)) is None else numbers
    is_floats = isinstance(value, np.ndarray) and value.dtype.kind == "f"
    if name in _WEIGHTS or (is_floats and name in _MASKS_WITH_WEIGHTS):
        return _weights(name, value, length)
    is_mask = name != "labels" and name not in _BOUNDARIES
    column = _integers(name, value, flags=is_mask)
    if name not in BOUNDARIES_BY_DOCUMENT:
        _check_length(name, column, length)
    if name in _BOUNDARIES:
        return column.astype(np.int64)
    if name == "attention_mask":
        if len(other := column[column < 0]):
            raise RowError("bad_mask", f"{name} holds {other[0]}. Use 0 for padding.")
    elif is_mask and len(other := column[(column != 0) & (column != 1)]):
        raise RowError(
            "bad_mask",
            f"{name} holds {other[0]}. Use only 0 and 1, and give weights as loss_weights.",
        )
    return column


def _numbers(value: Any) -> NDArray[Any] | None:
    """A flat list of numbers as an array. Any other value gives None."""
    with suppress(ValueError, TypeError, RecursionError):
        if (array := np.asarray(_parsed(value))).ndim == 1 and array.dtype.kind in "biuf":
            return array
    return None


def _weights(name: str, value: Any, length: int) -> NDArray[Any]:
    """A list of weights, checked. If all are 0 or 1, it is a mask of booleans."""
    if (array := _numbers(value)) is None:
        raise RowError(
            "wrong_type",
            f"{name} must be a flat list of numbers, but is {fields.describe(value)}. "
            "Correct the row.",
        )
    _check_length(name, array, length)
    if ((mask := array.astype(np.bool_)) == array).all():
        return np.asarray(mask)
    if len(other := array[~(np.isfinite(array) & (array >= 0))]):
        remedy = f" {NEGATIVE_REMEDY}" if other[0] < 0 else ""
        raise RowError(
            "bad_weight", f"{name} holds {other[0]}. Use finite numbers from 0 up.{remedy}"
        )
    return array.astype(np.float64)


def _check_length(name: str, column: NDArray[Any], length: int) -> None:
    if len(column) != length:
        raise RowError(
            "unequal_lengths",
            f"{name} has {len(column)} values and the row has {length} ids. Give one for each id.",
        )


def _are_shifted(
    labels: NDArray[Any], ids: NDArray[Any], spans: list[slice], *, usually: bool
) -> bool:
    """Whether each label is the id of the next token, as in Automodel's and Megatron's packs.

    A document's last label has no next token to compare with. So unless such rows are `usually`
    shifted, an earlier label must show that this one is.
    """
    shown = False
    for span in spans:
        own, following = labels[span][:-1], ids[span][1:]
        given = own != _IGNORED_LABEL
        if (given & (own != following)).any():
            return False
        shown = shown or bool((given & (own != ids[span][:-1])).any())
    return shown or usually


def _wrong_label(labels: NDArray[Any], ids: NDArray[Any], spans: list[slice]) -> int | None:
    """The index of the first label that is neither its own token's id nor ignored."""
    wrong = (labels != _IGNORED_LABEL) & (labels != ids)
    return next((s.start + int(wrong[s].argmax()) for s in spans if wrong[s].any()), None)
