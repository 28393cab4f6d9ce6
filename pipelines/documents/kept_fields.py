"""Kept fields: finding those that `--keep-fields` names, and lining their numbers up with tokens.

A number belongs to each of its row's documents. A list has a value for each token, or for each
target, of all those documents end to end. In a preference pair, each side is taken by itself.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thdpack.packing.errors import ThdpackError
from thdpack.packing.format.extras import DOCUMENT_FIELD, TOKEN_FIELD
from thdpack.pipelines.documents import fields
from thdpack.pipelines.documents.encoded import Encoded
from thdpack.pipelines.documents.fields import DetectedFormat, KeptField, NoFieldsError, plain_name
from thdpack.pipelines.documents.messages.loss_flags import as_number
from thdpack.pipelines.documents.messages.values import is_blank_cell, is_list, parse_if_json
from thdpack.pipelines.options import RowFormat
from thdpack.pipelines.rows import Row, RowError

# For a row of token ids: how many it lists, and which of them each token of its documents is.
Places = Callable[[Row], tuple[int, NDArray[np.int64]]]

_SIDES = ("chosen", "rejected")
_WORD_BREAK = re.compile(r"[_-]")
_PRINTED_ITEM = re.compile(r"[^\s,]+")


def find_kept(sample: list[Row], names: str, *, has_sides: bool) -> tuple[KeptField, ...]:
    """The fields with these comma-separated names. The first value says if one is a token field."""
    found = list(dict.fromkeys(key for row in sample for key in row))
    spelled = {plain_name(key): key for key in reversed(found)}
    kept: dict[str, KeptField] = {}
    for given in filter(None, map(str.strip, names.split(","))):
        column = given if given in found else spelled.get(plain_name(given))
        name = given
        columns: tuple[str, ...] = () if column is None else (column,)
        for common, sides in _fields_of_sides(spelled) if has_sides else ():
            if column in sides or (column is None and common == _words(given)):
                name, columns = "_".join(common) if column else given, sides
                break
        values = (fields.optional(row, column) for row in sample for column in columns)
        first = next((value for value in values if not is_blank_cell(value)), None)
        if first is None:
            raise NoFieldsError(
                f"--keep-fields names {given!r}, which none of the first rows has a value for. "
                f"Fields found: {fields.listing(found)}. Correct the name, or give it only to the "
                "sources that have it, in a recipe."
            )
        if name != name.encode(errors="ignore").decode():
            raise ThdpackError(
                f"--keep-fields names {name!r}, which is not valid Unicode and so cannot name a "
                "column. Rename the field."
            )
        field = KeptField(name, columns, per_token=_items(first) is not None)
        if (other := kept.setdefault(plain_name(name), field)).columns != columns:
            raise ThdpackError(
                f"--keep-fields would keep both {fields.listing(other.columns)} and "
                f"{fields.listing(columns)} as {name!r}. Leave out one."
            )
    return tuple(kept.values())


def _fields_of_sides(spelled: dict[str, str]) -> Iterator[tuple[list[str], tuple[str, ...]]]:
    """Each two fields such as `ref_chosen_logps` and `ref_rejected_logps`, and their stem."""
    for plain, key in spelled.items():
        words, partner = _words(plain), spelled.get(plain.replace(*_SIDES, 1))
        if partner and _SIDES[0] in words and len(words) > 1:
            words.remove(_SIDES[0])
            yield words, (key, partner)


def _words(name: str) -> list[str]:
    return _WORD_BREAK.split(plain_name(name))


def describe_kept(kept: tuple[KeptField, ...]) -> str:
    return ", ".join(
        f"{field.name!r} for each {'token' if field.per_token else 'document'}"
        + (f" (from {fields.listing(field.columns)})" if field.columns[1:] else "")
        for field in kept
    )


def keep_fields(
    rows: list[Row], encoded: Encoded, row_format: DetectedFormat, places: Places | None
) -> Encoded:
    """The batch with its rows' kept fields among its values. A row with a wrong one is bad."""
    keys = [
        (TOKEN_FIELD if own.per_token else DOCUMENT_FIELD) + own.name for own in row_format.kept
    ]
    values = {key: np.full(len(encoded.ids), np.nan, np.float32) for key in keys}
    targets = np.ones(len(encoded.ids), np.bool_)
    if encoded.loss_mask is not None:
        targets &= encoded.loss_mask
    targets[(encoded.lengths.cumsum() - encoded.lengths)[encoded.lengths > 0]] = False
    adds_eos = row_format.template is None and row_format.shape != RowFormat.TOKENS
    errors, notes = dict[int, RowError](), dict[tuple[str, int], None]()
    for number, member, tokens in _units(encoded):
        row, own_targets = rows[number], targets[tokens]
        try:
            for key, field in zip(keys, row_format.kept, strict=True):
                column = field.columns[member % len(field.columns)]
                given = _numbers(column, fields.required(row, column), is_list=field.per_token)
                if field.per_token:
                    if adds_eos and len(given) == own_targets.sum() == len(own_targets) - 1:
                        notes["kept_list_one_short", number] = None
                    given = _for_tokens(column, given, own_targets, places and places(row))
                values[key][tokens], is_changed = _as_float32(column, given)
                if is_changed:
                    notes["kept_value_changed", number] = None
        except RowError as error:
            errors.setdefault(number, error)
    for code, number in notes:
        encoded.remarks.notes.add(code, number, number not in errors)
    return replace(encoded, values=encoded.values | values).rejecting(errors)


def _units(encoded: Encoded) -> Iterator[tuple[int, int, slice]]:
    """The row, the member's number and the tokens of each side of a pair, or else of each row."""
    rows, within_row = encoded.origins()
    bounds = np.append(0, encoded.lengths.cumsum())
    firsts = (
        np.arange(len(rows)) if encoded.group_sizes is not None else (within_row == 0).nonzero()[0]
    )
    edges = bounds[np.append(firsts, len(rows))].tolist()
    units = zip(rows[firsts].tolist(), within_row[firsts].tolist(), edges, edges[1:], strict=False)
    return ((row, member, slice(start, stop)) for row, member, start, stop in units if start < stop)


def _items(value: Any) -> Any:
    """A list's items, also from its text as JSON, Python or numpy write it. Otherwise None."""
    value = parse_if_json(value)
    if isinstance(value, str) and (text := value.strip())[:1] + text[-1:] == "[]":
        return [None if item == "None" else item for item in _PRINTED_ITEM.findall(text[1:-1])]
    return value if is_list(value) else None


def _numbers(column: str, value: Any, *, is_list: bool) -> NDArray[np.float64]:
    """A field's number, or its list of them, in which a null gives NaN."""
    items = _items(value) if is_list else [value]
    if is_list and items is not None:
        with suppress(ValueError, TypeError):
            if (array := np.asarray(items)).ndim == 1 and array.dtype.kind in "biuf":
                return array.astype(np.float64)
    numbers = [None] if items is None else list(map(_number, items))
    if None in numbers or (not is_list and numbers[0] != numbers[0]):
        wanted = "a list of numbers" if is_list else "a number, such as 0.5,"
        raise _bad(column, f"must be {wanted} in every row, but is {fields.describe(value)}")
    return np.array(numbers, np.float64)


def _number(value: Any) -> float | None:
    return np.nan if value is None else as_number(value)


def _for_tokens(
    column: str,
    given: NDArray[np.float64],
    targets: NDArray[np.bool_],
    listed: tuple[int, NDArray[np.int64]] | None,
) -> NDArray[np.float64]:
    """A value for each token, from a list with one for each token or for each target."""
    count, places = listed or (len(targets), np.arange(len(targets)))
    values = np.full(len(targets), np.nan)
    if len(given) == count:
        values[places >= 0] = given[places[places >= 0]]
    elif len(given) == targets.sum():
        values[targets] = given
    else:
        raise RowError(
            "unequal_lengths",
            f"The kept field {column!r} has {len(given)} values, for {count} tokens of which "
            f"{targets.sum()} are targets. Give one for each token or for each target. A BOS or an "
            "EOS that the build adds counts as a token, and a document's first token is no target.",
        )
    if len(lacking := np.flatnonzero(np.isnan(values) & targets)):
        raise _bad(column, f"is null or NaN for token {lacking[0] + 1}, which is a target")
    return values


def _as_float32(column: str, given: NDArray[np.float64]) -> tuple[NDArray[np.float32], bool]:
    """The values as they are stored, and whether a whole number changes or another becomes 0."""
    if len(beyond := given[np.abs(given) > np.finfo(np.float32).max]):
        raise _bad(column, f"holds {beyond[0]:g}, and must be finite and within float32's 3.4e38")
    stored = given.astype(np.float32)
    return stored, bool(((stored != given) & ((stored == 0) | (given == np.floor(given)))).any())


def _bad(column: str, fault: str) -> RowError:
    return RowError(
        "bad_kept_field",
        f"The kept field {column!r} {fault}. Correct the row, or take it out of --keep-fields.",
    )
