"""Options: dataclass fields that also declare their command-line flags.

An option's name, type, default, limits and help are written once, with `option`. `check_options`
checks the values that a command or a Python call gave, and `flags` adds the flags to a command.
"""

import dataclasses
import functools
import numbers
import typing
from collections.abc import Callable
from enum import StrEnum
from typing import Any, TypeVar

import click

from thdpack.packing.errors import ThdpackError, check_number

Command = TypeVar("Command", bound=Callable[..., Any])


class Choice(StrEnum):
    """A closed set of words. Each member equals its word, and prints and is stored as it."""

    __repr__ = str.__repr__


@dataclasses.dataclass(frozen=True)
class _Flag:
    help: str
    least: int | None
    most: int | None
    names: tuple[str, ...]
    for_click: dict[str, Any]


def option(
    help: str,
    *,
    default: Any = None,
    default_factory: Callable[[], Any] | None = None,
    least: int | None = None,
    most: int | None = None,
    names: tuple[str, ...] = (),
    **for_click: Any,
) -> Any:
    """A field with a flag of the same name, or of these `names`.

    `least` and `most` limit a number. A `default` of `dataclasses.MISSING` makes the flag
    required. Other keywords, such as `metavar`, go to `click.option`.
    """
    flag = _Flag(help, least, most, names, for_click)
    if default_factory is not None:
        return dataclasses.field(default_factory=default_factory, metadata={"flag": flag})
    return dataclasses.field(default=default, metadata={"flag": flag})


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_options(options: Any) -> None:
    """Refuse a value outside its limits or choices.

    Each word becomes its `Choice`, and each of NumPy's numbers a plain one, which JSON can store.
    """
    declaring: type = type(options)
    for field, flag, kind in _declared(declaring):
        value = getattr(options, field.name)
        if value is None and field.default is None:
            continue
        if issubclass(kind, Choice):
            if value not in list(kind):
                words = ", ".join(kind)
                raise ThdpackError(f"{flag_of(field.name)} is {value!r}; use one of {words}.")
            value = kind(value)
        elif kind is bool:
            value = check_switch(flag_of(field.name), value)
        elif kind in (int, float) and type(value) is not bool and isinstance(value, numbers.Real):
            value = int(value) if isinstance(value, numbers.Integral) else float(value)
        if flag.least is not None and kind is float:
            _check_float(flag_of(field.name), value, flag.least, flag.most)
        elif flag.least is not None:
            check_number(flag_of(field.name), value, flag.least, flag.most)
        object.__setattr__(options, field.name, value)


def check_switch(name: str, value: Any) -> bool:
    """A setting as a plain bool. A word counts by its meaning, so "false" is not true."""
    try:
        return bool(click.BOOL(value) if isinstance(value, str) else value)
    except click.BadParameter:
        raise ThdpackError(f"{name} is {value!r}; give True or False.") from None


def flags(*classes: type, leave_out: tuple[str, ...] = ()) -> Callable[[Command], Command]:
    """A decorator that gives a click command a flag for each option of these dataclasses.

    A flag that the user leaves out arrives as None, or as False if it takes no value.
    """

    def add_flags(command: Command) -> Command:
        declared = [each for options in classes for each in _declared(options)]
        for field, flag, kind in reversed(declared):
            if field.name not in leave_out:
                command = _click_option(field, flag, kind)(command)
        return command

    return add_flags


def take_options(options: type, given: dict[str, Any]) -> dict[str, Any]:
    """Move the values of this dataclass's fields out of `given`. None stands for the default."""
    names = [field.name for field in dataclasses.fields(options) if field.name in given]
    values = {name: given.pop(name) for name in names}
    return {name: value for name, value in values.items() if value is not None}


def _check_float(name: str, value: float, least: int, most: int | None) -> None:
    if not (least <= value and (most is None or value <= most)):  # NaN fails this too
        wanted = f"of {least} or more" if most is None else f"from {least} to {most}"
        raise ThdpackError(f"{name} is {value!r}; give a number {wanted}.")


@functools.cache
def _declared(options: type) -> list[tuple[dataclasses.Field[Any], _Flag, type]]:
    """Each option's field, flag and type. The type of `X | None` is X."""
    declared = []
    for field in dataclasses.fields(options):
        if "flag" in field.metadata:
            kind = typing.get_origin(field.type) or field.type
            if type(None) in typing.get_args(field.type):
                kind = typing.get_args(field.type)[0]
            declared.append((field, field.metadata["flag"], typing.cast(type, kind)))
    return declared


def _click_option(field: dataclasses.Field[Any], flag: _Flag, kind: type) -> Any:
    settings: dict[str, Any] = {"help": flag.help}
    if kind is bool:
        settings["is_flag"] = True
        if field.default is None:  # a pair of flags, such as --compile/--no-compile
            settings["default"] = None
    else:
        choices = issubclass(kind, Choice) and click.Choice([word.value for word in kind])
        settings["type"] = choices or (kind if kind in (int, float) else str)
        if field.default is dataclasses.MISSING:
            settings["required"] = field.default_factory is dataclasses.MISSING
        elif field.default not in (None, ()):
            settings["help"] += f" [default: {field.default}]"
    names = flag.names or (flag_of(field.name),)
    return click.option(*names, field.name, **settings | flag.for_click)
