"""Discovery, which comes before the stages: find each source's files, and detect their rows."""

import contextlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from thdpack.packing.dataset import Dataset
from thdpack.packing.errors import ThdpackError
from thdpack.packing.format.manifest import SHARDS, WORK, holds_dataset
from thdpack.packing.storage import Location
from thdpack.pipelines.config.request import Request
from thdpack.pipelines.config.source import SourceConfig
from thdpack.pipelines.corpus.inheritance import (
    held_out_fraction,
    original_tokenizer,
    stored_tokenizer,
    validation_fraction,
)
from thdpack.pipelines.corpus.vocabulary import Vocabulary, choose_vocabulary
from thdpack.pipelines.documents import TokenizerSpec, load_tokenizer
from thdpack.pipelines.documents.tokenizer.spec import BYTES
from thdpack.pipelines.executors.job import Job
from thdpack.pipelines.executors.task import cache_key
from thdpack.pipelines.options import RowFormat, SourceOptions, recorded
from thdpack.pipelines.rows import InputFile
from thdpack.pipelines.sources import Skipped, find_files
from thdpack.pipelines.stages.detect import RowInput, detect_rows
from thdpack.pipelines.stages.read import spool_stream
from thdpack.pipelines.wording import skipped_list

_MAX_SEPARATE_ARGUMENTS = 64  # more than this are taken for a glob that the shell expanded
_HELD_OUT_NAMES = {"test", "validation", "valid", "val", "dev", "eval"}


@dataclass(frozen=True, kw_only=True)
class PackedInput:
    """A packed dataset as an input, and the numbers of those of its sources that are `taken`."""

    config: SourceConfig
    dataset: Dataset
    taken: list[int]

    @property
    def identity(self) -> object:
        overlong = self.config.options.overlong
        return self.config.index, overlong, self.dataset.manifest.fingerprint, self.taken


class FileFinder:
    """Finds the files of sources, and can tell later whether any has changed."""

    def __init__(self, job: Job, sources: Sequence[SourceConfig], exclude: Location | None) -> None:
        self._named = {str(Location(s.path)).rstrip("/") for s in sources if s.path}
        self._job, self._exclude = job, exclude
        self._found: list[tuple[str, list[InputFile]]] = []
        self._skipped = Skipped()

    @property
    def skipped(self) -> Skipped:
        """What folders and patterns skipped, unless another source read it."""
        read = {str(file.location) for _, files in self._found for file in files}
        return {
            path: why
            for path, why in sorted(self._skipped.items())
            if path not in read and path.rstrip("/") not in self._named
        }

    def files_of(self, config: SourceConfig) -> list[InputFile]:
        assert config.path is not None
        if any(config.options.for_hub.values()):
            raise ThdpackError(
                f"{config.name} is a path, and --config, --split, --revision and --streaming "
                f"are for Hub datasets. Leave them out, or write hf:{config.name}."
            )
        files = find_files(config.path, exclude=self._exclude, skipped=self._skipped)
        self._found.append((config.path, files))
        if held_out := _held_out_beside_training(files):
            self._job.progress.warn(
                f"{config.name} has training files and also {held_out.location}, which is "
                "packed with them. To leave it out, give a pattern such as 'FOLDER/**/train*'."
            )
        return files

    def check_unchanged(self) -> None:
        """Raise if a file changed after it was found: its parts may be of different versions."""
        for path, files in self._found:
            if changed := set(files) - set(find_files(path, exclude=self._exclude)):
                first = min(str(file.location) for file in changed)
                raise ThdpackError(
                    f"{first} changed while it was being read. Run the command again once "
                    "it is complete; the work on other files is kept."
                )


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """Everything that a build reads."""

    sources: list[RowInput | PackedInput]
    tokenizer: TokenizerSpec | None
    vocabulary: Vocabulary
    validation: float  # the fraction to hold out: --validation, or else that of a packed source
    finder: FileFinder
    cache_key: str  # changes with the inputs, and with any option that affects the result

    @property
    def files(self) -> dict[str, InputFile]:
        """The files of rows, by the names that a manifest gives them."""
        rows = (s for s in self.sources if isinstance(s, RowInput) and not s.config.is_stream)
        return {str(file.location): file for source in rows for file in source.files}

    @property
    def datasets(self) -> list[Dataset]:
        return [source.dataset for source in self.sources if isinstance(source, PackedInput)]


def discover(job: Job, request: Request, *, exclude: Location | None = None) -> Inputs:
    """The inputs of a request. No file in the folder `exclude` is one."""
    options, finder = request.options, FileFinder(job, request.sources, exclude)
    tokenizer = load_tokenizer(options.tokenizer) if options.tokenizer else None
    if tokenizer is None and (origin := _first_with_tokenizer(request.sources)):
        # `bytes` reads every row format, so it shows what the rows need of a tokenizer.
        sources = _find_sources(job, request, finder, BYTES)
        tokenizer, sources = _inherit_tokenizer(job, origin, sources)
    else:
        sources = _find_sources(job, request, finder, tokenizer)
    if skipped := finder.skipped:
        job.progress.say(f"Skipped: {skipped_list(skipped)}")
    packed = [source.dataset for source in sources if isinstance(source, PackedInput)]
    alone = len(sources) == 1
    validation = validation_fraction(options.validation, packed, job.progress, alone=alone)
    if len(packed) < len(sources) or any(
        held_out_fraction(d.manifest) < validation for d in packed
    ):
        options = replace(options, validation=validation)  # it changes the result, and so the key
    return Inputs(
        sources=sources,
        tokenizer=tokenizer,
        vocabulary=choose_vocabulary(tokenizer, packed, options.pad_id),
        validation=validation,
        finder=finder,
        cache_key=cache_key(
            [source.identity for source in sources],
            [_amount(config) for config in request.sources],
            recorded(replace(options, tokenizer=None)),  # it counts by its content, not its name
            tokenizer_identity(tokenizer),
        ),
    )


def tokenizer_identity(tokenizer: TokenizerSpec | None) -> object:
    return tokenizer and (tokenizer.hash, tokenizer.pad_id, tokenizer.special_tokens)


def _amount(config: SourceConfig) -> object:
    """How much of a source is taken. Without a band, this is what earlier build keys hold."""
    return config.weight, config.repeat, *config.band.settings.items()


def _first_with_tokenizer(configs: Sequence[SourceConfig]) -> Dataset | None:
    packed = (_packed_input(config).dataset for config in configs if _is_packed(config))
    return next((dataset for dataset in packed if dataset.manifest.tokenizer), None)


def _inherit_tokenizer(
    job: Job, origin: Dataset, sources: list[RowInput | PackedInput]
) -> tuple[TokenizerSpec | None, list[RowInput | PackedInput]]:
    """A packed dataset's tokenizer if any rows need one, and the sources as it reads them."""
    formats = [source.detected for source in sources if isinstance(source, RowInput)]
    if all(detected.shape == RowFormat.TOKENS for detected in formats):
        return None, sources
    templated = any(detected.template_hash for detected in formats)
    tokenizer = original_tokenizer(origin) if templated else stored_tokenizer(origin)
    job.progress.say(f"Using the tokenizer of {origin.location}, {tokenizer.name}.")
    earlier = {source.template_hash for source in origin.manifest.sources if source.template_hash}

    def detect_again(source: RowInput) -> RowInput:
        detected = detect_rows(job, source.config, source.files, tokenizer)[0].detected
        if earlier and detected.template_hash and detected.template_hash not in earlier:
            job.progress.warn(
                f"{source.name} goes through another chat template than the conversations in "
                f"{origin.location} did. To use the same one, give it as its `chat_template` in "
                "a recipe."
            )
        return replace(source, detected=detected)

    return tokenizer, [detect_again(s) if isinstance(s, RowInput) else s for s in sources]


def _find_sources(
    job: Job, request: Request, finder: FileFinder, tokenizer: TokenizerSpec | None
) -> list[RowInput | PackedInput]:
    configs, megatron_files = request.sources, set[InputFile]()
    spooled: dict[int, list[InputFile]] = {}

    def files_of(config: SourceConfig) -> list[InputFile]:
        files = finder.files_of(config)
        if not request.from_recipe and files[0].format == "megatron":
            # The shell expands `corpus.*` to the .bin and the .idx, which are one input.
            files = [file for file in files if file not in megatron_files]
            megatron_files.update(files)
        return files

    def chunks_of(config: SourceConfig) -> list[InputFile]:
        if config.path is not None:
            return spool_stream(job, config)
        if id(config.rows) not in spooled:  # a generator that is listed twice yields only once
            spooled[id(config.rows)] = spool_stream(job, config)
        return spooled[id(config.rows)]

    if not request.from_recipe and _is_expanded_glob(configs):
        files = [file for config in configs for file in files_of(config)]
        name = f"{configs[0].name} and {len(configs) - 1} more"
        return [*detect_rows(job, replace(configs[0], name=name), files, tokenizer)]
    sources = list[RowInput | PackedInput]()
    for config in configs:
        if _is_packed(config):
            sources.append(_packed_input(config))
        elif config.packed_source is not None:
            raise ThdpackError(f"{config.name}: `source` is only for packed datasets.")
        elif config.is_stream:
            sources += detect_rows(job, config, chunks_of(config), tokenizer)
        elif files := files_of(config):
            sources += detect_rows(job, config, files, tokenizer)
    return sources


def _is_expanded_glob(configs: Sequence[SourceConfig]) -> bool:
    return len(configs) > _MAX_SEPARATE_ARGUMENTS and not any(
        config.is_stream or _is_packed(config) for config in configs
    )


def _is_packed(config: SourceConfig) -> bool:
    """Whether it names a packed dataset. An unfinished one counts, so that it is refused as one."""
    if config.path is None or config.is_stream:
        return False
    folder = Location(config.path)
    with contextlib.suppress(OSError):
        if (folder / SHARDS).exists() or (folder / WORK).exists():
            return holds_dataset(folder, folder.names())
    return False


def _packed_input(config: SourceConfig) -> PackedInput:
    assert config.path is not None
    dataset, band = Dataset(config.path), vars(config.band)
    if config.options != replace(SourceOptions(overlong=config.options.overlong), **band):
        raise ThdpackError(
            f"{dataset.location} is already tokenized and masked, so fields, templates and targets "
            "cannot be chosen for it. Leave those options out, or build from the text. To give "
            "them to another source alone, use a recipe."
        )
    wanted, names = config.packed_source, [source.name for source in dataset.manifest.sources]
    taken = [number for number, name in enumerate(names) if wanted in (None, name)]
    if not taken:
        raise ThdpackError(
            f"{dataset.location} has no source {wanted!r}. It has: {', '.join(names)}."
        )
    return PackedInput(config=config, dataset=dataset, taken=taken)


def _held_out_beside_training(files: list[InputFile]) -> InputFile | None:
    """A file named like a test split, if another is named like a training split."""
    names = [str(file.location).lower() for file in files]
    shared = len(os.path.commonpath(names))
    words = [set(re.findall("[a-z]+", name[shared:])) for name in names]
    if not any("train" in own for own in words):
        return None
    held_out = (file for file, own in zip(files, words, strict=True) if own & _HELD_OUT_NAMES)
    return next(held_out, None)
