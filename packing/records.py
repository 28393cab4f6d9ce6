"""Dataclasses from JSON values, with every type checked. Nothing is unpickled or executed."""

import dataclasses
import functools
import types
import typing
from typing import Any, TypeVar

T = TypeVar("T")

_hints = functools.cache(typing.get_type_hints)


def from_json(kind: type[T], value: object) -> T:
    """The inverse of `dataclasses.asdict`. Unknown keys are ignored; a fault is a ValueError."""
    return typing.cast(T, _convert(kind, value, "its top level"))


def _convert(kind: Any, value: Any, where: str) -> Any:
    if type(value) is kind or kind is Any or (kind is float and type(value) is int):
        return value
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:  # always `X | None`
        return None if value is None else _convert(arguments[0], value, where)
    if origin is list and isinstance(value, list):
        return [_convert(arguments[0], item, where) for item in value]
    if origin is dict and isinstance(value, dict):
        return {key: _convert(arguments[1], item, key) for key, item in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        hints = _hints(kind)
        given = {key: _convert(hints[key], value[key], key) for key in hints if key in value}
        try:
            return kind(**given)
        except TypeError:
            raise ValueError(f"{where} lacks {', '.join(hints.keys() - given)}") from None
    raise ValueError(f"{where} cannot be {str(value)[:40]!r}")
