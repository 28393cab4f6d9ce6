"""What `thdpack plan` prints: the cost of each layout, as a table or as JSON."""

from collections.abc import Sequence
from typing import Any

from thdpack.packing.format.ledger import Count
from thdpack.packing.format.totals import Totals
from thdpack.packing.layout import CONTIGUOUS_FLAG
from thdpack.pipelines.driver.compare_layouts import ContiguousCost, LayoutCost
from thdpack.pipelines.reports.phrases import sharing_hint
from thdpack.pipelines.wording import percent, plural

_HELD_OUT = ("", "held out")
_HEADINGS = (
    ("Pack", "size"),
    ("", "Backend"),
    ("CP", "size"),
    ("", "Packs"),
    ("Targets", "a pack"),
    ("Alignment", "padding"),
    ("Tail", "padding"),
    ("Documents", "cut"),
    ("", "dropped"),
    _HELD_OUT,
    ("Slowest", "rank*"),
)
_CONTIGUOUS_HEADINGS = (
    ("Pack", "size"),
    ("CP", "size"),
    ("", "Packs"),
    ("Padding", "saved"),
    ("Slowest CP rank*", "in attention"),
    ("", "in a step"),
)
_SHARING_HEADINGS = (
    ("Pack", "size"),
    ("", "Backend"),
    ("CP", "size"),
    ("Packs", "whole"),
    ("", "shared"),
    ("Times", "fewer"),
    ("Tokens", "shared"),
)


def cost_json(cost: LayoutCost) -> dict[str, Any]:
    layout, totals, ledger = cost.layout, cost.totals, cost.ledger
    kinds = ("real", "targets", "alignment_padding", "tail_padding")
    return {
        "backend": layout.backend,
        "cp_size": layout.cp_size,
        "pack_size": layout.pack_size,
        "alignment": layout.alignment,
        "packs": totals.packs,
        "documents": totals.documents,
        "tokens": {kind: getattr(totals, kind) for kind in kinds},
        "shared_tokens": totals.shared,
        "lower_bound": cost.lower_bound,
        "documents_split": ledger.split.documents,
        "documents_truncated": ledger.truncated.documents,
        "documents_dropped": {reason: count.documents for reason, count in ledger.dropped.items()},
        "slowest_rank_factor": cost.slowest_rank_factor,
        "contiguous": cost.contiguous and _contiguous_json(cost, cost.contiguous),
        "share_prefixes": cost.unshared is not None,
        "packs_unshared": (cost.unshared or totals).packs,
        "shareable": cost.shareable,
    }


def _contiguous_json(cost: LayoutCost, contiguous: ContiguousCost) -> dict[str, Any]:
    return {
        "packs": contiguous.totals.packs,
        "padding_saved": cost.totals.alignment_padding - contiguous.totals.alignment_padding,
        "attention_factor": contiguous.attention_factor,
        "step_factor": contiguous.step_factor,
    }


def cost_table(costs: Sequence[LayoutCost], dp_size: int, global_batch: int) -> str:
    """The table, as plain text so that a narrow terminal cuts off no number."""
    rows = [*zip(*_HEADINGS, strict=True), *map(_cells, costs)]
    if not any(map(_held_out, costs)):
        at = _HEADINGS.index(_HELD_OUT)
        rows = [row[:at] + row[at + 1 :] for row in rows]
    note = (
        "* Modelled: a step's time over its time if no rank waited, with "
        f"{plural(dp_size, 'data-parallel rank')}\n  and {plural(global_batch, 'pack')} a step. "
        "Padding is a share of all positions."
    )
    return "\n".join([*_aligned(rows), "", note, *_sharing_table(costs), *_contiguous_table(costs)])


def _sharing_table(costs: Sequence[LayoutCost]) -> list[str]:
    """What sharing prefixes saves or, if it was not asked for, a word if it would save much."""
    rows = [_sharing_cells(cost, cost.unshared) for cost in costs if cost.unshared]
    if not rows:
        hint = sharing_hint(max(cost.shareable for cost in costs))
        return ["", hint, "Add it here for the exact number of packs."] if hint else []
    lines = [
        "",
        "With --share-prefixes:",
        *_aligned([*zip(*_SHARING_HEADINGS, strict=True), *rows]),
    ]
    if len(rows) < len(costs):
        lines += ["", "te cannot take trees, so its rows above are for whole documents."]
    return lines


def _sharing_cells(cost: LayoutCost, unshared: Totals) -> tuple[str, ...]:
    layout, totals = cost.layout, cost.totals
    return (
        f"{layout.pack_size:,}",
        layout.backend,
        str(layout.cp_size),
        f"{unshared.packs:,}",
        f"{totals.packs:,}",
        f"{unshared.packs / totals.packs:.2f}" if totals.packs else "-",
        percent(totals.shared, totals.real + totals.shared),
    )


def _contiguous_table(costs: Sequence[LayoutCost]) -> list[str]:
    """What TE's contiguous split would save and cost, for the layouts that it applies to."""
    rows = [_contiguous_cells(cost, cost.contiguous) for cost in costs if cost.contiguous]
    if not rows:
        return []
    return [
        "",
        f"With te on unaligned data (train with {CONTIGUOUS_FLAG}):",
        *_aligned([*zip(*_CONTIGUOUS_HEADINGS, strict=True), *rows]),
        "",
        "* Modelled: its time over the mean of the CP ranks. With aligned data that is 1.00.",
    ]


def _aligned(rows: Sequence[tuple[str, ...]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.rjust, row, widths)).rstrip() for row in rows]


def _contiguous_cells(cost: LayoutCost, contiguous: ContiguousCost) -> tuple[str, ...]:
    layout, saved = cost.layout, _contiguous_json(cost, contiguous)["padding_saved"]
    return (
        f"{layout.pack_size:,}",
        str(layout.cp_size),
        f"{contiguous.totals.packs:,}",
        percent(saved, cost.totals.packs * layout.pack_size),
        f"{contiguous.attention_factor:.2f}",
        f"{contiguous.step_factor:.2f}",
    )


def _held_out(cost: LayoutCost) -> int:
    return cost.ledger.dropped.get("held_out", Count()).documents


def _cells(cost: LayoutCost) -> tuple[str, ...]:
    layout, totals, ledger = cost.layout, cost.totals, cost.ledger
    positions = totals.packs * layout.pack_size
    return (
        f"{layout.pack_size:,}",
        layout.backend,
        str(layout.cp_size),
        f"{totals.packs:,}",
        f"{totals.targets / max(totals.packs, 1):,.0f}",
        percent(totals.alignment_padding, positions),
        percent(totals.tail_padding, positions),
        f"{ledger.split.documents + ledger.truncated.documents:,}",
        f"{ledger.all_dropped.documents - _held_out(cost):,}",
        f"{_held_out(cost):,}",
        f"{cost.slowest_rank_factor:.2f}",
    )
