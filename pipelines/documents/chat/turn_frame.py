"""The turn frame: what a template writes around an assistant's content, learnt from probes.

For example, ChatML writes a reply as:

    <|im_start|>assistant NEWLINE content <|im_end|> NEWLINE

The part before the content is the header. It is what the template writes as a generation prompt: at
inference the model is given the header and produces the rest, so the header is no target.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile
from typing import Self

from thdpack.pipelines.documents.chat.probes import marker
from thdpack.pipelines.documents.chat.template import Rendering

# Renders a probe with these roles, with or without the generation prompt.
RenderProbe = Callable[[tuple[str, ...], bool], Rendering | None]

# A word, a whole control token or any one character. Texts are compared in these units.
_WORD = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]|\w+|.", re.DOTALL)
_REASONING_TAG = re.compile(r"</?think>")


@dataclass(frozen=True, kw_only=True, slots=True)
class TurnFrame:
    """The text around an assistant's content.

    - `headers` are the forms of the header, from longest to shortest.
    - `headers_after_tool` are the same for a reply that follows a tool's result.
    - `opening` precedes the header when the assistant speaks first, as BOS may.
    - `trailers` are headers of the next turn, which some templates write along with a reply.
    - `has_ending` says whether anything, such as an end-of-turn token, follows the content.
    """

    headers: tuple[str, ...]
    headers_after_tool: tuple[str, ...]
    opening: str
    trailers: tuple[str, ...]
    has_ending: bool

    @property
    def is_prompted(self) -> bool:
        """Whether the header is the generation prompt, and not just what precedes the content."""
        return len(self.headers) > 1

    @classmethod
    def learn(cls, render: RenderProbe) -> Self | None:
        """Learn the frame. None if a reply's content is not written in that reply's segment."""
        whole = render(("user", "assistant", "user", "assistant"), False) or render(
            ("user", "assistant"), False
        )
        headers = _headers(render, ("user",))
        if whole is None or headers is None or (first := _around(whole, 1)) is None:
            return None
        ending = first[1]
        trailers = [headers[0]]
        # A user's segment with no header means that the header came with the reply before it.
        if (second_user := _around(whole, 2)) and not second_user[0].strip():
            opening = whole.text.partition(marker(0))[0]
            after_first_word = _WORD.findall(ending.lstrip())[1:]
            trailers.append(
                "".join(_common_prefix(after_first_word[::-1], _WORD.findall(opening)[::-1])[::-1])
            )
        return cls(
            headers=headers,
            headers_after_tool=_headers(render, ("user", "call", "tool")) or headers,
            opening=_opening(render, headers[-1], whole),
            trailers=tuple(trailer for trailer in trailers if trailer.strip()),
            has_ending=bool(ending.strip()),
        )


def first_word(text: str) -> str:
    found = _WORD.search(text.lstrip())
    return found.group() if found else ""


def _headers(render: RenderProbe, context: tuple[str, ...]) -> tuple[str, ...] | None:
    """The forms of the header of a reply that follows messages with the roles in `context`.

    A header is the part of the generation prompt that lies in the reply's segment. It is given
    whole, and then without the opening of a reasoning block, which many replies lack.
    """
    turn = len(context)
    last = render((*context, "assistant"), False)
    earlier = render((*context, "assistant", "user", "assistant"), False) or last
    if last is None or earlier is None:
        return None
    around_last, around_earlier = _around(last, turn), _around(earlier, turn)
    if around_last is None or around_earlier is None:
        return None
    # A template may write the last reply differently, so keep what both forms start with.
    before_content = _common_prefix(_WORD.findall(around_last[0]), _WORD.findall(around_earlier[0]))

    # The generation prompt, less any part that is written with the message before the reply.
    prompted = render(context, True)
    after_context = last.text.rpartition(marker(turn - 1))[2].partition(marker(turn))[0]
    gap = after_context.removesuffix(around_last[0])
    prompt = prompted.text.rpartition(marker(turn - 1))[2] if prompted else ""
    prompt = prompt[len(gap) :] if prompt.startswith(gap) else ""
    short = "".join(_common_prefix(before_content, _WORD.findall(prompt)))
    if not short.strip():
        # None of the generation prompt is in the segment, so all before the content is header.
        short = "".join(before_content) if "".join(before_content).strip() else ""
        return (short,)
    return prompt, _REASONING_TAG.split(short)[0]


def _opening(render: RenderProbe, header: str, from_user: Rendering) -> str:
    """What precedes the header in the segment of a reply that starts a conversation.

    If replies have no header, it is what also opens the first segment of the probe `from_user`.
    """
    rendering = render(("assistant", "user", "assistant"), False)
    around = _around(rendering, 0) if rendering else None
    if around is None:
        return ""
    if header:
        return around[0].rpartition(header)[0]
    before_user, _ = _around(from_user, 0) or ("", "")
    return "".join(_common_prefix(_WORD.findall(around[0]), _WORD.findall(before_user)))


def _around(rendering: Rendering, number: int) -> tuple[str, str] | None:
    """The text before and after a message's marker, in the segment written for that message."""
    for start, stop, message, _ in rendering.segments:
        before, found, after = rendering.text[start:stop].partition(marker(number))
        if found and marker(number) in str(message):
            return before, after
    return None


def _common_prefix(first: list[str], second: list[str]) -> list[str]:
    return [
        word
        for word, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
    ]
