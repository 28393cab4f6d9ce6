"""The parts of a message's content: text, reasoning, tool calls and their results."""

import json
import re
from dataclasses import dataclass
from typing import Any

from thdpack.pipelines.documents import fields
from thdpack.pipelines.documents.messages import spellings
from thdpack.pipelines.documents.messages.account import Account
from thdpack.pipelines.documents.messages.loss_flags import Flag, combined, take_flags, weight_of
from thdpack.pipelines.documents.messages.spellings import PartKind
from thdpack.pipelines.documents.messages.tools import read_call
from thdpack.pipelines.documents.messages.values import (
    Message,
    first_key,
    json_copy,
    malformed,
    not_text,
    parse_if_json,
    parse_if_printed,
    without_nulls,
)
from thdpack.pipelines.rows import RowError

_MEDIA = re.compile(r"(input_)?(image|audio|video|document|file|inline)(_url|_?[dD]ata)?")
_LIST_WITH_TYPE = re.compile(r"""\[\s*\{.*?["']type["']""", re.DOTALL)


@dataclass(slots=True)
class Part:
    """One part. Its value is a string, a tool call, or for a result the tool's message."""

    kind: PartKind
    value: Any
    train: Flag = None


def read_part(raw: Any, path: str, account: Account) -> Part:
    if isinstance(raw, str):
        return Part(PartKind.TEXT, raw)
    if not isinstance(raw, dict):
        raise _without_text(raw)
    rest = without_nulls(raw)
    train = take_flags(rest, account)
    name = str(rest.pop("type", None) or _name_of_untyped(rest))
    kind = spellings.PART_KINDS.get(name)
    if kind is None:
        problem = f"A message has a part of type {fields.listing([name])}"
        if _MEDIA.fullmatch(name):
            raise not_text(problem)
        remedy = "Write it as text, reasoning, a tool call or a tool's result, or remove it."
        raise RowError("not_text", f"{problem}, which thdpack does not know. {remedy}")
    if kind == PartKind.UNREADABLE:
        account.ignore_keys(path, rest)
        return Part(kind, None)
    if kind in (PartKind.CALL, PartKind.RESULT):
        read = read_call if kind == PartKind.CALL else _read_result
        key = first_key(rest, (name, "value") if kind == PartKind.CALL else (name,))
        if key is None:
            return Part(kind, read(rest, path, account), train)
        value = read(json_copy(parse_if_json(rest.pop(key))), f"{path}.{key}", account)
        account.ignore_keys(path, rest)
        return Part(kind, value, train)

    if rest.pop("thought", False):  # Vertex
        kind = PartKind.REASONING
    for wrapper in ("reasoningContent", "reasoningText"):  # Bedrock
        if isinstance(rest.get(wrapper), dict):
            rest |= without_nulls(rest.pop(wrapper))
    key = first_key(rest, spellings.PART_TEXT)
    text = rest.pop(key) if key else None
    account.ignore_keys(path, rest)
    if kind == PartKind.REASONING and not isinstance(text, str):  # it may be wholly encrypted
        inner = joined(text or [], f"{path}.{key}[]", account, "\n\n" if key == "summary" else "")
        text, train = inner.value, combined(train, inner.train)
    if not isinstance(text, str):
        raise _without_text(raw)
    return Part(kind, text, train)


def are_parts(values: list[Any]) -> bool:
    """Whether a tool's result is a list of parts, as opposed to data that the tool returned."""
    return all(isinstance(value, str) or _looks_like_part(value) for value in values)


def spells_parts(text: str) -> bool:
    """Whether a text is a list of typed parts, written as JSON or as Python prints it."""
    parts = parse_if_printed(text) if _LIST_WITH_TYPE.match(text) else None
    return isinstance(parts, list) and all(
        isinstance(part, dict) and "type" in part and _looks_like_part(part) for part in parts
    )


def _looks_like_part(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    keys = list(without_nulls(value))
    name = str(value["type"]) if "type" in keys else "".join(keys[:1])
    is_media = _MEDIA.fullmatch(name) is not None and ("type" in keys or len(keys) == 1)
    return is_media or name in spellings.PART_KINDS


def joined(raws: Any, path: str, account: Account, separator: str = "") -> Part:
    """A list of parts that hold only text, as one part."""
    if not isinstance(raws, list):
        raise _without_text(raws)
    parts = [read_part(raw, path, account) for raw in raws]
    if not all(isinstance(part.value, str) for part in parts):
        raise _without_text(raws)
    text = separator.join(part.value for part in parts)
    return Part(PartKind.TEXT, text, common_flag(parts, account))


def common_flag(parts: list[Part], account: Account) -> Flag:
    """The flag of parts that can only be trained together. Weights that differ are lost."""
    flags = [part.train for part in parts]
    if False in flags or len(set(map(weight_of, flags))) == 1:
        return False if False in flags else next(filter(None, flags), None)
    if flags:
        account.note("weight_not_applied")
    return bool(flags) or None


def _name_of_untyped(part: dict[str, Any]) -> str:
    """The kind of a part with no `type`, which is one of its keys, as in Vertex's parts."""
    named = {key: value for key, value in part.items() if key in spellings.PART_KINDS}
    known = first_key(named, named)  # a table may fill the others with empty values
    return known or ("text" if first_key(part, spellings.PART_TEXT) else next(iter(part), "text"))


def _read_result(raw: Any, path: str, account: Account) -> Message:
    """A tool's result as a message. A result that is not text is written as JSON."""
    if not isinstance(raw, dict):
        raise malformed(f"A tool's result must be an object, not {fields.describe(raw)}")
    rest = without_nulls(raw)
    message: Message = {"role": "tool"}
    for name, keys in (("tool_call_id", spellings.RESULT_ID), ("name", ("name",))):
        if key := first_key(rest, keys):
            message[name] = rest.pop(key)
            if name not in account.template.message_keys:
                account.ignore(f"{path}.{key}")
    key = first_key(rest, spellings.RESULT)
    content = rest.pop(key) if key else ""
    account.ignore_keys(path, rest)
    if isinstance(content, list) and "toolUseId" in raw:
        content = list(map(_json_part_as_text, content))
    if isinstance(content, list) and all(map(_looks_like_part, content)):
        content = joined(content, f"{path}.{key}[]", account).value
    elif not isinstance(content, str):
        content = json.dumps(content, ensure_ascii=False)
    return message | {"content": content}


def _json_part_as_text(part: Any) -> Any:
    """Bedrock's `{"json": ...}` as a text part. Any other part stays as it is."""
    if isinstance(part, dict) and list(without_nulls(part)) == ["json"]:
        return {"text": json.dumps(part["json"], ensure_ascii=False)}
    return part


def _without_text(raw: Any) -> Exception:
    return malformed(f"A part of a message must have text, but is {fields.describe(raw)}")
