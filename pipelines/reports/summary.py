"""The figures that `thdpack inspect` reports, as JSON values. No shard is read for them."""

import math
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thdpack.packing.balance import Costs, pack_cost, slowest_rank_factor
from thdpack.packing.dataset import Dataset
from thdpack.packing.format.manifest import Manifest, Source, total_ledger
from thdpack.packing.layout import BACKENDS, needed_alignment
from thdpack.pipelines.remark_text import ignored_of, notes_of

Summary = dict[str, Any]

# The slowest-rank factor is modelled for a training run of this shape.
_RANKS, _GLOBAL_BATCH, _WINDOW = 8, 32, 32
_MOST_SAMPLED = 8192


def summarize(dataset: Dataset) -> Summary:
    manifest, layout, totals = dataset.manifest, dataset.layout, dataset.manifest.totals
    tokenizer, planning = manifest.tokenizer, manifest.planning
    return {
        "path": str(dataset.location),
        "format_version": manifest.format_version,
        "fingerprint": manifest.fingerprint,
        "backend": layout.backend,
        "cp_size": layout.cp_size,
        "pack_size": layout.pack_size,
        "alignment": layout.alignment,
        "document_limit": layout.document_limit,
        "packs": totals.packs,
        "documents": totals.documents,
        "shards": len(manifest.shards),
        "bytes": sum(stored.bytes for stored in manifest.stored_files),
        "tokens": {
            name: getattr(totals, name)
            for name in ("real", "targets", "alignment_padding", "tail_padding")
        },
        "shared_tokens": totals.shared,
        "shareable": manifest.description.shareable,
        "extras": asdict(manifest.extras),
        "token_type": manifest.token_type,
        "vocab_size": manifest.vocab_size,
        "pad_id": manifest.pad_id,
        "tokenizer": tokenizer and {k: v for k, v in asdict(tokenizer).items() if k != "stored"},
        "planning": asdict(planning) | {"gap": totals.packs - planning.lower_bound},
        "lengths": _lengths(manifest),
        "lengths_are_exact": bool(manifest.description.token_histogram),
        "documents_per_pack": _documents_per_pack(dataset.index["documents"]),
        "balance": _balance(sample_costs(dataset)),
        "readers": _readers(dataset),
        "ledger": _ledger(manifest.sources),
        **_remarks(manifest.sources),
        "skipped": manifest.description.skipped,
        "sources": [_source(source, totals.real + totals.shared) for source in manifest.sources],
        "settings": manifest.settings,
        "validation": manifest.validation,
    }


def sample_costs(dataset: Dataset) -> Costs:
    """The modelled costs of an evenly spaced sample of the packs, or of all if there are few."""
    sample = dataset.index[:: max(1, math.ceil(len(dataset) / _MOST_SAMPLED))]
    return pack_cost(sample["real_tokens"], sample["attention_cost"])


def _lengths(manifest: Manifest) -> list[dict[str, int]]:
    totals, counts = manifest.totals, manifest.totals.length_histogram
    ranges = [(2**k // 2 + 1, min(2**k, manifest.layout.pack_size)) for k in range(len(counts))]
    tokens = manifest.description.token_histogram
    if len(tokens) != len(counts):
        tokens = _estimate_tokens(ranges, counts, totals.real + totals.shared)
    first = next((k for k, count in enumerate(counts) if count), 0)
    return [
        {"min": low, "max": high, "documents": counts[k], "tokens": tokens[k]}
        for k, (low, high) in enumerate(ranges)
        if k >= first
    ]


def _estimate_tokens(ranges: list[tuple[int, int]], counts: list[int], total: int) -> list[int]:
    """The tokens in each range of lengths, for a manifest that does not have them.

    Each range's mean is taken to lie equally far into it, so far that they add up to the total.
    """
    least, most = (np.array(ranges, dtype=np.int64).reshape(-1, 2) * np.c_[counts]).T
    beyond = np.cumsum(most - least) / max(1, (most - least).sum()) * (total - least.sum())
    tokens: list[int] = (least + np.diff(beyond.round().astype(np.int64), prepend=0)).tolist()
    return tokens


def _documents_per_pack(documents: NDArray[Any]) -> dict[str, float]:
    if not len(documents):
        return dict.fromkeys(("min", "mean", "max"), 0)
    mean = int(documents.sum(dtype=np.int64)) / len(documents)
    return {"min": int(documents.min()), "mean": mean, "max": int(documents.max())}


def _balance(costs: Costs) -> dict[str, float] | None:
    if len(costs) < _GLOBAL_BATCH:
        return None
    run = {"ranks": _RANKS, "global_batch": _GLOBAL_BATCH}
    return {
        **run,
        "window": _WINDOW,
        "modelled_slowest_rank_factor": slowest_rank_factor(costs, **run),
        "modelled_with_window": slowest_rank_factor(costs, **run, window=_WINDOW),
    }


def _readers(dataset: Dataset) -> dict[str, list[int] | str]:
    """For each backend, the CP sizes at which it can read the data."""
    alignment = dataset.layout.alignment
    sizes = [size for size in range(1, alignment + 1) if alignment % size == 0]
    return {
        backend: "any"
        if needed_alignment(backend, 2) == 1 and dataset.serves(backend)
        else [size for size in sizes if dataset.serves(backend, size)]
        for backend in BACKENDS
    }


def _source(source: Source, all_tokens: int) -> dict[str, Any]:
    content = asdict(replace(source, files=[]))
    content["share_asked"] = content.pop("share")
    content["share_reached"] = source.ledger.stored_tokens / max(1, all_tokens)
    content["tokens"] = source.ledger.stored_tokens
    content["ledger"] = _ledger([source])
    content["files"] = len(source.files)
    return content | _remarks([source])


def _ledger(sources: list[Source]) -> dict[str, Any]:
    """The sources' ledger with the count of every note. A stored ledger has only some."""
    notes = {note.name: note.count for note in notes_of(sources)}
    return asdict(replace(total_ledger(sources), notes=notes))


def _remarks(sources: list[Source]) -> dict[str, Any]:
    return {
        "notes": [asdict(finding) for finding in notes_of(sources)],
        "ignored": [asdict(finding) for finding in ignored_of(sources)],
    }
