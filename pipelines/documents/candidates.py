"""Candidates: the row formats that a source may have, and which one its fields point to.

Rows that fit two formats are an error, never a guess.
"""

import re
from dataclasses import dataclass, replace

from thdpack.packing.errors import ThdpackError
from thdpack.pipelines.documents.fields import (
    NoFieldsError,
    listing,
    optional,
    plain_name,
)
from thdpack.pipelines.documents.messages import preference, spellings
from thdpack.pipelines.documents.messages.lists import as_messages, is_message
from thdpack.pipelines.documents.messages.loss_flags import as_number
from thdpack.pipelines.documents.messages.values import is_list, parse_if_printed
from thdpack.pipelines.documents.token_pairs import find_id_fields
from thdpack.pipelines.documents.token_rows import OTHER_ID_FIELDS, holds_ids
from thdpack.pipelines.options import RowFormat, SourceOptions
from thdpack.pipelines.rows import Row

_FLAGS = "--text-field, --messages-field, or --prompt-field and --completion-field"
_PRINTED_MESSAGES = re.compile(r"\[\{'(role|from|content|value)': ")


@dataclass(frozen=True, slots=True)
class Candidate:
    """A row format, and the fields that a row needs in order to have it."""

    shape: RowFormat
    fields: tuple[str, ...]
    is_preference: bool = False  # then the fields are any prompt's, the chosen and the rejected

    def __str__(self) -> str:
        return f"{self.shape} ({listing(self.fields)})"


_USUAL = (
    Candidate(RowFormat.TOKENS, ("input_ids",)),
    Candidate(RowFormat.TEXT, ("text",)),
    *(Candidate(RowFormat.CHAT, (name,)) for name in spellings.CONVERSATION),
    *(Candidate(RowFormat.ALPACA, names) for names in spellings.ALPACA),
    *(Candidate(RowFormat.PAIRS, names) for names in spellings.PAIR),
)
_RARER_PAIRS = tuple(Candidate(RowFormat.PAIRS, names) for names in spellings.RARER_PAIR)


def find_candidate(sample: list[Row], found: list[str], options: SourceOptions) -> Candidate:
    """The format of these rows, whose fields are `found`."""
    candidate = _from_options(options) or _from_rows(sample, found, options)
    names = set(map(plain_name, found))
    missing = [name for name in candidate.fields if plain_name(name) not in names]
    if sample and missing:
        raise NoFieldsError(
            f"The rows have no field {listing(missing)}. Fields found: {listing(found)}. "
            f"Name the right ones with {_FLAGS}."
        )
    return replace(candidate, fields=as_in_rows(candidate.fields, found))


def as_in_rows(names: tuple[str, ...], found: list[str]) -> tuple[str, ...]:
    """These names, spelled as they are among the fields that were found."""
    spelled = {plain_name(name): name for name in reversed(found)}
    return tuple(name if name in found else spelled.get(plain_name(name), name) for name in names)


def _from_options(options: SourceOptions) -> Candidate | None:
    """The format that --text-field or a similar option chooses, if one was given."""
    if options.text_field is not None:
        candidate, compatible = Candidate(RowFormat.TEXT, (options.text_field,)), [RowFormat.TEXT]
    elif options.messages_field is not None:
        candidate, compatible = (
            Candidate(RowFormat.CHAT, (options.messages_field,)),
            [RowFormat.CHAT],
        )
    elif options.prompt_field is not None and options.completion_field is not None:
        shape = RowFormat.ALPACA if options.format == RowFormat.ALPACA else RowFormat.PAIRS
        candidate = Candidate(shape, (options.prompt_field, options.completion_field))
        compatible = [RowFormat.PAIRS, RowFormat.ALPACA, RowFormat.CHAT]
    else:
        return None
    if options.format not in (None, *compatible):
        raise ThdpackError(
            f"--format is {options.format}, but the fields named are for {candidate}. "
            "Give just one."
        )
    return candidate


def _from_rows(sample: list[Row], found: list[str], options: SourceOptions) -> Candidate:
    """`chosen_ids` may list other things than tokens, so such pairs come last, unless asked for."""
    if options.format == RowFormat.TOKENS and (pairs := _from_ids_of_sides(sample, found, options)):
        return pairs
    try:
        by_sides = _from_sides(sample, found, options)
        return by_sides or _from_field_names(sample, found, options.format)
    except NoFieldsError:
        pairs = _from_ids_of_sides(sample, found, options)
        if pairs is None or options.format not in (None, RowFormat.PAIRS):
            raise
        return pairs


def _from_ids_of_sides(
    sample: list[Row], found: list[str], options: SourceOptions
) -> Candidate | None:
    names = find_id_fields(sample, ignored_names(options))
    if names is None or "input_ids" in map(plain_name, found):
        return None
    return Candidate(RowFormat.TOKENS, tuple(filter(None, names)), is_preference=True)


def _from_sides(sample: list[Row], found: list[str], options: SourceOptions) -> Candidate | None:
    """The format of preference rows. Token ids and a text win over it, unless --format says."""
    if options.format not in (None, RowFormat.CHAT, RowFormat.PAIRS, RowFormat.ALPACA):
        return None
    names = preference.find_fields(sample, ignored_names(options))
    if names is None or (
        options.format is None and not {"input_ids", "text"}.isdisjoint(map(plain_name, found))
    ):
        return None
    is_alpaca = names.prompt == "instruction" or options.format == RowFormat.ALPACA
    is_alpaca &= names.prompt is not None and first_message(sample, names.chosen) is None
    shape = RowFormat.ALPACA if is_alpaca else RowFormat.PAIRS
    return Candidate(shape, tuple(filter(None, names)), is_preference=True)


def _from_field_names(sample: list[Row], found: list[str], wanted: RowFormat | None) -> Candidate:
    """The one usual format whose fields the rows have. Token ids win over any other."""
    names = set(map(plain_name, found))
    present = [candidate for candidate in _USUAL if names.issuperset(candidate.fields)]
    present = present or _rarer_candidates(sample, names)
    filled = [
        candidate
        for candidate in present
        if any(optional(row, candidate.fields[0]) is not None for row in sample)
    ]
    candidates = filled or present
    if wanted is not None:
        exact = [candidate for candidate in candidates if candidate.shape == wanted]
        if exact or wanted not in (RowFormat.CHAT, RowFormat.PAIRS):
            candidates = exact
        else:  # any two fields can be read as a prompt and its reply
            candidates = [candidate for candidate in candidates if len(candidate.fields) == 2]
    if len(candidates) == 1 or (candidates and candidates[0].shape == RowFormat.TOKENS):
        return candidates[0]
    if candidates:
        raise ThdpackError(
            f"The rows could be read as {' or as '.join(map(str, candidates))}. "
            f"Fields found: {listing(found)}. Choose with --format, {_FLAGS}."
        )
    for name in OTHER_ID_FIELDS if wanted in (None, RowFormat.TOKENS) else ():
        if any(holds_ids(optional(row, name)) for row in sample):
            return Candidate(RowFormat.TOKENS, (name,))
    raise NoFieldsError(
        f"The rows have none of the usual fields{f' for {wanted}' if wanted else ''}. "
        f"Fields found: {listing(found)}. Name the right ones with {_FLAGS}."
    )


def _rarer_candidates(sample: list[Row], names: set[str]) -> list[Candidate]:
    """The formats to try for rows that have no usual field. A chosen reply alone is an error."""
    if not names.isdisjoint(spellings.CHOSEN):
        for row in sample:
            if error := preference.refusal_of_chosen(row):
                raise ThdpackError(error.message)
    if any(_holds_segments(optional(row, spellings.SEGMENTS)) for row in sample):
        return [Candidate(RowFormat.SEGMENTS, (spellings.SEGMENTS,))]
    if pairs := [candidate for candidate in _RARER_PAIRS if names.issuperset(candidate.fields)]:
        return pairs
    questions = [name for name in spellings.QUESTION if name in names]
    if "instruction" in questions and "input" in questions:
        questions.remove("input")  # it is the instruction's
    pairs = [
        Candidate(RowFormat.ALPACA if question == "instruction" else RowFormat.PAIRS, both)
        for question in questions
        for answer in spellings.ANSWER
        if _hold_text(sample, both := (question, answer))
    ]
    return pairs or [
        Candidate(RowFormat.CHAT, (name,))
        for name in spellings.RARER_CONVERSATION
        if name in names and _holds_messages(sample, name)
    ]


def _hold_text(sample: list[Row], names: tuple[str, str]) -> bool:
    return any(all(isinstance(optional(row, name), str) for name in names) for row in sample)


def _holds_messages(sample: list[Row], name: str) -> bool:
    first = first_message(sample, name)
    return first is not None and (
        is_message(first) or not first.keys().isdisjoint(("role", "parts"))
    )


def _holds_segments(value: object) -> bool:
    """Whether a value is axolotl's segments. A transcript's have text too, but no flag."""
    segments = parse_if_printed(value)
    first = segments[0] if is_list(segments) and len(segments) else None
    if not isinstance(first, dict) or "text" not in first:
        return False
    return as_number(first.get(spellings.SEGMENT_FLAG)) in (0, 1)


def ignored_names(options: SourceOptions) -> list[str]:
    """The fields, and paths such as `messages[].loss`, that --ignore-fields names."""
    return [plain_name(name) for name in (options.ignore_fields or "").split(",")]


def first_message(sample: list[Row], name: str) -> Row | None:
    """The first message in this field of the sample, or None if the field holds plain text.

    A field of strings counts as messages only if most of them parse as such, since a single one may
    be an answer that is written in JSON.
    """
    values = [value for row in sample if (value := optional(row, name)) is not None]
    printed = [v for v in values if isinstance(v, str) and _PRINTED_MESSAGES.match(v)]
    if 2 * len(printed) > len(values):
        raise ThdpackError(
            f"The field {name!r} holds messages as Python prints them, {printed[0][:40]!r}, and "
            "not as JSON. Save the data as JSON lines or Parquet, or write cells with json.dumps."
        )
    firsts = [side[0] for side in map(as_messages, values) if side and isinstance(side[0], dict)]
    all_text = all(isinstance(value, str) for value in values)
    return firsts[0] if firsts and (not all_text or 2 * len(firsts) > len(values)) else None
