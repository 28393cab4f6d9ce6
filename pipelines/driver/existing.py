"""A dataset that is already in `--out`: whether it is this build's, and whether it is intact."""

import datetime
from dataclasses import replace
from itertools import chain, islice

from thdpack.packing.dataset import Dataset
from thdpack.packing.errors import ThdpackError
from thdpack.packing.format.checksums import WrittenFile
from thdpack.packing.format.manifest import MANIFEST, VALIDATION, Manifest
from thdpack.packing.format.totals import Totals
from thdpack.packing.format.verify import extra_shards
from thdpack.packing.layout import Layout
from thdpack.packing.storage import Location
from thdpack.pipelines.config.request import Request
from thdpack.pipelines.documents import SourceKind
from thdpack.pipelines.driver.changes import list_changes, name_changes
from thdpack.pipelines.driver.commit import existing_dataset
from thdpack.pipelines.driver.first_release import is_first_release_build
from thdpack.pipelines.executors.job import Job
from thdpack.pipelines.executors.task import cache_key
from thdpack.pipelines.progress import Progress
from thdpack.pipelines.stages.choose import choose
from thdpack.pipelines.stages.discover import Inputs
from thdpack.pipelines.stages.mix import mix
from thdpack.pipelines.stages.plan import plan
from thdpack.pipelines.stages.shuffle import shuffle
from thdpack.pipelines.stages.tokenize import tokenize
from thdpack.pipelines.wording import plural

RECOUNT_BYTES = 1 << 25  # more input than this is not read again only to compare two releases
_MOST_EXTRA_SHARDS = 3  # that are named
_REPLACE_IT = "Add --overwrite to replace it, or choose another --out."
_REBUILD_IT = (
    "To build it as this release does, add --overwrite or choose another --out. A training run "
    "resumes only on the dataset that it began with."
)


def open_existing(out: Location, request: Request, *, resumed: bool) -> Dataset | None:
    """The dataset in `out`, if there is one. One that cannot be compared is refused."""
    if (existing := existing_dataset(out)) is None:
        return None
    if existing.manifest is None:
        raise ThdpackError(
            f"{out} holds a dataset whose {MANIFEST} is damaged, missing or from a later release. "
            "Run the same command with --overwrite to build it again."
        )
    if not resumed and any(source.is_stream for source in request.sources):
        raise ThdpackError(
            f"{out} already holds a dataset, and a Hub dataset or rows from Python cannot be "
            f"compared with it without reading them all. {_REPLACE_IT}"
        )
    return Dataset(out)


def check_same_build(
    job: Job, dataset: Dataset, request: Request, inputs: Inputs, layout: Layout
) -> None:
    """For a dataset with another build key: refuse it, unless its input and options are the same.

    They can be, since the key also changes with the release, and when a default is spelled out.
    """
    changes = list_changes(dataset.manifest, inputs, layout, request.options)
    if dataset.manifest.description.sources:
        is_same = not changes
    else:
        is_same = is_first_release_build(dataset, request, inputs, layout)
    if not is_same:
        raise ThdpackError(
            f"{dataset.location} already holds a dataset, from other input or settings. "
            f"{name_changes(changes)} {_REPLACE_IT}"
        )
    another = f"Another release built {dataset.location}, and this one"
    if difference := _other_reading(job, dataset.manifest, inputs, layout):
        job.progress.warn(f"{another} {difference} {_REBUILD_IT}")
    elif _is_large(inputs) and any(s.kind != SourceKind.TEXT for s in dataset.manifest.sources):
        job.progress.say(
            f"{another} may read more of the rows' fields, such as loss flags. The input is too "
            f"large to check that now. {_REBUILD_IT}"
        )


def is_intact(job: Job, dataset: Dataset) -> bool:
    """Whether every file of the dataset and of its validation split matches its checksum."""
    out = dataset.location
    try:
        split = dataset.validation()
    except ThdpackError:
        damaged = [out / VALIDATION / MANIFEST]
    else:
        datasets = [dataset, split] if split else [dataset]
        for sentence in islice(chain(*map(extra_shards, datasets)), _MOST_EXTRA_SHARDS):
            job.progress.warn(sentence)
        damaged = job.find_damaged(
            WrittenFile(each.location.absolute() / stored.file, stored.bytes, stored.checksum)
            for each in datasets
            for stored in each.manifest.stored_files
        )
    if damaged:
        more = f" (and {plural(len(damaged) - 1, 'more file')})" if damaged[1:] else ""
        job.progress.warn(f"{damaged[0]}{more} is damaged or missing, so {out} is built again.")
    return not damaged


def _other_reading(job: Job, manifest: Manifest, inputs: Inputs, layout: Layout) -> str | None:
    """How this release reads the input differently, if its files or its counts show that."""
    read = {file.name for source in manifest.sources for file in source.files}
    if unread := [name for name in inputs.files if name not in read]:
        more = f" and {plural(len(unread) - 1, 'more file')}" if unread[1:] else ""
        return f"also reads {unread[0]}{more}."
    if _is_large(inputs) or not inputs.files:
        return None
    try:
        counts = _counts(_recount(job, manifest, inputs, layout))
    except ThdpackError as error:
        return f"refuses its input: {str(error).splitlines()[0]}"
    if counts == (stored := _counts(manifest.totals)):
        return None
    return f"reads its input differently: it finds {counts}, where the dataset has {stored}."


def _is_large(inputs: Inputs) -> bool:
    packed = sum(shard.bytes for dataset in inputs.datasets for shard in dataset.manifest.shards)
    return packed + sum(file.size for file in inputs.files.values()) > RECOUNT_BYTES


def _recount(job: Job, manifest: Manifest, inputs: Inputs, layout: Layout) -> Totals:
    """The totals of a build on the day of the dataset's own. Nothing is written or printed."""
    prefix = f"recount/{cache_key(inputs.cache_key, layout)}"
    job = replace(job, progress=_Silent(quiet=True), prefix=prefix)
    for source in manifest.sources:
        if source.repacked_from is None and "date" in source.settings:
            date = datetime.date.fromisoformat(source.settings["date"])
            job = replace(job, first_attempt=replace(job.first_attempt, date=date))
    mixture = mix(job, choose(job, tokenize(job, inputs, layout.pack_size)), layout)
    return plan(job, shuffle(job, mixture), layout).totals


def _counts(totals: Totals) -> str:
    documents, tokens = plural(totals.documents, "document"), plural(totals.real, "token")
    return f"{documents}, {tokens} and {plural(totals.targets, 'target')}"


class _Silent(Progress):
    def warn(self, text: str) -> None:
        pass
