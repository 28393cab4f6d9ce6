"""A build from start to end: discover the inputs, run the five stages, and commit.

Every stage is tasks that leave markers, so the same command resumes a killed build. `recovery`
looks after that.
"""

from dataclasses import asdict, replace
from itertools import chain

from thdpack.packing.dataset import Dataset
from thdpack.packing.errors import ThdpackError
from thdpack.packing.format.checksums import checksummed
from thdpack.packing.format.ledger import Ledger
from thdpack.packing.format.manifest import Manifest, parse_manifest
from thdpack.packing.layout import Layout
from thdpack.packing.storage import Location
from thdpack.pipelines.config.request import Request
from thdpack.pipelines.corpus.tokenized import Corpus
from thdpack.pipelines.driver.changes import describe_build
from thdpack.pipelines.driver.commit import check_replaceable, commit
from thdpack.pipelines.driver.existing import check_same_build, is_intact, open_existing
from thdpack.pipelines.driver.recovery import Workspace, open_workspace, run_checked
from thdpack.pipelines.executors.job import Job, open_job
from thdpack.pipelines.executors.task import cache_key
from thdpack.pipelines.stages.choose import choose
from thdpack.pipelines.stages.discover import Inputs, discover
from thdpack.pipelines.stages.mix import mix
from thdpack.pipelines.stages.plan import Planned, plan
from thdpack.pipelines.stages.shuffle import shuffle
from thdpack.pipelines.stages.tokenize import tokenize
from thdpack.pipelines.stages.write import Staged, extras_of, write

_REMEDIES = {
    "not_sampled": "Raise --tokens, or the recipe's amounts.",
    "overlong": "Raise --pack-size, or choose another --overlong.",
    "overlong_group": "A group, such as a preference pair, stays in one pack and cannot be split. "
    "Raise --pack-size, or choose --overlong truncate.",
    "held_out": "Lower --validation.",
    "below_min_length": "Widen the length band: --min-length and --max-length count tokens.",
    "above_max_length": "Raise --max-length, which counts tokens.",
    "no_targets": "Check that the rows have replies, that no loss flag switches them all off, and "
    "that the chat template writes them.",
}


def run_build(request: Request, layout: Layout, out: Location, *, overwrite: bool) -> Dataset:
    """Build the dataset in `out`, unless it is there already and is intact, and open it."""
    request.options.check_backend(layout.backend)
    with open_workspace(out, request.run) as workspace:
        existing = None if overwrite else open_existing(out, request, resumed=workspace.resumed)
        with workspace.attempt(), open_job(workspace.scratch, request.options, request.run) as job:
            inputs = discover(job, request, exclude=out)
            build_key = cache_key(inputs.cache_key, asdict(layout))
            if existing is not None and existing.manifest.build_key != build_key:
                check_same_build(job, existing, request, inputs, layout)
            if existing is not None and not workspace.was_staging and is_intact(job, existing):
                job.progress.say(f"{out} is up to date.")
                return existing
            check_replaceable(out, validation=bool(inputs.validation))
            main, validation, rejects = run_checked(
                job, lambda job: _run_stages(job, inputs, layout, workspace, build_key)
            )
            if existing is not None and _fingerprint(main) != existing.manifest.fingerprint:
                raise ThdpackError(
                    f"Built again, {out} would hold other data than before, as when a chat "
                    "template prints the date or another release built it. Add --overwrite to "
                    "replace it; the work is kept."
                )
            commit(out, main, validation, rejects, workspace.confirm_lock)
    return Dataset(out)


def _run_stages(
    job: Job, inputs: Inputs, layout: Layout, workspace: Workspace, build_key: str
) -> tuple[Staged, Staged | None, Location | None]:
    """Stage the dataset, its validation split and its rejects."""
    corpus = choose(job, tokenize(job, inputs, layout.pack_size))
    job = workspace.begin_layout(job, build_key)
    mixture = mix(job, corpus, layout)
    shuffled = shuffle(job, mixture)
    planned = plan(job, shuffled, layout)
    _check_not_empty(planned)
    staged = write(job, planned, inputs.vocabulary, workspace.work, extras_of(planned))

    validation = _stage_validation(job, corpus, inputs, staged.manifest, workspace.work)
    manifest = replace(
        staged.manifest,
        validation=_fingerprint(validation),
        build_key=build_key,
        description=describe_build(inputs, staged.manifest.description),
    )
    rejects = _stage_rejects(corpus, workspace.work / f"{job.prefix}.rejects")
    return replace(staged, manifest=manifest), validation, rejects


def _stage_validation(
    job: Job, corpus: Corpus, inputs: Inputs, main: Manifest, work: Location
) -> Staged | None:
    """The same stages for the held-out documents, if there are any.

    They get the main dataset's columns, so that whatever reads one split reads the other.
    """
    if corpus.held_out:
        job = job.with_prefix(f"{job.prefix}.validation")
        planning = replace(job, options=replace(job.options, share_prefixes=main.extras.trees))
        mixture = mix(job, corpus, main.layout, validation=True)
        planned = plan(planning, shuffle(planning, mixture), main.layout)
        if planned.totals.packs:
            return write(job, planned, inputs.vocabulary, work, main.extras)
    if job.options.validation:
        job.progress.warn("No document fell into the validation split. Raise --validation.")
    return None


def _stage_rejects(corpus: Corpus, location: Location) -> Location | None:
    rejects = [source.rejects for source in corpus.sources if source.rejects]
    if not rejects:
        return None
    with checksummed(location) as file:
        for line in chain(*rejects):
            file.write(line)
    return location


def _fingerprint(staged: Staged | None) -> str | None:
    return parse_manifest(staged.manifest.to_json(), "validation").fingerprint if staged else None


def _check_not_empty(planned: Planned) -> None:
    if planned.totals.packs:
        return
    ledger = sum(planned.ledgers, Ledger())
    reasons = ", ".join(f"{count.documents} {reason}" for reason, count in ledger.dropped.items())
    remedy = next(
        (remedy for reason, remedy in _REMEDIES.items() if reason in ledger.dropped),
        "Check the fields and the rows; without --on-error skip, the first bad one is named.",
    )
    raise ThdpackError(
        f"No document was kept of the {ledger.read.documents} read ({reasons}). {remedy}"
    )
