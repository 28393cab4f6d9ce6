"""Choose documents: leave out those outside their source's length band, and exact duplicates.

It runs between tokenize and mix, if a build asks for either, and needs no layout. The chosen
documents are copied to new spills. So the later stages see nothing else: a mixture's weights and
budget count only them, and its own repeats come afterwards.
"""

from collections import Counter
from dataclasses import dataclass, replace
from itertools import groupby

from thdpack.packing.format.ledger import Ledger
from thdpack.pipelines.config.band import LengthBand
from thdpack.pipelines.corpus.partitions import PartitionLimit
from thdpack.pipelines.corpus.selection import Selected, outside_band
from thdpack.pipelines.corpus.spill import Spill, write_spill
from thdpack.pipelines.corpus.spill_set import SpillSet, chunks
from thdpack.pipelines.corpus.tokenized import Corpus, TokenizedSource
from thdpack.pipelines.executors.job import Job
from thdpack.pipelines.executors.task import Task, cache_key
from thdpack.pipelines.stages.deduplicate import Section, find_distinct, read_distinct
from thdpack.pipelines.wording import plural

_FOLDER = "choose"


def choose(job: Job, corpus: Corpus) -> Corpus:
    """The corpus without the documents that are not wanted. Their sources' ledgers count them."""
    options, bands = job.options, [source.config.band for source in corpus.sources]
    if not (options.deduplicate or any(bands)):
        return corpus
    inputs = _input_numbers(corpus.sources) if options.deduplicate else None
    key = cache_key(corpus.spills, bands, inputs, options.partition_documents)
    job.prune(_FOLDER, keep=[key])
    job = job.with_prefix(f"{_FOLDER}/{key}")

    limit, spills = PartitionLimit(documents=options.partition_documents), list[Spill]()
    spill_sets = list[tuple[SpillSet, LengthBand]]()
    for source, own in groupby(corpus.spills, key=lambda spill: spill.first_source):
        if options.deduplicate or bands[source]:
            spill_sets += [(each, bands[source]) for each in limit.spill_sets(job.scratch, [*own])]
        else:
            spills += own
    distinct = None
    if inputs is not None:
        _mention_repeats(job, corpus)
        documents = sum(spill.size.documents for spill in corpus.spills)
        distinct = find_distinct(job, spill_sets, documents, inputs)
    tasks = [
        ChooseTask(
            scratch=job.scratch,
            name=f"{job.prefix}.choose-{number}",
            weight=spill_set.tokens,
            spill_set=spill_set,
            band=band,
            distinct=distinct[number] if distinct else None,
        )
        for number, (spill_set, band) in enumerate(spill_sets)
    ]
    sources = _with_bands_recorded(corpus.sources)
    for task, chosen in zip(tasks, job.run("Choosing", tasks), strict=True):
        spills += task.spill_set.spills if chosen.spill is None else [chosen.spill]
        for number, lost in zip(task.sources, chosen.ledgers, strict=True):
            was = sources[number]
            sources[number] = replace(was, size=was.size - lost.read, ledger=was.ledger + lost)
    _warn_of_emptied(job, corpus.sources, sources)
    return replace(corpus, sources=sources, spills=[spill for spill in spills if spill.size])


def _input_numbers(sources: list[TokenizedSource]) -> list[int]:
    """A number for each source, which those share that list one input with different bands.

    That is how a mixture favours some lengths. With the same band, a second listing is duplicates.
    """
    numbers, first_listing, seen = [], dict[object, int](), set[object]()
    for number, source in enumerate(sources):
        config, record = source.config, source.record
        files = tuple(file.name for file in record.files if file.stamp)
        # A packed dataset's sources that had no files can only be told apart by their names.
        part = files or (record.repacked_from and record.name)
        listed = config.path or id(config.rows), part, record.description
        earlier_band = record.settings.get("min_length"), record.settings.get("max_length")
        listing = listed, earlier_band, config.band
        numbers.append(number if listing in seen else first_listing.setdefault(listed, number))
        seen.add(listing)
    return numbers


def _with_bands_recorded(sources: list[TokenizedSource]) -> list[TokenizedSource]:
    """Each source's band goes in its settings, and in its name if another has the same name."""
    names = Counter(source.record.name for source in sources)

    def recorded(source: TokenizedSource) -> TokenizedSource:
        record, band = source.record, source.config.band
        name = f"{record.name} ({band})" if band and names[record.name] > 1 else record.name
        record = replace(record, name=name, settings=record.settings | band.settings)
        return replace(source, record=record)

    return [recorded(source) for source in sources]


def _mention_repeats(job: Job, corpus: Corpus) -> None:
    for source in corpus.sources:
        config, record = source.config, source.record
        if (copies := record.ledger.repeated.documents) and not (config.weight or config.repeat):
            job.progress.say(
                f"{record.name} has {plural(copies, 'repeat')} from its mixture, which "
                "--deduplicate keeps. To drop them, give the dataset `repeat: 1` in a recipe."
            )


def _warn_of_emptied(job: Job, before: list[TokenizedSource], after: list[TokenizedSource]) -> None:
    for was, source in zip(before, after, strict=True):
        if was.size and not source.size:
            dropped = source.ledger.dropped.items()
            counts = ", ".join(f"{count.documents} {reason}" for reason, count in dropped)
            job.progress.warn(f"{source.record.name} has no document left ({counts}).")


@dataclass(frozen=True, kw_only=True)
class Chosen:
    spill: Spill | None  # None if the spills lose nothing, and so serve as they are
    ledgers: list[Ledger]  # of what was left out, for each of the task's sources


@dataclass(frozen=True, kw_only=True)
class ChooseTask(Task[Chosen]):
    """Copies a spill set's documents that are in the band and, if that is given, in `distinct`."""

    result_type = Chosen

    spill_set: SpillSet  # of one input
    band: LengthBand
    distinct: Section | None

    @property
    def sources(self) -> range:
        return self.spill_set.spills[0].sources

    def run(self) -> Chosen:
        table, sources = self.spill_set.table(), self.sources
        table["source"] -= sources.start
        documents = len(table)
        unwanted = outside_band(table, self.band)
        if self.distinct is not None:
            unwanted["duplicate"] = ~read_distinct(self.scratch, self.distinct, documents)
        selected = Selected(table, [Ledger()] * len(sources))
        selected.drop_all(unwanted)
        ledgers = [replace(ledger, read=ledger.all_dropped) for ledger in selected.ledgers]
        table = selected.table
        if len(table) == documents and self.spill_set.documents is None:
            return Chosen(spill=None, ledgers=ledgers)
        with (
            self.spill_set.reader(table) as reader,
            write_spill(self.scratch, f"{self.name}.spill", self.spill_set.token_bytes) as writer,
        ):
            for first, stop in chunks(table["length"]):
                own = table[first:stop]
                writer.add(reader.end_to_end(own), own, reader.values(own))
        spill = replace(writer.spill, first_source=sources.start, source_count=len(sources))
        return Chosen(spill=spill, ledgers=ledgers)
