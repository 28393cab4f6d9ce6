"""Make inputs, and read what a build wrote with pyarrow alone."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa

import thdpack

EOS = 256


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def texts(count, seed=0, median=40, tag=""):
    """Distinct documents with long-tailed lengths."""
    rng = np.random.default_rng(seed)
    sizes = rng.lognormal(np.log(median), 1.0, count).astype(int)
    letters = (rng.integers(97, 123, size, dtype=np.uint8).tobytes().decode() for size in sizes)
    return [f"{tag}{number} {text}" for number, text in enumerate(letters)]


def write_texts(path, documents):
    return write_rows(path, ({"text": text} for text in documents))


def write_slow_rows(path):
    """Conversations: several tasks of them take long enough to interrupt."""
    turns = [
        [{"role": "user", "content": text}, {"role": "assistant", "content": text[:9]}]
        for text in texts(1000, median=80)
    ]
    return write_rows(path, [{"messages": turn} for turn in turns * 25])


def ids_of(text):
    return [*text.encode(), EOS]


def build(sources, out, **options):
    defaults = dict(tokenizer="bytes", pack_size=128, backend="magi", workers=1, quiet=True)
    return thdpack.build(sources, out=out, **defaults | options)


def packs(folder):
    paths = sorted(Path(folder).glob("shards/*.arrow"))
    return [row for path in paths for row in pa.ipc.open_file(path).read_all().to_pylist()]


def slots(folder):
    """(source, row, copy, piece, ids, mask) for every slot, in the shards' order."""
    found = []
    for pack in packs(folder):
        keys = zip(pack["source"], pack["row"], pack["copy"], pack["piece"], strict=True)
        spans = zip(pack["cu_seqlens_padded"], np.diff(pack["cu_seqlens"]), strict=False)
        for key, (start, length) in zip(keys, spans, strict=True):
            span = slice(start, start + length)
            found.append((*key, pack["input_ids"][span], pack["loss_mask"][span]))
    return found


def documents(folder):
    """Ids by (source, row, copy), with pieces joined."""
    joined = {}
    for source, row, copy, _, ids, _ in sorted(slots(folder)):
        joined.setdefault((source, row, copy), []).extend(ids)
    return joined


def shard_bytes(folder):
    return {path.name: path.read_bytes() for path in sorted(Path(folder).glob("shards/*"))}


def all_files(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def manifest(folder):
    return json.loads((Path(folder) / "manifest.json").read_text())


def ledger(folder, source=0):
    return manifest(folder)["sources"][source]["ledger"]


def count(documents, tokens):
    return {"documents": documents, "tokens": tokens}
