"""One source of a build, as a command line, a call or a recipe gives it."""

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from thdpack.packing.errors import ThdpackError
from thdpack.packing.storage import Location
from thdpack.pipelines.config.band import LengthBand
from thdpack.pipelines.options import SourceOptions
from thdpack.pipelines.sources import is_hub_name


@dataclass(frozen=True, kw_only=True)
class SourceConfig:
    """Where a source is, how to read it, and how much of it to take."""

    name: str
    index: int  # its place on the command line or in the recipe, from 0
    path: str | None  # None for rows that come from Python
    rows: Iterable[Any] = ()
    options: SourceOptions
    weight: float | None = None
    repeat: float | None = None
    packed_source: str | None = None  # take only the source of this name from a packed dataset

    def __post_init__(self) -> None:
        if self.weight is not None and self.repeat is not None:
            raise ThdpackError(f"{self.name} has a weight and a repeat. Give one.")
        for key, value in (("weight", self.weight), ("repeat", self.repeat)):
            if value is not None and not (0 < value < math.inf):
                raise ThdpackError(f"{self.name} has a {key} of {value}. Give a number above 0.")

    @property
    def band(self) -> LengthBand:
        return LengthBand(self.options.min_length, self.options.max_length)

    @property
    def is_stream(self) -> bool:
        """Whether its rows can only be read from the start, by one process."""
        return self.path is None or is_hub_name(self.path)


def path_as_text(value: Any) -> Any:
    """A path object or an open dataset becomes its path. Any other value stays as it is."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    location = getattr(value, "location", None)
    return location.url if isinstance(location, Location) else value


def name_of_rows(rows: object, index: int) -> str:
    """What reports call rows from Python that are the source at this index."""
    return f"{type(rows).__name__} {index + 1}"
