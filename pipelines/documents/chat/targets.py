"""Which characters of a rendered conversation are targets.

The template's trace gives each assistant's stretch, and its frame says what to cut from either
end. No message's text is ever looked for. Each new shape of conversation is first rendered with
markers for contents, to prove that the wanted words, and no others, fall inside the targets.
"""

import re
from typing import Any

from thdpack.pipelines.documents.chat.dialect import Dialect
from thdpack.pipelines.documents.chat.messages import Conversation, Message
from thdpack.pipelines.documents.chat.probes import MARKER, attempt, marker, probe
from thdpack.pipelines.documents.chat.template import Rendering, Stretch, Template
from thdpack.pipelines.documents.chat.turn_frame import TurnFrame, first_unit
from thdpack.pipelines.documents.masks import Span
from thdpack.pipelines.rows import RowError

REMEDY = (
    "Put {% generation %} and {% endgeneration %} around the assistant's part in a copy of the "
    "template and give it with --chat-template, or train on every token with --targets all."
)
_SHAPES_KEPT = 1 << 12


def uncertain(reason: str) -> RowError:
    return RowError("uncertain_mask", f"The targets cannot be told for certain: {reason}. {REMEDY}")


class TargetFinder:
    """For one template and one setting of its variables.

    `added` matches the tokenizer's added tokens. With `by_prefixes` the stretches come from
    rendering ever longer beginnings of a conversation, for templates whose loop cannot be traced.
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
        self._template, self._dialect, self._added = template, dialect, added
        self._by_prefixes = by_prefixes
        self._proved: dict[object, bool] = {}

        def render(roles: tuple[str, ...], prompt: bool) -> Rendering | None:
            messages = dialect.adapt(probe(*roles, arguments={}))
            rendering = attempt(template, messages, settings, prompt=prompt)
            if rendering and by_prefixes and not prompt:
                return self._with_prefixes(rendering, messages, settings)
            return rendering

        frame = TurnFrame.learn(render)
        if frame is None:
            raise uncertain(
                "the template does not write the assistant's words with the assistant's turn"
            )
        self._frame = frame
        self.prove(Conversation(dialect.adapt(probe("user", "assistant")), [False, True], settings))

    def spans(self, conversation: Conversation, rendering: Rendering) -> list[Span]:
        if self._by_prefixes:
            rendering = self._with_prefixes(
                rendering, conversation.messages, conversation.variables
            )
        turns = self._tagged_turns(rendering) if rendering.tagged else self._turns(rendering)
        replies = [
            (message, want)
            for message, want in zip(conversation.messages, conversation.wanted, strict=True)
            if message["role"] == "assistant"
        ]
        wanted = {id(message): want for message, want in replies}
        if all(wanted.values()):
            chosen = [True] * len(turns)
        elif all(owner in wanted for owner in turns):
            chosen = [wanted[owner] for owner in turns]
        elif len(turns) == len(replies):  # the template works on copies
            chosen = [want for _, want in replies]
        else:
            raise uncertain("the template merges assistant messages of which only some are targets")
        return [
            span
            for spans, want in zip(turns.values(), chosen, strict=True)
            if want
            for span in spans
        ]

    def prove(self, conversation: Conversation) -> bool:
        """Check the targets of conversations of this shape. False if the template omits content."""
        shape = (
            *conversation.variables,
            *conversation.wanted,
            *((m["role"], bool(m.get("content")), *m) for m in conversation.messages),
        )
        if shape not in self._proved:
            if len(self._proved) == _SHAPES_KEPT:
                self._proved.clear()
            self._proved[shape] = self._prove(conversation)
        return self._proved[shape]

    def _prove(self, conversation: Conversation) -> bool:
        count = len(conversation.messages)
        messages = [
            _marked(message, place, count) for place, message in enumerate(conversation.messages)
        ]
        expected = {int(number) for number in MARKER.findall(str(messages))}
        rendering = attempt(self._template, self._dialect.adapt(messages), conversation.variables)
        if rendering is None:
            raise uncertain("the template accepts these roles only with certain contents")
        spans = self.spans(
            Conversation(messages, conversation.wanted, conversation.variables), rendering
        )
        for found in MARKER.finditer(rendering.text):
            place = int(found.group(1))
            expected.discard(place)
            inside = any(start <= found.start() < stop for start, stop in spans)
            if place < count and inside != conversation.wanted[place]:
                raise uncertain(
                    f"the template writes message {place + 1} ({messages[place]['role']}) "
                    f"{'inside another' if inside else 'outside its own'} turn"
                )
        return not expected

    def _turns(self, rendering: Rendering) -> dict[int, list[Span]]:
        """The spans of each assistant's message, by the message's identity."""
        text, stretches = rendering.text, rendering.stretches
        turns: dict[int, list[Span]] = {}
        for place, (start, stop, owner, _) in enumerate(stretches):
            if owner["role"] != "assistant":
                continue
            if id(owner) not in turns:
                start += self._header_length(text, stretches, place)
            following = stretches[place + 1] if place + 1 < len(stretches) else None
            interrupted = following is not None and following.outer is owner
            spans = turns.setdefault(id(owner), [])
            spans.append((start, self._end(text, start, stop, interrupted)))
            if following is None and (eos := self._template.eos) and text[stop:].strip() == eos:
                spans.append((text.rindex(eos), text.rindex(eos) + len(eos)))
        return turns

    def _header_length(self, text: str, stretches: list[Stretch], place: int) -> int:
        start, stop, owner, _ = stretches[place]
        previous = stretches[place - 1].owner["role"] if place else "user"
        usual, after_tool = self._frame.headers, self._frame.headers_after_tool
        headers = (*usual, *after_tool) if previous == "tool" else usual
        if not place:
            headers += tuple(self._frame.opening + header for header in usual)
        matching = [len(header) for header in headers if text.startswith(header, start, stop)]
        if matching:
            return max(matching)
        continues = previous == "assistant" or "tool_calls" in owner
        if continues and first_unit(text[start:stop]) != first_unit(usual[-1]):
            return 0
        raise uncertain(
            f"an assistant's turn starts with {text[start:stop][:40]!r} and not with the "
            f"template's usual header {usual[-1]!r}"
        )

    def _end(self, text: str, start: int, stop: int, interrupted: bool) -> int:
        """Just after the end-of-turn token, or if there is none, the next turn's first token."""
        if interrupted or not self._frame.closed:
            following = self._added.match(text, stop)
            return following.end() if following else stop
        turn = text[start:stop]
        for trailer in self._frame.trailers:
            turn = turn.removesuffix(trailer)
        return start + len(turn.rstrip())

    def _tagged_turns(self, rendering: Rendering) -> dict[int, list[Span]]:
        """The template's own word, except that some put the header inside their tags."""
        turns: dict[int, list[Span]] = {}
        stretches = iter(rendering.stretches)
        upcoming, owner = next(stretches, None), None
        for start, stop in rendering.tagged:
            while upcoming is not None and upcoming.start <= start:
                if upcoming.owner["role"] == "assistant":
                    owner = upcoming
                upcoming = next(stretches, None)
            if owner is not None and owner.start == start:
                starts = (
                    h for h in self._frame.headers if rendering.text.startswith(h, start, stop)
                )
                start += len(next(starts, ""))
            if start < stop:
                turns.setdefault(id(owner.owner) if owner else 0, []).append((start, stop))
        return turns

    def _with_prefixes(
        self, rendering: Rendering, messages: list[Message], variables: dict[str, Any]
    ) -> Rendering:
        stretches, start = [], 0
        for count, message in enumerate(messages, 1):
            beginning = attempt(self._template, messages[:count], variables)
            if beginning is None and message["role"] == "system":
                continue
            if beginning is None or not rendering.text.startswith(beginning.text):
                raise uncertain(
                    "the template has no plain loop over messages, and later messages change "
                    "how it writes earlier ones"
                )
            stretches.append(Stretch(start, len(beginning.text), message, None))
            start = len(beginning.text)
        return Rendering(rendering.text, stretches, rendering.tagged)


def _marked(message: Message, place: int, count: int) -> Message:
    """A copy that says `marker(place)`, and calls functions named `marker(count + place)`."""
    marked = dict(message)
    if message.get("content"):
        marked["content"] = marker(place)
    if "tool_calls" in message:
        name = {"name": marker(count + place)}
        marked["tool_calls"] = [
            call | {"function": call["function"] | name} if "function" in call else call | name
            for call in message["tool_calls"]
        ]
    return marked
