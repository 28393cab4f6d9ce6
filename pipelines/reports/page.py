"""The page that `thdpack inspect --html` writes.

It has no script and fetches nothing, and its template escapes all text.
"""

from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np
from numpy.typing import NDArray

from thdpack.packing.balance import pack_cost
from thdpack.packing.dataset import Dataset
from thdpack.packing.errors import printable
from thdpack.packing.format.manifest import Manifest
from thdpack.packing.pack import Document, Pack
from thdpack.pipelines import wording
from thdpack.pipelines.reports import tables
from thdpack.pipelines.reports.document_text import Captions
from thdpack.pipelines.reports.summary import Summary, sample_costs

_USES = ("targets", "context", "alignment", "tail")  # CSS classes for `position_uses`
_COST_BINS = 40
_MAPPED_PACKS = 24
_MAP_COLUMNS = 1024
_MOST_OUTLINES = 256  # in one pack; more would be narrower than their own borders
_COLOURS = 8  # for sources; with more sources, the smallest share the last


@dataclass(frozen=True, kw_only=True)
class _Span:
    """Part of a pack's width, in percent."""

    left: float
    width: float
    label: str
    is_branch: bool = False  # of a tree, after its first document


def render_page(dataset: Dataset, summary: Summary) -> str:
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters.update(
        percent=wording.percent, compact=wording.compact, number="{:,}".format
    )
    template = files("thdpack.pipelines.reports").joinpath("page.html.jinja").read_text("utf-8")
    sources, other_sources = tables.listed_sources(summary)
    uses, colours = tables.position_uses(summary), _source_colours(summary)
    return environment.from_string(template).render(
        name=dataset.location.absolute().name,
        summary=summary,
        positions=summary["packs"] * summary["pack_size"],
        overview=tables.overview(summary),
        uses=list(zip(_USES[: len(uses) - 2] + _USES[2:], uses, strict=True)),
        lengths=tables.length_table(summary),
        length_shares=tables.length_shares(summary),
        colours=colours,
        legend=_legend(summary, colours),
        costs=_cost_histogram(dataset),
        mixture=tables.mixture_table(sources),
        sources=sources,
        other_sources=other_sources,
        describe_source=tables.describe_source,
        ledger=tables.ledger_table(summary["ledger"]),
        remarks=tables.remark_lines(summary),
        ignored=tables.ignored_table(summary),
        maps=_maps(dataset, colours),
    )


def _cost_histogram(dataset: Dataset) -> dict[str, Any]:
    """A histogram of the packs' costs, as shares of the cost of a pack that is one document."""
    size = dataset.layout.pack_size
    costs = sample_costs(dataset) / pack_cost(size, size * size)
    low = min(int(5 * costs.min(initial=1)), 4) / 5
    counts, edges = np.histogram(costs, _COST_BINS, range=(low, 1))
    bins = [
        {"low": edges[i], "high": edges[i + 1], "packs": count}
        for i, count in enumerate(counts.tolist())
    ]
    ticks = np.linspace(low, 1, 5)
    return {"bins": bins, "ticks": ticks, "packs": len(costs), "most": max(1, int(counts.max()))}


def _source_colours(summary: Summary) -> list[int]:
    """The number of each source's colour, from the source with the most tokens."""
    order = np.argsort([-source["tokens"] for source in summary["sources"]], kind="stable")
    colours: list[int] = np.minimum(np.argsort(order), _COLOURS - 1).tolist()
    return colours


def _legend(summary: Summary, colours: list[int]) -> list[str]:
    """What each colour stands for."""
    names = [
        summary["sources"][colours.index(colour)]["name"] for colour in range(max(colours) + 1)
    ]
    if len(colours) > _COLOURS:
        names[-1] = f"{len(colours) - _COLOURS + 1:,} other sources"
    return names


def _maps(dataset: Dataset, colours: list[int]) -> list[dict[str, Any]]:
    """Pictures of the first packs. Packs are stored in random order, so they are a fair sample."""
    count = min(_MAPPED_PACKS, dataset.manifest.shards[0].packs) if len(dataset) else 0
    captions, maps = Captions(dataset.manifest), []
    for pack in map(dataset.__getitem__, range(count)):
        documents = pack.documents()
        starts = _own_starts(documents)
        maps.append(
            {
                "fills": _fills(pack, starts, dataset.manifest, colours),
                "outlines": _outlines(documents, starts, len(pack.input_ids), captions),
                "documents": len(documents),
            }
        )
    return maps


def _own_starts(documents: list[Document]) -> NDArray[np.int64]:
    """Where the positions start that each document is the first to hold."""
    firsts, lasts = np.array([document.positions[[0, -1]] for document in documents]).T
    starts: NDArray[np.int64] = np.maximum(firsts, np.append(0, lasts[:-1] + 1))
    return starts


def _fills(
    pack: Pack, starts: NDArray[np.int64], manifest: Manifest, colours: list[int]
) -> list[_Span]:
    """The runs of a pack that have one use and one source, at the resolution of a screen."""
    uses = np.where(pack.real_mask(), np.where(pack.loss_mask, 0, 1), 2)
    uses[int(manifest.layout.slots(np.diff(pack.cu_seqlens)).sum()) :] = 3
    columns = min(len(uses), _MAP_COLUMNS)
    positions = (2 * np.arange(columns) + 1) * len(uses) // (2 * columns)
    sources = pack.origins["source"][starts.searchsorted(positions, side="right") - 1]
    uses, colour = uses[positions], np.take(colours, sources)
    firsts = np.flatnonzero(np.diff(uses * _COLOURS + colour, prepend=-1))
    return [
        _Span(
            left=100 * first / columns,
            width=100 * width / columns,
            label=f"{_USES[uses[first]]} source-{colour[first]}",
        )
        for first, width in zip(firsts, np.diff(firsts, append=columns), strict=True)
    ]


def _outlines(
    documents: list[Document], starts: NDArray[np.int64], pack_size: int, captions: Captions
) -> list[_Span]:
    """The outline and caption of each of a pack's widest documents, with the padding after it."""
    edges = 100 * np.append(starts, pack_size) / pack_size
    widest = np.argsort(-np.diff(edges), kind="stable")[:_MOST_OUTLINES]
    return [
        _Span(
            left=edges[number],
            width=edges[number + 1] - edges[number],
            label=captions.of(number, documents[number]),
            is_branch=starts[number] > documents[number].positions[0],
        )
        for number in sorted(widest.tolist())
    ]
