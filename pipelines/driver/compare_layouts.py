"""The `plan` command: what each of several layouts would cost. It runs a build up to its plan."""

import contextlib
import os
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thdpack.packing.balance import contiguous_split_factors, pack_cost, slowest_rank_factor
from thdpack.packing.errors import ThdpackError, check_number
from thdpack.packing.folding import added_positions
from thdpack.packing.format.ledger import Count, Ledger
from thdpack.packing.format.totals import Totals, add_totals, count_totals
from thdpack.packing.layout import Layout, needed_alignment, takes_trees
from thdpack.packing.options import take_options
from thdpack.packing.planner import plan_packs
from thdpack.packing.storage import Location
from thdpack.pipelines.config.request import Request, make_request
from thdpack.pipelines.corpus.partitions import PartitionLimit
from thdpack.pipelines.corpus.selection import Selection, SourceRule
from thdpack.pipelines.corpus.spill import DOCUMENT, DocumentTable
from thdpack.pipelines.executors.job import open_job
from thdpack.pipelines.options import Overlong
from thdpack.pipelines.progress import Progress
from thdpack.pipelines.sources import as_lengths, read_lengths
from thdpack.pipelines.stages.choose import choose
from thdpack.pipelines.stages.discover import discover
from thdpack.pipelines.stages.mix import mix
from thdpack.pipelines.stages.plan import plan
from thdpack.pipelines.stages.shuffle import Route, shuffle
from thdpack.pipelines.stages.tokenize import tokenize

LENGTHS_AT_A_TIME = 1 << 15


@dataclass(frozen=True, kw_only=True)
class ContiguousCost:
    """The same data without TE's alignment, where each CP rank takes one run of a pack.

    The factors are modelled: the slowest CP rank's cost over the mean.
    """

    totals: Totals
    attention_factor: float
    step_factor: float


@dataclass(frozen=True, kw_only=True)
class LayoutCost:
    """What a build with this layout would give. Only `slowest_rank_factor` is modelled."""

    layout: Layout
    totals: Totals
    ledger: Ledger  # of all sources together
    lower_bound: int  # on packs
    slowest_rank_factor: float
    contiguous: ContiguousCost | None = None  # for te at a CP size above 1
    unshared: Totals | None = None  # of the same documents stored whole, if prefixes are shared
    shareable: float = 0.0  # if they are not: an estimate of the share of tokens that it would save


@dataclass(frozen=True)
class _Trial:
    """The result of planning one layout."""

    totals: Totals
    ledger: Ledger
    lower_bound: int
    lengths: NDArray[Any]  # of one partition's pieces, in the plan's order
    bounds: NDArray[Any]  # of its packs, in `lengths`
    added: NDArray[Any]  # the positions that each piece takes, which in a tree are fewer
    shareable: float = 0.0


_TryLayout = Callable[[Layout, bool], _Trial]  # with whether to share prefixes


def compare_layouts(
    sources: Any,
    *,
    lengths: Any,
    pack_sizes: Sequence[int],
    backends: Sequence[str],
    cp_sizes: Sequence[int],
    dp_size: int,
    global_batch: int,
    **keywords: Any,
) -> list[LayoutCost]:
    if (sources is None) == (lengths is None):
        raise ThdpackError("Give either sources or --lengths.")
    if not (choices := dict.fromkeys(product(pack_sizes, cp_sizes, backends))):
        raise ThdpackError("Give at least one pack size, one backend and one CP size.")
    dp_size = check_number("--dp-size", dp_size, 1)
    global_batch = check_number("--global-batch", global_batch, 1)
    shared = take_options(Layout, keywords)
    layouts = [
        Layout(backend=backend, pack_size=pack_size, cp_size=cp_size, **shared)
        for pack_size, cp_size, backend in choices
    ]
    request = make_request("lengths" if sources is None else sources, keywords)
    if not any(takes_trees(layout.backend) for layout in layouts):
        request.options.check_backend(layouts[0].backend)

    def shares(layout: Layout) -> bool:
        return request.options.share_prefixes and takes_trees(layout.backend)

    planner = _of_lengths(lengths, request) if sources is None else _of_sources(request, layouts)
    with planner as try_layout:
        needed = [(layout, False) for layout in [*layouts, *filter(None, map(_unaligned, layouts))]]
        needed += [(layout, True) for layout in layouts if shares(layout)]
        distinct = {_planner_view(*choice): choice for choice in needed}
        trials = {view: try_layout(*choice) for view, choice in distinct.items()}

    def contiguous_cost(layout: Layout) -> ContiguousCost | None:
        if not (unaligned := _unaligned(layout)):
            return None
        trial = trials[_planner_view(unaligned)]
        attention, step = contiguous_split_factors(
            unaligned.slots(trial.lengths),
            trial.bounds,
            pack_size=layout.pack_size,
            cp_size=layout.cp_size,
        )
        return ContiguousCost(totals=trial.totals, attention_factor=attention, step_factor=step)

    def cost_of(layout: Layout) -> LayoutCost:
        trial, factor = trials[_planner_view(layout, shares(layout))], 1.0
        if len(trial.lengths):
            factor = slowest_rank_factor(
                _pack_costs(trial), ranks=dp_size, global_batch=global_batch
            )
        return LayoutCost(
            layout=layout,
            totals=trial.totals,
            ledger=trial.ledger,
            lower_bound=trial.lower_bound,
            slowest_rank_factor=factor,
            contiguous=contiguous_cost(layout),
            unshared=trials[_planner_view(layout)].totals if shares(layout) else None,
            shareable=trial.shareable,
        )

    return [cost_of(layout) for layout in layouts]


def _unaligned(layout: Layout) -> Layout | None:
    """The layout without the alignment that its CP size adds, if it adds any."""
    aligned = needed_alignment(layout.backend, layout.cp_size) > 1
    return replace(layout, cp_size=1) if aligned else None


def _planner_view(layout: Layout, share_prefixes: bool = False) -> object:
    """All of a layout that its plan depends on."""
    return layout.pack_size, layout.alignment, layout.document_limit, share_prefixes


@contextlib.contextmanager
def _of_sources(request: Request, layouts: list[Layout]) -> Iterator[_TryLayout]:
    """Tokenize the sources once, into a scratch folder that is removed at the end."""
    root = Location(request.run.scratch or tempfile.gettempdir()).absolute()
    scratch = root / f"thdpack-plan-{uuid.uuid4().hex}"

    def try_layout(layout: Layout, share_prefixes: bool) -> _Trial:
        options = replace(job.options, share_prefixes=share_prefixes)
        quiet = replace(
            job, options=options, progress=Progress(quiet=True), prefix=uuid.uuid4().hex
        )
        planned = plan(quiet, shuffle(quiet, mix(quiet, corpus, layout)), layout)
        first = planned.partitions[0].plan
        table, bounds = first.read(scratch, 0, first.totals.packs)
        ledger, lengths = sum(planned.ledgers, Ledger()), table["length"].copy()
        bound, added = planned.planning.lower_bound, added_positions(lengths, table["shared"])
        return _Trial(planned.totals, ledger, bound, lengths, bounds, added, planned.shareable)

    try:
        with open_job(scratch, request.options, request.run) as job:
            smallest = min(layout.pack_size for layout in layouts)
            corpus = choose(job, tokenize(job, discover(job, request), smallest))
            yield try_layout
    finally:
        scratch.remove()


@contextlib.contextmanager
def _of_lengths(given: Any, request: Request) -> Iterator[_TryLayout]:
    """Plan bare lengths in memory. Every token but a document's first counts as a target."""
    if request.options.tokens or request.options.validation:
        raise ThdpackError("--tokens and --validation need sources, not --lengths.")
    if request.options.share_prefixes or request.options.deduplicate:
        raise ThdpackError("--share-prefixes and --deduplicate need sources, not --lengths.")
    if isinstance(given, str | os.PathLike):
        lengths = read_lengths(Location(given))
    else:
        lengths = as_lengths(given if hasattr(given, "__len__") else list(given))

    def try_layout(layout: Layout, _share_prefixes: bool) -> _Trial:
        partitions, ledger = _partition_lengths(lengths, request, layout.pack_size)
        totals, lower_bound = list[Totals](), 0
        ordered, bounds = np.zeros(0, np.int64), np.zeros(1, np.int64)
        for pieces in partitions:
            packs = plan_packs(pieces, layout, request.options.seed)
            targets = int(pieces.sum()) - len(pieces)
            totals.append(count_totals(pieces, packs.offsets, targets, layout))
            lower_bound += packs.lower_bound
            if not len(ordered):
                ordered, bounds = pieces[packs.order], packs.offsets
        return _Trial(add_totals(totals), ledger, lower_bound, ordered, bounds, added=ordered)

    yield try_layout


def _partition_lengths(
    lengths: NDArray[np.int64], request: Request, pack_size: int
) -> tuple[Iterator[NDArray[np.int64]], Ledger]:
    """The pieces' lengths in each partition, and the ledger, as in a build of one such source."""
    options, overlong = request.options, request.sources[0].options.overlong or Overlong.SPLIT
    rule = SourceRule(name="Of the lengths given", overlong=overlong)
    selection = Selection(rules=[rule], pack_size=pack_size, seed=options.seed)
    empty = Count(int(np.count_nonzero(lengths == 0)))
    ledger = Ledger(read=empty, dropped={"empty": empty}) if empty else Ledger()
    for reason, outside in request.sources[0].band.outside(lengths).items():
        if lost := _count(lengths[outside]):
            ledger += Ledger(read=lost, dropped={reason: lost})
            lengths = np.where(outside, 0, lengths)
    limit = PartitionLimit(documents=options.partition_documents, pack_size=pack_size)
    count = limit.partitions_for(_count(lengths))
    route = Route.by_piece(count, options.seed)
    partitions: list[list[NDArray[np.int32]]] = [[] for _ in range(count)]
    for first in range(0, len(lengths), LENGTHS_AT_A_TIME):
        selected = selection.pieces(_BareLengths(lengths[first : first + LENGTHS_AT_A_TIME], first))
        ledger += selected.ledgers[0]
        partition = route.section_of(selected.table)
        order = np.argsort(partition.astype(np.min_scalar_type(count)), kind="stable")
        ends = np.cumsum(np.bincount(partition, minlength=count))
        parts = np.split(selected.table["length"][order], ends[:-1])
        for pieces, part in zip(partitions, parts, strict=True):
            pieces.append(part)
    return (np.concatenate(pieces, dtype=np.int64) for pieces in partitions), ledger


def _count(lengths: NDArray[np.int64]) -> Count:
    return Count(int(np.count_nonzero(lengths)), int(lengths.sum()))


@dataclass(frozen=True)
class _BareLengths:
    """Documents of these lengths, with no tokens, for a selection to choose from."""

    lengths: NDArray[np.int64]
    first_row: int

    def table(self) -> DocumentTable:
        rows = np.flatnonzero(self.lengths)
        table = np.zeros(len(rows), dtype=DOCUMENT)
        table["row"], table["length"] = self.first_row + rows, self.lengths[rows]
        table["targets"] = table["length"] - 1
        return table

    def read_document(self, document: np.void) -> NDArray[Any]:
        raise AssertionError("only a document with a loss mask is read")


def _pack_costs(trial: _Trial) -> NDArray[np.float64]:
    """The cost of each pack. In a tree, a piece pays for its last tokens only."""
    lengths, added = trial.lengths.astype(np.int64), trial.added.astype(np.int64)
    attention, firsts = lengths**2 - (lengths - added) ** 2, trial.bounds[:-1]
    return pack_cost(np.add.reduceat(added, firsts), np.add.reduceat(attention, firsts))
