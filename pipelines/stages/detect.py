"""Format detection for files: group a source's files by the row format of their first rows."""

import datetime
from dataclasses import dataclass, replace
from itertools import chain

from thdpack.packing.errors import ThdpackError
from thdpack.packing.storage import Location
from thdpack.pipelines.config.source import SourceConfig
from thdpack.pipelines.documents import (
    DetectedFormat,
    NoFieldsError,
    TokenizerSpec,
    detect,
    plain_name,
)
from thdpack.pipelines.executors.job import Job
from thdpack.pipelines.options import CsvQuoting, Overlong, SourceOptions
from thdpack.pipelines.rows import InputFile, Part, Row, RowError
from thdpack.pipelines.sources import read_part, read_text

_SAMPLE_ROWS = 100
_MOST_TRIED = 64  # files without the fields of any format, before a source is given up
_SAMPLE_BYTES = 1 << 20  # about what is read of a file to detect its format
_OPENING_BYTES = 1 << 14  # opening a local file costs about as much as reading this many
_GROUP_BYTES = 1 << 26  # that one worker samples at a time


@dataclass(frozen=True, kw_only=True, eq=False)
class RowInput:
    """Files whose rows have one format. For a stream, they are its chunks in the scratch folder."""

    config: SourceConfig
    name: str
    detected: DetectedFormat
    files: list[InputFile]

    @property
    def overlong(self) -> Overlong:
        """Its policy. A piece of a conversation would teach an answer without its question."""
        default = Overlong.DROP if self.detected.kind.has_replies else Overlong.SPLIT
        return self.config.options.overlong or default

    @property
    def pinned_date(self) -> datetime.date | None:
        """The --template-date, if one is given and the template prints a date."""
        date = self.config.options.template_date
        return datetime.date.fromisoformat(date) if date and self.detected.uses_date else None

    @property
    def identity(self) -> object:
        stamps = [(self.label(file), file.size, file.stamp, file.quoted) for file in self.files]
        known = self.name, self.config.index, self.overlong, self.detected.identity, stamps
        return (*known, self.pinned_date) if self.pinned_date else known

    def label(self, file: InputFile) -> str:
        return _label(self.config, file)


def detect_rows(
    job: Job, config: SourceConfig, files: list[InputFile], tokenizer: TokenizerSpec | None
) -> list[RowInput]:
    """An input for each row format among the files.

    A file of no known format goes with the first input, where its rows are reported as bad.
    """
    if config.options.csv_quoting == CsvQuoting.NONE:
        files = [replace(file, quoted=False) for file in files]
    path = config.options.chat_template
    template = None if path is None else read_text(Location(path), "chat template")
    detector = _Detector(config.name, config.options, tokenizer and tokenizer.for_tasks(), template)
    samples = [_Sampled(file, _label(config, file)) for file in files]
    by_format: dict[object, RowInput] = {}
    unknown: list[InputFile] = []
    if len(files) > 1 and not config.is_stream:
        for file, found in zip(files, _format_of_each(job, detector, samples), strict=True):
            if found is None:
                unknown.append(file)
                continue
            names, kept = tuple(map(plain_name, found.columns)), [f.per_token for f in found.kept]
            key = (found.kind, found.shape, found.template_hash, names, *kept)
            if key not in by_format:
                by_format[key] = RowInput(config=config, name=config.name, detected=found, files=[])
            by_format[key].files.append(file)
    inputs = list(by_format.values())
    if len(inputs) <= 1:
        found = inputs[0].detected if inputs else detector.first_format(samples)
        return [RowInput(config=config, name=config.name, detected=found, files=files)]
    inputs[0].files.extend(unknown)
    return [replace(each, name=_name_of(each.files)) for each in inputs]


@dataclass(frozen=True, slots=True)
class _Sampled:
    """A file to sample, and what messages call it."""

    file: InputFile
    label: str


def _format_of_each(
    job: Job, detector: "_Detector", samples: list[_Sampled]
) -> list[DetectedFormat | None]:
    """Each file's format, or None. Many files are shared out among the workers.

    A text file is always one row of `text`, so the first that can be read stands for them all.
    """
    texts = [each for each in samples if each.file.format == "text"]
    of_text = detector.format_if_known(texts) if texts else None
    detections, cost = list[_Detection](), _GROUP_BYTES
    for each in samples:
        if (file := each.file).format == "text":
            continue
        if cost >= _GROUP_BYTES:
            detections.append(_Detection(detector, []))
            cost = 0
        detections[-1].samples.append(each)
        opening = _OPENING_BYTES if file.location.is_local else _SAMPLE_BYTES
        cost += min(file.size + opening, _SAMPLE_BYTES)
    if len(detections) > 1:
        detections = [detection.for_workers() for detection in detections]
        counts = [len(detection.samples) for detection in detections]
        results = job.run_unmarked("Detecting", detections, counts, "files")
    else:
        results = [detection.finish() for detection in detections]
    for result in results:
        if isinstance(result, ThdpackError):
            raise result
    found = chain(*(result for result in results if isinstance(result, list)))
    return [of_text if each.file.format == "text" else next(found) for each in samples]


@dataclass(frozen=True)
class _Detection:
    """Detects the format of each of some files."""

    detector: "_Detector"
    samples: list[_Sampled]

    def for_workers(self) -> "_Detection":
        """The same, for a process with another working directory."""
        samples = [
            _Sampled(replace(each.file, location=each.file.location.absolute()), each.label)
            for each in self.samples
        ]
        return _Detection(self.detector, samples)

    def finish(self) -> list[DetectedFormat | None] | ThdpackError:
        """An error is returned, so that the first file's is reported whichever worker is first."""
        distinct: dict[DetectedFormat | None, DetectedFormat | None] = {}  # each holds a template
        try:
            formats = (self.detector.format_if_known([each]) for each in self.samples)
            return [distinct.setdefault(found, found) for found in formats]
        except ThdpackError as error:
            return error


@dataclass(frozen=True)
class _Detector:
    source_name: str
    options: SourceOptions
    tokenizer: TokenizerSpec | None
    template: str | None

    def format_if_known(self, samples: list[_Sampled]) -> DetectedFormat | None:
        try:
            return self.first_format(samples)
        except NoFieldsError:
            return None

    def first_format(self, samples: list[_Sampled]) -> DetectedFormat:
        """The format of the first file whose rows have the fields of one."""
        no_fields, bad_row = None, None
        named, kept = self.options.named_fields, (self.options.keep_fields or "").split(",")
        named += tuple(filter(None, map(str.strip, kept))) if named else ()
        for number, each in enumerate(samples):
            rows, fault = _sample(each.file, named)
            bad_row = bad_row or (fault and f"{each.label}, {fault}")
            if not rows:
                continue
            try:
                return self._detect(rows)
            except NoFieldsError as error:
                no_fields = no_fields or f"{each.label}: {error}"
                if number >= _MOST_TRIED:
                    break
            except ThdpackError as error:
                raise ThdpackError(f"{each.label}: {error}") from None
        raise NoFieldsError(
            no_fields or bad_row or f"{self.source_name} holds no rows. Give a source that does."
        )

    def _detect(self, sample: list[Row]) -> DetectedFormat:
        try:
            return detect(sample[:_SAMPLE_ROWS], self.options, self.tokenizer, self.template)
        except NoFieldsError:
            return detect(sample, self.options, self.tokenizer, self.template)


def _sample(file: InputFile, named: tuple[str, ...]) -> tuple[list[Row], str | None]:
    """The readable rows of the first batch that has any, or else the first row's fault.

    A table's header is found by the names given. If one is absent, all columns are read, so that
    the error can list them.
    """
    fault = None
    for batch in read_part(Part(file=file, size=file.size), named):
        if rows := [row for row in batch.rows if not isinstance(row, RowError)]:
            lacking = len(rows[0]) < len(set(named))
            return _sample(file, ()) if lacking else (rows, None)
        if batch.rows and fault is None:
            fault = f"{batch.unit} {batch.lines[0]}: {batch.rows[0]}"
    return [], fault


def _label(config: SourceConfig, file: InputFile) -> str:
    """What messages call a file. The chunks of a stream go by the stream's name."""
    return config.name if config.is_stream else str(file.location)


def _name_of(files: list[InputFile]) -> str:
    return f"{files[0].location}" + (f" and {len(files) - 1} more" if len(files) > 1 else "")
