"""Sentences that several reports share: why documents were dropped, and what sharing would save."""

_LARGE_SAVING = 0.15  # of the tokens

# The ledger's reasons that do not explain themselves.
DROP_REASONS = {
    "below_min_length": "shorter than --min-length",
    "above_max_length": "longer than --max-length",
    "duplicate": "the same as an earlier document",
    "overlong_group": "a group that does not fit in one pack cannot be split",
}


def sharing_hint(shareable: float) -> str:
    """A sentence if sharing prefixes would save this share of the tokens and that is much."""
    if shareable < _LARGE_SAVING:
        return ""
    return (
        f"Documents begin alike: in a sample, --share-prefixes would save {shareable:.0%} of the "
        "positions (with --backend magi or torch)."
    )
