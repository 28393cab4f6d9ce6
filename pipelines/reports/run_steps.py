"""The schedule that `thdpack show --step` follows: from a run's folder, or from its settings."""

import contextlib
import json
import shlex
from collections.abc import Callable

from thdpack.packing.blend import Blend
from thdpack.packing.errors import ThdpackError
from thdpack.packing.format.manifest import MANIFEST
from thdpack.packing.options import flag_of
from thdpack.packing.run_record import RunRecord, order_flags
from thdpack.packing.sampler import Order
from thdpack.packing.schedule import Schedule
from thdpack.packing.storage import Location

_ORDER = ("global_batch", "seed", "balance_window")


def find_schedule(
    where: str, step: int, given: dict[str, int], warn: Callable[[str], None]
) -> Schedule:
    """A schedule that reaches `step`, from 1. `given` holds the settings of `Order` that were."""
    folder = Location(where)
    if folder.is_local and (record := RunRecord.read(folder)):
        return _recorded(record, folder, step, given)
    if folder.is_local and not (folder / MANIFEST).exists():
        _refuse_older_run(folder, step)
    schedule = Schedule(Blend(where), Order(**{"global_batch": 1} | given))  # type: ignore[arg-type]
    if schedule.steps is not None and step > schedule.steps:
        raise ThdpackError(f"--step is {step}, but {folder} has steps 1 to {schedule.steps}.")
    stages = schedule.blend.stages[: schedule.stage(step - 1) + 1]
    if "global_batch" not in given and any(stage.global_batch is None for stage in stages):
        warn(
            "This is the step of a run with --global-batch 1, the default for one CP group. If "
            "your run had another, give that, or give the run's folder."
        )
    return schedule


def _recorded(record: RunRecord, folder: Location, step: int, given: dict[str, int]) -> Schedule:
    for name, value in given.items():
        if value != (own := getattr(record.order, name)):
            raise ThdpackError(
                f"{flag_of(name)} is {value}, but the run in {folder} had {own}. Leave it out."
            )
    if step > record.steps:
        raise ThdpackError(
            f"--step is {step}, but the run in {folder} has steps 1 to {record.steps}."
        )
    try:
        return record.schedule(step - 1)
    except ThdpackError as error:
        kind = "DATASET" if record.is_dataset else "BLEND"
        raise ThdpackError(
            f"{error} If the data that the run read is elsewhere, name it:\n  "
            + _command(kind, record.order, step)
        ) from None


def _refuse_older_run(folder: Location, step: int) -> None:
    """A run from before runs were recorded has its order in its checkpoints, but no path."""
    checkpoints = folder / "checkpoints"
    with contextlib.suppress(NotADirectoryError):
        for name in reversed(checkpoints.names()):
            try:
                state = json.loads((checkpoints / name / "progress.json").read())["loader"]
                order = Order(**{key: state[key] for key in _ORDER})
            except (OSError, ValueError, KeyError, TypeError):
                continue
            known = (
                f", whose fingerprint is {state['fingerprint']}" if "fingerprint" in state else ""
            )
            raise ThdpackError(
                f"The run in {folder} does not record where its data is. Name that{known}:\n  "
                + _command("DATASET" if known else "BLEND", order, step)
            )


def _command(data: str, order: Order, step: int) -> str:
    return shlex.join(["thdpack", "show", data, *order_flags(order), "--step", str(step)])
