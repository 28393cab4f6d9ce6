"""Read a packed dataset as a source, without tokenizing.

One round of tasks copies the shards' pieces to spills. A second joins them into whole documents.
Trees are flattened on the way.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thdpack.packing.dataset import Dataset
from thdpack.packing.format.block import Block
from thdpack.packing.format.extras import DOCUMENT_FIELD, GROUP, WEIGHT, Extras
from thdpack.packing.format.ledger import Count, Ledger
from thdpack.packing.format.manifest import Manifest, ShardFile, Source
from thdpack.packing.format.shard import Shard
from thdpack.packing.pack import rows_alone
from thdpack.packing.storage import Location
from thdpack.pipelines.corpus.groups import first_members, group_rows
from thdpack.pipelines.corpus.hashing import hold_out
from thdpack.pipelines.corpus.inheritance import held_out_fraction
from thdpack.pipelines.corpus.partitions import PartitionLimit
from thdpack.pipelines.corpus.spill import (
    DOCUMENT,
    KEY,
    DocumentTable,
    Spill,
    Values,
    count_targets,
    in_key_order,
    starts_of,
    to_tokens,
    token_bytes_for,
    write_spill,
)
from thdpack.pipelines.corpus.spill_set import SpillSet, chunks
from thdpack.pipelines.corpus.tokenized import Corpus, TokenizedSource
from thdpack.pipelines.documents import SourceKind
from thdpack.pipelines.executors.job import Job
from thdpack.pipelines.executors.task import Task, cache_key
from thdpack.pipelines.options import Targets
from thdpack.pipelines.stages.discover import PackedInput
from thdpack.pipelines.stages.shuffle import Route, repartition


def unpack(job: Job, packed: PackedInput, unpacked: dict[str, list[Spill]]) -> Corpus:
    """The dataset's documents. Those of its validation split come along, and stay held out.

    `unpacked` keeps the spills, for a recipe that lists the dataset again with another length band.
    """
    options, validation = job.options, packed.dataset.validation()
    datasets = [packed.dataset, validation] if validation else [packed.dataset]
    fingerprint = packed.dataset.manifest.fingerprint
    key = cache_key(fingerprint, packed.taken, options.validation, options.partition_documents)
    if key not in unpacked:
        unpacked[key] = _spills(job.with_prefix(f"unpack/{key}"), packed, datasets)
    sources = [_tokenized_source(packed, number, datasets) for number in packed.taken]
    return Corpus(sources=sources, spills=unpacked[key])


def _spills(job: Job, packed: PackedInput, datasets: list[Dataset]) -> list[Spill]:
    options = job.options
    tasks = [task for dataset in datasets for task in _unpack_tasks(job, dataset, packed)]
    limit = PartitionLimit(documents=options.partition_documents)
    spill_sets = limit.spill_sets(job.scratch, job.run("Unpacking", tasks))
    sources = [packed.dataset.manifest.sources[number] for number in packed.taken]
    by_turn = [number for number, source in enumerate(sources) if _is_cut_by_turn(source)]
    if len(spill_sets) > 1:
        route = Route.by_row if by_turn else Route.by_document
        spill_sets, _ = repartition(job, spill_sets, route(len(spill_sets)))
    # The dataset's own choice stands: it saw whole documents, which may be truncated here.
    holds_out_more = options.validation > held_out_fraction(packed.dataset.manifest)
    joins = [
        JoinTask(
            scratch=job.scratch,
            name=f"{job.prefix}.join-{number}",
            spill_set=spill_set,
            validation=options.validation if holds_out_more else 0,
            sources_by_turn=by_turn,
        )
        for number, spill_set in enumerate(spill_sets)
    ]
    return job.run("Joining", joins, "partitions")


def _is_cut_by_turn(source: Source) -> bool:
    """Whether the documents of one of this source's rows are turns of one conversation."""
    return source.kind != SourceKind.TOKENS and source.settings.get("targets") == Targets.EACH


def _unpack_tasks(job: Job, dataset: Dataset, packed: PackedInput) -> list["UnpackTask"]:
    manifest, held_out = dataset.manifest, dataset is not packed.dataset
    numbers = {old: new for new, old in enumerate(packed.taken)}
    # Every task carries the manifest, so its long lists are left out.
    brief = replace(manifest, shards=[], sources=[replace(s, files=[]) for s in manifest.sources])
    return [
        UnpackTask(
            scratch=job.scratch,
            name=f"{job.prefix}.unpack-{held_out:d}-{number}",
            weight=shard.packs * dataset.layout.pack_size,
            folder=dataset.location.absolute(),
            shard=shard,
            manifest=brief,
            new_numbers=[numbers.get(old, -1) for old in range(len(manifest.sources))],
            held_out=held_out,
        )
        for number, shard in enumerate(manifest.shards)
    ]


def _tokenized_source(packed: PackedInput, number: int, datasets: list[Dataset]) -> TokenizedSource:
    manifest = packed.dataset.manifest
    ledgers = [dataset.manifest.sources[number].ledger for dataset in datasets]
    return TokenizedSource(
        config=packed.config,
        record=replace(
            manifest.sources[number],
            overlong=packed.config.options.overlong or manifest.sources[number].overlong,
            repacked_from=manifest.fingerprint,
        ),
        size=sum((ledger.kept + ledger.repeated for ledger in ledgers), Count()),
        ledger=Ledger(),
        vocab_size=manifest.vocab_size,
        engines=set(manifest.tokenizer.engines) if manifest.tokenizer else set(),
    )


@dataclass(frozen=True, kw_only=True)
class UnpackTask(Task[Spill]):
    """Copies the pieces in one shard to a spill."""

    result_type = Spill
    independent = True

    folder: Location
    shard: ShardFile
    manifest: Manifest
    new_numbers: list[int]  # for each of the dataset's sources; -1 leaves it out
    held_out: bool

    def run(self) -> Spill:
        shard = Shard(self.folder / self.shard.file, self.shard, self.manifest)
        masked = any(source.kind != SourceKind.TEXT for source in self.manifest.sources)
        token_bytes = token_bytes_for(self.manifest.vocab_size, masked=masked)
        with write_spill(self.scratch, f"{self.name}.spill", token_bytes) as writer:
            for block in shard.blocks:
                table = np.zeros(len(block.origins), dtype=DOCUMENT)
                for name in KEY:
                    table[name] = block.origins[name]
                table["source"] = np.array(self.new_numbers)[table["source"]]
                table["length"], table["held_out"] = block.lengths(), self.held_out
                table["group_size"] = _group_sizes(block)
                ids, loss_mask = block.flattened()
                loss_mask[starts_of(table["length"])] = block.origins["cut_target"]
                tokens = to_tokens(ids, loss_mask if token_bytes == 4 else None)
                values = _values(block, self.manifest.extras)
                if not (taken := table["source"] >= 0).all():
                    kept = np.repeat(taken, table["length"])
                    tokens, table = tokens[kept], table[taken]
                    values = {name: own[kept] for name, own in values.items()}
                writer.add(tokens, table, values)
        return writer.spill


def _group_sizes(block: Block) -> NDArray[Any] | int:
    """For each document, the size of its group, or 0."""
    if GROUP not in block.extras:
        return 0
    groups = block.extras[GROUP].values
    # A group's number is below its pack's count of documents, so this numbers them in the block.
    numbers = np.where(
        groups < 0, 0, groups + np.repeat(block.bounds[:-1], np.diff(block.bounds)) + 1
    )
    sizes: NDArray[Any] = np.bincount(numbers)[numbers] * (groups >= 0)
    return sizes


def _values(block: Block, extras: Extras) -> Values:
    """A block's weights and kept fields, as a spill holds them."""
    values = {name: block.extras[name].values for name in extras.values}
    for name in values:
        if name.startswith(DOCUMENT_FIELD):
            values[name] = np.repeat(values[name], block.lengths())
    if extras.weights:
        values[WEIGHT] = np.where(values[WEIGHT] == 0, np.float32(1), values[WEIGHT])
    return values


@dataclass(frozen=True, kw_only=True)
class JoinTask(Task[Spill]):
    """Joins pieces into whole documents. The spill set holds every piece of each.

    For `sources_by_turn` it holds whole rows, whose documents stay on one side of the split.
    """

    result_type = Spill

    spill_set: SpillSet
    validation: float
    sources_by_turn: list[int]

    def run(self) -> Spill:
        pieces = in_key_order(self.spill_set.table())
        if pieces["group_size"].any():  # a group's members must lie side by side
            pieces = pieces[np.lexsort((pieces["copy"], group_rows(pieces), pieces["source"]))]
        bounds = np.append(np.flatnonzero(pieces["piece"] == 0), len(pieces))
        table = pieces[bounds[:-1]]
        table["length"] = np.add.reduceat(pieces["length"], bounds[:-1])
        deciding = self._deciding(table)
        with (
            self.spill_set.reader(pieces) as reader,
            write_spill(self.scratch, f"{self.name}.spill", self.spill_set.token_bytes) as writer,
        ):
            for first, stop in chunks(table["length"]):
                own, documents = pieces[bounds[first] : bounds[stop]], table[first:stop]
                tokens = reader.end_to_end(own)
                documents["targets"] = count_targets(tokens, documents["length"])
                documents["held_out"] |= hold_out(tokens, documents["length"], self.validation)
                documents["held_out"] = table["held_out"][deciding[first:stop]]
                writer.add(tokens, documents, reader.values(own))
        return writer.spill

    def _deciding(self, table: DocumentTable) -> NDArray[np.intp]:
        """For each document, the place of the one that decides its side.

        That is itself, an earlier turn of its conversation, or the first member of its group.
        """
        deciding = first_members(table)
        for source in self.sources_by_turn:
            own = np.flatnonzero(table["source"] == source)
            rows = rows_alone(table["row"][own])
            _, firsts, groups = np.unique(rows, return_index=True, return_inverse=True)
            deciding[own] = own[firsts[groups]]
        return deciding
