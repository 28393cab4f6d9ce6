"""Preference rows, which have a chosen and a rejected reply: their fields, and their errors.

They become pairs if a file's first rows are such rows. Naming the fields to read trains on the
chosen side alone. Any other preference row is refused, with the flags that name its chosen side.
"""

import shlex
from collections.abc import Collection, Sequence
from typing import Any

from thdpack.pipelines.documents import fields
from thdpack.pipelines.documents.fields import DetectedFormat, PreferenceFields
from thdpack.pipelines.documents.messages import spellings
from thdpack.pipelines.documents.messages.lists import as_messages
from thdpack.pipelines.documents.messages.values import (
    from_columns,
    is_blank,
    is_blank_cell,
    is_list,
)
from thdpack.pipelines.options import RowFormat
from thdpack.pipelines.rows import Row, RowError

_SIDES = (*spellings.CHOSEN, *spellings.REJECTED)


def is_side(value: Any) -> bool:
    """Whether a value can be a reply. A column called `rejected` may also hold a verdict."""
    if isinstance(value, str):
        return not is_blank_cell(value) and value.casefold() not in ("true", "false")
    return (isinstance(value, dict) or is_list(value)) and not is_blank(value)


def find_fields(sample: list[Row], left_out: Collection[str]) -> PreferenceFields | None:
    """The fields of the sample's pairs, or None unless half of its rows have a side."""
    names = {fields.plain_name(name) for name in set[str]().union(*sample)}.difference(left_out)
    if names.isdisjoint(spellings.REJECTED):
        return None
    if 2 * sum(bool(_field(row, _SIDES)) for row in sample) < len(sample):
        return None

    def first_values(among: Sequence[str]) -> dict[str, Any]:
        """Those of these fields that some row fills, each with its first value."""
        found = {}
        for name in (name for name in among if name in names):
            if values := [value for row in sample if is_side(value := fields.optional(row, name))]:
                found[name] = values[0]
        return found

    rejected = next(iter(first_values(spellings.REJECTED)), None)
    conversations = first_values(spellings.CONVERSATION)
    questions = list(first_values(spellings.PREFERENCE_QUESTION))
    if rejected is None:
        return None
    for chosen, value in first_values(spellings.CHOSEN).items():
        unanswered = [name for name, own in conversations.items() if _awaits_reply(own)]
        prompt = next(iter(unanswered + questions), None)
        if prompt is None and conversations and "user" not in _roles(value):
            return None
        return PreferenceFields(prompt, chosen, rejected)
    if rejected == "rejected":  # beside no `chosen`, it may say why a row was rejected
        return None
    if conversations:  # in ms-swift's rows, the usual fields hold the chosen side
        return PreferenceFields(None, next(iter(conversations)), rejected)
    answers = list(first_values(spellings.ANSWER))
    return PreferenceFields(questions[0], answers[0], rejected) if questions and answers else None


def prompt_length(chosen: Sequence[Any], rejected: Sequence[Any]) -> int:
    """How many characters or messages of two whole sides are their prompt, as TRL finds it.

    A space before the first difference goes with the replies, and each keeps at least one item.
    """
    for at, (one, other) in enumerate(zip(chosen, rejected, strict=False)):
        if one != other:
            return at - (at > 0 and chosen[at - 1] == " ")
    return max(min(len(chosen), len(rejected)) - 1, 0)


def flags_for_chosen(row: Row, row_format: DetectedFormat) -> str:
    """The flags that train on the chosen side of such rows alone."""
    names = row_format.preference
    if names is None:
        prompt, chosen = None, row_format.fields[0]
        if row_format.shape != RowFormat.CHAT:
            prompt, chosen = row_format.fields[:2]
    else:
        prompt, chosen = names.prompt, names.chosen
    flags = _naming(row, prompt, chosen, is_alpaca=row_format.shape == RowFormat.ALPACA)
    are_texts = not any(as_messages(fields.optional(row, name)) for name in flags[1::2])
    is_pair = flags[0] == "--prompt-field" and "--format" not in flags
    return shlex.join(
        flags + ["--format", "chat"] * bool(row_format.template and are_texts and is_pair)
    )


def refusal_of_chosen(row: Row) -> RowError | None:
    """The error for a row whose chosen reply has a field of its own, or None for any other row."""
    chosen = _field(row, spellings.CHOSEN)
    if chosen is None:
        return None
    prompt = _field(row, (*spellings.CONVERSATION, *spellings.PREFERENCE_QUESTION))
    is_alpaca = fields.plain_name(prompt) == "instruction" and as_messages(row[chosen]) is None
    return _refusal(chosen, shlex.join(_naming(row, prompt, chosen, is_alpaca=is_alpaca)))


def refusal(row: Row, rejected: str, row_format: DetectedFormat) -> RowError:
    """The error for any preference row. In ms-swift's, the usual fields hold the chosen side."""
    return refusal_of_chosen(row) or _refusal(rejected, flags_for_chosen(row, row_format))


def refusal_of_ranked(name: str) -> RowError:
    """The error for a conversation whose last message is answered by several rated replies."""
    return RowError(
        "preference_row",
        f"The field {name!r} holds several replies, so this is preference data, which is not "
        "packed as fine-tuning data. Give two of them as 'chosen' and 'rejected', or add the best "
        "to the messages. To train on the earlier replies alone, give --ignore-fields "
        f"{shlex.quote(name)}",
    )


def without_reply(name: str) -> RowError:
    return RowError(
        "bad_pair",
        f"{name!r} has no reply to train on after the prompt, so the pair cannot be compared. "
        "Give that side a reply that is not switched off, or remove the row.",
    )


def _naming(row: Row, prompt: str | None, chosen: str, *, is_alpaca: bool) -> list[str]:
    roles = _roles(fields.optional(row, chosen))
    if "user" in roles or (prompt is None and (roles or fields.plain_name(chosen) not in _SIDES)):
        return ["--messages-field", chosen]
    if prompt is None:
        return ["--text-field", chosen]
    return [
        "--prompt-field",
        prompt,
        "--completion-field",
        chosen,
        *["--format", "alpaca"] * is_alpaca,
    ]


def _field(row: Row, names: tuple[str, ...]) -> str | None:
    filled = {fields.plain_name(name): name for name, value in row.items() if is_side(value)}
    return next((filled[name] for name in names if name in filled), None)


def _roles(value: Any) -> list[str | None]:
    """The role of each message in a field's value, or None for an item that has no known one."""
    roles = []
    for raw in as_messages(from_columns(value)) or ():
        speakers = (raw.get(key) for key in spellings.ROLE) if isinstance(raw, dict) else ()
        known = (spellings.ROLES.get(fields.plain_name(who)) for who in speakers)
        roles.append(next(filter(None, known), None))
    return roles


def _awaits_reply(value: Any) -> bool:
    return _roles(value)[-1:] in (["user"], ["tool"], ["system"])


def _refusal(name: str, flags: str) -> RowError:
    return RowError(
        "preference_row",
        f"The field {name!r} shows that this is preference data. For pairs, give such rows a file "
        "of their own, each with a prompt, 'chosen' and 'rejected', and name no fields. To train "
        f"on the chosen side alone, give {flags}",
    )
