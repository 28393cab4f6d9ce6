"""An open Arrow file, of the file format or the stream format, as a list of record batches."""

from collections.abc import Iterator, Mapping
from typing import IO, Any

import pyarrow as pa

from thdpack.packing.errors import ThdpackError
from thdpack.pipelines.rows import InputFile, Row, RowError
from thdpack.pipelines.sources import arrow_messages, arrow_slices, limits
from thdpack.pipelines.sources.arrow_messages import Message
from thdpack.pipelines.sources.arrow_rows import rows_in


class ArrowFile:
    """Batches are addressed by the byte at which their message starts."""

    def __init__(self, stream: IO[bytes], file: InputFile) -> None:
        self._stream = stream
        self._file = file
        magic = arrow_messages.FILE_MAGIC
        self._is_stream = arrow_messages.read_exactly(stream, 0, len(magic)) != magic
        if self._is_stream:
            arrow_messages.message_at(stream, 0, file.size)  # bounds the size of the schema
        stream.seek(0)
        options = pa.ipc.IpcReadOptions(use_threads=False)
        opener = pa.ipc.open_stream if self._is_stream else pa.ipc.open_file
        self._reader = opener(stream, options=options)
        self.schema = self._reader.schema
        self._dictionaries, offsets = (
            ([], []) if self._is_stream else arrow_messages.footer_offsets(stream)
        )
        self._numbers = {offset: number for number, offset in enumerate(offsets)}
        # A stream's dictionaries lie between its batches, and each serves those that follow.
        self.is_sequential = self._is_stream and any(map(_has_dictionary, self.schema.types))
        self._next_message = 0

    def batches(self, start: int = 0, stop: int | None = None) -> Iterator[Message]:
        """The messages of the record batches that start in this range of bytes."""
        stop = self._file.size if stop is None else stop
        if self._is_stream:
            messages = arrow_messages.stream_messages(self._stream, start, self._file.size)
        else:
            offsets = self._dictionaries + [at for at in self._numbers if start <= at < stop]
            messages = map(self._listed_message, offsets)
        for message in messages:
            if self._is_stream and message.start >= stop:
                return
            if message.is_batch:
                yield message
            elif message.start == 0:
                self._next_message = message.stop
            else:
                self._check_size(message)

    def rows(self, message: Message, columns: Mapping[str, int]) -> Iterator[list[Row | RowError]]:
        """The rows of one record batch."""
        if not self._is_giant(message):
            self._check_size(message)
            yield from rows_in(self._load(message), columns)
            return
        in_order = {key: at for at, key in enumerate(columns)}
        for batch in arrow_slices.slices(self._stream, message, self.schema, [*columns.values()]):
            if batch is None:
                yield [limits.row_too_large()]
            else:
                yield from rows_in(batch, in_order)

    def _is_giant(self, message: Message) -> bool:
        return (
            message.stop - message.start > limits.ARROW_SLICED_BYTES
            and not message.compressed
            and all(map(arrow_slices.can_slice, self.schema.types))
        )

    def _load(self, message: Message) -> Any:
        if not self._is_stream:
            return self._reader.get_batch(self._numbers[message.start])
        self._stream.seek(self._next_message if self.is_sequential else message.start)
        self._next_message = message.stop
        return self._reader.read_next_batch()

    def _listed_message(self, offset: int) -> Message:
        message = arrow_messages.message_at(self._stream, offset, self._file.size)
        if message is None or message.is_batch != (offset in self._numbers):
            raise ValueError("the footer does not match the messages")
        return message

    def _check_size(self, message: Message) -> None:
        size = arrow_messages.decoded_bytes(self._stream, message)
        if not 0 <= message.rows <= 8 * size + limits.BATCH_ROWS:
            raise ValueError("a record batch claims more rows than it can hold")
        if size > limits.ARROW_BATCH_BYTES:
            raise ThdpackError(
                f"{self._file.location} has a record batch of {size >> 20:,} MiB, and the limit is "
                f"{limits.ARROW_BATCH_BYTES >> 20} MiB for one that is compressed or has "
                "dictionary or view columns. Write it in smaller batches, as with "
                "write_table(table, max_chunksize=1000), or as Parquet."
            )


def _has_dictionary(kind: Any) -> bool:
    kind = getattr(kind, "storage_type", kind)
    children = (kind.field(at).type for at in range(kind.num_fields))
    return pa.types.is_dictionary(kind) or any(map(_has_dictionary, children))
