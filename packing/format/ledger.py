"""The ledger: an account of what became of every document and token that a source held."""

from dataclasses import dataclass, field, fields
from typing import Any


@dataclass(frozen=True)
class Count:
    """A number of documents and of their tokens."""

    documents: int = 0
    tokens: int = 0

    def __add__(self, other: "Count") -> "Count":
        return Count(self.documents + other.documents, self.tokens + other.tokens)

    def __sub__(self, other: "Count") -> "Count":
        return Count(self.documents - other.documents, self.tokens - other.tokens)

    def __bool__(self) -> bool:
        return bool(self.documents or self.tokens)


@dataclass(frozen=True, kw_only=True)
class Ledger:
    """What was read from a source, and how much of it was kept, truncated or dropped.

    In documents, read = kept + dropped. In tokens, read = kept + truncated + dropped.
    """

    read: Count = Count()
    kept: Count = Count()
    truncated: Count = Count()  # kept documents that lost their end, and the tokens lost
    dropped: dict[str, Count] = field(default_factory=dict)  # by reason
    split: Count = Count()  # kept documents that were cut into pieces
    repeated: Count = Count()  # further copies of kept documents; the packs hold kept + repeated
    notes: dict[str, int] = field(default_factory=dict)  # documents with a remark, by remark

    def __add__(self, other: "Ledger") -> "Ledger":
        sums: dict[str, Any] = {}
        for name in (f.name for f in fields(self)):
            ours, theirs = getattr(self, name), getattr(other, name)
            if isinstance(ours, dict):
                shared = {key: ours[key] + theirs[key] for key in ours.keys() & theirs.keys()}
                sums[name] = dict(sorted((ours | theirs | shared).items()))
            else:
                sums[name] = ours + theirs
        return Ledger(**sums)

    @property
    def all_dropped(self) -> Count:
        return sum(self.dropped.values(), Count())

    @property
    def stored_tokens(self) -> int:
        """The tokens in the packs, repeats included."""
        return self.kept.tokens + self.repeated.tokens

    @property
    def balances(self) -> bool:
        """Whether everything that was read is accounted for."""
        return self.read == self.kept + self.all_dropped + Count(0, self.truncated.tokens)
