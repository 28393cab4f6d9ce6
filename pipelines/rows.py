"""What sources hand to the build: files, their parts, and batches of rows."""

from dataclasses import dataclass
from typing import Any

from thdpack.packing.errors import ThdpackError
from thdpack.packing.storage import Location

Row = dict[str, Any]


class RowError(ThdpackError):
    """One row is unusable. `reason` is its key in the ledger; the message gives the remedy."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(reason, message)
        self.reason = reason
        self.message = message

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True, kw_only=True, slots=True)
class InputFile:
    """A file to read. `stamp` changes whenever its content may have."""

    location: Location
    format: str
    size: int
    stamp: str


@dataclass(frozen=True, kw_only=True, slots=True)
class Part:
    """A stretch of a file that can be read by itself.

    `start` and `stop` count in the format's own unit (bytes, row groups, documents), and a `stop`
    of None is the file's end. `size` estimates the stretch's bytes once decompressed.
    """

    file: InputFile
    size: int
    start: int = 0
    stop: int | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class RowBatch:
    """About a megabyte of rows, each a record or the reason why it could not be read.

    `lines` gives each row's line, from 1 at the part's start; `lines_read` is how many lines the
    batch consumed, blank ones included. Where `unit` is "row" the format has no lines and both
    count rows. Token columns of binary formats arrive as numpy arrays.
    """

    rows: list[Row | RowError]
    lines: list[int]
    lines_read: int
    unit: str = "line"
