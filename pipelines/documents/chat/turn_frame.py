"""What a template writes around an assistant's words, learnt from probes.

The header is what the template writes when asked for a generation prompt: at inference the model is
given it, and produces the rest.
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

_UNIT = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]|\w+|.", re.DOTALL)  # never half a control token
_REASONING_TAG = re.compile(r"</?think>")


@dataclass(frozen=True, kw_only=True, slots=True)
class TurnFrame:
    """`headers` and `headers_after_tool` go from longest to shortest.

    `opening` is what precedes the header when the assistant speaks first, such as BOS.
    `trailers` are other turns' headers, which some templates write along with an assistant's turn.
    `closed` says whether a turn has an ending of its own.
    """

    headers: tuple[str, ...]
    headers_after_tool: tuple[str, ...]
    opening: str
    trailers: tuple[str, ...]
    closed: bool

    @classmethod
    def learn(cls, render: RenderProbe) -> Self | None:
        """None if the assistant's words are not written in the assistant's stretch."""
        whole = render(("user", "assistant", "user", "assistant"), False) or render(
            ("user", "assistant"), False
        )
        headers = _headers(render, ("user",))
        if whole is None or headers is None or (first := _around(whole, 1)) is None:
            return None
        ending = first[1]
        trailers = [headers[0]]
        if (second_user := _around(whole, 2)) and not second_user[0].strip():
            opening = whole.text.partition(marker(0))[0]
            after_first_unit = _UNIT.findall(ending.lstrip())[1:]
            trailers.append(
                "".join(_shared(after_first_unit[::-1], _UNIT.findall(opening)[::-1])[::-1])
            )
        return cls(
            headers=headers,
            headers_after_tool=_headers(render, ("user", "call", "tool")) or headers,
            opening=_opening(render, headers[-1]),
            trailers=tuple(trailer for trailer in trailers if trailer.strip()),
            closed=bool(ending.strip()),
        )


def first_unit(text: str) -> str:
    found = _UNIT.search(text.lstrip())
    return found.group() if found else ""


def _headers(render: RenderProbe, context: tuple[str, ...]) -> tuple[str, ...] | None:
    """The part of the generation prompt that lies in the assistant's stretch.

    It comes whole, and then without its opening of a reasoning block, which many turns lack.
    """
    turn = len(context)
    last = render((*context, "assistant"), False)
    earlier = render((*context, "assistant", "user", "assistant"), False) or last
    if last is None or earlier is None:
        return None
    around_last, around_earlier = _around(last, turn), _around(earlier, turn)
    if around_last is None or around_earlier is None:
        return None
    lead = _shared(_UNIT.findall(around_last[0]), _UNIT.findall(around_earlier[0]))

    asked = render(context, True)
    after_context = last.text.rpartition(marker(turn - 1))[2].partition(marker(turn))[0]
    gap = after_context.removesuffix(around_last[0])
    prompt = asked.text.rpartition(marker(turn - 1))[2] if asked else ""
    prompt = prompt[len(gap) :] if prompt.startswith(gap) else ""
    short = "".join(_shared(lead, _UNIT.findall(prompt)))
    if (
        not short.strip()
    ):  # no generation prompt reaches here: the header is all that precedes the words
        short = "".join(lead) if "".join(lead).strip() else ""
        return (short,)
    return prompt, _REASONING_TAG.split(short)[0]


def _opening(render: RenderProbe, header: str) -> str:
    rendering = render(("assistant", "user", "assistant"), False)
    around = _around(rendering, 0) if rendering and header else None
    return around[0].rpartition(header)[0] if around else ""


def _around(rendering: Rendering, number: int) -> tuple[str, str] | None:
    """The text before and after a message's marker, in the stretch written for that message."""
    for start, stop, owner, _ in rendering.stretches:
        before, found, after = rendering.text[start:stop].partition(marker(number))
        if found and marker(number) in str(owner):
            return before, after
    return None


def _shared(first: list[str], second: list[str]) -> list[str]:
    return [
        unit
        for unit, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
    ]
