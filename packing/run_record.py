"""A run's record of its data and its order, from which any step's packs can be found again.

The trainer writes it in `--out` before its first step, and again at each resume. A resume must
agree with the steps already taken, so the newest record holds for the whole run.
"""

import json
import shlex
from dataclasses import asdict, dataclass
from typing import Any, Self

import msgspec

from thdpack.packing.blend import Blend
from thdpack.packing.dataset import Dataset
from thdpack.packing.errors import ThdpackError
from thdpack.packing.format.manifest import RUN_RECORD
from thdpack.packing.sampler import Order
from thdpack.packing.schedule import Schedule
from thdpack.packing.storage import Location


@dataclass(frozen=True, kw_only=True)
class RecordedDataset:
    name: str  # as the run's metrics have it
    location: str  # absolute, and without credentials
    fingerprint: str

    def check(self) -> None:
        """Refuse a dataset that is gone, or is not the one that the run read."""
        try:
            found = Dataset(self.location).manifest.fingerprint
        except (ThdpackError, OSError) as error:
            raise ThdpackError(f"The run's dataset {self.name} cannot be read: {error}") from None
        if found != self.fingerprint:
            raise ThdpackError(
                f"{self.location} has changed since the run read it: its fingerprint was "
                f"{self.fingerprint}, and is {found}."
            )


@dataclass(frozen=True, kw_only=True)
class RecordedStage:
    steps: int | None
    global_batch: int | None
    weights: dict[int, str]  # exact fractions, by the dataset's number


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """The whole of the file. The field names are its keys."""

    data: str  # the dataset or the blend that the run was given
    is_dataset: bool
    steps: int
    order: Order
    datasets: list[RecordedDataset]
    stages: list[RecordedStage]

    @classmethod
    def of(cls, schedule: Schedule, steps: int) -> Self:
        blend = schedule.blend
        return cls(
            data=str(Location(blend.name).absolute()),
            is_dataset=blend.is_dataset,
            steps=steps,
            order=schedule.order,
            datasets=[
                RecordedDataset(
                    name=name,
                    location=str(dataset.location.absolute()),
                    fingerprint=dataset.manifest.fingerprint,
                )
                for name, dataset in zip(blend.names, blend.datasets, strict=True)
            ],
            stages=[
                RecordedStage(
                    steps=stage.steps,
                    global_batch=stage.global_batch,
                    weights={number: str(weight) for number, weight in stage.weights.items()},
                )
                for stage in blend.stages
            ],
        )

    @classmethod
    def read(cls, folder: Location) -> Self | None:
        """The record in a run's folder, if there is one."""
        try:
            return msgspec.json.decode((folder / RUN_RECORD).read(), type=cls)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (msgspec.DecodeError, ThdpackError) as error:
            raise ThdpackError(
                f"{folder / RUN_RECORD} is damaged: {error}. Give the run's dataset or blend "
                "instead of its folder, with its --seed and --global-batch."
            ) from None

    def write(self, folder: Location) -> None:
        (folder / RUN_RECORD).write(json.dumps(asdict(self), indent=1).encode() + b"\n")

    def schedule(self, step: int) -> Schedule:
        """The run's schedule, up to the stage of this step (from 0). Other data is refused."""
        stages, start = list[RecordedStage](), 0
        for stage in self.stages:
            if start <= step:
                stages.append(stage)
            start += stage.steps or 0
        numbers = dict.fromkeys(number for stage in stages for number in stage.weights)
        for number in numbers:
            self.datasets[number].check()
        blend = Blend({"stages": [self._as_written(stage) for stage in stages]})
        blend.names = [self.datasets[number].name for number in numbers]
        blend.name, blend.is_dataset = self.data, self.is_dataset
        return Schedule(blend, self.order)

    def _as_written(self, stage: RecordedStage) -> dict[str, Any]:
        weights = {self.datasets[n].location: share for n, share in stage.weights.items()}
        return {"steps": stage.steps, "global_batch": stage.global_batch, "datasets": weights}


def order_flags(order: Order) -> list[str]:
    """The flags of `train` and `show` that give this order."""
    window = ["--balance-window", str(order.balance_window)] if order.balance_window > 1 else []
    return ["--global-batch", str(order.global_batch), "--seed", str(order.seed), *window]


def show_command(schedule: Schedule, step: int, out: object | None) -> str:
    """The command that shows a step, from 1, of a run with this --out or without one."""
    run = [str(out)] if out else [schedule.blend.name, *order_flags(schedule.order)]
    return shlex.join(["thdpack", "show", *run, "--step", str(step)])
