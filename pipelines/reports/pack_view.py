"""What `thdpack show` prints: one pack, document by document.

Each line of data starts with a label: target, context or padding. So the view can be read without
colour, and a document's text cannot be mistaken for a heading.

In a tree, the context that a document shares with the one before is one line, labelled shared. Its
targets are always shown, since documents may train on different parts of what they share.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.text import Text

from thdpack.packing.dataset import Dataset
from thdpack.packing.errors import ThdpackError
from thdpack.packing.pack import Document, Pack, te_rows
from thdpack.pipelines.reports.document_text import Captions, Decode, decode_span, decoder_for
from thdpack.pipelines.reports.terminal import plain, stdout_console
from thdpack.pipelines.wording import plural

_STYLES = {"target": "green", "context": "blue", "shared": "magenta", "padding": "yellow"}
_BRIEF_ENDS = 120  # characters


@dataclass(frozen=True, kw_only=True)
class _Stretch:
    """Consecutive positions that are of one kind, have one weight and go to one rank."""

    kind: str
    text: str
    rank: int | None = None
    weight: float | None = None  # of a target, in a dataset with weights


def print_pack(
    dataset: Dataset,
    number: int,
    *,
    ids: bool,
    brief: bool,
    cp_size: int | None,
    captions: Captions | None = None,
) -> None:
    """Print a pack. With `cp_size`, also show which rank gets each token under TE."""
    if not -len(dataset) <= number < len(dataset):
        raise ThdpackError(
            f"PACK is {number}, but {dataset.location} has packs 0 to {len(dataset) - 1}."
        )
    if cp_size is not None:
        dataset.require("te", cp_size)
    pack, console = dataset[number], stdout_console()
    captions = captions or Captions(dataset.manifest)
    decode = None if ids else decoder_for(dataset)
    ranks = None if cp_size is None else _te_ranks(pack, cp_size)
    console.print(plain(_pack_heading(pack, number % len(dataset)), "bold"), soft_wrap=True)
    documents, paddings = pack.documents(), _padding_after(pack)
    for at, document in enumerate(documents):
        shared = _shared_tokens(documents[at - 1], document) if at else 0
        stretches = [
            *_stretches(document, at, shared, decode, ranks),
            *_padding(paddings[at], ranks),
        ]
        lines = [Text(), plain(captions.of(at, document), "bold")]
        for stretch, label in zip(stretches, _labels(stretches, cp_size), strict=True):
            lines += _lines(console, stretch, label, brief)
        console.print(Text("\n").join(lines), soft_wrap=True)


def _pack_heading(pack: Pack, number: int) -> str:
    real, documents = int(pack.cu_seqlens[-1]), plural(len(pack.origins), "document")
    if pack.trees:
        tokens, trees = int(pack.lengths().sum()), len(pack.cu_seqlens) - 1
        documents += f" of {plural(tokens, 'token')} in {plural(trees, 'tree')}"
    return (
        f"Pack {number}: {documents}, {plural(real, 'real token')} "
        f"({plural(int(pack.document_mask().sum()), 'target')}), "
        f"{plural(len(pack.input_ids) - real, 'position')} of padding"
    )


def _te_ranks(pack: Pack, cp_size: int) -> NDArray[np.int64]:
    ranks = np.empty(len(pack.input_ids), np.int64)
    for rank in range(cp_size):
        ranks[te_rows(pack.cu_seqlens_padded, cp_size, rank)] = rank
    return ranks


def _shared_tokens(before: Document, document: Document) -> int:
    """How many tokens a document has in common with the one before it in its tree."""
    if before.positions[0] != document.positions[0]:
        return 0
    count = min(len(before.input_ids), len(document.input_ids))
    return int(np.append(before.input_ids[:count] == document.input_ids[:count], False).argmin())


def _padding_after(pack: Pack) -> list[range]:
    """For each document, its slot's padding if it is the slot's last."""
    starts = pack.paths()[np.cumsum(pack.lengths()) - pack.lengths()]
    slots, edges = pack.cu_seqlens_padded.searchsorted(starts), pack.cu_seqlens_padded
    ends, is_last = edges[:-1] + np.diff(pack.cu_seqlens), np.diff(slots, append=-1) != 0
    return [
        range(ends[slot], edges[slot + 1]) if last else range(0)
        for slot, last in zip(slots, is_last, strict=True)
    ]


def _stretches(
    document: Document,
    number: int,
    shared: int,
    decode: Decode | None,
    ranks: NDArray[np.int64] | None,
) -> Iterator[_Stretch]:
    tokens: list[int] = document.input_ids.tolist()
    mask, weights = document.loss_mask, document.weights
    is_shared = ~mask & (np.arange(len(mask)) < shared)
    ranks = None if ranks is None else ranks[document.positions]
    for start, stop in _runs(mask, is_shared, weights, ranks):
        kind = "target" if mask[start] else "context"
        if is_shared[start]:
            kind, text = "shared", f"{plural(stop - start, 'token')}, as in document {number - 1}"
        elif decode:
            text = decode_span(decode, tokens, start, stop)
        else:
            text = " ".join(map(str, tokens[start:stop]))
        yield _Stretch(
            kind=kind,
            text=text,
            rank=None if ranks is None else int(ranks[start]),
            weight=float(weights[start]) if weights is not None and mask[start] else None,
        )


def _padding(positions: range, ranks: NDArray[np.int64] | None) -> Iterator[_Stretch]:
    own = np.zeros(len(positions)) if ranks is None else ranks[positions.start : positions.stop]
    for start, stop in _runs(own):
        rank = None if ranks is None else int(own[start])
        yield _Stretch(kind="padding", text=plural(stop - start, "position"), rank=rank)


def _runs(*columns: NDArray[Any] | None) -> Iterator[tuple[int, int]]:
    """The start and stop of each run in which none of these changes."""
    given = [column for column in columns if column is not None]
    changes = np.any([column[1:] != column[:-1] for column in given], axis=0)
    return pairwise(sorted({0, len(given[0]), *(np.flatnonzero(changes) + 1).tolist()}))


def _labels(stretches: list[_Stretch], cp_size: int | None) -> list[str]:
    """Labels of one width, such as "rank 0 context" and "target 0.5"."""
    digits = len(str((cp_size or 1) - 1))
    kinds = [s.kind if s.weight is None else f"{s.kind} {s.weight:g}" for s in stretches]
    width = max(len("context"), *map(len, kinds))
    return [
        ("" if stretch.rank is None else f"rank {stretch.rank:>{digits}} ") + kind.ljust(width)
        for stretch, kind in zip(stretches, kinds, strict=True)
    ]


def _lines(console: Console, stretch: _Stretch, label: str, brief: bool) -> Iterator[Text]:
    rule, newline = ("|", "\\n") if console.options.ascii_only else ("│", "↵")
    parts = [stretch.text]
    if brief and len(stretch.text) > 3 * _BRIEF_ENDS:
        parts = [stretch.text[:_BRIEF_ENDS], stretch.text[-_BRIEF_ENDS:]]
    gutter, style = f"  {label} {rule} ", _STYLES[stretch.kind]
    for number, part in enumerate(parts):
        if number:
            left_out = f"  {'...':<{len(label)}} {rule} {len(stretch.text) - 2 * _BRIEF_ENDS:,}"
            yield Text(f"{left_out} characters left out", "dim")
        *ended, last = part.split("\n")
        lines = [plain(line, style) + Text(newline, "dim") for line in ended]
        for line in lines + [plain(last, style)] * bool(last or not ended):
            room = max(10, console.width - len(gutter))
            for wrapped in line.wrap(console, room) if console.is_terminal else [line]:
                yield Text.assemble((gutter, "dim"), wrapped)
                gutter = f"  {' ' * len(label)} {rule} "
