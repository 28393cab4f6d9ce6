"""Format detection: which row format a source has, judged by its first rows.

Rows that fit two formats are an error, never a guess.
"""

import re
from dataclasses import dataclass, replace

import xxhash

from thdpack.packing.errors import ThdpackError
from thdpack.pipelines.documents.fields import (
    DetectedFormat,
    NoFieldsError,
    PreferenceFields,
    SourceKind,
    listing,
    optional,
    plain_name,
)
from thdpack.pipelines.documents.kept_fields import describe_kept, find_kept
from thdpack.pipelines.documents.messages import preference, spellings
from thdpack.pipelines.documents.messages.lists import as_messages, is_message
from thdpack.pipelines.documents.messages.loss_flags import as_number
from thdpack.pipelines.documents.messages.values import is_list, parse_if_printed
from thdpack.pipelines.documents.token_rows import OPTIONAL_TOKEN_FIELDS, OTHER_ID_FIELDS, holds_ids
from thdpack.pipelines.documents.tokenizer.spec import TokenizerSpec
from thdpack.pipelines.options import Overlong, RowFormat, SourceOptions, Targets
from thdpack.pipelines.rows import Row

_FLAGS = "--text-field, --messages-field, or --prompt-field and --completion-field"
_PRINTED_MESSAGES = re.compile(r"\[\{'(role|from|content|value)': ")


@dataclass(frozen=True, slots=True)
class _Candidate:
    """A row format, and the fields that a row needs in order to have it."""

    shape: RowFormat
    fields: tuple[str, ...]
    is_preference: bool = False  # then the fields are any prompt's, the chosen and the rejected

    def __str__(self) -> str:
        return f"{self.shape} ({listing(self.fields)})"


_USUAL = (
    _Candidate(RowFormat.TOKENS, ("input_ids",)),
    _Candidate(RowFormat.TEXT, ("text",)),
    *(_Candidate(RowFormat.CHAT, (name,)) for name in spellings.CONVERSATION),
    *(_Candidate(RowFormat.ALPACA, names) for names in spellings.ALPACA),
    *(_Candidate(RowFormat.PAIRS, names) for names in spellings.PAIR),
)
_RARER_PAIRS = tuple(_Candidate(RowFormat.PAIRS, names) for names in spellings.RARER_PAIR)


def detect(
    sample: list[Row],
    options: SourceOptions,
    tokenizer: TokenizerSpec | None,
    template: str | None = None,
) -> DetectedFormat:
    """Detect the row format of a source from a sample of its rows.

    `template` is the text of the file that `options.chat_template` names. If no format fits, or two
    do, the error lists the fields that were found.
    """
    found = list(dict.fromkeys(name for row in sample for name in row))
    candidate = (
        _from_options(options)
        or _from_sides(sample, found, options)
        or _from_field_names(sample, found, options.format)
    )
    spelled = {plain_name(name): name for name in reversed(found)}
    missing = [name for name in candidate.fields if plain_name(name) not in spelled]
    if sample and missing:
        raise NoFieldsError(
            f"The rows have no field {listing(missing)}. Fields found: {listing(found)}. "
            f"Name the right ones with {_FLAGS}."
        )

    def as_in_rows(names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(
            name if name in found else spelled.get(plain_name(name), name) for name in names
        )

    candidate = replace(candidate, fields=as_in_rows(candidate.fields))
    detected = _describe(candidate, sample, options, tokenizer, template)
    detected = replace(detected, fields=as_in_rows(detected.fields))
    has_sides = candidate.is_preference
    if kept := find_kept(sample, options.keep_fields or "", has_sides=has_sides):
        description = f"{detected.description}, keeping {describe_kept(kept)}"
        detected = replace(detected, kept=kept, description=description)
    return _as_preference(detected, candidate.fields, sample, options) if has_sides else detected


def _from_options(options: SourceOptions) -> _Candidate | None:
    """The format that --text-field or a similar option chooses, if one was given."""
    if options.text_field is not None:
        candidate, compatible = _Candidate(RowFormat.TEXT, (options.text_field,)), [RowFormat.TEXT]
    elif options.messages_field is not None:
        candidate, compatible = (
            _Candidate(RowFormat.CHAT, (options.messages_field,)),
            [RowFormat.CHAT],
        )
    elif options.prompt_field is not None and options.completion_field is not None:
        shape = RowFormat.ALPACA if options.format == RowFormat.ALPACA else RowFormat.PAIRS
        candidate = _Candidate(shape, (options.prompt_field, options.completion_field))
        compatible = [RowFormat.PAIRS, RowFormat.ALPACA, RowFormat.CHAT]
    else:
        return None
    if options.format not in (None, *compatible):
        raise ThdpackError(
            f"--format is {options.format}, but the fields named are for {candidate}. "
            "Give just one."
        )
    return candidate


def _from_sides(sample: list[Row], found: list[str], options: SourceOptions) -> _Candidate | None:
    """The format of preference rows. Token ids and a text win over it, unless --format says."""
    if options.format not in (None, RowFormat.CHAT, RowFormat.PAIRS, RowFormat.ALPACA):
        return None
    names = preference.find_fields(sample, _left_out(options))
    if names is None or (
        options.format is None and not {"input_ids", "text"}.isdisjoint(map(plain_name, found))
    ):
        return None
    is_alpaca = names.prompt == "instruction" or options.format == RowFormat.ALPACA
    is_alpaca &= names.prompt is not None and _first_message(sample, names.chosen) is None
    shape = RowFormat.ALPACA if is_alpaca else RowFormat.PAIRS
    return _Candidate(shape, tuple(filter(None, names)), is_preference=True)


def _as_preference(
    detected: DetectedFormat, needed: tuple[str, ...], sample: list[Row], options: SourceOptions
) -> DetectedFormat:
    """Complete the format of preference rows, and say how to have the chosen side alone."""
    names = PreferenceFields(needed[0] if len(needed) == 3 else None, needed[-2], needed[-1])
    detected = replace(
        detected, kind=SourceKind.PREFERENCE, preference=names, targets=Targets.ASSISTANT
    )
    row = next(row for row in sample if preference.is_side(optional(row, names.chosen)))
    alone = f"To train on the chosen side alone, give {preference.flags_for_chosen(row, detected)}"
    if options.overlong == Overlong.SPLIT:
        raise ThdpackError(
            "The rows are preference pairs, which stay in one pack and so cannot be split. Give "
            f"--overlong drop, truncate or error. {alone}"
        )
    unused = "" if options.targets == Targets.ASSISTANT else " --targets does not apply to pairs."
    return replace(detected, description=f"{detected.description}.{unused} {alone}")


def _from_field_names(sample: list[Row], found: list[str], wanted: RowFormat | None) -> _Candidate:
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
            return _Candidate(RowFormat.TOKENS, (name,))
    raise NoFieldsError(
        f"The rows have none of the usual fields{f' for {wanted}' if wanted else ''}. "
        f"Fields found: {listing(found)}. Name the right ones with {_FLAGS}."
    )


def _rarer_candidates(sample: list[Row], names: set[str]) -> list[_Candidate]:
    """The formats to try for rows that have no usual field. A chosen reply alone is an error."""
    if not names.isdisjoint(spellings.CHOSEN):
        for row in sample:
            if error := preference.refusal_of_chosen(row):
                raise ThdpackError(error.message)
    if any(_holds_segments(optional(row, spellings.SEGMENTS)) for row in sample):
        return [_Candidate(RowFormat.SEGMENTS, (spellings.SEGMENTS,))]
    if pairs := [candidate for candidate in _RARER_PAIRS if names.issuperset(candidate.fields)]:
        return pairs
    questions = [name for name in spellings.QUESTION if name in names]
    if "instruction" in questions and "input" in questions:
        questions.remove("input")  # it is the instruction's
    pairs = [
        _Candidate(RowFormat.ALPACA if question == "instruction" else RowFormat.PAIRS, both)
        for question in questions
        for answer in spellings.ANSWER
        if _hold_text(sample, both := (question, answer))
    ]
    return pairs or [
        _Candidate(RowFormat.CHAT, (name,))
        for name in spellings.RARER_CONVERSATION
        if name in names and _holds_messages(sample, name)
    ]


def _hold_text(sample: list[Row], names: tuple[str, str]) -> bool:
    return any(all(isinstance(optional(row, name), str) for name in names) for row in sample)


def _holds_messages(sample: list[Row], name: str) -> bool:
    first = _first_message(sample, name)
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


def _describe(
    candidate: _Candidate,
    sample: list[Row],
    options: SourceOptions,
    tokenizer: TokenizerSpec | None,
    template: str | None,
) -> DetectedFormat:
    """Complete a candidate with its optional fields, its description and its chat template."""
    shape, names = candidate.shape, candidate.fields
    if shape == RowFormat.TOKENS:
        left_out = _left_out(options)
        named = [plain_name(options.loss_field)] if options.loss_field else []
        others = (n for n in (*OPTIONAL_TOKEN_FIELDS, *named) if n not in left_out)
        read = tuple(dict.fromkeys((plain_name(names[0]), *others)))
        filled = {plain_name(key) for row in sample for key in row if row[key] is not None}
        seen = [name for name in read if name in filled]
        description = f"token ids in {listing(seen or names)}"
        return DetectedFormat(
            kind=SourceKind.TOKENS,
            shape=shape,
            fields=read,
            description=description,
            masked=True,
            loss_field=options.loss_field,
        )
    if tokenizer is None:
        raise ThdpackError(
            f"The rows are {candidate}, which needs a tokenizer. Give --tokenizer a Hub name, a "
            "folder, or `bytes`."
        )
    if shape == RowFormat.TEXT:
        return DetectedFormat(
            kind=SourceKind.TEXT, shape=shape, fields=names, description=f"text in {names[0]!r}"
        )
    if shape == RowFormat.SEGMENTS:
        return DetectedFormat(
            kind=SourceKind.PAIRS,
            shape=shape,
            fields=names,
            description=f"flagged segments in {names[0]!r}, joined as they are",
            masked=True,
            loss_field=options.loss_field,
        )
    return _describe_replies(candidate, sample, options, tokenizer, template)


def _describe_replies(
    candidate: _Candidate,
    sample: list[Row],
    options: SourceOptions,
    tokenizer: TokenizerSpec,
    template: str | None,
) -> DetectedFormat:
    """`_describe` for conversations and pairs, which may go through a chat template."""
    shape, names = candidate.shape, candidate.fields
    firsts = (_first_message(sample, name) for name in names)
    first = next((message for message in firsts if message is not None), None)
    if candidate.is_preference:
        label = "preference pairs"
    elif shape == RowFormat.CHAT:
        label = "ShareGPT conversations" if first and "from" in first else "messages"
    else:
        label = "Alpaca instructions" if shape == RowFormat.ALPACA else "prompt/completion pairs"
    detected = DetectedFormat(
        kind=SourceKind.CHAT if shape == RowFormat.CHAT else SourceKind.PAIRS,
        shape=shape,
        fields=(*names, *_optional_fields(candidate, sample, options)),
        description=f"{label} in {listing(names)}",
        masked=True,
        targets=options.targets,
        fields_named=bool(options.named_fields),
        system_field=options.system_field,
        loss_field=options.loss_field,
        ignored_keys=tuple(path.rpartition(".")[2] for path in _left_out(options) if "]." in path),
    )
    # ms-swift reads the rarer pairs as conversations. Fields that the user names are just a pair.
    is_usual = tuple(map(plain_name, names)) in spellings.PAIR
    is_usual |= candidate.is_preference and plain_name(names[0]) == "prompt"
    is_rarer = not (is_usual or options.named_fields or options.format)
    asked = options.format == RowFormat.CHAT or template is not None
    is_one_text = candidate.is_preference and len(names) == 2 and first is None  # it has no turns
    if not is_one_text and (
        asked
        or shape == RowFormat.CHAT
        or first is not None
        or ((shape == RowFormat.ALPACA or is_rarer) and tokenizer.chat_template)
    ):
        return _with_template(detected, template, tokenizer)
    how = "under Alpaca's headings" if shape == RowFormat.ALPACA else "joined as they are"
    return replace(detected, description=f"{detected.description}, {how}, with no chat template")


def _optional_fields(candidate: _Candidate, sample: list[Row], options: SourceOptions) -> list[str]:
    """The fields that may lie beside this conversation or pair. A table loads no others."""
    needed = [plain_name(name) for name in candidate.fields]
    names = [
        *(spellings.ALPACA_INPUT if candidate.shape == RowFormat.ALPACA else ()),
        *(spellings.SYSTEM_BESIDE_INPUT if needed[0] == "input" else ()),
        *([plain_name(options.system_field)] if options.system_field else ()),
    ]
    if candidate.is_preference:
        names += spellings.BESIDE_PREFERENCES
    else:
        names += [plain_name(options.loss_field)] if options.loss_field else []
        names += spellings.BESIDE_ANY_CONVERSATION
    left_out = {*needed, *_left_out(options)}
    labels = (as_number(optional(row, "label")) or 0 for row in sample)
    if options.loss_field != "label" and any(label > 1 for label in labels):
        left_out.add("label")  # it numbers classes, so a 0 is not KTO's verdict
    return [name for name in dict.fromkeys(names) if name not in left_out]


def _left_out(options: SourceOptions) -> list[str]:
    """The fields, and paths such as `messages[].loss`, that --ignore-fields names."""
    return [plain_name(name) for name in (options.ignore_fields or "").split(",")]


def _first_message(sample: list[Row], name: str) -> Row | None:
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


def _with_template(
    detected: DetectedFormat, given: str | None, tokenizer: TokenizerSpec
) -> DetectedFormat:
    """Add the template given with --chat-template, or else the tokenizer's own."""
    own = given is None
    template = tokenizer.chat_template if own else given
    if not own and not template:
        raise ThdpackError("The file given as --chat-template is empty. Give a Jinja template.")
    if not template:
        raise ThdpackError(
            f"The rows are {detected.description}, but the tokenizer {tokenizer.name} has no "
            "chat template. Use a chat model's tokenizer, or give --chat-template FILE."
        )
    tool_template = tokenizer.tool_template if own else None
    both = template + (tool_template or "")
    whose = "the tokenizer's" if own else "the given"
    return replace(
        detected,
        description=f"{detected.description}, through {whose} chat template",
        template=template,
        tool_template=tool_template,
        template_hash=xxhash.xxh3_128_hexdigest(both.encode(errors="replace")),
        uses_date="strftime_now" in both,
    )
