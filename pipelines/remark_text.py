"""The remarks in sources' records as sentences, for a build's warnings and for the reports."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from thdpack.packing.format.manifest import Remark, Source, SourceFile
from thdpack.pipelines.field_risks import (
    LOSS_FIELD,
    MISSPELLED_LOSS_FIELD,
    PREFERENCE,
    Risk,
    is_misspelled_as,
    is_worth_keeping,
    risk_of,
    snake_case,
)
from thdpack.pipelines.remark_totals import OTHER_FIELDS
from thdpack.pipelines.remarks import NOTES, Note
from thdpack.pipelines.wording import plural

MOST_FIELD_WARNINGS = 10


@dataclass(frozen=True, kw_only=True)
class Finding:
    """A note or an ignored field over several sources, as `inspect --json` prints it."""

    name: str  # a note's code, or a field's path
    count: int
    example: str | None  # a file and line; releases that stored none leave it None
    warning: bool
    message: str


def notes_of(sources: Sequence[Source]) -> list[Finding]:
    """The notes, warnings first."""
    counts, examples = _add_up(sources, lambda file: file.notes)
    for source in sources:
        if not any(file.notes for file in source.files):  # an earlier release built it
            counts.update(source.ledger.notes)
    found = []
    for code, count in sorted(counts.items()):
        example, note = examples.get(code), _note_for(code)
        where = f" (first at {example})" if example else ""
        message = f"{brief_note(code, count)}{where}. {note.remedy}".rstrip()
        found.append(
            Finding(name=code, count=count, example=example, warning=note.warns, message=message)
        )
    return sorted(found, key=lambda finding: not finding.warning)


def ignored_of(sources: Sequence[Source]) -> list[Finding]:
    """The ignored fields: first those with a warning, and then the most frequent."""
    counts, examples = _add_up(sources, lambda file: file.ignored)
    risks = dict[str, Risk]()
    for source in reversed(sources):
        for path, example in _add_up([source], lambda file: file.ignored)[1].items():
            if risk := _risk_in(source, path):
                risks[path], examples[path] = risk, example
    found = []
    for path, count in counts.items():
        example, risk = examples[path], risks.get(path)
        if path == OTHER_FIELDS:
            message = f"Other fields were ignored {plural(count, 'time')}"
        else:
            message = f"The field '{path}' was ignored in {plural(count, 'row')}"
        message += f" (first at {example})"
        message += f", but its name suggests that it {risk.meaning}. {risk.remedy}" if risk else "."
        if not risk and is_worth_keeping(path):
            message += " To have it in the batch, name it with --keep-fields."
        found.append(
            Finding(name=path, count=count, example=example, warning=bool(risk), message=message)
        )
    return sorted(found, key=lambda f: (not f.warning, f.name == OTHER_FIELDS, -f.count, f.name))


def warnings_of(sources: Sequence[Source]) -> list[str]:
    notes = [finding.message for finding in notes_of(sources) if finding.warning]
    risky = [finding for finding in ignored_of(sources) if finding.warning]
    shown, more = risky[:MOST_FIELD_WARNINGS], risky[MOST_FIELD_WARNINGS:]
    rest = [f"These ignored fields may matter too: {field_list(more)}."] if more else []
    return [*notes, *(finding.message for finding in shown), *rest]


def brief_note(code: str, count: int) -> str:
    """A note with no example and no remedy: "3 replies lost their reasoning"."""
    note = _note_for(code)
    return f"{plural(count, note.counts)} {note.problem}"


def field_list(ignored: Sequence[Finding], most: int = 30) -> str:
    """Fields and their counts on one line: "reward (200), trial (200)"."""
    listed = ", ".join(f"{finding.name} ({finding.count:,})" for finding in ignored[:most])
    return listed + (f", and {len(ignored) - most:,} more" if len(ignored) > most else "")


def _risk_in(source: Source, path: str) -> Risk | None:
    """The risk in ignoring this field of a source, unless its options show that it was meant."""
    options, risk = source.settings, risk_of(path, source.kind)
    if risk is PREFERENCE and (options.get("completion_field") or options.get("messages_field")):
        return None
    named = str(options.get("loss_field", ""))
    if named and source.kind in LOSS_FIELD.kinds and snake_case(path) == snake_case(named):
        risk = LOSS_FIELD
    elif is_misspelled_as(path, named):
        risk = MISSPELLED_LOSS_FIELD
    left_out = map(snake_case, str(options.get("ignore_fields", "")).split(","))
    return None if snake_case(path) in left_out else risk


def _note_for(code: str) -> Note:
    unknown = Note(
        "document",
        f"had the note '{code}' from another release of thdpack",
        "Inspect the dataset with that release for the meaning.",
    )
    return NOTES.get(code, unknown)


def _add_up(
    sources: Sequence[Source], remarks_in: Callable[[SourceFile], dict[str, Remark]]
) -> tuple[Counter[str], dict[str, str]]:
    """Each remark's count and first place."""
    counts, examples = Counter[str](), dict[str, str]()
    for file in (file for source in sources for file in source.files):
        for key, remark in remarks_in(file).items():
            counts[key] += remark.count
            examples.setdefault(key, f"{file.name}, {remark.unit} {remark.first}")
    return counts, examples
