"""Phrases that several reports share: on dropped documents, on sharing and on other extras."""

from collections.abc import Mapping
from typing import Any

from thdpack.pipelines.wording import percent

_LARGE_SAVING = 0.15  # of the tokens

# The ledger's reasons that do not explain themselves.
DROP_REASONS = {
    "below_min_length": "shorter than --min-length",
    "above_max_length": "longer than --max-length",
    "duplicate": "the same as an earlier document",
    "overlong_group": "a group that does not fit in one pack cannot be split",
}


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


def sharing_hint(shareable: float) -> str:
    """A sentence if sharing prefixes would save this share of the tokens and that is much."""
    if shareable < _LARGE_SAVING:
        return ""
    return (
        f"Documents begin alike: in a sample, --share-prefixes would save {shareable:.0%} of the "
        "positions (with --backend magi or torch)."
    )
