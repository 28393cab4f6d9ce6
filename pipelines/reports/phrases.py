"""Phrases that several reports share: on dropped documents, planning, sharing and other extras."""

from collections.abc import Mapping
from typing import Any

from thdpack.pipelines.wording import gap_to_bound, percent

_LARGE_SAVING = 0.15  # of the tokens
_LARGE_LOSS = 0.1  # likewise

# The ledger's reasons that do not explain themselves.
DROP_REASONS = {
    "below_min_length": "shorter than --min-length",
    "above_max_length": "longer than --max-length",
    "duplicate": "the same as an earlier document",
    "overlong_group": "a group that does not fit in one pack cannot be split",
}


def describe_gap(packs: int, bound: int, partitions: int, *, trees: bool) -> str:
    """How far a plan is from its lower bound, which for trees leaves out most repeated prefixes."""
    caveat = ", a loose one for trees" if trees and packs > bound else ""
    return gap_to_bound(packs, bound, partitions) + caveat


def describe_sharing(real: int, shared: int) -> str:
    """What trees saved, for documents with `shared` more tokens than they take positions."""
    return (
        f"{shared:,} of the documents' {real + shared:,} tokens ({percent(shared, real + shared)}) "
        f"are shared: {(real + shared) / max(real, 1):.2f} times fewer positions"
    )


def describe_extras(extras: Mapping[str, Any]) -> str:
    """A list of a manifest's extras other than trees. It is empty if there are none."""
    named = {"weights": "weights on the targets", "groups": "groups that stay in one pack"}
    parts = [phrase for name, phrase in named.items() if extras[name]]
    for kind in ("document", "token"):
        if names := extras[f"{kind}_fields"]:
            parts.append(f"kept for each {kind}: {', '.join(names)}")
    return "; ".join(parts)


def overlong_hint(ledger: Mapping[str, Any]) -> str:
    """A sentence if a ledger dropped a large share of its tokens because of the pack size."""
    lost, read = ledger["dropped"].get("overlong", {}).get("tokens", 0), ledger["read"]["tokens"]
    if not lost or lost < _LARGE_LOSS * read:
        return ""
    return (
        f"{percent(lost, read)} of the tokens were dropped, in documents longer than a pack. To "
        "keep more, build from the files with a larger --pack-size or with --overlong truncate."
    )


def sharing_hint(shareable: float) -> str:
    """A sentence if sharing prefixes would save this share of the tokens and that is much."""
    if shareable < _LARGE_SAVING:
        return ""
    return (
        f"Documents begin alike: in a sample, --share-prefixes would save {shareable:.0%} of the "
        "positions (with --backend magi or torch)."
    )
