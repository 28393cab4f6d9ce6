"""Reading a row as a conversation, which is the input of a chat template.

The row may hold messages, an Alpaca instruction, or a prompt and a completion. The package
`documents.messages` converts each trainer's spellings; this module puts the pieces in order and
chooses the targets.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from thdpack.pipelines.documents import fields
from thdpack.pipelines.documents.fields import DetectedFormat
from thdpack.pipelines.documents.masks import Span
from thdpack.pipelines.documents.messages import preference, spellings
from thdpack.pipelines.documents.messages.account import Account
from thdpack.pipelines.documents.messages.lists import (
    as_messages,
    is_message,
    plain_message,
    read_turns,
)
from thdpack.pipelines.documents.messages.pairs import alpaca_request
from thdpack.pipelines.documents.messages.row_flags import apply_row_flags, flags_of_messages
from thdpack.pipelines.documents.messages.side_fields import SideFields, has_side_fields
from thdpack.pipelines.documents.messages.turns import Turn
from thdpack.pipelines.documents.messages.values import Message as Message
from thdpack.pipelines.documents.messages.values import (
    as_list,
    from_columns,
    holds_list,
    parse_if_json,
)
from thdpack.pipelines.documents.weights import WeightedSpan
from thdpack.pipelines.options import RowFormat, Targets
from thdpack.pipelines.rows import Row


class ConversationWeights(NamedTuple):
    """The weights other than 1: the row's, and by their places the messages' and their texts'."""

    row: float | None
    messages: Mapping[int, float]
    texts: Mapping[int, list[WeightedSpan]]


@dataclass(slots=True)  # freezing it would slow a build of short conversations
class Conversation:
    """The input of a chat template.

    `is_target` says for each message whether it is trained on. `variables` are the template's other
    inputs, such as `tools`. `switched_off` holds the places of the messages that the row itself
    marks as not to be trained, whatever `--targets` says. `untrained` has, for a message's place,
    the spans of its text content (its text parts joined) that the row marks so. `notes` and
    `ignored` hold a code or a field's path for each remark on the row, and `speakers` the path and
    the value of each `name` that is ignored unless the template writes it.
    """

    messages: list[Message]
    is_target: list[bool]
    variables: dict[str, Any]
    switched_off: Collection[int] = ()
    untrained: Mapping[int, list[Span]] | None = None
    notes: Sequence[str] = ()
    ignored: Sequence[str] = ()
    speakers: Sequence[tuple[str, str]] = ()
    weights: ConversationWeights | None = None


def read_conversation(row: Row, row_format: DetectedFormat) -> Conversation:
    """Read a row's messages, and choose the replies that are targets.

    A reply is no target if it is part of a pair's prompt, if the row switches it off, or if only
    the last reply is wanted and another follows it.
    """
    if (plain := _read_plain(row, row_format)) is not None:
        return plain
    account = Account(row_format)
    side = SideFields(row, row_format, account)
    if row_format.shape == RowFormat.CHAT:
        prompt: list[Turn] = []
        turns = _read_chat(row, row_format, side, account)
    else:
        prompt, completion = _read_pair(row, row_format, side, account)
        turns = prompt + completion
    weight = None
    if turns and (side or row_format.system_field):
        turns = with_earlier_turns(turns, side)
        weight = apply_row_flags(side, turns, prompt)
    variables = side.template_variables()
    side.ignore_the_rest()
    return conversation_of(turns, prompt, variables, side, weight)


def conversation_of(
    turns: list[Turn],
    prompt: list[Turn],
    variables: dict[str, Any],
    side: SideFields,
    weight: float | None = None,
) -> Conversation:
    """The conversation of all these turns, of which those in `prompt` are no targets."""
    row_format, account, in_prompt = side.row_format, side.account, set(map(id, prompt))
    messages, is_target, switched_off, untrained = [], [], set(), {}
    of_messages, of_texts = {}, {}
    for place, turn in enumerate(turns):
        is_reply = turn.message["role"] == "assistant"
        messages.append(turn.message)
        is_target.append(is_reply and turn.train is not False and id(turn) not in in_prompt)
        if turn.train is False:
            switched_off.add(place)
            continue
        if turn.untrained:
            untrained[place] = list(turn.untrained)
        if turn.weighted:
            of_texts[place] = list(turn.weighted)
        if type(turn.train) is float:
            of_messages[place] = turn.train
        if turn.train and not is_reply and row_format.targets != Targets.ALL:
            account.note("flag_trains_other_role")
    if row_format.targets == Targets.LAST:
        is_target = _only_last_reply(messages, is_target)
    is_weighted = weight or of_messages or of_texts
    return Conversation(
        messages=messages,
        is_target=is_target,
        variables=variables,
        switched_off=switched_off,
        untrained=untrained or None,
        notes=account.notes,
        ignored=account.ignored_once(),
        speakers=account.speakers,
        weights=ConversationWeights(weight, of_messages, of_texts) if is_weighted else None,
    )


def _read_plain(row: Row, row_format: DetectedFormat) -> Conversation | None:
    """A shortcut for the usual row: roles and strings, with no side field. Others give None."""
    raws = row.get(row_format.fields[0])
    if type(raws) is not list or row_format.shape != RowFormat.CHAT or row_format.system_field:
        return None
    if len(row) > 1 and has_side_fields(row, row_format):
        return None
    messages, is_target = [], []
    for raw in raws:
        if (message := plain_message(raw)) is None:
            return None
        messages.append(message)
        is_target.append(message["role"] == "assistant")
    if row_format.targets == Targets.LAST:
        is_target = _only_last_reply(messages, is_target)
    return Conversation(messages, is_target, {})


def _only_last_reply(messages: list[Message], is_target: list[bool]) -> list[bool]:
    replies = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
    return [want and place == replies[-1] for place, want in enumerate(is_target)]


def _read_chat(
    row: Row, row_format: DetectedFormat, side: SideFields, account: Account
) -> list[Turn]:
    name = row_format.fields[0]
    name, value = side.unwrap(name, parse_if_json(fields.required(row, name)))
    raws = as_list(name, from_columns(value))
    turns = read_turns(raws, f"{name}[]", account, flags_of_messages(side, len(raws)))
    awaits_reply = bool(turns) and not turns[-1].is_reply
    if awaits_reply and (chosen := side.take(spellings.CHOSEN, preference.is_side)):
        raise preference.refusal(row, chosen[0], row_format)  # only its prompt was asked for
    if awaits_reply and (ranked := side.take(spellings.RANKED, holds_list)):
        raise preference.refusal_of_ranked(ranked[0])
    return turns


def _read_pair(
    row: Row, row_format: DetectedFormat, side: SideFields, account: Account
) -> tuple[list[Turn], list[Turn]]:
    """The turns of the prompt, and those of the completion."""
    first, second = row_format.fields[:2]
    if row_format.shape == RowFormat.ALPACA:
        asked = alpaca_messages(row, side)
        said = [{"role": "assistant", "content": fields.string(row, second)}]
    else:
        has_messages = any(as_messages(fields.required(row, name)) for name in (first, second))
        first, asked = messages_in(row, first, "user", side, has_messages)
        second, said = messages_in(row, second, "assistant", side, has_messages)
    flags = flags_of_messages(side, len(asked) + len(said))
    prompt = read_turns(asked, f"{first}[]", account, flags[: len(asked)])
    completion = read_turns(said, f"{second}[]", account, flags[len(asked) :])
    if len(completion) > len(prompt) and starts_with(completion, prompt):  # as `chosen` often does
        return completion[: len(prompt)], completion[len(prompt) :]
    return prompt, completion


def alpaca_messages(row: Row, side: SideFields) -> list[Any]:
    request = "\n\n".join(filter(None, alpaca_request(row, side.row_format, side)))
    return [{"role": "user", "content": request}]


def messages_in(
    row: Row, name: str, role: str, side: SideFields, has_messages: bool
) -> tuple[str, list[Any]]:
    """The path and the messages of one side of a pair. Plain text is one message from `role`.

    The JSON text of one message, or of a request, is parsed only if the pair has messages on its
    other side. In a pair of strings it may be an answer.
    """
    value = fields.required(row, name)
    parsed = parse_if_json(value) if has_messages else None
    if isinstance(parsed, dict) and (is_message(parsed) or as_messages(parsed.get("messages"))):
        value = parsed
    path, value = side.unwrap(name, value)
    messages = as_messages(from_columns(value))
    if messages is None or (messages and isinstance(parse_if_json(messages[0]), str)):
        messages = [{"role": role, "content": fields.string(row, name)}]
    return path, messages


def with_earlier_turns(turns: list[Turn], side: SideFields) -> list[Turn]:
    """Add the row's system prompt and its history, unless the turns already have them."""
    if turns[0].message["role"] == "system":
        system, turns = turns[:1], turns[1:]
    else:
        system = side.system()
    history = side.history()
    if history and history[0].message["role"] == "system" and not system:
        system, history = history[:1], history[1:]
    repeated = len(turns) > len(history) and starts_with(turns, history)
    return system + ([] if repeated else history) + turns


def starts_with(turns: list[Turn], start: list[Turn]) -> bool:
    return all(a.message == b.message for a, b in zip(turns, start, strict=False))
