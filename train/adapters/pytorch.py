"""PyTorch's `DataLoader` and torchdata's `StatefulDataLoader`, with any number of workers."""

import operator
import os
from collections.abc import Mapping
from typing import Any

from torch.utils.data import Dataset

from thdpack.packing.blend import BlendSource, open_blend
from thdpack.packing.cache import DEFAULT_CACHE_BYTES
from thdpack.packing.errors import check_number
from thdpack.packing.sampler import Order
from thdpack.packing.saved_state import check_state, make_state
from thdpack.packing.schedule import Schedule
from thdpack.train.data.step_reader import Step, StepReader

__all__ = ["StepDataset"]


class StepDataset(Dataset[Step]):
    """Item n is this rank's share of step n, exactly as `thdpack.load` gives it.

    The steps are shuffled and batched already, so pass `batch_size=None` and do not shuffle. The
    arguments are those of `thdpack.load`, but `epochs` must be a number.
    """

    def __init__(
        self,
        path: BlendSource,
        *,
        global_batch: int,
        dp_rank: int = 0,
        dp_size: int = 1,
        seed: int = 0,
        epochs: int = 1,
        shuffle: bool = True,
        balance_window: int = 1,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
    ) -> None:
        epochs = check_number("epochs", epochs, 1)
        order = Order(
            global_batch=global_batch, seed=seed, shuffle=shuffle, balance_window=balance_window
        )
        self.blend = open_blend(path, cache_dir, cache_bytes)
        self._reader = StepReader(Schedule(self.blend, order), dp_rank, dp_size, epochs)
        self._steps = self._reader.stop or 0
        self._taken = 0  # the steps up to the last that this process read

    def __len__(self) -> int:
        return self._steps

    def __getitem__(self, number: int) -> Step:
        if not -self._steps <= number < self._steps:
            raise IndexError(f"There are {self._steps} steps, and no step {number}")
        step = self._reader.read(operator.index(number) % self._steps)
        self._taken = step.number + 1
        return step

    def state_dict(self) -> dict[str, Any]:
        """For `StatefulDataLoader`, which saves this beside its own count of steps."""
        state = make_state(self._reader.schedule, self._taken)
        if self.blend.is_dataset:
            del state["step"]
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Refuse a state that was saved on other data or with another order."""
        check_state(self._reader.schedule, state)
        self._taken = state.get("step", 0)
