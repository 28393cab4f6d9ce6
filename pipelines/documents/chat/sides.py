"""Reading a preference row as conversations: its chosen side, its rejected side and its prompt."""

from itertools import permutations

from thdpack.pipelines.documents.chat.messages import (
    Conversation,
    alpaca_messages,
    conversation_of,
    messages_in,
    starts_with,
    with_earlier_turns,
)
from thdpack.pipelines.documents.fields import DetectedFormat, PreferenceFields, required
from thdpack.pipelines.documents.messages.account import Account
from thdpack.pipelines.documents.messages.lists import as_messages, read_turns
from thdpack.pipelines.documents.messages.preference import prompt_length, without_reply
from thdpack.pipelines.documents.messages.side_fields import SideFields
from thdpack.pipelines.documents.messages.turns import Turn, has_more_than_text
from thdpack.pipelines.documents.messages.values import is_blank_cell
from thdpack.pipelines.options import RowFormat
from thdpack.pipelines.rows import Row, RowError


def read_sides(row: Row, row_format: DetectedFormat) -> tuple[list[Conversation], Conversation]:
    """The two whole conversations, and their prompt, which has the remarks on the row."""
    names, account = row_format.preference, Account(row_format)
    assert names is not None
    side = SideFields(row, row_format, account)
    needed = row_format.fields[: row_format.needed]
    has_messages = any(as_messages(required(row, name)) for name in needed)

    for name, other in permutations((names.chosen, names.rejected)):
        if is_blank_cell(required(row, name)) and as_messages(required(row, other)):
            raise without_reply(name)  # such as an empty cell, where messages belong

    def read(name: str, role: str) -> list[Turn]:
        path, messages = messages_in(row, name, role, side, has_messages)
        return read_turns(messages, f"{path}[]", account)

    if row_format.shape == RowFormat.ALPACA:
        prompt = read_turns(alpaca_messages(row, side), f"{names.prompt}[]", account)
    else:
        prompt = [] if names.prompt is None else read(names.prompt, "user")
    sides = [read(name, "assistant") for name in (names.chosen, names.rejected)]
    prompt, sides = _prompt_and_completions(prompt, sides, names, account)
    for name, turns in zip((names.chosen, names.rejected), sides, strict=True):
        replies = [turn for turn in turns if turn.is_reply and turn.train is not False]
        if not replies:
            raise without_reply(name)
        if not any(turn.text or has_more_than_text(turn.message) for turn in replies):
            account.note("empty_side")
    if not prompt:
        raise RowError(
            "bad_pair",
            f"{names.chosen!r} and {names.rejected!r} have no prompt. Begin both with the same "
            "messages, or give those in 'prompt'.",
        )
    prompt = [Turn(turn.message) for turn in with_earlier_turns(prompt, side)]  # with no flags
    variables = side.template_variables()
    side.ignore_the_rest()
    whole = [conversation_of(prompt + turns, prompt, variables, side) for turns in sides]
    return whole, conversation_of(prompt, prompt, variables, side)


def _prompt_and_completions(
    prompt: list[Turn], sides: list[list[Turn]], names: PreferenceFields, account: Account
) -> tuple[list[Turn], list[list[Turn]]]:
    """Take the prompt out of the sides that are whole conversations."""
    chosen, rejected = sides
    if not all(sides) or (prompt and not _is_whole(chosen, prompt)):
        return prompt, sides
    if rejected[0].is_reply and not chosen[0].is_reply:  # ms-swift's replaces the last reply
        length = max(at + 1 for at, turn in enumerate(chosen) if not turn.is_reply)
    else:
        length = prompt_length(*([turn.message for turn in turns] for turns in sides))
    held = [turn.message for turn in chosen]
    if names.prompt and any(turn.message not in held for turn in prompt):
        account.ignore(names.prompt)
    if starts_with(rejected, chosen[:length]):
        rejected = rejected[length:]
    return chosen[:length], [chosen[length:], rejected]


def _is_whole(turns: list[Turn], prompt: list[Turn]) -> bool:
    """Whether a side has a prompt of its own, instead of continuing this one."""
    if prompt[-1].message["role"] == "user" and turns[0].message["role"] in ("system", "user"):
        return True
    return len(turns) > len(prompt) and starts_with(turns, prompt)
