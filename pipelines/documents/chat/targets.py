"""Finding which characters of a rendered conversation are targets.

The template's trace gives the segment of each assistant message, and the turn frame says what to
cut from its two ends. The rendering is never searched for a message's text. As a check, each new
outline is first rendered with markers as texts: the markers of the target messages, and no others,
must fall inside the targets.
"""

import re
from collections.abc import Collection
from typing import Any

from thdpack.pipelines.documents.chat.dialect import Dialect
from thdpack.pipelines.documents.chat.inventory import Item, Kind
from thdpack.pipelines.documents.chat.limits import Budget
from thdpack.pipelines.documents.chat.messages import Conversation, Message
from thdpack.pipelines.documents.chat.probes import MARKER, find_markers, probe, try_render
from thdpack.pipelines.documents.chat.template import Rendering, Segment, Template
from thdpack.pipelines.documents.chat.turn_frame import TurnFrame, first_word
from thdpack.pipelines.documents.masks import Span
from thdpack.pipelines.rows import RowError

_REMEDY = (
    "Put {% generation %} and {% endgeneration %} around the assistant's part in a copy of the "
    "template and give it with --chat-template. Or, if no reply is switched off or left empty, "
    "train on every token with --targets all."
)
MERGES_REPLIES = "the template merges assistant messages that are not all trained alike"


def uncertain(reason: str) -> RowError:
    return RowError(
        "uncertain_mask", f"The targets cannot be told for certain: {reason}. {_REMEDY}"
    )


def _replies(messages: list[Message]) -> dict[int, int]:
    """Each reply's place, by the message's `id`."""
    return {id(each): place for place, each in enumerate(messages) if each["role"] == "assistant"}


def _by_place(
    turns: dict[int, list[Span]], replies: dict[int, int], empty: Collection[int]
) -> dict[int, list[Span]]:
    """The same turns, keyed by their replies' places instead of their messages' `id`."""
    if turns.keys() <= replies.keys():
        return {replies[identity]: spans for identity, spans in turns.items()}
    places = list(replies.values())  # the template works on copies, and may skip the empty replies
    if len(turns) != len(places):
        places = [place for place in places if place not in empty]
    if len(turns) != len(places):
        raise uncertain(MERGES_REPLIES)
    return dict(zip(places, turns.values(), strict=True))


class TargetFinder:
    """Finds targets for one template and one setting of its variables.

    `added` matches the tokenizer's added tokens. `by_prefixes` is for templates whose loop cannot
    be traced: segments then come from rendering the first message, the first two, and so on. Raises
    RowError if the targets of even a simple conversation cannot be found.
    """

    def __init__(
        self,
        template: Template,
        dialect: Dialect,
        settings: dict[str, Any],
        added: re.Pattern[str],
        *,
        by_prefixes: bool,
    ) -> None:
        self._template, self._added = template, added
        self._by_prefixes = by_prefixes

        def render(roles: tuple[str, ...], prompt: bool) -> Rendering | None:
            messages = dialect.adapt(probe(*roles, arguments={}))
            rendering = try_render(template, messages, settings, prompt=prompt)
            if rendering and by_prefixes and not prompt:
                return self._with_prefixes(rendering, messages, settings)
            return rendering

        frame = TurnFrame.learn(render)
        if frame is None:
            raise uncertain(
                "the template does not write the assistant's words with the assistant's turn"
            )
        self._frame = frame
        exchange = Conversation(dialect.adapt(probe("user", "assistant")), [False, True], settings)
        items = [Item(Kind.CONTENT, 0), Item(Kind.CONTENT, 1)]
        self.verify(exchange, try_render(template, exchange.messages, settings), items)

    @property
    def has_ending(self) -> bool:
        """Whether the template writes anything after a reply, such as an end-of-turn token."""
        return self._frame.has_ending

    def spans(
        self, conversation: Conversation, rendering: Rendering, empty: Collection[int] = ()
    ) -> list[Span]:
        """The spans of the rendering that belong to the conversation's target messages.

        `empty` holds the places of the replies of which the template writes nothing.
        """
        turns, is_target = self._turns(conversation, rendering), conversation.is_target
        replies = _replies(conversation.messages)
        if all(is_target[place] for place in replies.values()):
            return [span for spans in turns.values() for span in spans]
        by_reply = _by_place(turns, replies, empty)
        return [span for place, spans in by_reply.items() if is_target[place] for span in spans]

    def spans_by_reply(
        self, conversation: Conversation, rendering: Rendering, empty: Collection[int]
    ) -> dict[int, list[Span]]:
        """For each reply's place, the spans that are targets if it is one."""
        turns = self._turns(conversation, rendering)
        return _by_place(turns, _replies(conversation.messages), empty)

    def merged_replies(
        self, marked: Conversation, rendering: Rendering, items: list[Item], empty: Collection[int]
    ) -> set[tuple[int, int]]:
        """The places of each reply that is written in another reply's turn, and of that one."""
        by_reply = self.spans_by_reply(marked, rendering, empty)
        return {
            (place, owner)
            for owner, spans in by_reply.items()
            for start, stop in spans
            for number, _ in find_markers(rendering.text[start:stop], len(items))
            if (place := items[number].place) is not None and place != owner
        }

    def _turns(self, conversation: Conversation, rendering: Rendering) -> dict[int, list[Span]]:
        if self._by_prefixes:
            rendering = self._with_prefixes(
                rendering, conversation.messages, conversation.variables
            )
        if rendering.generation_spans:
            return self._tagged_turns(rendering)
        return self._traced_turns(rendering)

    def verify(
        self,
        marked: Conversation,
        rendering: Rendering | None,
        items: list[Item],
        empty: Collection[int] = (),
    ) -> None:
        """Check the targets of a conversation whose texts are markers, or raise RowError.

        `items` says what each marker stands for. A target's content must be inside the targets,
        and nothing of another message may be.
        """
        if rendering is None:
            raise uncertain("the template accepts these roles only with certain contents")
        is_inside = bytearray(len(rendering.text))
        for start, stop in self.spans(marked, rendering, empty):
            is_inside[start:stop] = b"\1" * len(is_inside[start:stop])
        for number, start in find_markers(rendering.text, len(items)):
            kind, place, _ = items[number]
            inside = bool(is_inside[start])
            if place is None or inside == marked.is_target[place]:
                continue
            # A tool's result may repeat the name of the call, and tags may leave reasoning out.
            if inside or kind is Kind.CONTENT:
                raise uncertain(
                    f"the template writes message {place + 1} ({marked.messages[place]['role']}) "
                    f"{'inside another' if inside else 'outside its own'} turn"
                )

    def header_words(self, marked: Conversation, rendering: Rendering) -> set[str]:
        """The words that would count as part of a header, if a text in a marker's place had one."""
        if self._by_prefixes:
            rendering = self._with_prefixes(rendering, marked.messages, marked.variables)
        headers = (*self._frame.headers, *self._frame.headers_after_tool)
        starts = {MARKER.split(rendering.text[s.start : s.stop])[0] for s in rendering.segments}
        rests = (h.removeprefix(start) for h in headers for start in starts if h.startswith(start))
        return set(map(first_word, rests)) - {""}

    def _traced_turns(self, rendering: Rendering) -> dict[int, list[Span]]:
        """The target spans of each assistant message, keyed by the message's `id`."""
        text, segments = rendering.text, rendering.segments
        turns: dict[int, list[Span]] = {}
        for place, (start, stop, message, _) in enumerate(segments):
            if message["role"] != "assistant":
                continue
            if id(message) not in turns:
                start += self._header_length(text, segments, place)
            following = segments[place + 1] if place + 1 < len(segments) else None
            interrupted = following is not None and following.enclosing is message
            spans = turns.setdefault(id(message), [])
            spans.append((start, self._target_end(text, start, stop, interrupted)))
            if following is None and (eos := self._template.eos) and text[stop:].strip() == eos:
                spans.append((text.rindex(eos), text.rindex(eos) + len(eos)))
        return turns

    def _header_length(self, text: str, segments: list[Segment], place: int) -> int:
        """How many characters at the start of an assistant's segment are its header.

        A segment that continues the assistant's turn, as a tool call can, may have none.
        """
        start, stop, message, _ = segments[place]
        previous = segments[place - 1].message["role"] if place else "user"
        usual, after_tool = self._frame.headers, self._frame.headers_after_tool
        headers = (*usual, *after_tool) if previous == "tool" else usual
        if not place:
            headers += tuple(self._frame.opening + header for header in usual)
        matching = [len(header) for header in headers if text.startswith(header, start, stop)]
        if matching:
            return max(matching)
        continues = previous == "assistant" or "tool_calls" in message
        if continues and first_word(text[start:stop]) != first_word(usual[-1]):
            return 0
        raise uncertain(
            f"an assistant's turn starts with {text[start:stop][:40]!r} and not with the "
            f"template's usual header {usual[-1]!r}"
        )

    def _target_end(self, text: str, start: int, stop: int, interrupted: bool) -> int:
        """Where a reply's target ends: just after its end-of-turn token.

        Some templates have no such token. The model then stops by writing the next turn's first
        token, so that one is included.
        """
        if interrupted or not self._frame.has_ending:
            following = self._added.match(text, stop)
            return following.end() if following else stop
        turn = text[start:stop]
        for trailer in self._frame.trailers:
            turn = turn.removesuffix(trailer)
        return start + len(turn.rstrip())

    def _tagged_turns(self, rendering: Rendering) -> dict[int, list[Span]]:
        """`_traced_turns` for a template that marks its targets with generation tags.

        The tags are obeyed, except that a header inside them is left out. So is the end of a
        generation prompt, such as the opening of a reasoning block.
        """
        turns: dict[int, list[Span]] = {}
        segments = iter(rendering.segments)
        upcoming, reply = next(segments, None), None
        for start, stop in rendering.generation_spans:
            while upcoming is not None and upcoming.start <= start:
                if upcoming.message["role"] == "assistant":
                    reply = upcoming
                upcoming = next(segments, None)
            if reply is not None and (reply.start == start or self._frame.is_prompted):
                text, headers = rendering.text, self._frame.headers
                header = next((h for h in headers if text.startswith(h, reply.start, stop)), "")
                start = max(start, reply.start + len(header))
            if start < stop:
                turns.setdefault(id(reply.message) if reply else 0, []).append((start, stop))
        return turns

    def _with_prefixes(
        self, rendering: Rendering, messages: list[Message], variables: dict[str, Any]
    ) -> Rendering:
        """The rendering with segments found by rendering ever longer prefixes of `messages`."""
        segments, start, budget = [], 0, Budget(len(messages))
        for count, message in enumerate(messages, 1):
            budget.step()
            beginning = try_render(self._template, messages[:count], variables, budget=budget)
            if beginning is None and message["role"] == "system":
                continue
            if beginning is None or not rendering.text.startswith(beginning.text):
                raise uncertain(
                    "the template has no plain loop over messages, and later messages change "
                    "how it writes earlier ones"
                )
            segments.append(Segment(start, len(beginning.text), message, None))
            start = len(beginning.text)
        return Rendering(rendering.text, segments, rendering.generation_spans)
