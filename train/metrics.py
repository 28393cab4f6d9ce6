"""What a run reports: each step's metrics, and its result.

Metrics go to stderr, to a file of JSON lines and to TensorBoard. This module does not import torch,
since the launching process reads the result.
"""

import contextlib
import itertools
import json
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from thdpack.packing.dataset import Dataset
from thdpack.packing.errors import ThdpackError, printable, require
from thdpack.packing.schedule import Schedule
from thdpack.packing.storage import Location, redact
from thdpack.train.options import TrainOptions

StepMetrics = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class TrainResult:
    """How a run ended, as one rank saw it."""

    rank: int
    step: int  # the last step that was taken
    steps: int  # the number that was asked for
    last: StepMetrics | None  # the last step's metrics; None if no step was left to take
    checkpoint: Path | None
    model: Path | None

    @property
    def finished(self) -> bool:
        return self.step == self.steps

    def describe(self) -> str:
        if not self.finished:
            stop = f"Stopped by SIGTERM after step {self.step} of {self.steps}."
            if self.checkpoint is None:
                return f"{stop} Nothing was saved, since there is no --out."
            return f"{stop} Saved {self.checkpoint}; pass --resume to continue."
        if self.last is None:
            text = f"All {self.steps} step(s) were already taken."
        else:
            text = f"Trained {self.steps} step(s). Last loss: {self.last['loss']:.4f}."
            if "eval_loss" in self.last:
                text += f" Evaluation loss: {self.last['eval_loss']:.4f}."
        return f"{text} The model is in {self.model}" if self.model else text


class Sources:
    """The sources of some datasets as one list, with the names that the metrics give them.

    In a blend, a source's name starts with its dataset's.
    """

    def __init__(self, names: list[str], datasets: Sequence[Dataset], *, is_dataset: bool) -> None:
        sources = [dataset.manifest.sources for dataset in datasets]
        self.firsts = [0, *itertools.accumulate(map(len, sources))]  # of each dataset, and the end
        self._is_dataset, self._datasets = is_dataset, _distinct(names)
        self._names = _distinct(
            source.name if is_dataset else f"{name}: {source.name}"
            for name, own in zip(self._datasets, sources, strict=True)
            for source in own
        )

    def losses(self, sums: Mapping[str, Any]) -> StepMetrics:
        """The means of the sums in `train_step`. What has no targets is left out."""
        table = np.array([sums[f"source_{name}"].tolist() for name in ("loss", "count", "targets")])
        levels = {"source": (self._names, table)}
        if not self._is_dataset:
            levels["dataset"] = self._datasets, np.add.reduceat(table, self.firsts[:-1], axis=1)
        metrics: StepMetrics = {}
        for level, (names, (loss, count, targets)) in levels.items():
            found = np.flatnonzero(count).tolist()
            metrics[f"{level}_loss"] = {names[n]: float(loss[n] / count[n]) for n in found}
            metrics[f"{level}_target_tokens"] = {names[n]: int(targets[n]) for n in found}
        return metrics

    def packs(self, packs: Iterable[tuple[int, int]]) -> dict[str, list[int]]:
        """A step's packs, by the names of their datasets."""
        by_name: dict[str, list[int]] = {}
        for dataset, pack in sorted(packs):
            by_name.setdefault(self._datasets[dataset], []).append(pack)
        return by_name


class Reporter:
    """Prints and records the run's progress on the first rank, and does nothing on the others."""

    def __init__(self, options: TrainOptions, rank: int) -> None:
        self._options = options
        self._is_first_rank = rank == 0
        self._resources = contextlib.ExitStack()
        self._metrics_file: Any = None
        self._tensorboard: Any = None
        self._stage: int | None = None  # the last that was announced

    def note(self, text: str) -> None:
        if self._is_first_rank and not self._options.quiet:
            _print(text)

    def warn(self, text: str) -> None:
        if self._is_first_rank:
            _print(f"Warning: {text}")

    def open(self, steps_taken: int) -> None:
        """Open the outputs. On a resume, drop what they hold of steps that will be taken again."""
        options = self._options
        if self._is_first_rank and options.tensorboard is not None:
            board = require("torch.utils.tensorboard", "pip install tensorboard")
            first = steps_taken + 1 if steps_taken else 0  # --eval-first records step 0
            writer = board.SummaryWriter(str(options.tensorboard), purge_step=first)
            self._tensorboard = self._resources.enter_context(writer)
        if self._is_first_rank and options.metrics is not None:
            try:
                _drop_later_steps(options.metrics, steps_taken)
                mode = "a" if steps_taken else "w"
                self._metrics_file = self._resources.enter_context(
                    options.metrics.open(mode, buffering=1)
                )
            except OSError as error:
                raise ThdpackError(f"--metrics cannot be written: {error}") from error

    def announce_stage(self, schedule: Schedule, step: int) -> None:
        """Say what a blend's stage holds, if this step, from 0, is this process's first in it."""
        blend, stage = schedule.blend, schedule.stage(step)
        if blend.is_dataset or stage == self._stage:
            return
        self._stage, datasets = stage, blend.stages[stage].weights
        sizes = sorted({blend.datasets[number].layout.pack_size for number in datasets})
        self.note(
            f"Stage {stage + 1} of {len(blend.stages)}: {len(datasets)} dataset(s), "
            f"{schedule.global_batches[stage]} pack(s) a step, of {' or '.join(map(str, sizes))} "
            "positions"
        )

    def record(self, metrics: StepMetrics, steps: int) -> None:
        self.note(_summary(metrics, steps))
        if self._metrics_file is not None:
            self._metrics_file.write(json.dumps(metrics) + "\n")
        if self._tensorboard is not None:
            for name, value in _scalars(metrics):
                if name != "step":
                    self._tensorboard.add_scalar(name, value, metrics["step"])

    def close(self) -> None:
        self._resources.close()


def _distinct(names: Iterable[str]) -> list[str]:
    """The names, with " #2" and so on after one that is already taken."""
    taken: dict[str, None] = {}
    for name in names:
        forms = itertools.chain([name], (f"{name} #{n}" for n in itertools.count(2)))
        taken[next(form for form in forms if form not in taken)] = None
    return list(taken)


def _scalars(metrics: StepMetrics, prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in metrics.items():
        if isinstance(value, dict):
            yield from _scalars(value, f"{name}/")
        elif not isinstance(value, list):
            yield prefix + printable(name), value


def _print(text: str) -> None:
    print(printable(redact(text), keep="\n"), file=sys.stderr, flush=True)


def _summary(metrics: StepMetrics, steps: int) -> str:
    if not metrics["step"]:
        return f"Before the first step, eval loss {metrics['eval_loss']:.4f}"
    left = round((steps - metrics["step"]) * metrics["step_seconds"])
    text = (
        f"step {metrics['step']:>{len(str(steps))}}/{steps}  loss {metrics['loss']:.4f}  "
        f"grad norm {metrics['grad_norm']:.3f}  lr {metrics['lr']:.2e}  "
        f"{metrics['real_tokens_per_second']:,.0f} real tokens/s  "
        f"{left // 3600}:{left // 60 % 60:02d}:{left % 60:02d} left"
    )
    return f"{text}  eval loss {metrics['eval_loss']:.4f}" if "eval_loss" in metrics else text


def _drop_later_steps(path: Path, steps_taken: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if not steps_taken or not path.is_file():
        return
    kept = []
    for line in path.read_bytes().splitlines():
        with contextlib.suppress(ValueError, KeyError, TypeError):  # a crash truncates a line
            if json.loads(line)["step"] <= steps_taken:
                kept.append(line + b"\n")
    Location(path.resolve()).write(b"".join(kept))
