"""Format detection: how a source's rows become documents, judged by its first rows.

`candidates` finds the row format. Here it gets its optional and kept fields, and its chat template.
"""

from dataclasses import replace

from thdpack.packing.errors import ThdpackError
from thdpack.packing.format.manifest import hash_template
from thdpack.pipelines.documents.candidates import (
    Candidate,
    as_in_rows,
    find_candidate,
    first_message,
    ignored_names,
)
from thdpack.pipelines.documents.fields import (
    DetectedFormat,
    PreferenceFields,
    SourceKind,
    listing,
    optional,
    plain_name,
)
from thdpack.pipelines.documents.kept_fields import describe_kept, find_kept
from thdpack.pipelines.documents.messages import preference, spellings
from thdpack.pipelines.documents.messages.loss_flags import as_number
from thdpack.pipelines.documents.token_pairs import OPTIONAL_PAIR_FIELDS
from thdpack.pipelines.documents.token_rows import OPTIONAL_TOKEN_FIELDS
from thdpack.pipelines.documents.tokenizer.spec import TokenizerSpec
from thdpack.pipelines.options import Overlong, RowFormat, SourceOptions, Targets
from thdpack.pipelines.rows import Row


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
    candidate = find_candidate(sample, found, options)
    detected = _describe(candidate, sample, options, tokenizer, template)
    detected = replace(detected, fields=as_in_rows(detected.fields, found))
    has_sides = candidate.is_preference
    if kept := find_kept(sample, options.keep_fields or "", has_sides=has_sides):
        description = f"{detected.description}, keeping {describe_kept(kept)}"
        detected = replace(detected, kept=kept, description=description)
    return _as_preference(detected, candidate.fields, sample, options) if has_sides else detected


def _as_preference(
    detected: DetectedFormat, needed: tuple[str, ...], sample: list[Row], options: SourceOptions
) -> DetectedFormat:
    """Complete the format of preference rows, and say how to have the chosen side alone."""
    names = PreferenceFields(needed[0] if len(needed) == 3 else None, needed[-2], needed[-1])
    detected = replace(
        detected, kind=SourceKind.PREFERENCE, preference=names, targets=Targets.ASSISTANT
    )
    if detected.shape == RowFormat.TOKENS:
        alone = "To train on the chosen side alone, give it whole as 'input_ids'."
    else:
        row = next(row for row in sample if preference.is_side(optional(row, names.chosen)))
        flags = preference.flags_for_chosen(row, detected)
        alone = f"To train on the chosen side alone, give {flags}"
    if options.overlong == Overlong.SPLIT:
        raise ThdpackError(
            "The rows are preference pairs, which stay in one pack and so cannot be split. Give "
            f"--overlong drop, truncate or error. {alone}"
        )
    unused = "" if options.targets == Targets.ASSISTANT else " --targets does not apply to pairs."
    return replace(detected, description=f"{detected.description}.{unused} {alone}")


def _describe(
    candidate: Candidate,
    sample: list[Row],
    options: SourceOptions,
    tokenizer: TokenizerSpec | None,
    template: str | None,
) -> DetectedFormat:
    """Complete a candidate with its optional fields, its description and its chat template."""
    shape, names = candidate.shape, candidate.fields
    if shape == RowFormat.TOKENS:
        return _describe_ids(candidate, sample, options)
    if tokenizer is None:
        raise ThdpackError(
            f"The rows are {candidate}, which needs a tokenizer. Give --tokenizer a Hub name, a "
            "folder, or `bytes`."
        )
    if shape == RowFormat.TEXT:
        named = options.loss_field
        weight = named if named and plain_name(named) not in ignored_names(options) else None
        return DetectedFormat(
            kind=SourceKind.TEXT,
            shape=shape,
            fields=(*names, weight) if weight else names,
            description=f"text in {names[0]!r}",
            loss_field=weight,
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


def _describe_ids(
    candidate: Candidate, sample: list[Row], options: SourceOptions
) -> DetectedFormat:
    """`_describe` for token ids."""
    named = [plain_name(options.loss_field)] if options.loss_field else []
    label, beside = "token ids", (*OPTIONAL_TOKEN_FIELDS, *named)
    if candidate.is_preference:
        label, beside = "preference pairs of token ids", OPTIONAL_PAIR_FIELDS
    others = (name for name in beside if name not in ignored_names(options))
    read = tuple(dict.fromkeys((*map(plain_name, candidate.fields), *others)))
    filled = {plain_name(key) for row in sample for key in row if row[key] is not None}
    seen = [name for name in read if name in filled]
    return DetectedFormat(
        kind=SourceKind.TOKENS,
        shape=candidate.shape,
        fields=read,
        description=f"{label} in {listing(seen or candidate.fields)}",
        masked=True,
        loss_field=options.loss_field,
    )


def _describe_replies(
    candidate: Candidate,
    sample: list[Row],
    options: SourceOptions,
    tokenizer: TokenizerSpec,
    template: str | None,
) -> DetectedFormat:
    """`_describe` for conversations and pairs, which may go through a chat template."""
    shape, names = candidate.shape, candidate.fields
    firsts = (first_message(sample, name) for name in names)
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
        ignored_keys=tuple(
            path.rpartition(".")[2] for path in ignored_names(options) if "]." in path
        ),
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


def _optional_fields(candidate: Candidate, sample: list[Row], options: SourceOptions) -> list[str]:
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
    left_out = {*needed, *ignored_names(options)}
    labels = (as_number(optional(row, "label")) or 0 for row in sample)
    if options.loss_field != "label" and any(label > 1 for label in labels):
        left_out.add("label")  # it numbers classes, so a 0 is not KTO's verdict
    return [name for name in dict.fromkeys(names) if name not in left_out]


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
        template_hash=hash_template(both),
        uses_date="strftime_now" in both,
    )
