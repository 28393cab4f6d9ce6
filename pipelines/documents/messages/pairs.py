"""Rows that go through no chat template: a pair of strings, an Alpaca instruction, or segments."""

from dataclasses import dataclass

from thdpack.pipelines.documents import fields
from thdpack.pipelines.documents.fields import DetectedFormat
from thdpack.pipelines.documents.masks import Span, Weights
from thdpack.pipelines.documents.messages import preference, spellings
from thdpack.pipelines.documents.messages.account import Account
from thdpack.pipelines.documents.messages.loss_flags import Flag, combined, read_flag, take_flags
from thdpack.pipelines.documents.messages.row_flags import apply_row_flags, flags_of_messages
from thdpack.pipelines.documents.messages.side_fields import SideFields
from thdpack.pipelines.documents.messages.turns import Turn
from thdpack.pipelines.documents.messages.values import (
    as_list,
    is_blank,
    malformed,
    parse_if_printed,
    without_nulls,
)
from thdpack.pipelines.documents.weights import check_range, weigh
from thdpack.pipelines.options import RowFormat, Targets
from thdpack.pipelines.rows import Row, RowError


@dataclass(slots=True)
class Pair:
    """The text of a document, and its targets.

    `completion` are spans of the text, and the rest is its prompt. The flags say which of the two
    are targets, and whether the EOS after the text is one. A flag may be a weight, and `weights`
    are those of the spans.
    """

    text: str
    completion: list[Span]
    trains_prompt: bool | float = False
    trains_completion: bool | float = True
    trains_eos: bool | float = True
    weights: Weights | None = None


def read_pair(row: Row, row_format: DetectedFormat) -> tuple[list[Pair], Account]:
    """The one document of a row that goes through no chat template, and the remarks on it."""
    account = Account(row_format)
    if row_format.shape == RowFormat.SEGMENTS:
        return [_read_segments(row, row_format.fields[0], account)], account
    side = SideFields(row, row_format, account)
    prompt = _prompt(row, row_format, side)
    text = prompt + fields.string(row, row_format.fields[1])
    pair = Pair(text, [(len(prompt), len(text))], row_format.targets == Targets.ALL)
    if side:
        flags = flags_of_messages(side, 2) or [None, None]
        asking, reply = Turn({"role": "user"}, flags[0]), Turn({"role": "assistant"}, flags[1])
        weight = apply_row_flags(side, [asking, reply])
        if asking.train is not None:
            pair.trains_prompt = asking.train
        pair.trains_prompt = _weighted(pair.trains_prompt, weight)
        pair.trains_completion = pair.trains_eos = _weighted(reply.train, weight)
        side.ignore_the_rest()
    return [pair], account


def read_sides(row: Row, row_format: DetectedFormat) -> tuple[list[Pair], Account]:
    """The chosen and the rejected side of a preference row of strings, and then their prompt."""
    names, account = row_format.preference, Account(row_format)
    assert names is not None
    side = SideFields(row, row_format, account)
    texts = [fields.string(row, name) for name in (names.chosen, names.rejected)]
    if not all(texts):
        account.note("empty_side")
    if names.prompt is None:
        prompt = texts[0][: preference.prompt_length(*texts)]
    else:
        prompt = _prompt(row, row_format, side)
        texts = [prompt + text for text in texts]
    if not prompt:
        account.note("pair_without_prompt")
    side.ignore_the_rest()
    return [Pair(text, [(0, len(text))]) for text in (*texts, prompt)], account


def _weighted(*flags: Flag) -> bool | float:
    """What these flags say together. If none says anything, the text is trained."""
    flag = combined(*flags)
    if not isinstance(flag, float):
        return flag is not False
    check_range(flag)
    return flag


def _read_segments(row: Row, name: str, account: Account) -> Pair:
    """axolotl's segments, joined. Those that are not switched off are the completion."""
    texts, spans, weighted, length = [], [], [], 0
    train: bool | float = True
    for raw in as_list(name, parse_if_printed(fields.required(row, name))):
        rest = without_nulls(raw) if isinstance(raw, dict) else {}
        text, label = rest.pop("text", None), rest.pop(spellings.SEGMENT_FLAG, None)
        if not isinstance(text, str):
            raise malformed(f"A segment must have text, but is {fields.describe(raw)}")
        flag = read_flag(spellings.SEGMENT_FLAG, label, account)
        train = _weighted(flag, take_flags(rest, account))
        account.ignore_keys(f"{name}[]", rest)
        if train:
            spans.append((length, length + len(text)))
        if isinstance(train, float):
            weighted.append((*spans[-1], train))
        texts.append(text)
        length += len(text)
    pair = Pair("".join(texts), spans, trains_eos=train)
    if weighted:
        pair.completion, pair.weights = weigh(spans, weighted)
    return pair


def _prompt(row: Row, row_format: DetectedFormat, side: SideFields) -> str:
    """The prompt as it is, or for an Alpaca row its parts under Alpaca's headings."""
    if row_format.shape != RowFormat.ALPACA:
        prompt = fields.string(row, row_format.fields[0])
        if row_format.system_field is None:
            return prompt
    elif side.history():
        raise RowError(
            "bad_message",
            "The row has a history, which needs a template. Give --chat-template FILE.",
        )
    else:
        instruction, context = alpaca_request(row, row_format, side)
        given = f"### Input:\n{context}\n\n" if context else ""
        prompt = f"### Instruction:\n{instruction}\n\n{given}### Response:\n"
    return "".join(f"{turn.text}\n\n" for turn in side.system()) + prompt


def alpaca_request(row: Row, row_format: DetectedFormat, side: SideFields) -> tuple[str, str]:
    """The instruction and its input. Either may be empty."""
    found = side.take(spellings.ALPACA_INPUT)
    context = fields.string(row, found[0]) if found else ""
    if context and is_blank(fields.optional(row, row_format.fields[0])):
        return "", context
    return fields.string(row, row_format.fields[0]), context
