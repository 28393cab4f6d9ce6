"""The checks that come before a run, and the defaults that come from its data.

This module does not import torch, so a mistake is refused at once.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from thdpack.packing.blend import Blend
from thdpack.packing.dataset import Dataset
from thdpack.packing.errors import ThdpackError
from thdpack.packing.options import flag_of
from thdpack.packing.schedule import Schedule
from thdpack.train import run_data
from thdpack.train.checkpoint.run_folder import RunFolder
from thdpack.train.distributed.launch import given_world_size
from thdpack.train.options import TrainOptions

_OWN_TO_A_MACHINE = {
    *("dataset", "model", "eval_dataset", "out", "metrics", "tensorboard"),
    *("cache_dir", "cache_bytes", "nproc", "quiet"),
}


@dataclass(frozen=True, kw_only=True)
class ResolvedOptions:
    """The run's open data, and the final values of the options whose defaults depend on it."""

    blend: Blend
    held_out: run_data.HeldOut
    backend: str
    cp_size: int
    nproc: int


def resolve(options: TrainOptions) -> ResolvedOptions:
    """Fill in those defaults, and refuse data, ranks or an --out that do not suit the run."""
    blend = Blend(options.dataset, options.cache_dir, options.cache_bytes)
    saved = RunFolder(options.out).steps() if options.out and options.resume else []
    unread = run_data.datasets_after(blend, max(saved, default=0))
    backend, cp_size = run_data.choose_layout(options, unread)
    run_data.check_trainable(unread, backend, cp_size, options)
    if options.out is not None:
        RunFolder(options.out).check(resume=options.resume)
    return ResolvedOptions(
        blend=blend,
        backend=backend,
        cp_size=cp_size,
        nproc=_count_ranks(options, cp_size),
        held_out=run_data.find_held_out(options, blend, unread, backend, cp_size),
    )


def count_steps(options: TrainOptions, schedule: Schedule) -> int:
    """The steps of the whole run."""
    if options.steps and schedule.steps and options.steps > schedule.steps:
        raise ThdpackError(
            f"--steps is {options.steps}, but the stages of {schedule.blend.name} end after "
            f"{schedule.steps}. Raise the last stage's `steps` or leave that key out, or add a "
            "stage."
        )
    steps = options.steps or schedule.stop(options.epochs or 1)
    assert steps is not None
    return steps


def common_settings(options: TrainOptions, resolved: ResolvedOptions) -> dict[str, object]:
    """What all ranks of a run must agree on, by the names that the user knows."""
    blend, own = resolved.blend, vars(options).items()
    settings = {flag_of(name): value for name, value in own if name not in _OWN_TO_A_MACHINE}
    settings["--out"] = "given" if options.out else "not given"
    settings["the number of stages"] = len(blend.stages)
    settings |= _fingerprints("dataset", blend.datasets)
    for number, stage in enumerate(blend.stages, 1):
        settings[f"`steps` of stage {number}"] = stage.steps
        settings[f"`global_batch` of stage {number}"] = stage.global_batch
        for dataset, weight in stage.weights.items():
            settings[f"the share of dataset {dataset + 1} in stage {number}"] = weight
    return settings | _fingerprints("evaluation dataset", resolved.held_out.datasets)


def needless_padding(dataset: Dataset, backend: str, cp_size: int) -> str | None:
    """A warning with the cost of the data's alignment, if the backend is Magi, which needs none."""
    totals, layout = dataset.manifest.totals, dataset.layout
    if backend != "magi" or not totals.alignment_padding:
        return None
    remedy = (
        f"Repack it, without tokenizing again:\n  {dataset.repack_command(backend, cp_size)}"
        if layout.align == 1
        else f"Unless you need --align {layout.align}, repack it for magi without that flag."
    )
    return (
        f"magi needs no alignment, but {dataset.location} is aligned to {layout.alignment}. That "
        f"padding takes {totals.alignment_padding / (totals.packs * layout.pack_size):.1%} of the "
        f"packs; without it a step would hold {totals.alignment_padding / totals.real:.1%} more "
        f"real tokens. {remedy}"
    )


def _fingerprints(kind: str, datasets: Sequence[Dataset]) -> dict[str, object]:
    names = [f"{kind} {n + 1}" for n in range(len(datasets))] if datasets[1:] else [f"the {kind}"]
    return {f"the number of {kind}s": len(datasets)} | {
        f"{name}'s fingerprint": dataset.manifest.fingerprint
        for name, dataset in zip(names, datasets, strict=False)
    }


def _count_ranks(options: TrainOptions, cp_size: int) -> int:
    started = given_world_size()
    if started and options.nproc not in (None, started):
        raise ThdpackError(
            f"--nproc is {options.nproc}, but {started} ranks are already started (WORLD_SIZE). "
            "Leave --nproc out under torchrun."
        )
    ranks = started or options.nproc or cp_size
    if ranks % cp_size:
        origin = "--cp-size" if options.cp_size else "The dataset's CP size"
        how = "with torchrun or srun" if started else "(--nproc)"
        raise ThdpackError(
            f"{origin} is {cp_size}, which does not divide the {ranks} rank(s). "
            f"Start a multiple of {cp_size} ranks {how}, or pass another --cp-size."
        )
    return ranks
