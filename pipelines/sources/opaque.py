"""A stand-in for a value that could be neither text nor tokens."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Opaque:
    """Keeps only the name of the value's type, so that it can never pass for text."""

    type_name: str
