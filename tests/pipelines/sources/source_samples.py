"""Documents, ways to save them with the usual libraries, and ways to read them back."""

import bz2
import csv
import gzip
import io
import json
import lzma
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zstandard

from thdpack.pipelines.rows import RowError
from thdpack.pipelines.sources import find_files, lines_before, read_part, split_file

TEXTS = [
    "007",
    "NA",
    'She said "no", twice; then\tleft | for good.',
    "two\nlines\n\nand a gap",
    "naïve 東京 🙂 \u2028 \x85",
    "  padded  ",
    '{"looks": ["like", "JSON"]}\\',
]
ROWS = [{"id": str(number), "text": text} for number, text in enumerate(TEXTS)]
CODECS = {
    "gz": lambda data: gzip.compress(data, mtime=0),
    "zst": zstandard.ZstdCompressor(write_checksum=True).compress,
    "bz2": bz2.compress,
    "xz": lambda data: lzma.compress(data, preset=0),
}


def as_jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def as_csv(rows, header=None, **options):
    out = io.StringIO()
    writer = csv.writer(out, **{"lineterminator": "\n", **options})
    writer.writerows([header or list(rows[0]), *(row.values() for row in rows)])
    return out.getvalue()


def as_parquet(table, **options):
    out = io.BytesIO()
    pq.write_table(table, out, **options)
    return out.getvalue()


def as_arrow(table, kind="file", rows=None, **options):
    out = io.BytesIO()
    new = pa.ipc.new_file if kind == "file" else pa.ipc.new_stream
    with new(out, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, max_chunksize=rows)
    return out.getvalue()


def as_megatron(documents, dtype="uint16"):
    """The .bin and the .idx of documents that are each a list of sequences."""
    sequences = [np.array(sequence, dtype) for document in documents for sequence in document]
    code = {"uint8": 1, "int32": 4, "int64": 5, "float32": 7, "uint16": 8}[dtype]
    index = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(sequences), len(documents) + 1)
    index += np.array([len(sequence) for sequence in sequences], "<i4").tobytes()
    index += np.cumsum([0] + [sequence.nbytes for sequence in sequences])[:-1].tobytes()
    index += np.cumsum([0] + [len(document) for document in documents]).tobytes()
    return b"".join(sequence.tobytes() for sequence in sequences), index


def save(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def parts_of(source, part_bytes=1 << 40):
    return [part for file in find_files(str(source)) for part in split_file(file, part_bytes)]


def numbered(source, fields=None, part_bytes=1 << 40):
    """Each row with its line in its file."""
    found = []
    for part in parts_of(source, part_bytes):
        before = lines_before(part)
        for batch in read_part(part, fields):
            found += [(before + n, plain(r)) for n, r in zip(batch.lines, batch.rows, strict=True)]
    return found


def rows_in(source, fields=None, part_bytes=1 << 40):
    return [row for _, row in numbered(source, fields, part_bytes)]


def texts_in(source, part_bytes=1 << 40):
    """Each row's text. For a bad row, its reason in angle brackets."""
    rows = rows_in(source, ["text"], part_bytes)
    return [f"<{row.reason}>" if isinstance(row, RowError) else row.get("text") for row in rows]


def plain(row):
    if isinstance(row, RowError):
        return row
    return {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in row.items()}
