"""The fields of a row: which ones a source's format uses, and how to read their values.

A field's name matches whatever its case or surrounding blanks, and a space matches an underscore.
"""

import reprlib
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from thdpack.packing.errors import ThdpackError
from thdpack.packing.options import Choice
from thdpack.pipelines.options import RowFormat, Targets
from thdpack.pipelines.rows import Row, RowError


class NoFieldsError(ThdpackError):
    """The sampled rows lack the fields of every format. Later rows may still have them."""


class SourceKind(Choice):
    """What a source's documents are made from, as the manifest records it."""

    TEXT = "text"
    TOKENS = "tokens"
    CHAT = "chat"
    PAIRS = "pairs"
    PREFERENCE = "preference"

    @property
    def has_replies(self) -> bool:
        return self in (SourceKind.CHAT, SourceKind.PAIRS, SourceKind.PREFERENCE)


class PreferenceFields(NamedTuple):
    """The fields of a preference row. Without a `prompt`, it is what both sides begin with."""

    prompt: str | None
    chosen: str
    rejected: str


class KeptField(NamedTuple):
    """A field that travels to the batch as `name`. With two `columns`, each side has its own."""

    name: str
    columns: tuple[str, ...]
    per_token: bool


@dataclass(frozen=True, kw_only=True, slots=True)
class DetectedFormat:
    """How a source's rows become documents. This is the result of format detection.

    `shape` is the row format. `fields` starts with the fields that every row needs, and goes on
    with optional ones. `masked` says whether documents may have a loss mask. Rows are rendered by
    `template` if there is one, and `uses_date` says whether it writes today's date. `fields_named`
    says that the user chose the fields, and `system_field` and `loss_field` are those options'
    values. `ignored_keys` are the keys of messages and parts that `--ignore-fields` names.

    With `preference`, a row is two documents, and `shape` is the row format of each.
    """

    kind: SourceKind
    shape: RowFormat
    fields: tuple[str, ...]
    description: str
    masked: bool = False
    targets: Targets = Targets.ASSISTANT
    template: str | None = None
    tool_template: str | None = None
    template_hash: str | None = None
    uses_date: bool = False
    fields_named: bool = False
    system_field: str | None = None
    loss_field: str | None = None
    ignored_keys: tuple[str, ...] = ()
    preference: PreferenceFields | None = None
    kept: tuple[KeptField, ...] = ()

    @property
    def needed(self) -> int:
        """How many of `fields` every row needs."""
        if self.preference:
            return 2 if self.preference.prompt is None else 3
        return 2 if self.shape in (RowFormat.PAIRS, RowFormat.ALPACA) else 1

    @property
    def columns(self) -> tuple[str, ...]:
        """All that is read of a row: `fields`, and those that are kept."""
        read = set(map(plain_name, self.fields))
        kept = dict.fromkeys(column for field in self.kept for column in field.columns)
        return (*self.fields, *(column for column in kept if plain_name(column) not in read))

    @property
    def identity(self) -> dict[str, Any]:
        """For a build's key, which a feature that is not used must leave as it is."""
        own = asdict(self).items()
        return {key: value for key, value in own if value or key not in ("preference", "kept")}


def plain_name(name: object) -> str:
    """A field's name in the form in which names are compared: ` Input IDs` gives `input_ids`."""
    return str(name).strip().casefold().replace(" ", "_")


def listing(names: Iterable[object]) -> str:
    """Up to 30 names, quoted and joined for a message."""
    shown = [reprlib.repr(name) for name in names]
    return ", ".join(shown[:30] + ["..."] * (len(shown) > 30)) or "none"


def describe(value: object) -> str:
    """A value's type and a shortened form of the value, for a message."""
    return "null" if value is None else f"{type(value).__name__} {reprlib.repr(value)}"


def optional(row: Row, name: str) -> Any:
    """The field's value, or None if the row has no such field."""
    if name in row:
        return row[name]
    wanted = plain_name(name)
    return next((value for key, value in row.items() if plain_name(key) == wanted), None)


def required(row: Row, name: str) -> Any:
    """The field's value. A missing or null field is a RowError."""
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
    if isinstance(value, bytes):  # readers decode those that are text
        raise RowError(
            "invalid_encoding",
            f"The field {name!r} holds bytes that are not UTF-8 text, {reprlib.repr(value)}. "
            "Decode them, or name another field.",
        )
    if not isinstance(value, str):
        raise RowError(
            "wrong_type",
            f"The field {name!r} must be a string, but is {describe(value)}. "
            "Correct the row or name another field.",
        )
    return value


def utf8(text: str) -> bytes:
    """The text as UTF-8. A lone surrogate, which no tokenizer takes, is a RowError."""
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise RowError(
            "lone_surrogate",
            f"The text has a lone surrogate, U+{ord(text[error.start]):04X}, after "
            f"{text[max(0, error.start - 20) : error.start]!r}. It is half a character: remove it.",
        ) from None
