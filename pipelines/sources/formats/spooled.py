"""The chunk files of a spool: batches of rows in MessagePack, each after its length.

Unlike JSON it keeps NaN, bytes, arrays and lone surrogates as they are, and unlike pickle it can
build nothing but data.
"""

import struct
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any

import msgspec
import numpy as np

from thdpack.packing.errors import ThdpackError
from thdpack.pipelines.remarks import Remarks
from thdpack.pipelines.rows import Opaque, Part, Row, RowBatch, RowError
from thdpack.pipelines.sources.formats import FileFormat
from thdpack.pipelines.sources.streams import open_input

_ARRAY, _INTEGER, _OPAQUE, _DECIMAL = range(4)
_FRAME = struct.Struct("<QQ")  # the batch's length, and its hash


def encode(batch: RowBatch) -> bytes:
    """Serialize a batch as one frame of a chunk file."""
    import xxhash

    about = [batch.unit, batch.lines, msgspec.to_builtins(batch.remarks)]
    try:
        data = _pack([*about, [_flat(row) for row in batch.rows]])
    except ValueError:
        data = _pack([*about, [_flat(_packable(row)) for row in batch.rows]])
    return _FRAME.pack(len(data), xxhash.xxh3_64_intdigest(data)) + data


def _flat(row: Row | RowError) -> object:
    return [row.reason, row.message] if isinstance(row, RowError) else row


def _packable(row: Row | RowError) -> Row | RowError:
    try:
        _pack([[_flat(row)]])
    except ValueError:
        return RowError("too_deep", "the row is nested too deeply, or holds itself. Flatten it.")
    return row


def _pack(value: object) -> bytes:
    import msgpack

    data: bytes = msgpack.packb(value, default=_to_extension, unicode_errors="surrogatepass")
    return data


def _to_extension(value: Any) -> object:
    from msgpack import ExtType

    if isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "biuf":
        return ExtType(_ARRAY, value.dtype.str.encode().ljust(8) + value.tobytes())
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufOUS":
        return value.tolist()
    if isinstance(value, int):
        return ExtType(_INTEGER, hex(value).encode())
    if isinstance(value, Decimal):
        return ExtType(_DECIMAL, str(value).encode())
    name = value.type_name if isinstance(value, Opaque) else type(value).__name__
    return ExtType(_OPAQUE, name.encode())


def _from_extension(code: int, data: bytes) -> object:
    if code == _ARRAY:
        return np.frombuffer(data, data[:8].decode().rstrip(), offset=8)
    if code == _DECIMAL:
        return Decimal(data.decode())
    return int(data, 16) if code == _INTEGER else Opaque(data.decode())


def _read(part: Part, fields: Sequence[str] | None) -> Iterator[RowBatch]:
    import msgpack

    for data in _frames(part):
        unit, lines, remarks, rows = msgpack.unpackb(
            data,
            ext_hook=_from_extension,
            unicode_errors="surrogatepass",
            object_pairs_hook=_mapping,
            strict_map_key=False,
        )
        rows = [RowError(*row) if isinstance(row, list) else row for row in rows]
        remarks = msgspec.convert(remarks, Remarks)
        yield RowBatch(rows=rows, lines=lines, lines_read=0, unit=unit, remarks=remarks)


def _mapping(pairs: Any) -> dict[Any, Any]:
    # A tuple that was a key comes back as a list.
    return {str(key) if isinstance(key, list | dict) else key: value for key, value in pairs}


def _frames(part: Part) -> Iterator[bytes]:
    import xxhash

    left = part.file.size
    with open_input(part.file.location, left) as stream:
        while left:
            length, digest = _FRAME.unpack(stream.read(_FRAME.size).ljust(_FRAME.size, b"\xff"))
            left -= _FRAME.size + length
            if left < 0 or xxhash.xxh3_64_intdigest(data := stream.read(length)) != digest:
                raise ThdpackError(
                    f"The scratch file {part.file.location} is damaged. Run the same command again."
                )
            yield data


FORMAT = FileFormat(suffixes=(), read=_read)
