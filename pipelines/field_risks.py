"""Which ignored fields deserve a warning, judged by their names and the kind of source."""

import difflib
import re
from dataclasses import dataclass

_FINE_TUNING = ("chat", "pairs")
_REPLIES = (*_FINE_TUNING, "preference")
_UNTOKENIZED = ("text", *_REPLIES)
_ALL = ("tokens", *_UNTOKENIZED)


@dataclass(frozen=True, kw_only=True)
class Risk:
    """What a field may have been meant to do, and how to have it done."""

    stems: str  # a regular expression for the start of a word in the field's name
    kinds: tuple[str, ...]  # of the sources in which such a field is a risk
    meaning: str
    remedy: str


PREFERENCE = Risk(
    stems="chosen|rejected|(dis)?preferred",
    kinds=("tokens", "text", *_FINE_TUNING),
    meaning="holds preference data",
    remedy="For pairs, give 'chosen' and 'rejected' with --format pairs. To train on one side, "
    "name its field with --completion-field or --messages-field.",
)
LOSS_FIELD = Risk(
    stems="",  # it is known by the option
    kinds=("preference",),
    meaning="is the one meant by --loss-field",
    remedy="A preference pair has weights only on its messages. To have a row's number in the "
    "batch, give --keep-fields.",
)
MISSPELLED_LOSS_FIELD = Risk(
    stems="",
    kinds=_ALL,
    meaning=LOSS_FIELD.meaning,
    remedy="If so, give that flag this spelling. Until then, the field has no effect on the loss.",
)
_MASK_STEMS = (
    "(un|no)?(mask|loss|train|learn)|weight|label|target|supervis|ignore|skip|exclude|kto"
    "|(un)?desirable"
)
_PART = "(prompt|context|prefix|source|instruction|answer|response|completion|assistant|output)"
_WHAT_TO_TRAIN = "says what to train on"

# The first that fits is taken.
_RISKS = (
    PREFERENCE,
    Risk(
        stems="seq(uence)?_?(len|start|id|bound|end|offset)|cu_|position|pos_id|boundar|segment"
        "|(doc|document|sample|example)_(len|start|end|offset|ids)|packed|lengths$|offsets$",
        kinds=_ALL,
        meaning="marks where documents start",
        remedy="If so, give each document a row, or give 'seq_lengths' beside 'input_ids'.",
    ),
    Risk(
        stems=f"{_MASK_STEMS}|{_PART}_(len|start|end|tokens|ids|span|range|offset)|(input|src)_len",
        kinds=("tokens",),
        meaning=_WHAT_TO_TRAIN,
        remedy="If so, give 'labels', 'loss_mask' or 'loss_weights', with one value for each id.",
    ),
    Risk(
        stems=_MASK_STEMS,
        kinds=("text",),
        meaning=_WHAT_TO_TRAIN,
        remedy="If it is the weight of the whole text, name it with --loss-field. To train on a "
        "part, give 'prompt' and 'completion'.",
    ),
    Risk(
        stems=_MASK_STEMS,
        kinds=_FINE_TUNING,
        meaning=_WHAT_TO_TRAIN,
        remedy="If it is a weight, or false for what is no target, name it with --loss-field. "
        'Otherwise give "weight": 0 to each such reply, or remove the row.',
    ),
    Risk(
        stems=_MASK_STEMS,
        kinds=("preference",),
        meaning=_WHAT_TO_TRAIN,
        remedy="To have a row's number in the batch, give --keep-fields. To have a message's key "
        "read as its weight, give --loss-field.",
    ),
    Risk(
        stems="reasoning|rationale|think|thought|cot(_|$)",
        kinds=_UNTOKENIZED,
        meaning="holds or controls reasoning",
        remedy="If so, put reasoning in a reply's 'reasoning_content' and a switch in "
        "'chat_template_kwargs', and use a chat template that reads them.",
    ),
    Risk(
        stems="tool|function",
        kinds=_UNTOKENIZED,
        meaning="holds tools or their calls",
        remedy="If so, put definitions in the row's 'tools' and calls in a reply's 'tool_calls', "
        "and use a chat template that writes them.",
    ),
    Risk(
        stems="sys(tem|_|$)|preamble|persona$|developer",
        kinds=_REPLIES,
        meaning="is a system prompt",
        remedy="If so, name it with --system-field, and give each row only one.",
    ),
    Risk(
        stems="sys(tem|_|$)|context|instruction|preamble|persona$|developer",
        kinds=_REPLIES,
        meaning="is part of the prompt",
        remedy="To use it as the system prompt of rows that have none, name it with "
        "--system-field. Otherwise move it into the prompt or the messages.",
    ),
    Risk(
        stems="^history$",
        kinds=("pairs", "preference"),
        meaning="is part of the prompt",
        remedy="If it holds [question, answer] pairs, give --format chat.",
    ),
    Risk(
        stems="sys(tem|_|$)|prompt|context|history|instruction|preamble|prefix|persona$|developer"
        "|documents$|chat_template|inputs?$|input_ids|messages|conversations?$",
        kinds=_UNTOKENIZED,
        meaning="is part of the prompt",
        remedy="If the model should see it, move it into the text or the messages that are read.",
    ),
    Risk(
        stems="^(completion|response|reply|output)s?$",
        kinds=_UNTOKENIZED,
        meaning="holds a reply",
        remedy="If the model should learn it, move it into the text or the messages that are read.",
    ),
)
_PATTERNS = [(re.compile(rf"(^|_)({risk.stems})"), risk) for risk in _RISKS]
_ANY_RISK = re.compile(f"(?:^|_)(?:{'|'.join(risk.stems for risk in _RISKS)})")
_WORD_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])|\W+")
# `prompt_id` and `num_tools` only describe a row. `seq_start_id` and `num_prompt_tokens` do more.
_DESCRIPTIVE = re.compile(
    rf"^(n|num)_(?!{_PART}_tokens)|(?<!start)(?<!position)_(id|url|hash|count|source|fingerprint)$"
)

_WORTH_KEEPING = re.compile(r"(^|_)(reward|advantage|score|margin|log_?p(rob)?)s?(_|$)")


def is_worth_keeping(path: str) -> bool:
    """Whether a row's field is named like a number that a loss could use."""
    return "]." not in path and bool(_WORTH_KEEPING.search(snake_case(path)))


def snake_case(name: str) -> str:
    return _WORD_BREAK.sub("_", name).strip("_").lower()


def is_misspelled_as(path: str, name: str) -> bool:
    """Whether `name` is nearly the field's: `is_good` or `isGod` for `messages[].isGood`."""
    key = _key_of(path)
    if not name or name.casefold() == key.casefold():
        return False
    return bool(difflib.get_close_matches(snake_case(name), [snake_case(key)], cutoff=0.8))


def _key_of(path: str) -> str:
    return path.rpartition(".")[2] if "]." in path else path


def risk_of(path: str, kind: str | None = None) -> Risk | None:
    """The risk, if any, in ignoring the field at a path such as `messages[].lossScale`.

    `kind` is the kind of source that has the field. None stands for any kind.
    """
    name = snake_case(_key_of(path))
    if not _ANY_RISK.search(name) or _DESCRIPTIVE.search(name):
        return None
    fitting = (risk for pattern, risk in _PATTERNS if pattern.search(name))
    return next((risk for risk in fitting if kind is None or kind in risk.kinds), None)
