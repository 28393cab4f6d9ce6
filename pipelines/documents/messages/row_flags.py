"""The loss flags that lie beside a conversation: one for each message, or one for the whole row."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from thdpack.pipelines.documents import fields
from thdpack.pipelines.documents.messages import spellings
from thdpack.pipelines.documents.messages.loss_flags import (
    Flag,
    as_number,
    combined,
    is_boolean,
    read_flag,
)
from thdpack.pipelines.documents.messages.side_fields import SideFields
from thdpack.pipelines.documents.messages.turns import Turn
from thdpack.pipelines.documents.messages.values import (
    holds_list,
    is_list,
    json_copy,
    parse_if_printed,
)
from thdpack.pipelines.rows import RowError


def flags_of_messages(side: SideFields, count: int) -> list[Flag]:
    """The row's flag for each of its `count` messages, or no flags if it has no such list."""
    flags: list[Flag] = []
    while side and (
        found := side.take(_flag_names(side), holds_list)
        or side.take(spellings.RARER_ROW_FLAGS, partial(_are_booleans, count))
    ):
        name, values = found[0], json_copy(parse_if_printed(found[1]))
        if len(values) != count:
            raise RowError(
                "bad_message",
                f"{name!r} has {len(values)} values for {count} messages. Give one for each "
                f"message, or leave the field out with --ignore-fields {name}.",
            )
        listed = [read_flag(name, value, side.account) for value in values]
        flags = list(map(combined, flags, listed)) if flags else listed
    return flags


def apply_row_flags(
    side: SideFields, turns: list[Turn], prompt: Sequence[Turn] = ()
) -> float | None:
    """Switch off what the flags about the whole row say, and return its weight if it has one.

    `prompt` has the turns of a pair's prompt.
    """
    if not side:
        return None
    flag = _row_flag(side)
    off = (turns if flag is False else []) + _by_verdict(side, turns, prompt)
    off += _by_role(side, turns)
    if (found := side.take(spellings.ONLY_LAST, is_boolean)) and as_number(found[1]):
        off += _replies(turns)[:-1]
    for turn in off:
        turn.train = False
    return flag if isinstance(flag, float) else None


def _row_flag(side: SideFields) -> Flag:
    flag = None
    while found := side.take(_flag_names(side)) or side.take(spellings.RARER_ROW_FLAGS, is_boolean):
        flag = combined(flag, read_flag(*found, side.account))
    if flag is False:
        side.account.note("row_switched_off")
    return flag


def _by_verdict(side: SideFields, turns: list[Turn], prompt: Sequence[Turn]) -> list[Turn]:
    """The replies that KTO's label does not call desirable. It judges only the last answer.

    If the label is kept, it is for the loss to use, and an undesirable answer is a target too.
    """
    found = side.take(spellings.KTO_TAG, lambda value: as_number(value) in (0, 1))
    found = found or side.take(spellings.KTO_LABEL, is_boolean)
    if not found:
        return []
    kept = (fields.plain_name(field.name) for field in side.row_format.kept)
    if not as_number(found[1]) and fields.plain_name(found[0]) not in kept:
        side.account.note("undesirable_reply")
        return _replies(turns)
    questions = (place for place, turn in enumerate(turns) if turn.message["role"] == "user")
    earlier = _replies(turns[: max(questions, default=0)])
    if len(earlier) > len(_replies(prompt)):  # those are no targets anyway
        side.account.note("unjudged_replies")
        return earlier
    return []


def _by_role(side: SideFields, turns: list[Turn]) -> list[Turn]:
    """The turns of the roles that NeMo's `mask` lists. NeMo trains on all others."""
    found = side.take(spellings.MASKED_ROLES, lambda value: None not in _roles(value))
    if not found:
        return []
    for turn in turns:
        if turn.message["role"] == "user":
            turn.train = combined(turn.train, True)
    masked = _roles(found[1])
    return [turn for turn in turns if turn.message["role"] in masked]


def _flag_names(side: SideFields) -> tuple[str, ...]:
    named = side.row_format.loss_field
    return (*spellings.ROW_FLAGS, fields.plain_name(named)) if named else spellings.ROW_FLAGS


def _replies(turns: Sequence[Turn]) -> list[Turn]:
    return [turn for turn in turns if turn.is_reply]


def _are_booleans(count: int, value: Any) -> bool:
    values = parse_if_printed(value)
    return is_list(values) and len(values) == count and all(map(is_boolean, values))


def _roles(value: Any) -> list[str | None]:
    """The roles in a text such as "System,User". A name that is no role gives None."""
    names = value.split(",") if isinstance(value, str) else [None]
    return [spellings.ROLES.get(fields.plain_name(name)) for name in names]
