"""The options of a build. Each field is a flag, a keyword of the Python API and, for a source, a
key of a recipe.
"""

import datetime
import re
from dataclasses import dataclass, fields
from decimal import Decimal
from typing import Any

import click

from thdpack.packing.errors import ThdpackError
from thdpack.packing.options import Choice, check_options, option

_COUNT = re.compile(r"((?:\d{1,3}(?:[,\s]\d{3})+|\d+)(?:\.\d*)?(?:e\+?\d\d?)?)\s?([kmbgt]?)")
_SCALES = {"k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12, "": 1}

FIELD_LISTS = ("ignore_fields", "keep_fields")  # names with commas between them, or a list

# The first manifests list these options whatever their values, so all manifests must.
_ALWAYS_RECORDED = {
    *("targets", "tokenizer", "seed", "pad_id", "on_error", "tokens", "validation"),
    *("partition_documents", "shard_tokens"),
}


class RowFormat(Choice):
    """Which fields a source's rows have, and what they mean."""

    TEXT = "text"
    TOKENS = "tokens"
    CHAT = "chat"
    PAIRS = "pairs"
    ALPACA = "alpaca"
    SEGMENTS = "segments"


class CsvQuoting(Choice):
    """What a double quote means in a CSV or TSV file."""

    STANDARD = "standard"  # it encloses a cell, which may then hold separators and line breaks
    NONE = "none"  # it is text, and every line is a row


class Targets(Choice):
    """Which tokens of a conversation are trained on."""

    ASSISTANT = "assistant"  # every reply
    LAST = "last"  # the last reply
    ALL = "all"
    EACH = "each"  # every reply, after the history as the template writes it at that turn


class Overlong(Choice):
    """What happens to a document that is longer than a pack."""

    SPLIT = "split"  # cut it into full packs and a rest; no token is added or lost
    TRUNCATE = "truncate"  # keep as much as fills one pack
    DROP = "drop"
    ERROR = "error"  # end the build


class OnError(Choice):
    """What happens to a row that cannot be read."""

    FAIL = "fail"
    SKIP = "skip"


class ExecutorName(Choice):
    LOCAL = "local"
    RAY = "ray"


def parse_token_count(value: object) -> int:
    """A whole number, which may be written as 2e9 or 2B. 1,5B and 2.000 are not guessed at."""
    found = _COUNT.fullmatch(str(value).strip().lower().replace("_", ""))
    if found and not re.fullmatch(r"\d{1,3}\.\d{3}", found[0]):
        count = Decimal(re.sub(r"[,\s]", "", found[1])) * _SCALES[found[2]]
        if count == int(count):
            return int(count)
    raise ThdpackError(f"{value!r} is no number of tokens. Write it as 1500000, 1.5e6 or 1.5M.")


def _iso_date(value: object) -> str:
    try:
        return datetime.date.fromisoformat(str(value).strip()).isoformat()
    except ValueError:
        raise ThdpackError(f"--template-date is {value!r}; write it as 2025-01-31.") from None


def _field_list(option: str, names: object) -> str | None:
    if names is None or isinstance(names, str):
        return names
    if not isinstance(names, list | tuple):
        raise ThdpackError(f"{option} is {names!r}. Give a field's name, or a list of names.")
    return ",".join(map(str, names)) or None


@dataclass(frozen=True, kw_only=True)
class SourceOptions:
    """How to read one source. Flags set these for all sources, and a recipe for each."""

    text_field: str | None = option("The field that holds plain text.", metavar="F")
    prompt_field: str | None = option("The field that holds a prompt.", metavar="F")
    completion_field: str | None = option("The field that holds its completion.", metavar="F")
    messages_field: str | None = option("The field that holds a conversation.", metavar="F")
    system_field: str | None = option(
        "The field that holds a system prompt. [default: system, system_prompt, ...]", metavar="F"
    )
    loss_field: str | None = option(
        "A key of rows, messages or parts that holds a loss weight, or false for text not to train "
        "on.",
        metavar="F",
    )
    ignore_fields: str | None = option(
        "Optional fields to leave unread, with no warning, such as label.", metavar="F,F"
    )
    keep_fields: str | None = option(
        "Numeric fields to carry to the batch, such as a reward: a number for each document, or "
        "a list with one for each token.",
        metavar="F,F",
    )
    format: RowFormat | None = option("The rows' format. [default: detected from their fields]")
    chat_template: str | None = option(
        "A Jinja template to use in place of the tokenizer's.", metavar="FILE", type=click.Path()
    )
    template_date: str | None = option(
        "The date that a chat template prints. [default: today]", metavar="YYYY-MM-DD"
    )
    targets: Targets = option(
        "Which tokens of a conversation are trained on. `each` keeps every reply's reasoning.",
        default=Targets.ASSISTANT,
    )
    overlong: Overlong | None = option(
        "For a document longer than a pack. [default: split; drop for chat and pairs]"
    )
    min_length: int | None = option(
        "Take only documents of at least N tokens.", least=1, most=2**31 - 1, metavar="N"
    )
    max_length: int | None = option(
        "Take only documents of at most N tokens.", least=1, most=2**31 - 1, metavar="N"
    )
    csv_quoting: CsvQuoting = option(
        "With `none`, quotes in CSV and TSV files are only text.", default=CsvQuoting.STANDARD
    )
    config: str | None = option("A Hub dataset's configuration.", metavar="NAME")
    split: str | None = option("A Hub dataset's split. [default: train]", metavar="NAME")
    revision: str | None = option("A Hub dataset's branch, tag or commit.", metavar="NAME")
    streaming: bool = option("Stream a Hub dataset instead of downloading it.", default=False)

    def __post_init__(self) -> None:
        check_options(self)
        for name in FIELD_LISTS:
            object.__setattr__(self, name, _field_list(name, getattr(self, name)))
        if self.min_length and self.max_length and self.min_length > self.max_length:
            raise ThdpackError(
                f"--min-length {self.min_length} is above --max-length {self.max_length}, so no "
                "document could be taken. Lower the first, or raise the second."
            )
        if self.template_date is not None:
            object.__setattr__(self, "template_date", _iso_date(self.template_date))
        if (self.prompt_field is None) != (self.completion_field is None):
            raise ThdpackError("--prompt-field and --completion-field go together. Give both.")
        named = (self.text_field, self.prompt_field, self.messages_field)
        if sum(name is not None for name in named) > 1:
            raise ThdpackError(
                "--text-field, --messages-field and --prompt-field each choose a format. Give one."
            )

    @property
    def named_fields(self) -> tuple[str, ...]:
        names = (self.text_field, self.messages_field, self.prompt_field, self.completion_field)
        return tuple(name for name in names if name is not None)

    @property
    def for_hub(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("config", "split", "revision", "streaming")}


@dataclass(frozen=True, kw_only=True)
class DatasetOptions:
    """The options that decide a dataset's bytes, together with its layout and its sources."""

    tokenizer: str | None = option(
        "A Hub name, a folder, a tokenizer.json, or `bytes`. "
        "Not needed for rows with input_ids or a packed dataset.",
        metavar="NAME_OR_PATH",
    )
    seed: int = option("Seeds the shuffle and the sampling.", default=0, least=0, most=2**63 - 1)
    pad_id: int | None = option(
        "The id that fills padding. [default: the tokenizer's pad token, else EOS]",
        least=0,
        most=2**31 - 1,
        metavar="ID",
    )
    on_error: OnError = option(
        "For a bad row: stop, or count it and list it in rejects.jsonl.", default=OnError.FAIL
    )
    tokens: int | None = option(
        "A budget of real tokens, such as 2B.",
        least=1,
        most=2**63 - 1,
        metavar="N",
        type=str,
        callback=lambda _context, _flag, text: None if text is None else parse_token_count(text),
    )
    validation: float = option(
        "Hold out this share of the documents, in DIR/validation.", default=0.0, metavar="FRACTION"
    )
    deduplicate: bool = option(
        "Drop exact duplicates of earlier documents, across all sources.", default=False
    )
    share_prefixes: bool = option(
        "Store and compute the common prefix of documents once a pack. For magi and torch.",
        default=False,
    )
    partition_documents: int = option(
        "Documents planned together.", default=1 << 21, least=1, most=1 << 30, metavar="N"
    )
    shard_tokens: int = option(
        "Tokens in a shard, padding included.", default=1 << 25, least=1, most=1 << 30, metavar="N"
    )

    def __post_init__(self) -> None:
        check_options(self)
        if not 0 <= self.validation < 1:
            raise ThdpackError(f"--validation is {self.validation}; give a fraction below 1.")

    def check_backend(self, backend: str) -> None:
        """Refuse a backend that could not read the dataset."""
        if self.share_prefixes and backend == "te":
            raise ThdpackError(
                "--share-prefixes makes trees, which --backend te cannot attend over. "
                "Use --backend magi or torch, or leave out --share-prefixes."
            )


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """Where and how a build runs. None of these changes its result."""

    workers: int | None = option(
        "Processes to use. [default: all cores]", least=1, most=1_000_000, metavar="N"
    )
    executor: ExecutorName = option("Where tasks run.", default=ExecutorName.LOCAL)
    ray_address: str | None = option(
        "A Ray cluster. [default: start Ray on this machine]", metavar="ADDRESS"
    )
    scratch: str | None = option(
        "A folder or URL for intermediate files.", metavar="DIR", type=click.Path()
    )
    quiet: bool = option("Print no progress.", default=False, names=("--quiet", "-q"))

    def __post_init__(self) -> None:
        check_options(self)
        if self.ray_address and self.executor != ExecutorName.RAY:
            raise ThdpackError("--ray-address needs --executor ray.")


def recorded(
    options: SourceOptions | DatasetOptions, *, leave_out: tuple[str, ...] = ()
) -> dict[str, Any]:
    """The options as a manifest records them.

    One that has its default is left out, so that adding an option does not change the fingerprint
    of a dataset that does not use it.
    """
    return {
        field.name: getattr(options, field.name)
        for field in fields(options)
        if field.name not in leave_out
        and (field.name in _ALWAYS_RECORDED or getattr(options, field.name) != field.default)
    }
