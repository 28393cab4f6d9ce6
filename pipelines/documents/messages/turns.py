"""Turns: OpenAI's messages, each with its loss flags, and how they are put together from parts.

One message can give several turns, as a user's message that holds tool results does. Several can
give one turn, as a reply and the tool calls that follow it do.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby

from thdpack.pipelines.documents.masks import Span
from thdpack.pipelines.documents.messages import loss_flags
from thdpack.pipelines.documents.messages.account import Account
from thdpack.pipelines.documents.messages.loss_flags import Flag, combined, weight_of
from thdpack.pipelines.documents.messages.parts import Part, common_flag
from thdpack.pipelines.documents.messages.spellings import PartKind
from thdpack.pipelines.documents.messages.values import Message
from thdpack.pipelines.documents.weights import WeightedSpan


@dataclass(slots=True)
class Turn:
    """A message, and what its row says about training on it.

    `untrained` are the spans of its text that are switched off, and `weighted` those whose weight
    multiplies the message's. A `fragment` is a tool call or some reasoning that was listed by
    itself, and that belongs to the reply beside it.
    """

    message: Message
    train: Flag = None
    untrained: Sequence[Span] = ()
    fragment: bool = False
    weighted: Sequence[WeightedSpan] = ()

    @property
    def is_reply(self) -> bool:
        return bool(self.message["role"] == "assistant")

    @property
    def text(self) -> str:
        content = self.message.get("content")
        if isinstance(content, list):
            return "".join(part["text"] for part in content)
        return content if isinstance(content, str) else ""


def split_at_results(whole: Turn, parts: list[Part], account: Account) -> list[Turn]:
    """A turn for each tool result among a message's parts, and one for each run of other parts."""
    turns = []
    for are_results, group in groupby(parts, lambda part: part.kind == PartKind.RESULT):
        run = list(group)
        if are_results:
            rest = whole.message
            turns += [Turn(rest | part.value, combined(whole.train, part.train)) for part in run]
            continue
        is_on = any(part.train for part in run) or None
        turn = Turn(dict(whole.message), combined(whole.train, is_on))
        add_parts(turn, run)
        if any(isinstance(part.train, float) for part in run):
            _weigh_other_parts(turn, run, account)
        if any(part.train is False and part.kind != PartKind.TEXT for part in run):
            others = whole.message.get("content") or any(part.train is not False for part in run)
            if others and turn.train is not False:  # only text can be switched off by itself
                account.note("reply_switched_off_whole")
            turn.train = False
        turns.append(turn)
    return turns or [whole]


def _weigh_other_parts(turn: Turn, parts: list[Part], account: Account) -> None:
    """Only text can be found by itself, so the weight of reasoning or calls is the reply's."""
    others = [part for part in parts if part.kind in (PartKind.REASONING, PartKind.CALL)]
    if isinstance(weight := common_flag(others, account), float):
        _weigh_all_but_text(turn, weight)


def _weigh_all_but_text(turn: Turn, weight: float) -> None:
    turn.train = combined(turn.train, weight)
    turn.weighted = [*turn.weighted, (0, len(turn.text), 1 / weight)]


def add_parts(turn: Turn, parts: list[Part]) -> None:
    """Put text, reasoning and tool calls where templates look for them in a message."""
    message, thoughts, spans, weighted, length = turn.message, [], [], [], 0
    for part in parts:
        if part.kind == PartKind.TEXT:
            message.setdefault("content", []).append({"type": "text", "text": part.value})
            if part.train is False:
                spans.append((length, length + len(part.value)))
            elif isinstance(part.train, float):
                weighted.append((length, length + len(part.value), part.train))
            length += len(part.value)
        elif part.kind == PartKind.CALL:
            message.setdefault("tool_calls", []).append(part.value)
        elif part.kind == PartKind.REASONING:
            thoughts.append(part.value)
    if thoughts:
        _set_reasoning(message, "".join(thoughts))
    elif "tool_calls" not in message:
        message.setdefault("content", "")
    turn.untrained = loss_flags.merged(spans) if spans else ()
    turn.weighted = weighted


def _set_reasoning(message: Message, text: str) -> None:
    """Give a message its reasoning under both names that templates read."""
    if message.get("thinking") in (None, "", message.get("reasoning_content")):
        message["thinking"] = text
    message["reasoning_content"] = text


def has_more_than_text(message: Message) -> bool:
    return "tool_calls" in message or bool(message.get("reasoning_content"))


def join_texts(turns: list[Turn]) -> list[Turn]:
    """Make one reply of replies in a row that have only text. Each piece keeps its flag."""
    result = []
    for are_texts, group in groupby(turns, _is_reply_of_text):
        run = list(group)
        if not are_texts or len(run) == 1:
            result += run
            continue
        reply = Turn({"role": "assistant"}, any(piece.train is not False for piece in run))
        add_parts(reply, [Part(PartKind.TEXT, piece.text, piece.train) for piece in run])
        reply.message["content"] = reply.text
        starts = accumulate((len(piece.text) for piece in run), initial=0)
        for at, piece in zip(starts, run, strict=False):
            moved = ((at + start, at + stop, weight) for start, stop, weight in piece.weighted)
            reply.weighted = [*reply.weighted, *moved]
        result.append(reply)
    return result


def _is_reply_of_text(turn: Turn) -> bool:
    return turn.is_reply and turn.message.keys() == {"role", "content"} and not turn.untrained


def join_fragments(turns: list[Turn], account: Account) -> list[Turn]:
    """Add each fragment to the reply that it belongs to."""
    result = turns[:1]
    for turn in turns[1:]:
        if not _join(result[-1], turn, account):
            result.append(turn)
    return result


def _join(reply: Turn, turn: Turn, account: Account) -> bool:
    """Add a turn to the reply before it, if they are one reply and their flags allow it."""
    first, second = reply.message, turn.message
    only_reasoning = reply.fragment and first.keys().isdisjoint(("content", "tool_calls"))
    only_calls = turn.fragment and second.keys().isdisjoint(("content", "reasoning_content"))
    if not (reply.is_reply and turn.is_reply and (only_reasoning or only_calls)):
        return False
    if turn.train is None and "tool_calls" in first:  # ms-swift: the first call's flag is for all
        turn.train = reply.train
    if (reply.train is False) != (turn.train is False):
        if turn.train is False or has_more_than_text(first):
            return False
        reply.train, reply.untrained = turn.train, loss_flags.merged([(0, len(reply.text))])
    elif weight_of(reply.train) != weight_of(turn.train):
        if not has_more_than_text(first):
            _weigh_all_but_text(reply, weight_of(turn.train) / weight_of(reply.train))
        elif only_reasoning and not has_more_than_text(second):
            _weigh_all_but_text(turn, weight_of(reply.train) / weight_of(turn.train))
        else:
            account.note("weight_not_applied")
    thoughts = [
        each["reasoning_content"] for each in (first, second) if "reasoning_content" in each
    ]
    if "tool_calls" in first:
        first["tool_calls"] += second["tool_calls"]
    reply.message = second | first
    if thoughts:
        _set_reasoning(reply.message, "\n\n".join(filter(None, thoughts)))
    reply.untrained = reply.untrained or turn.untrained
    reply.weighted = reply.weighted or turn.weighted
    return True
