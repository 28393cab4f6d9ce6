"""Open an input for reading. Nothing is mapped, and a remote file is fetched by ranges."""

import io
from typing import IO, Any

from thdpack.packing.errors import ThdpackError
from thdpack.packing.storage import Location
from thdpack.pipelines.sources.limits import MIB


def open_input(location: Location, size: int, *, request_bytes: int = 4 * MIB) -> IO[bytes]:
    """Open a file of `size` bytes. A remote one is fetched at least `request_bytes` at a time."""
    if location.is_local:
        return location.open()
    return io.BufferedReader(_Ranges(location, size), request_bytes)


class _Ranges(io.RawIOBase):
    """fsspec's own files read 50 MB ahead, and raise errors that may hold credentials."""

    def __init__(self, location: Location, size: int) -> None:
        self._location = location
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = min(len(buffer), self._size - self._position)
        if count <= 0:
            return 0
        data = self._location.read(self._position, self._position + count)
        if len(data) > count:
            raise ThdpackError(
                f"The server of {self._location} does not send ranges of a file. "
                "Download the file, and build from the copy."
            )
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
