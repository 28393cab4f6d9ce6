"""A row's fields, found whatever their case or blanks, and checked."""

import reprlib
from collections.abc import Iterable
from typing import Any

from thdpack.pipelines.rows import Row, RowError

MEDIA = ("image", "images", "audio", "audios", "video", "videos")


def plain_name(name: object) -> str:
    return str(name).strip().casefold().replace(" ", "_")


def listing(names: Iterable[object]) -> str:
    shown = [reprlib.repr(name) for name in names]
    return ", ".join(shown[:30] + ["..."] * (len(shown) > 30)) or "none"


def describe(value: object) -> str:
    return "null" if value is None else f"{type(value).__name__} {reprlib.repr(value)}"


def optional(row: Row, name: str) -> Any:
    """The field's value, or None."""
    if name in row:
        return row[name]
    wanted = plain_name(name)
    return next((value for key, value in row.items() if plain_name(key) == wanted), None)


def required(row: Row, name: str) -> Any:
    value = optional(row, name)
    if value is not None:
        return value
    if plain_name(name) in map(plain_name, row):
        raise RowError("null_field", f"The field {name!r} is null. Fill it or remove the row.")
    raise RowError(
        "missing_field",
        f"The row has no field {name!r}; it has {listing(row)}. Add the field or remove the row.",
    )


def string(row: Row, name: str) -> str:
    value = required(row, name)
    if not isinstance(value, str):
        raise RowError(
            "wrong_type",
            f"The field {name!r} must be a string, but is {describe(value)}. "
            "Correct the row or name another field.",
        )
    return value


def utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise RowError(
            "lone_surrogate",
            f"The text has a lone surrogate, U+{ord(text[error.start]):04X}, after "
            f"{text[max(0, error.start - 20) : error.start]!r}. It is half a character: remove it.",
        ) from None
