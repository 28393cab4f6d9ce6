"""Verification: check every file against its checksum, and the manifest against the packs."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, replace

import numpy as np
import xxhash
from numpy.typing import NDArray

from thdpack.packing.dataset import Dataset
from thdpack.packing.errors import ThdpackError
from thdpack.packing.format.block import TOKEN_TYPES, token_type_for
from thdpack.packing.format.checksums import read_checked
from thdpack.packing.format.invariants import (
    Violation,
    boundary_violations,
    content_violations,
    index_violations,
)
from thdpack.packing.format.manifest import MANIFEST, SHARDS, VALIDATION, WORK, Manifest
from thdpack.packing.format.shard import Shard
from thdpack.packing.format.totals import Totals, add_totals, count_totals
from thdpack.packing.storage import Location

OnProgress = Callable[[int, int], None]
"""Called with the bytes of shards checked so far, and their total."""

_THREADS = 4  # each holds one shard, which is in memory if it is remote


@dataclass(frozen=True, kw_only=True)
class Verification:
    """What `verify` found in a dataset and its validation split. No faults means it is sound."""

    faults: list[str]
    notes: list[str]
    shards: int
    packs: int
    has_validation: bool


def verify(
    path: str | os.PathLike[str] | Location, progress: OnProgress | None = None
) -> Verification:
    """Check a dataset and list its faults. Raises ThdpackError only if it has no valid manifest."""
    datasets = [Dataset(path)]
    faults = []
    if (expected := datasets[0].manifest.validation) is not None:
        try:
            datasets.append(Dataset(datasets[0].location / VALIDATION))
        except ThdpackError as error:
            faults.append(f"The validation split cannot be read: {error}")
        else:
            if datasets[1].manifest.fingerprint != expected:
                faults.append(f"{datasets[1].location} is the validation split of another build.")
    shards = [shard for dataset in datasets for shard in dataset.manifest.shards]
    done, total = 0, sum(shard.bytes for shard in shards)

    def advance(size: int) -> None:
        nonlocal done
        done += size
        if progress:
            progress(done, total)

    for dataset in datasets:
        faults += _dataset_faults(dataset, advance)
    return Verification(
        faults=faults,
        notes=list(_notes(datasets[0])),
        shards=len(shards),
        packs=sum(map(len, datasets)),
        has_validation=expected is not None,
    )


@dataclass
class _Findings:
    """What one shard showed."""

    faults: list[str] = field(default_factory=list)
    totals: list[Totals] = field(default_factory=list)
    tokens: Counter[int] = field(default_factory=Counter)  # by source


def _dataset_faults(dataset: Dataset, advance: Callable[[int], None]) -> list[str]:
    manifest, where = dataset.manifest, dataset.location / MANIFEST
    faults = [f"{where}: {fault}." for fault in _manifest_faults(manifest)]
    if manifest.token_type not in TOKEN_TYPES:
        return faults
    faults += extra_shards(dataset)
    index = None
    try:
        index = dataset.index
    except (ThdpackError, OSError) as error:
        faults.append(str(error))
    if manifest.tokenizer and (stored := manifest.tokenizer.stored):
        try:
            read_checked(dataset.location / stored.file, stored)
        except (ThdpackError, OSError) as error:
            faults.append(str(error))
    whole = _Findings()
    with ThreadPoolExecutor(_THREADS) as pool:
        checks = pool.map(lambda n: _check_shard(dataset, n, index), range(len(manifest.shards)))
        for entry, found in zip(manifest.shards, checks, strict=True):
            whole.faults += found.faults
            whole.totals = [add_totals(whole.totals + found.totals)]
            whole.tokens += found.tokens
            advance(entry.bytes)
    if whole.faults:  # the sums would only repeat them
        return faults + whole.faults
    return faults + [f"{where}: {fault}." for fault in _sum_faults(manifest, whole)]


def _manifest_faults(manifest: Manifest) -> Iterator[str]:
    names = [shard.file for shard in manifest.shards]
    if names != sorted(set(names)):
        yield "the shards are not listed once each in the order of their names"
    if not 0 < manifest.vocab_size <= 2**31 or not 0 <= manifest.pad_id < manifest.vocab_size:
        yield f"pad_id {manifest.pad_id} is not in a vocabulary of {manifest.vocab_size} ids"
    elif manifest.token_type != (narrowest := token_type_for(manifest.vocab_size)):
        yield f"token_type is {manifest.token_type}, but the vocabulary calls for {narrowest}"
    if manifest.format_version < manifest.extras.format_version:
        yield f"format version {manifest.format_version} cannot hold its extras"
    if manifest.planning.lower_bound > manifest.totals.packs:
        yield "there are fewer packs than their lower bound"
    for source in manifest.sources:
        if not source.ledger.balances:
            yield f"the ledger of {source.name} does not balance"


def extra_shards(dataset: Dataset) -> Iterator[str]:
    """A sentence on each file in the folder of shards that the manifest does not list."""
    known = {shard.file for shard in dataset.manifest.shards}
    for name in (dataset.location / SHARDS).names():
        if name.endswith(".arrow") and not name.startswith(".") and f"{SHARDS}/{name}" not in known:
            yield (
                f"{dataset.location / SHARDS / name} is an extra shard: the manifest does not "
                "list it, but a reader of shards/*.arrow would take it. Move it away."
            )


def _notes(dataset: Dataset) -> Iterator[str]:
    names = dataset.location.names()
    if WORK in names:
        yield f"{dataset.location / WORK} belongs to a build that is running or was interrupted."
    if VALIDATION in names and dataset.manifest.validation is None:
        yield f"{dataset.location / VALIDATION} is no part of this dataset, and was not checked."


def _check_shard(dataset: Dataset, number: int, index: NDArray[np.void] | None) -> _Findings:
    manifest, found = dataset.manifest, _Findings()
    first, stop = dataset.shard_starts[number : number + 2].tolist()
    try:
        shard: Shard | None = dataset.open_shard(number)
    except (ThdpackError, OSError) as error:
        found.faults.append(f"Shard {number}, packs {first} to {stop - 1}: {error}")
        shard = _open_unchecked(dataset, number)
    where = dataset.location / manifest.shards[number].file
    for block in shard.blocks if shard else ():
        violations = boundary_violations(block, manifest.layout)
        if not violations:
            counted, lengths = block.index(), block.lengths()
            violations = content_violations(block, manifest)
            if index is not None:
                violations += index_violations(counted, index[first : first + len(block)])
        if not violations:
            targets = int(counted["target_tokens"].sum(dtype=np.int64))
            found.totals.append(
                count_totals(block.filled(), block.slot_bounds, targets, manifest.layout, lengths)
            )
            tokens = np.bincount(block.origins["source"], lengths)
            found.tokens.update({int(n): int(tokens[n]) for n in np.flatnonzero(tokens)})
        found.faults += [f"{where}, {_describe(violation, first)}." for violation in violations]
        first += len(block)
    return found


def _open_unchecked(dataset: Dataset, number: int) -> Shard | None:
    """Open a shard whose checksum is wrong, so that the invariants may name the damaged pack."""
    entry = dataset.manifest.shards[number]
    location = dataset.location / entry.file
    try:
        data = location.read()
        entry = replace(entry, bytes=len(data), checksum=xxhash.xxh3_128_hexdigest(data))
        return Shard(location, entry, dataset.manifest)
    except (ValueError, OSError):
        return None


def _describe(violation: Violation, first: int) -> str:
    fault, packs = violation[0], np.flatnonzero(violation[1]) + first
    others = f" (and {len(packs) - 1} more, up to pack {packs[-1]})" if len(packs) > 1 else ""
    return f"pack {packs[0]}{others}: {fault}"


def _sum_faults(manifest: Manifest, whole: _Findings) -> Iterator[str]:
    """Compare the manifest's totals and ledgers with what the shards hold."""
    counted = asdict(add_totals(whole.totals))
    for name, stated in asdict(manifest.totals).items():
        if stated != counted[name]:
            yield f"totals.{name} is {stated}, but the shards hold {counted[name]}"
    for number, source in enumerate(manifest.sources):
        if source.ledger.stored_tokens != whole.tokens[number]:
            yield (
                f"the ledger of {source.name} has {source.ledger.stored_tokens} tokens in packs, "
                f"but the shards hold {whole.tokens[number]}"
            )
