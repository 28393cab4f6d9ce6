"""What differs between a build and the dataset that is already in its folder, in a user's words."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any

from thdpack.packing.format.manifest import BuildDescription, Manifest, SourceFile
from thdpack.packing.layout import Layout
from thdpack.packing.options import flag_of
from thdpack.pipelines.executors.task import cache_key
from thdpack.pipelines.options import DatasetOptions, SourceOptions, recorded
from thdpack.pipelines.rows import InputFile
from thdpack.pipelines.stages.detect import RowInput
from thdpack.pipelines.stages.discover import Inputs, PackedInput
from thdpack.pipelines.wording import plural

_MOST_SHOWN = 5
_HASHED = ("chat template", "rows", "dataset")  # their values would tell a user nothing


def describe_build(inputs: Inputs, written: BuildDescription) -> BuildDescription:
    """Adds what was skipped, and what a later build needs to compare itself with this one."""
    sources = [_describe_source(source) for source in inputs.sources]
    return replace(
        written, sources=sources, validation=inputs.validation, skipped=inputs.finder.skipped
    )


def list_changes(
    manifest: Manifest, inputs: Inputs, layout: Layout, options: DatasetOptions
) -> list[str]:
    """Each change. A manifest of the first release records too little to show them all."""
    changes = [
        *_option_changes(asdict(manifest.layout), asdict(layout)),
        *_option_changes(
            asdict(DatasetOptions()) | manifest.settings,
            asdict(options) | {"tokenizer": None, "pad_id": None},
        ),
        *_tokenizer_changes(manifest, inputs),
        *_source_changes(manifest.description.sources, [*map(_describe_source, inputs.sources)]),
        *_file_changes(manifest, inputs),
    ]
    if options.pad_id is not None or not changes:  # its default follows the tokenizer or a source
        changes += _option_changes(
            {"pad_id": manifest.pad_id}, {"pad_id": inputs.vocabulary.pad_id}
        )
    return changes


def name_changes(changes: list[str]) -> str:
    """A sentence that names the first few changes."""
    if not changes:
        return "An earlier release built it, and recorded too little to say what changed."
    more = f"; and {len(changes) - _MOST_SHOWN:,} more" if len(changes) > _MOST_SHOWN else ""
    return f"What changed: {'; '.join(changes[:_MOST_SHOWN])}{more}."


def _describe_source(source: RowInput | PackedInput) -> dict[str, str]:
    config = source.config
    values: dict[str, Any] = {"name": config.name, "weight": config.weight, "repeat": config.repeat}
    options = recorded(config.options, leave_out=("chat_template",))
    values |= {flag_of(name): value for name, value in options.items()}
    if isinstance(source, PackedInput):
        values |= {"dataset": source.dataset.manifest.fingerprint, "source": config.packed_source}
    else:
        values |= {
            "name": source.name,
            "chat template": source.detected.template_hash,
            "rows": cache_key([file.stamp for file in source.files]) if config.is_stream else None,
        }
    return {key: str(value) for key, value in values.items() if value is not None}


def _option_changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    for name, value in new.items():
        if old.get(name) not in (value, str(value)):
            yield _was_and_is(flag_of(name), old.get(name), value)


def _was_and_is(what: str, old: object, new: object) -> str:
    old, new = ("not given" if value is None else value for value in (old, new))
    return f"{what} was {old} and is now {new}"


def _tokenizer_changes(manifest: Manifest, inputs: Inputs) -> Iterator[str]:
    old, new = manifest.tokenizer, inputs.vocabulary.tokenizer
    if (old and old.hash) == (new and new.hash):
        return
    if old and new and old.name == new.name:
        yield f"the files of the tokenizer {new.name} have changed"
    else:
        yield _was_and_is("--tokenizer", old and old.name, new and new.name)


def _source_changes(old: list[dict[str, str]], new: list[dict[str, str]]) -> Iterator[str]:
    old_names, new_names = ([source.get("name") for source in side] for side in (old, new))
    if old_names == new_names:
        defaults = {flag_of(name): value for name, value in asdict(SourceOptions()).items()}
        for before, now in zip(old, new, strict=True):
            for key in before | now:
                was, is_ = (side.get(key, defaults.get(key)) for side in (before, now))
                if was != is_ and key in _HASHED:
                    yield f"the {key} of {now['name']} changed"
                elif was != is_:
                    yield _was_and_is(f"{key} of {now['name']}", was, is_)
    elif old:
        added = [f"the source {name} is new" for name in new_names if name not in old_names]
        gone = [f"the source {name} is left out" for name in old_names if name not in new_names]
        yield from [*added, *gone] or ["the sources are in another order, or one is repeated"]


def _file_changes(manifest: Manifest, inputs: Inputs) -> Iterator[str]:
    streams = {source.get("name") for source in manifest.description.sources if "rows" in source}
    read = (s for s in manifest.sources if s.repacked_from is None and s.name not in streams)
    old = {file.name: file for source in read for file in source.files}
    new = inputs.files
    for name, file in new.items():
        if change := (_file_change(old[name], file) if name in old else "is a new file"):
            yield f"{name} {change}"
    yield from (f"{name} is no longer read" for name in old if name not in new)
    if old.keys() == new.keys() and list(old) != list(new):
        yield "the files are in another order"


def _file_change(old: SourceFile, new: InputFile) -> str | None:
    if old.bytes != new.size:
        return f"had {plural(old.bytes, 'byte')} and now has {new.size:,}"
    if old.stamp in ("", new.stamp):
        return None
    # A local file's stamp ends in its change time, which is all that `chmod` moves. It has to
    # count, since it is also all that moves when `cp -p` brings other content of the same size.
    if new.location.is_local and old.stamp.rpartition("-")[0] == new.stamp.rpartition("-")[0]:
        return (
            "has new permissions, links or ownership, or was replaced by a file of the same size "
            "and modification time"
        )
    return "was modified"
