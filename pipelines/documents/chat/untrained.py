"""Finding where a template wrote the parts of a message that a row switches off or weighs.

A template may trim a content, or split it at its reasoning tags, so an offset in the content is not
an offset in the rendering. The content is cut into runs at its tags, at its parts and at the edges
of the untrained spans, and the conversation is rendered again with a marker on each side of each
run. Blanks and tags stay outside the markers, where the template treats them as before. Without
its markers, that rendering must be the real one, or the row is refused.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import NamedTuple

from thdpack.pipelines.documents.chat.messages import Conversation, Message
from thdpack.pipelines.documents.chat.probes import MARKER, marker
from thdpack.pipelines.documents.masks import Span
from thdpack.pipelines.documents.messages.loss_flags import merged
from thdpack.pipelines.documents.weights import WeightedSpan, weigh
from thdpack.pipelines.rows import RowError

_REASONING_TAG = re.compile(r"(</?think>)")


class _Atom(NamedTuple):
    """A run of text, or else one reasoning tag or one blank character."""

    text: str
    is_run: bool
    untrained: bool


def untrained_spans(conversation: Conversation, *, all_targets: bool) -> dict[int, list[Span]]:
    """For each message's place, the spans of its text to cut from the targets.

    Replies that are switched off whole are not among them, since whole turns are easier to find.
    """
    spans = {
        place: own
        for place, own in (conversation.untrained or {}).items()
        if own and (all_targets or conversation.is_target[place])
    }
    for place in conversation.switched_off if all_targets else ():
        message = conversation.messages[place]
        if message["role"] == "assistant":
            spans.pop(place, None)
        else:
            spans[place] = [(0, sum(map(len, _texts(message))))]
    return spans


def locate_weighted(
    conversation: Conversation,
    weighted: Mapping[int, list[WeightedSpan]],
    text: str,
    render: Callable[[Conversation], str],
) -> list[WeightedSpan]:
    """`locate` for spans with weights, which takes a rendering for each distinct weight."""
    by_weight: dict[float, dict[int, list[Span]]] = {}
    for place, spans in weighted.items():
        length = sum(map(len, _texts(conversation.messages[place])))
        runs, weights = weigh([(0, length)], spans)
        for span, weight in zip(runs, weights.tolist(), strict=True):
            if weight != 1:
                by_weight.setdefault(weight, {}).setdefault(place, []).append(span)
    return [
        (*span, weight)
        for weight, spans in by_weight.items()
        for span in merged(locate(conversation, spans, text, render))
    ]


def locate(
    conversation: Conversation,
    untrained: Mapping[int, list[Span]],
    text: str,
    render: Callable[[Conversation], str],
) -> list[Span]:
    """The spans of `text`, the conversation's rendering, that come from the untrained spans."""
    if not untrained:
        return []
    messages = list(conversation.messages)
    atoms: list[_Atom] = []  # of all these messages; atom `i` is between markers 2i and 2i + 1
    for place, spans in untrained.items():
        messages[place] = _bracketed(messages[place], spans, atoms)
    pieces = MARKER.split(render(replace(conversation, messages=messages)))
    numbers = list(map(int, pieces[1::2]))
    opened, closed = numbers[::2], numbers[1::2]
    if "".join(pieces[::2]) != text or [number + 1 for number in opened] != closed:
        raise _refusal("the chat template rewrites the text around it")
    offsets = list(accumulate(map(len, pieces[:-1:2])))
    holes = []
    for number, start, stop in zip(opened, offsets[::2], offsets[1::2], strict=True):
        if atoms[number // 2].untrained:
            holes.append((start, stop))
        holes += _beside(text, start, atoms, number // 2, -1)
        holes += _beside(text, stop, atoms, number // 2, 1)
    return holes


def _texts(message: Message) -> list[str]:
    content = message.get("content", "")
    if not isinstance(content, str | list):
        raise _refusal("the message's content is a JSON value and not text")
    return [content] if isinstance(content, str) else [part["text"] for part in content]


def _bracketed(message: Message, spans: list[Span], atoms: list[_Atom]) -> Message:
    """A copy of the message with markers around each run. Its atoms are added to `atoms`."""
    texts = _texts(message)
    untrained = bytearray(sum(map(len, texts)))
    for start, stop in spans:
        untrained[start:stop] = b"\1" * len(untrained[start:stop])
    first, start, marked = len(atoms), 0, []
    for text in texts:
        pieces = []
        flags = untrained[start : start + len(text)]
        for atom in _atoms(text, flags, has_tags=message["role"] == "assistant"):
            number = 2 * len(atoms)
            pieces.append(
                marker(number) + atom.text + marker(number + 1) if atom.is_run else atom.text
            )
            atoms.append(atom)
        marked.append("".join(pieces))
        start += len(text)
    if "".join(texts).strip() and not any(atom.is_run for atom in atoms[first:]):
        raise _refusal("the message has nothing but reasoning tags")
    atoms.append(_Atom("", is_run=True, untrained=False))  # keeps this message from the next
    if isinstance(message.get("content"), list):
        return message | {"content": [{"type": "text", "text": text} for text in marked]}
    return message | {"content": marked[0]} if marked[0] else message


def _atoms(text: str, untrained: bytearray, *, has_tags: bool) -> Iterator[_Atom]:
    """A text as atoms. `untrained` has a 1 for each of its characters that is switched off."""
    pieces = _REASONING_TAG.split(text) if has_tags else [text]
    bounds = pairwise(accumulate(map(len, pieces), initial=0))
    for number, (start, stop) in enumerate(bounds):
        if number % 2:
            yield _Atom(text[start:stop], False, any(untrained[start:stop]))
            continue
        for same in re.finditer(b"\0+|\1+", untrained[start:stop]):
            piece, off = text[start + same.start() : start + same.end()], bool(same[0][0])
            before, run, after = piece.partition(piece.strip() or "\0")
            yield from (_Atom(blank, False, off) for blank in before)
            if run:
                yield _Atom(run, True, off)
            yield from (_Atom(blank, False, off) for blank in after)


def _beside(text: str, at: int, atoms: list[_Atom], run: int, step: int) -> Iterator[Span]:
    """The untrained blanks and tags on one side of a run, which starts or stops at `at`.

    The template may have trimmed the blanks, or put its own around a tag.
    """
    for number in range(run + step, len(atoms) if step > 0 else -1, step):
        atom, edge = atoms[number], at
        if atom.is_run:
            return
        if not atom.text.isspace():
            while 0 <= (next_to := min(edge, edge + step)) < len(text) and text[next_to].isspace():
                edge += step
        beyond = edge + step * len(atom.text)
        if text[max(0, min(edge, beyond)) : max(edge, beyond)] == atom.text:
            if atom.untrained:
                yield min(at, beyond), max(at, beyond)
            at = beyond
        elif not atom.text.isspace():
            return


def _refusal(reason: str) -> RowError:
    return RowError(
        "uncertain_mask",
        f"Some text has a loss flag of its own, but cannot be found for certain: {reason}. "
        "Flag whole replies instead, or give a --chat-template that writes a content as it is.",
    )
