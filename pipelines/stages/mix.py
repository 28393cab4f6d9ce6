"""The mix stage: turn weights, repeats and a token budget into a rule for each source.

To take a fraction of a source, each document gets a seeded sampling hash, and those below a
threshold are taken. The threshold comes from two histograms of tokens by hash: a coarse one over
all hashes, then an exact one within the bucket where the wanted amount is reached. So the tokens
taken fall short of those wanted by less than one document. No token is read or moved here.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from thdpack.packing.errors import ThdpackError
from thdpack.packing.format.ledger import Count, Ledger
from thdpack.packing.layout import Layout
from thdpack.pipelines.config.source import SourceConfig
from thdpack.pipelines.corpus.partitions import PartitionLimit
from thdpack.pipelines.corpus.selection import SAMPLING_HASHES, Selection, SourceRule
from thdpack.pipelines.corpus.spill import Spill
from thdpack.pipelines.corpus.spill_set import SpillSet
from thdpack.pipelines.corpus.tokenized import Corpus, TokenizedSource
from thdpack.pipelines.executors.job import Job
from thdpack.pipelines.executors.task import Task
from thdpack.pipelines.options import Overlong

_BUCKETS = 1 << 12
_COARSE_WIDTH = SAMPLING_HASHES // _BUCKETS


@dataclass(frozen=True)
class Mixture:
    """A corpus, and the selection that says which of its documents are packed, and how often."""

    corpus: Corpus
    selection: Selection
    limit: PartitionLimit

    @property
    def size(self) -> Count:
        """An estimate of what the selection takes."""
        if self.selection.validation:
            return self.corpus.held_out
        size = Count()
        for source, rule in zip(self.corpus.sources, self.selection.rules, strict=True):
            documents, tokens = source.size.documents, source.size.tokens
            size += Count(math.ceil(documents * rule.repeats), math.ceil(tokens * rule.repeats))
        return size

    def spill_sets(self, job: Job) -> list[SpillSet]:
        """The corpus, in amounts from which one task can select."""

        def repeats_of(spill: Spill) -> float:
            return max(self.selection.rules[source].repeats for source in spill.sources)

        return self.limit.spill_sets(job.scratch, self.corpus.spills, repeats_of)


def mix(job: Job, corpus: Corpus, layout: Layout, *, validation: bool = False) -> Mixture:
    """The training mixture, or with `validation` each held-out document once."""
    once = Mixture(
        corpus,
        Selection(
            rules=[_take_once(source) for source in corpus.sources],
            pack_size=layout.pack_size,
            alignment=layout.alignment,
            document_limit=layout.document_limit,
            seed=job.options.seed,
            validation=validation,
        ),
        PartitionLimit(documents=job.options.partition_documents, pack_size=layout.pack_size),
    )
    if validation:
        return once
    configs = [source.config for source in corpus.sources]
    if job.options.tokens or any(config.weight or (config.repeat or 1) % 1 for config in configs):
        rules = _sampling_rules(job, once)
    else:
        rules = [
            replace(_take_once(source), copies=int(source.config.repeat or 1))
            for source in corpus.sources
        ]
    return replace(once, selection=replace(once.selection, rules=rules))


def _take_once(source: TokenizedSource) -> SourceRule:
    return SourceRule(
        name=source.record.name,
        overlong=Overlong(source.record.overlong),
        distinct=bool(source.config.weight or source.config.repeat),
    )


def _sampling_rules(job: Job, once: Mixture) -> list[SourceRule]:
    """Rules that take the wanted tokens. Sources that share a config are sampled as one."""
    sources = once.corpus.sources
    configs = list({source.config.index: source.config for source in sources}.values())
    indexes = [source.config.index for source in sources]
    _, config_of_source = np.unique(indexes, return_inverse=True)

    def by_config(by_source: NDArray[np.int64]) -> NDArray[np.int64]:
        tokens = np.zeros((len(configs), _BUCKETS), dtype=np.int64)
        np.add.at(tokens, config_of_source, by_source)
        return tokens

    by_source = _token_histogram(job, once, [0] * len(sources), _COARSE_WIDTH)
    coarse = by_config(by_source)
    available = coarse.sum(axis=1).tolist()
    for config, tokens in zip(configs, available, strict=True):
        if config.weight and not tokens:
            raise _nothing_to_weight(config, sources)
    wanted = _wanted_tokens(configs, available, job.options.tokens)
    copies, remainders = np.divmod(wanted, np.maximum(available, 1))
    buckets, left = _fill(coarse, remainders)
    bucket_starts = buckets * _COARSE_WIDTH
    exact = by_config(_token_histogram(job, once, bucket_starts[config_of_source].tolist(), 1))
    thresholds = np.where(remainders, bucket_starts + _fill(exact, left)[0], 0)
    return [
        replace(
            _take_once(source),
            copies=int(copies[own]),
            threshold=int(thresholds[own]),
            share=wanted[own] / max(sum(wanted), 1) * int(tokens.sum()) / max(available[own], 1),
        )
        for source, own, tokens in zip(sources, config_of_source, by_source, strict=True)
    ]


def _nothing_to_weight(config: SourceConfig, sources: Sequence[TokenizedSource]) -> ThdpackError:
    own = (source.ledger for source in sources if source.config.index == config.index)
    dropped = sum(own, Ledger()).dropped
    counts = ", ".join(f"{count.documents} {reason}" for reason, count in dropped.items())
    causes = [
        "its rows",
        *([f"its length band ({config.band})"] if config.band else []),
        *(["the earlier sources that have the same documents"] if "duplicate" in dropped else []),
    ]
    return ThdpackError(
        f"{config.name} has a weight but no usable document{f' ({counts})' if counts else ''}. "
        f"Check {', '.join(causes)} and --pack-size, or take it out of the recipe."
    )


def _wanted_tokens(
    configs: Sequence[SourceConfig], available: Sequence[int], budget: int | None
) -> list[int]:
    """The number of tokens to take from each source.

    Sources with a repeat take theirs first, and those with a weight share the rest of the budget.
    Without a budget, the weighted part is as large as the weighted sources together. Without
    weights, a budget can only scale the sources down.
    """
    sized = list(zip(configs, available, strict=True))
    fixed = [0 if config.weight else int(tokens * (config.repeat or 1)) for config, tokens in sized]
    weights = sum(config.weight or 0 for config in configs)
    if not weights:
        if budget is not None and sum(fixed) > budget:
            return [tokens * budget // sum(fixed) for tokens in fixed]
        return fixed
    weighted = sum(tokens for config, tokens in sized if config.weight)
    rest = weighted if budget is None else budget - sum(fixed)
    if rest <= 0:
        raise ThdpackError(
            f"The repeated sources take {sum(fixed)} tokens, which leaves none of the budget of "
            f"{budget} for the weighted ones. Raise `tokens`, or lower a `repeat`."
        )
    shares = (int(rest * (config.weight or 0) / weights) for config in configs)
    return [own + share for own, share in zip(fixed, shares, strict=True)]


def _fill(
    histograms: NDArray[np.int64], wanted: NDArray[np.int64]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """For each histogram, how many leading buckets fit in the wanted tokens, and what is left."""
    fits = np.cumsum(histograms, axis=1) <= wanted[:, None]
    return fits.sum(axis=1), wanted - (histograms * fits).sum(axis=1)


def _token_histogram(
    job: Job, mixture: Mixture, first_hashes: list[int], bucket_width: int
) -> NDArray[np.int64]:
    """The usable tokens of each source in each bucket of sampling hashes."""
    tasks = [
        MixTask(
            scratch=job.scratch,
            name=f"{job.prefix}.mix-{bucket_width}-{number}",
            weight=spill_set.tokens,
            spill_set=spill_set,
            selection=mixture.selection,
            first_hashes=first_hashes,
            bucket_width=bucket_width,
        )
        for number, spill_set in enumerate(mixture.spill_sets(job))
    ]
    tokens = np.zeros((len(first_hashes), _BUCKETS), dtype=np.int64)
    for _, histogram in job.run_unordered("Mixing", tasks):
        for source, counts in histogram.tokens.items():
            tokens[int(source)] += counts
    return tokens


@dataclass(frozen=True, kw_only=True)
class TokenHistogram:
    tokens: dict[str, list[int]]  # for each source in the spill set, in each bucket


@dataclass(frozen=True, kw_only=True)
class MixTask(Task[TokenHistogram]):
    """Counts a spill set's usable tokens by sampling hash.

    Bucket b of source s starts at the hash `first_hashes[s] + b * bucket_width`.
    """

    result_type = TokenHistogram

    spill_set: SpillSet
    selection: Selection
    first_hashes: list[int]
    bucket_width: int

    def run(self) -> TokenHistogram:
        table = self.selection.eligible(self.spill_set).table
        lengths, sources = self.selection.usable_lengths(table), table["source"]
        hashes = self.selection.sampling_hashes(table)
        buckets = (hashes - np.array(self.first_hashes)[sources]) // self.bucket_width
        inside, tokens = (buckets >= 0) & (buckets < _BUCKETS), {}
        for source in np.unique(sources).tolist():
            own = inside & (sources == source)
            counts = np.bincount(buckets[own], lengths[own], minlength=_BUCKETS)
            tokens[str(source)] = counts.astype(np.int64).tolist()
        return TokenHistogram(tokens=tokens)
