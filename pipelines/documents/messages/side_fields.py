"""Side fields: what a row holds beside its conversation or its pair.

A field is used by taking it. Whatever has not been taken at the end is named as ignored. A field
whose name has other uses, such as `label`, is taken only if its value fits.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from thdpack.pipelines.documents import fields
from thdpack.pipelines.documents.fields import DetectedFormat
from thdpack.pipelines.documents.messages import preference, spellings
from thdpack.pipelines.documents.messages.account import Account
from thdpack.pipelines.documents.messages.lists import is_message, read_turns
from thdpack.pipelines.documents.messages.loss_flags import as_number, is_boolean
from thdpack.pipelines.documents.messages.parts import joined
from thdpack.pipelines.documents.messages.tools import read_tools
from thdpack.pipelines.documents.messages.turns import Turn
from thdpack.pipelines.documents.messages.values import (
    as_list,
    first_key,
    is_blank,
    is_blank_cell,
    is_list,
    json_copy,
    malformed,
    parse_if_json,
    parse_if_printed,
)
from thdpack.pipelines.options import RowFormat
from thdpack.pipelines.rows import Row, RowError

_SIDES = (*spellings.CHOSEN, *spellings.REJECTED)
_NEVER_TEXT = frozenset(spellings.BESIDE_ANY_CONVERSATION).difference(spellings.SYSTEM, _SIDES)


class SideFields:
    """The filled optional fields of one row. Media and unasked preference data are an error."""

    __slots__ = ("_listed", "_unused", "account", "row_format")

    def __init__(self, row: Row, row_format: DetectedFormat, account: Account) -> None:
        self.row_format, self.account = row_format, account
        self._listed = _optional_names(row_format.fields, row_format.needed)
        self._unused: dict[str, tuple[str, Any]] = {}  # by plain name: the path and the value
        for name in _side_keys(tuple(row), self._listed):
            self._add(name, name, row[name])
        if self._unused and not row_format.fields_named:
            side = self.take(_SIDES, preference.is_side)
            if side:
                raise preference.refusal(row, side[0], row_format)

    def __bool__(self) -> bool:
        return bool(self._unused)

    def _add(self, name: str, path: str, value: Any) -> bool:
        """Keep a field for use. Returns False if the row format has no such optional field."""
        plain = fields.plain_name(name)
        if plain not in self._listed:
            return False
        if is_blank_cell(value) if plain in _NEVER_TEXT else is_blank(value):
            return True
        if plain in spellings.MEDIA:
            raise RowError(
                "not_text",
                f"The row has the field {plain!r}. Only text can be packed: remove images, audio "
                f"and video, or to pack the text alone give --ignore-fields {plain}.",
            )
        if plain in self._unused:
            self.account.ignore(path)
        self._unused.setdefault(plain, (path, value))
        return True

    def take(
        self, names: tuple[str, ...], fits: Callable[[Any], bool] | None = None
    ) -> tuple[str, Any] | None:
        """The path and the value of the first of these fields that is there and fits."""
        if self._unused:
            for name in names:
                if name in self._unused and (fits is None or fits(self._unused[name][1])):
                    return self._unused.pop(name)
        return None

    def ignore_the_rest(self) -> None:
        for path, _ in self._unused.values():
            self.account.ignore(path)

    def unwrap(self, name: str, value: Any) -> tuple[str, Any]:
        """The path and the value of the messages in a field that may hold a whole request.

        A request is an object such as `{"messages": ..., "tools": ...}`. Its other keys become side
        fields.
        """
        key = first_key(value, ("messages", "contents")) if isinstance(value, dict) else None
        if key is None:
            return name, value
        for other, item in value.items():
            if other != key and not self._add(other, f"{name}.{other}", item):
                self.account.ignore_keys(name, {other: item})
        return f"{name}.{key}", value[key]

    def system(self) -> list[Turn]:
        """The system prompt as a turn, if there is one."""
        named = self.row_format.system_field
        if named is None:
            found = self.take((*spellings.SYSTEM, *spellings.SYSTEM_BESIDE_INPUT), _can_be_text)
        elif not (found := self.take((fields.plain_name(named),))):
            self.account.note("no_system_field")
        if not found:
            return []
        path, value = found
        if isinstance(value, str) and not _is_json_parts(value):
            return [Turn({"role": "system", "content": str(value)})]
        value = parse_if_json(value)
        if is_list(value):  # Anthropic's blocks
            value = joined(json_copy(value), f"{path}[]", self.account).value
        message = value if isinstance(value, dict) else {"content": value}
        return read_turns([message | {"role": "system"}], path, self.account)

    def history(self) -> list[Turn]:
        """The earlier turns, which are `[question, answer]` pairs or messages."""
        is_alpaca = self.row_format.shape == RowFormat.ALPACA
        found = self.take(spellings.HISTORY, None if is_alpaca else _is_history)
        if not found:
            return []
        path, value = found
        raws = []
        for item in as_list(path, parse_if_printed(value)):
            if isinstance(item, dict):
                raws.append(item)
            elif is_list(item) and len(item) == 2:
                raws.append({"user": item[0], "assistant": item[1]})
            else:
                raise malformed(
                    f"history must hold [instruction, response], not {fields.describe(item)}"
                )
        return read_turns(raws, f"{path}[]", self.account)

    def template_variables(self) -> dict[str, Any]:
        """The template's inputs other than the messages: its settings, tools and documents."""
        variables: dict[str, Any] = {}
        if not self._unused:
            return variables
        reads = self.account.template.has
        if found := self.take(spellings.TEMPLATE_SETTINGS):
            settings = json_copy(parse_if_json(found[1]))
            if not isinstance(settings, dict):
                raise malformed(f"{found[0]} must be an object, not {fields.describe(settings)}")
            variables = {name: value for name, value in settings.items() if value is not None}
            self.account.pass_on(found[0], variables, used=("tools",))
        is_open = reads("enable_thinking") and "enable_thinking" not in variables
        if is_open and (found := self.take(spellings.ENABLE_THINKING, is_boolean)):
            variables["enable_thinking"] = bool(as_number(found[1]))
        is_open = reads("reasoning_effort") and "reasoning_effort" not in variables
        if is_open and (found := self.take(spellings.REASONING_EFFORT, _is_word)):
            variables["reasoning_effort"] = str(found[1])
        if tools := self._tools():
            variables["tools"] = tools
        if (found := self.take(spellings.DOCUMENTS)) and (documents := as_list(*found)):
            variables["documents"] = json_copy(documents)
            if not reads("documents"):
                self.account.ignore(found[0])
        return variables

    def _tools(self) -> list[Any]:
        for names, fits in ((spellings.TOOLS, None), (spellings.OTHER_TOOLS, _is_tools)):
            if (found := self.take(names, fits)) and (tools := read_tools(*found, self.account)):
                return tools
        if not (found := self.take(spellings.TOOL_CONFIG, _has_tools)):
            return []
        path, config = found[0], parse_if_json(found[1])
        self.account.ignore_keys(path, config, used=("tools",))
        return read_tools(f"{path}.tools", config["tools"], self.account)


def has_side_fields(row: Row, row_format: DetectedFormat) -> bool:
    keys = _side_keys(tuple(row), _optional_names(row_format.fields, row_format.needed))
    return bool(keys) and not all(is_blank(row[key]) for key in keys)


@lru_cache(maxsize=64)
def _optional_names(names: tuple[str, ...], needed: int) -> frozenset[str]:
    return frozenset(map(fields.plain_name, names[needed:]))


@lru_cache(maxsize=64)
def _side_keys(keys: tuple[str, ...], optional: frozenset[str]) -> tuple[str, ...]:
    """Those of a row's keys that are optional fields. Most rows of a file have the same keys."""
    return tuple(key for key in keys if fields.plain_name(key) in optional)


def _is_word(value: Any) -> bool:
    return isinstance(value, str) and value.isalpha()


def _can_be_text(value: Any) -> bool:
    return isinstance(value, str | dict) or is_list(value)


def _is_json_parts(text: str) -> bool:
    """Whether a text is the JSON of a system prompt's parts, as a CSV file holds them."""
    value = parse_if_json(text) if text[0] in "[{" else None
    if isinstance(value, dict):
        return "parts" in value and value.keys() <= {"role", "parts"}
    parts = value if isinstance(value, list) else []
    return bool(parts) and all(
        isinstance(part, dict) and (part.get("type") == "text" or part.keys() == {"text"})
        for part in parts
    )


def _is_history(value: Any) -> bool:
    items = parse_if_printed(value)
    return is_list(items) and all(map(_is_exchange_or_message, items))


def _is_exchange_or_message(item: Any) -> bool:
    if isinstance(item, dict):
        return is_message(item) or first_key(item, spellings.EXCHANGE["user"]) is not None
    return is_list(item) and len(item) == 2 and all(isinstance(text, str) for text in item)


def _is_tools(value: Any) -> bool:
    value = parse_if_json(value)
    tools = map(parse_if_json, value) if is_list(value) else [value]
    return all(isinstance(tool, dict) and ("name" in tool or "function" in tool) for tool in tools)


def _has_tools(value: Any) -> bool:
    config = parse_if_json(value)
    return isinstance(config, dict) and not is_blank(config.get("tools"))
