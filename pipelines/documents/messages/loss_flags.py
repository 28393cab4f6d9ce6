"""Loss flags: what a row says about training on a message, or on some of its text.

A flag is read as True, False, None where the row says nothing, or a float for a weight other than 0
and 1. If two flags cover the same text, they multiply, so False wins.
"""

import math
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

import numpy as np

from thdpack.pipelines.documents import fields
from thdpack.pipelines.documents.masks import Span
from thdpack.pipelines.documents.messages import spellings
from thdpack.pipelines.documents.messages.account import Account
from thdpack.pipelines.documents.messages.values import (
    as_list,
    is_blank,
    malformed,
    without_nulls,
)
from thdpack.pipelines.documents.weights import NEGATIVE_REMEDY, WeightedSpan, check_range
from thdpack.pipelines.rows import RowError

Flag = bool | float | None

_NUMBERS = (str, int, float, np.generic, Decimal)
_WORDS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}


def as_number(value: Any) -> float | None:
    """A boolean, a number or the text of either as a number. Any other value gives None."""
    if isinstance(value, str) and (word := value.strip().casefold()) in _WORDS:
        return _WORDS[word]
    try:
        return float(value) if isinstance(value, _NUMBERS) else None
    except (ValueError, TypeError, OverflowError):
        return None


def is_boolean(value: Any) -> bool:
    """Whether a value is true, false, 1 or 0. "yes" is not, since a `label` may be an answer."""
    is_answer = isinstance(value, str) and value.strip().casefold() in ("yes", "no")
    return as_number(value) in (0, 1) and not is_answer


def read_flag(name: str, value: Any, account: Account) -> Flag:
    """One flag's value. A switch takes no weight: any number above 0 is true, with a note."""
    if type(value) in (int, bool, float) and value in (0, 1):
        return bool(value) != (name in spellings.INVERTED_FLAGS)
    if isinstance(value, list) and len(value) == 1:  # as verl's tables hold it
        value = value[0]
    if is_blank(value):
        return None
    weight = as_number(value)
    if weight is None or not 0 <= weight < math.inf:
        raise RowError(
            "bad_message",
            f"The loss flag {name!r} must be true, false or a finite number from 0 up, not "
            f"{fields.describe(value)}. Correct the row. If it is no loss flag, give "
            f"--ignore-fields {name}, or for a message's key --ignore-fields 'messages[].{name}'."
            + (f" {NEGATIVE_REMEDY}" if weight and weight < 0 else ""),
        )
    if weight not in (0, 1):
        if name not in spellings.SWITCHES or name == account.loss_field:
            check_range(weight)
            return weight
        account.note("weight_not_applied")
    return (weight > 0) != (name in spellings.INVERTED_FLAGS)


def combined(*flags: Flag) -> Flag:
    if False in flags:
        return False
    product: Flag = None
    for flag in flags:
        if flag is not None:
            product = flag if product is None else product * flag
    return True if product == 1 else product


def weight_of(flag: Flag) -> float:
    """The weight of the text that a flag leaves on."""
    return flag if isinstance(flag, float) else 1.0


def take_flags(holder: dict[str, Any], account: Account) -> Flag:
    """Remove the flags from a message, a part or a tool call, and return what they say together."""
    train = None
    for name in sorted(account.flag_keys.intersection(holder)):
        train = combined(train, read_flag(name, holder.pop(name), account))
    return train


def take_flags_of_parts(message: dict[str, Any], count: int, account: Account) -> list[Flag]:
    """Remove those flags of a message that are lists with a value for each of its `count` parts."""
    flags: list[Flag] = [None] * count
    for name in sorted(account.flag_keys.intersection(message)):
        if isinstance(message[name], list) and len(message[name]) == count:
            listed = (read_flag(name, value, account) for value in message.pop(name))
            flags = list(map(combined, flags, listed))
    return flags


def read_ranges(
    ranges: Any, length: int, path: str, account: Account
) -> tuple[list[Span], list[WeightedSpan]]:
    """The spans of a text that axolotl's `train_detail` leaves untrained, and those with weights.

    A range includes its `end_offset`, and text that no range covers is not trained.
    """
    trained: list[Span] = []
    untrained: list[Span] = []
    weighted: list[WeightedSpan] = []
    for raw in as_list(path, ranges):
        rest = without_nulls(raw) if isinstance(raw, dict) else {}
        first, last = (as_number(rest.pop(key, None)) for key in ("begin_offset", "end_offset"))
        flag = take_flags(rest, account)
        if first is None or last is None or flag is None or not 0 <= first <= last + 1:
            raise malformed(
                f"Each item of {path} needs a begin_offset, an end_offset that is not before it, "
                f"and train, but one is {fields.describe(raw)}"
            )
        account.ignore_keys(f"{path}[]", rest)
        span = (int(min(first, length)), int(min(last + 1, length)))
        (trained if flag else untrained).append(span)
        if isinstance(flag, float):
            weighted.append((*span, flag))
    edges = [0, *(edge for span in merged(trained) for edge in span), length]
    return merged([*untrained, *zip(edges[::2], edges[1::2], strict=True)]), weighted


def merged(spans: Iterable[Span]) -> list[Span]:
    """The same characters as spans that are in order, not empty, and do not touch."""
    result: list[Span] = []
    for start, stop in sorted(spans):
        if result and start <= result[-1][1]:
            result[-1] = (result[-1][0], max(stop, result[-1][1]))
        elif start < stop:
            result.append((start, stop))
    return result
