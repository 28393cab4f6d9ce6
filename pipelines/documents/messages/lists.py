"""Reading a list of messages as turns, whichever keys and roles its items have."""

import json
import re
from collections.abc import Sequence
from typing import Any

from thdpack.pipelines.documents import fields
from thdpack.pipelines.documents.messages import loss_flags, spellings
from thdpack.pipelines.documents.messages.account import Account
from thdpack.pipelines.documents.messages.loss_flags import Flag, combined, take_flags
from thdpack.pipelines.documents.messages.parts import (
    Part,
    are_parts,
    joined,
    read_part,
    spells_parts,
)
from thdpack.pipelines.documents.messages.spellings import ROLES, PartKind
from thdpack.pipelines.documents.messages.tools import read_call, split_calls, split_thought
from thdpack.pipelines.documents.messages.turns import (
    Turn,
    add_parts,
    has_more_than_text,
    join_fragments,
    join_texts,
    split_at_results,
)
from thdpack.pipelines.documents.messages.values import (
    Message,
    as_list,
    first_key,
    is_blank,
    is_blank_cell,
    is_list,
    json_copy,
    malformed,
    not_text,
    parse_if_json,
)
from thdpack.pipelines.rows import RowError

_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")
_TOOL_ROLES = ("tool", *spellings.OTHER_TOOL_ROLES)
_KNOWN_ROLES = {*ROLES, *_TOOL_ROLES, *spellings.CALL_ROLES}
_MEDIA = frozenset(spellings.MEDIA)
_CALLS = ("tool_calls", "function_call")
# The keys that a message with a string for its content may need converted, apart from its flags.
_CONVERTED = frozenset(
    (*spellings.CONTENT, *spellings.REASONING, *spellings.FLAGGED_RANGES, *spellings.MEDIA, *_CALLS)
) | {"type"}


def as_messages(value: Any) -> list[Any] | None:
    """A pair's prompt or completion as a list of messages, or None if it is plain text."""
    if isinstance(value, str):
        value = parse_if_json(value) if _LIST_OF_OBJECTS.match(value) else None
        if not isinstance(value, list) or not is_message(value[0]):
            return None
    if isinstance(value, dict):
        return [value]
    return list(value) if is_list(value) else None


def is_message(raw: dict[str, Any]) -> bool:
    """Whether an object has a known role and some content. Other JSON may have a `role` too."""
    key = first_key(raw, spellings.ROLE)
    if key is None:
        return "call_id" in raw or (raw.get("type") == "reasoning" and "summary" in raw)
    says = not raw.keys().isdisjoint(("content", "value", "parts", *_CALLS))
    return says and _role_name(raw[key]) in _KNOWN_ROLES


def plain_message(raw: Any) -> Message | None:
    """A message that is just a role and a string, as nearly all are. Any other gives None."""
    if type(raw) is not dict:
        return None
    who, what = ("role", "content") if "role" in raw else ("from", "value")
    if len(raw) > 2:
        for key, value in raw.items():
            if value is not None and key != who and key != what:
                return None
    speaker, content = raw.get(who), raw.get(what)
    if type(speaker) is not str or type(content) is not str or speaker not in ROLES:
        return None
    if content and content[0] == "[" and spells_parts(content):  # it needs a note
        return None
    return {"role": ROLES[speaker], "content": content}


def read_turns(
    raws: list[Any], path: str, account: Account, flags: Sequence[Flag] = ()
) -> list[Turn]:
    """The turns of a list of messages. `flags` are the row's, one for each item of the list."""
    turns: list[Turn] = []
    has_fragments = has_swift_flags = False
    swift_flags = account.flag_keys.intersection(spellings.SWIFT_FLAGS)
    for place, raw in enumerate(raws):
        if (message := plain_message(raw)) is not None:
            turns.append(Turn(message, flags[place] if flags else None))
            continue
        item = _as_item(raw)
        has_swift_flags |= not swift_flags.isdisjoint(item)
        for turn in _read_item(item, path, account):
            if flags:
                turn.train = combined(turn.train, flags[place])
            has_fragments |= turn.fragment
            turns.append(turn)
    if has_swift_flags:
        turns = join_texts(turns)
    return join_fragments(turns, account) if has_fragments else turns


def _as_item(raw: Any) -> Message:
    """A copy of one item of the list, without its nulls."""
    raw = parse_if_json(raw)
    if not isinstance(raw, dict):
        raise malformed(f"A message must be an object, not {fields.describe(raw)}")
    item = {
        str(key): value if type(value) is str else json_copy(value, 1)
        for key, value in raw.items()
        if value is not None
    }
    if "role" not in item:
        item = {fields.plain_name(key): value for key, value in item.items()}
    return item


def _read_item(item: Message, path: str, account: Account) -> list[Turn]:
    """One item of the list: a message, an exchange, or a part that stands by itself."""
    if (turn := _read_string(item, path, account)) is not None:
        return [turn]
    if key := first_key(item, spellings.ROLE):
        return _read_message(item.pop(key), item, path, account)
    if "parts" in item:  # Vertex may leave the user's role out
        return _read_message("user", item, path, account)
    if str(item.get("type")) in spellings.PART_KINDS and "text" not in item:
        return _read_lone_part(read_part(item, path, account))
    keys = {role: first_key(item, names) for role, names in spellings.EXCHANGE.items()}
    if not (keys["user"] or keys["assistant"]):
        raise _unknown_role(None)
    said = [(role, {"content": item.pop(key)}) for role, key in keys.items() if key]
    said[-1][1].update(item)  # such as a loss flag, which is about the reply
    return [
        turn
        for role, rest in said
        if role != "system" or rest["content"]
        for turn in _read_message(role, rest, path, account)
    ]


def _read_string(item: Message, path: str, account: Account) -> Turn | None:
    """A shortcut for a string with only flags or unknown keys beside it. Others give None."""
    who, what = ("role", "content") if "role" in item else ("from", "value")
    rest = item.copy()
    speaker, content = rest.pop(who, None), rest.pop(what, None)
    if type(speaker) is not str or type(content) is not str or speaker not in ROLES:
        return None
    if not _CONVERTED.isdisjoint(rest) or content[:1] == "[":  # it may spell parts
        return None
    train = _take_message_flags(rest, account)
    if rest:
        account.pass_on_message(path, ROLES[speaker], rest)
    return Turn({"role": ROLES[speaker], "content": content, **rest}, train)


def _read_lone_part(part: Part) -> list[Turn]:
    """An item of OpenAI's Responses that is not a message."""
    if part.kind == PartKind.RESULT:
        return [Turn(part.value, part.train)]
    if not part.value:
        return []
    turn = Turn({"role": "assistant"}, part.train, fragment=True)
    add_parts(turn, [part])
    return [turn]


def _read_message(speaker: Any, rest: Message, path: str, account: Account) -> list[Turn]:
    """The turns of one message. Keys are taken from `rest`, and the template gets what is left."""
    name = _role_name(speaker)
    if name not in _KNOWN_ROLES:
        raise _unknown_role(speaker)
    for key in sorted(_MEDIA.intersection(rest)):
        if rest[key] and not is_blank_cell(rest[key]):
            raise not_text(f"A message has {key!r}")
    if rest.get("type") == "message":
        del rest["type"]
    role = _role_for_template(name, account)
    content, parts = _take_content(name, rest, path, account)
    train = _take_message_flags(rest, account)
    ranges_key = first_key(rest, spellings.FLAGGED_RANGES)
    ranges = rest.pop(ranges_key) if ranges_key else None
    parts += _take_reasoning(rest, path, account) + _take_calls(rest, path, account)
    account.pass_on_message(path, role, rest, used=_repeats_of_reasoning(rest, parts))
    if content is None and not parts and "function_calls" not in rest:
        raise malformed(f"A message from {role} has no 'content' or 'value'")

    message = {"role": role, **({} if content is None else {"content": content})}
    message |= {key: value for key, value in rest.items() if key not in message}
    turns = split_at_results(Turn(message, train), parts, account)
    for turn in turns:
        turn.fragment = spellings.CALL_ROLES.get(name, False)
        if not is_blank(ranges):
            where = f"{path}.{ranges_key}"
            spans, weighted = loss_flags.read_ranges(ranges, len(turn.text), where, account)
            turn.weighted = [*turn.weighted, *weighted]
            turn.untrained = loss_flags.merged([*turn.untrained, *spans])
            turn.train = combined(turn.train, True)
        elif ranges == [] and turn.train is None:  # no range is trained
            turn.train = False
        if turn.untrained == [(0, len(turn.text))] and not has_more_than_text(turn.message):
            turn.train, turn.untrained = False, ()
    return turns


def _role_name(speaker: Any) -> str:
    return fields.plain_name(speaker).replace("-", "_")


def _role_for_template(name: str, account: Account) -> str:
    if name in spellings.OTHER_TOOL_ROLES:
        known = account.template.roles
        return "tool" if "tool" in known and name not in known else name
    return ROLES.get(name, "assistant")


def _take_content(name: str, rest: Message, path: str, account: Account) -> tuple[Any, list[Part]]:
    """A message's content if it is one value, and otherwise its parts."""
    given = {key: rest.pop(key) for key in spellings.CONTENT if key in rest}
    key = first_key(given, spellings.CONTENT)
    content, path_of_content = given.pop(key or "", None), f"{path}.{key}"
    account.ignore_keys(path, given)
    rest |= given
    if name in spellings.CALL_ROLES and not (content is None and "tool_calls" in rest):
        text, calls = split_calls(content)
        parts = [Part(PartKind.CALL, read_call(call, path_of_content, account)) for call in calls]
        if account.template.message_keys & {"reasoning_content", "thinking"}:
            thought, text = split_thought(text)
            parts += [Part(PartKind.REASONING, thought)] if thought else []
        return text or None, parts
    if key == "parts" and isinstance(parsed := parse_if_json(content), dict | list):
        content = [parsed] if isinstance(parsed, dict) else parsed
    is_result = ROLES.get(name, name) in _TOOL_ROLES
    if is_result and content and isinstance(content, list) and not are_parts(content):
        return json.dumps(content, ensure_ascii=False), []
    if content and isinstance(content, list):
        parts = [read_part(raw, f"{path_of_content}[]", account) for raw in content]
        flags = loss_flags.take_flags_of_parts(rest, len(parts), account)
        for part, flag in zip(parts, flags, strict=True):
            part.train = combined(part.train, flag)
        return None, parts
    if not isinstance(content, str | list | None) and not is_result:
        raise malformed(f"A message's content must be text, not {fields.describe(content)}")
    if isinstance(content, str) and not is_result and spells_parts(content):
        account.note("parts_as_text")
    return content, []


def _take_message_flags(rest: Message, account: Account) -> Flag:
    """What a message's flags say. They are removed, except those that the template reads too."""
    if account.flag_keys.isdisjoint(rest):
        return None
    if not account.template_flags:
        return take_flags(rest, account)
    kept = {key: rest[key] for key in account.template_flags if key in rest}
    train = take_flags(rest, account)
    rest |= kept
    return train


def _take_reasoning(rest: Message, path: str, account: Account) -> list[Part]:
    key = first_key(rest, spellings.REASONING)
    if key is None:
        return []
    if isinstance(rest[key], list):  # axolotl's parts
        part = joined(rest.pop(key), f"{path}.{key}[]", account)
        return [Part(PartKind.REASONING, part.value, part.train)]
    if not isinstance(rest[key], str):  # such as a setting, which is passed on like any other key
        return []
    return [Part(PartKind.REASONING, rest[key])]


def _repeats_of_reasoning(rest: Message, parts: list[Part]) -> list[str]:
    """The keys that hold the message's reasoning, which is accounted for when it is rendered."""
    thoughts = [part.value for part in parts if part.kind == PartKind.REASONING]
    return [key for key in spellings.REASONING if rest.get(key) in thoughts] if thoughts else []


def _take_calls(rest: Message, path: str, account: Account) -> list[Part]:
    """The calls in `tool_calls`, or else in OpenAI's older `function_call`."""
    given = {key: rest.pop(key) for key in _CALLS if key in rest}
    key = next((key for key, value in given.items() if not _is_no_call(value)), None)
    if key is None:
        return []
    value = given.pop(key)
    account.ignore_keys(path, given)
    value = json_copy(parse_if_json(value)) if isinstance(value, str) else value
    one = isinstance(value, dict)
    parts = []
    for raw in [value] if one else as_list(key, value or []):
        raw = json_copy(parse_if_json(raw)) if isinstance(raw, str) else raw
        train = take_flags(raw, account) if isinstance(raw, dict) else None
        call = read_call(raw, f"{path}.{key}" if one else f"{path}.{key}[]", account)
        parts.append(Part(PartKind.CALL, call, train))
    return parts


def _is_no_call(value: Any) -> bool:
    """Whether a value is what a table has in place of a call, such as an object of nulls."""
    return all(map(is_blank, value.values())) if isinstance(value, dict) else is_blank_cell(value)


def _unknown_role(speaker: Any) -> RowError:
    return RowError(
        "unknown_role",
        f"A message's 'role' or 'from' is {fields.describe(speaker)}. "
        "Use system, user, assistant or tool.",
    )
