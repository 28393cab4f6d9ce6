"""Find the record batches of an Arrow file without reading their bodies.

pyarrow tells a batch's size only by loading it. The sizes are in small FlatBuffers tables, which
Arrow's `Message.fbs` and `File.fbs` define; the numbers below are their fields' positions there.
A damaged table raises ValueError.
"""

import io
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

from thdpack.pipelines.sources.limits import MIB

FILE_MAGIC = b"ARROW1"
CONTINUATION = b"\xff\xff\xff\xff"

_DICTIONARY_BATCH, _RECORD_BATCH = 2, 3
_MOST_METADATA = 64 * MIB


@dataclass(frozen=True, kw_only=True, slots=True)
class Message:
    """One message. Each of `buffers` is a position in the file and a length."""

    start: int
    stop: int
    is_batch: bool = False
    rows: int = 0
    null_counts: tuple[int, ...] = ()
    buffers: tuple[tuple[int, int], ...] = ()
    compressed: bool = False


def read_exactly(stream: IO[bytes], start: int, count: int) -> bytes:
    """A range of the file, all of which must exist."""
    if start < 0 or count < 0:
        raise ValueError("a negative offset")
    stream.seek(start)
    data = stream.read(count)
    if len(data) < count:
        raise ValueError("the file ends too early")
    return data


def message_at(stream: IO[bytes], start: int, file_size: int) -> Message | None:
    """The message that starts here, or None at the end of the stream."""
    if start == file_size:
        return None
    if not 0 <= start < file_size:
        raise ValueError("a message lies outside the file")
    at = start + (4 if read_exactly(stream, start, 4) == CONTINUATION else 0)
    length = int.from_bytes(read_exactly(stream, at, 4), "little")
    if length == 0:
        if file_size - at > 4 + 64:
            raise ValueError("more data follows the end of the stream")
        return None
    table = _root(stream, at + 4, length)
    body, kind = at + 4 + length, table.scalar(1, "B")
    stop = body + table.scalar(3, "q")
    if not body <= stop <= file_size:
        raise ValueError("the file ends in the middle of a record batch")
    if kind not in (_DICTIONARY_BATCH, _RECORD_BATCH):
        return Message(start=start, stop=stop)
    batch = table.child(2) if kind == _RECORD_BATCH else table.child(2).child(1)
    buffers = tuple((body + offset, size) for offset, size in batch.structs(2, "qq"))
    if not all(body <= offset <= offset + size <= stop for offset, size in buffers):
        raise ValueError("a buffer lies outside its record batch")
    return Message(
        start=start,
        stop=stop,
        is_batch=kind == _RECORD_BATCH,
        rows=batch.scalar(0, "q"),
        null_counts=tuple(nulls for _, nulls in batch.structs(1, "qq")),
        buffers=buffers,
        compressed=batch.has(3),
    )


def stream_messages(stream: IO[bytes], start: int, file_size: int) -> Iterator[Message]:
    """The messages of the stream format, from the one at `start`."""
    while message := message_at(stream, start, file_size):
        yield message
        start = message.stop


def footer_offsets(stream: IO[bytes]) -> tuple[list[int], list[int]]:
    """Where the file format's dictionaries start, and where its record batches do."""
    end = stream.seek(0, io.SEEK_END) - 4 - len(FILE_MAGIC)
    length = int.from_bytes(read_exactly(stream, end, 4), "little")
    footer = _root(stream, end - length, length)
    dictionaries, batches = ([block[0] for block in footer.structs(at, "qqq")] for at in (2, 3))
    return dictionaries, batches


def decoded_bytes(stream: IO[bytes], message: Message) -> int:
    """The memory that the message's body takes. A compressed buffer starts with its full size."""
    if not message.compressed:
        return message.stop - message.start
    return sum(
        max(size, int.from_bytes(read_exactly(stream, offset, 8), "little", signed=True))
        for offset, size in message.buffers
        if size >= 8
    )


def _root(stream: IO[bytes], start: int, length: int) -> "_Table":
    if length > _MOST_METADATA:
        raise ValueError("this is not Arrow's metadata")
    data = read_exactly(stream, start, length)
    return _Table(data, _unpack("I", data, 0)[0])


def _unpack(layout: str, data: bytes, at: int) -> tuple[Any, ...]:
    if not 0 <= at <= len(data) - struct.calcsize("<" + layout):
        raise ValueError("an offset leads outside the metadata")
    return struct.unpack_from("<" + layout, data, at)


class _Table:
    def __init__(self, data: bytes, at: int) -> None:
        self._data = data
        self._at = at

    def has(self, field: int) -> bool:
        return self._position(field) != self._at

    def scalar(self, field: int, layout: str) -> int:
        return int(_unpack(layout, self._data, self._position(field))[0]) if self.has(field) else 0

    def child(self, field: int) -> "_Table":
        return _Table(self._data, self._position(field) + self.scalar(field, "I"))

    def structs(self, field: int, layout: str) -> list[tuple[int, ...]]:
        if not self.has(field):
            return []
        at = self.child(field)._at
        count, step = _unpack("I", self._data, at)[0], struct.calcsize("<" + layout)
        return [_unpack(layout, self._data, at + 4 + step * item) for item in range(count)]

    def _position(self, field: int) -> int:
        slots = self._at - _unpack("i", self._data, self._at)[0]
        slot = 4 + 2 * field
        absent = slot >= _unpack("H", self._data, slots)[0]
        return self._at + (0 if absent else int(_unpack("H", self._data, slots + slot)[0]))
