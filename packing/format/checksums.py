"""Checksums: each file of a build is hashed as it is written, and checked when it is read."""

import contextlib
import re
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import IO, Any

import pyarrow as pa
import xxhash

from thdpack.packing.errors import ThdpackError
from thdpack.packing.storage import Location

_SAFE_NAME = re.compile(r"(shards/)?[A-Za-z0-9][A-Za-z0-9._-]*")
_REMEDY = "Copy the dataset again, or rebuild it."
_BYTES_AT_A_TIME = {True: 1 << 18, False: 1 << 25}  # by `is_local`: a core's cache, or a request


@dataclass(frozen=True, kw_only=True)
class StoredFile:
    """A file of a dataset, as the manifest lists it."""

    file: str  # relative to the dataset's folder
    bytes: int
    checksum: str  # XXH3, 128 bits

    def __post_init__(self) -> None:
        if not _SAFE_NAME.fullmatch(self.file):
            raise ValueError(f"{self.file!r} is outside the dataset's folder or is no plain name")


@dataclass(frozen=True)
class WrittenFile:
    """A file as it was when it was written."""

    location: Location
    size: int
    checksum: str
    version: str | None = None  # what an object store then called it

    def is_intact(self) -> bool:
        """Whether it is there and has the same bytes. It is read a little at a time."""
        digest, step = xxhash.xxh3_128(), _BYTES_AT_A_TIME[self.location.is_local]
        try:
            if self.location.size() != self.size:
                return False
            for start in range(0, self.size, step):
                digest.update(self.location.read(start, min(start + step, self.size)))
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return False
        return digest.hexdigest() == self.checksum

    def is_unchanged(self) -> bool:
        """As `is_intact`, but an object that its store has not replaced is not downloaded."""
        with contextlib.suppress(FileNotFoundError):
            if self.version and self.location.version() == self.version:
                return True
        return self.is_intact()


class ChecksumWriter:
    """A writer that passes bytes on to a file, and keeps their size and checksum."""

    closed = False

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._hash, self.size = file, xxhash.xxh3_128(), 0

    @property
    def checksum(self) -> str:
        return self._hash.hexdigest()

    def write(self, data: Any) -> int:
        self._hash.update(data)
        self.size += (written := self._file.write(data))
        return written

    def stored_as(self, stem: str, suffix: str) -> StoredFile:
        """Describe the file, under a name that includes its checksum.

        So a new build never replaces a file that a reader of the old one has open.
        """
        name = f"{stem}-{self.checksum[:12]}{suffix}"
        return StoredFile(file=name, bytes=self.size, checksum=self.checksum)


_written: ContextVar[list[WrittenFile] | None] = ContextVar("written", default=None)


@contextlib.contextmanager
def checksummed(location: Location, *, durable: bool = True) -> Iterator[ChecksumWriter]:
    """Write a file whole or not at all, through a `ChecksumWriter`."""
    with location.writing(durable=durable) as file:
        yield (writer := ChecksumWriter(file))
    if (written := _written.get()) is not None:
        version = None if location.is_local else location.version()
        written.append(WrittenFile(location, writer.size, writer.checksum, version))


@contextlib.contextmanager
def recording_writes() -> Iterator[list[WrittenFile]]:
    """List the files that this thread writes with `checksummed`, outside any inner recording."""
    token = _written.set(written := list[WrittenFile]())
    try:
        yield written
    finally:
        _written.reset(token)


def read_checked(location: Location, stored: StoredFile) -> memoryview | bytes:
    """Map a local file or download a remote one, and check its size and checksum."""
    try:
        if (size := location.size()) != stored.bytes:
            fault = "is truncated" if size < stored.bytes else "is too long"
            raise ThdpackError(f"{location} {fault}: {size} bytes, not {stored.bytes}. {_REMEDY}")
        data: memoryview | bytes
        if not size:  # pipes and devices have size 0 too, and reading one might never end
            data = b""
        elif location.is_local:
            with pa.memory_map(location.path) as file:  # unlike `mmap`, it keeps no descriptor
                data = memoryview(file.read_buffer()).cast("B").toreadonly()
        else:
            data = location.read()
    except FileNotFoundError:
        raise ThdpackError(f"{location} is missing. {_REMEDY}") from None
    if xxhash.xxh3_128_hexdigest(data) != stored.checksum:  # type: ignore[arg-type, unused-ignore]
        raise ThdpackError(f"{location} is damaged: its checksum is not the manifest's. {_REMEDY}")
    return data
