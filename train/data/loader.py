"""The loader: a rank's steps in order, read ahead in a thread, with a small resumable state."""

import os
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import torch

from thdpack.packing.blend import BlendSource, open_blend
from thdpack.packing.cache import DEFAULT_CACHE_BYTES, CachedDataset
from thdpack.packing.errors import ThdpackError, check_number
from thdpack.packing.sampler import Order
from thdpack.packing.saved_state import check_state, make_state
from thdpack.packing.schedule import Schedule
from thdpack.train.data.step_reader import Step, StepReader

__all__ = ["Loader", "Step"]


class Loader:
    """An iterator over the steps of a packed dataset or a blend, for one data-parallel rank.

    Every rank takes the same number of steps, and each pack is seen once an epoch. Ranks need not
    talk to each other: CP peers pass the same `dp_rank`, and so get the same packs.

    Args:
        path: A dataset or its folder or URL, a blend's YAML or TOML file, or a blend as a dict.
        global_batch: Packs in a step, over all ranks, unless a blend's stage has its own.
        dp_rank: This rank's place among the data-parallel ranks.
        dp_size: Their number.
        seed: Of the order of packs, which is new in each epoch.
        epochs: Passes over the data, or None to go on for ever, or to a blend's end.
        shuffle: False reads packs in their stored order.
        balance_window: Within this many steps, packs of similar cost are put in the same step.
        prefetch: Steps read ahead.
        pin_memory: Pin batches for the current CUDA device, if there is one.
        cache_dir: A local folder for remote datasets' shards, shared by a node's ranks.
        cache_bytes: The most that it may hold.
    """

    def __init__(
        self,
        path: BlendSource,
        *,
        global_batch: int,
        dp_rank: int = 0,
        dp_size: int = 1,
        seed: int = 0,
        epochs: int | None = None,
        shuffle: bool = True,
        balance_window: int = 1,
        prefetch: int = 2,
        pin_memory: bool = False,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
    ) -> None:
        prefetch = check_number("prefetch", prefetch, 0)
        order = Order(
            global_batch=global_batch, seed=seed, shuffle=shuffle, balance_window=balance_window
        )
        self.blend = open_blend(path, cache_dir, cache_bytes)
        self.schedule = Schedule(self.blend, order)
        self._reader = StepReader(self.schedule, dp_rank, dp_size, epochs)
        self.steps_per_epoch, self._stop = self.schedule.steps_per_epoch, self._reader.stop
        self._pin_for = (
            torch.cuda.current_device() if pin_memory and torch.cuda.is_available() else None
        )
        self._prefetch, self._next, self._closed = prefetch, 0, False
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="thdpack-steps")
        self._ahead: deque[Future[Step]] = deque()

    @property
    def dataset(self) -> CachedDataset:
        """The open dataset, if there is only one."""
        if len(self.blend.datasets) > 1:
            raise ThdpackError(
                f"This loader reads {len(self.blend.datasets)} datasets. They are in "
                "loader.blend.datasets, and loader.blend.require(backend, cp_size) checks them all."
            )
        return self.blend.datasets[0]

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Step:
        if self._closed:
            raise ThdpackError("The loader is closed. Make a new one and load this one's state.")
        stop = self._next + 1 + self._prefetch
        stop = stop if self._stop is None else min(stop, self._stop)
        for number in range(self._next + len(self._ahead), stop):
            self._ahead.append(self._thread.submit(self._read, number))
        if not self._ahead:
            raise StopIteration
        try:
            step = self._ahead.popleft().result()
        except BaseException:
            self._seek(self._next)  # a step that failed was not taken
            raise
        self._next += 1
        return step

    def state_dict(self) -> dict[str, Any]:
        """The state to save: plain values, the same on every rank.

        Steps that were read ahead but not yet taken do not count.
        """
        return make_state(self.schedule, self._next)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue after the last step that was taken, with any number of ranks.

        A blend may have changed, as long as it agrees on the steps that were taken.
        """
        check_state(self.schedule, state)
        self._seek(check_number("The saved state's step", state.get("step"), 0))

    def close(self) -> None:
        """Stop the threads and close the shards."""
        self._closed = True
        self._seek(self._next)
        self._reader.close()
        self._thread.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _read(self, number: int) -> Step:
        step = self._reader.read(number)
        if self._pin_for is None:
            return step
        with torch.cuda.device(self._pin_for):  # or each rank would make a context on GPU 0
            return step.pin_memory()

    def _seek(self, number: int) -> None:
        while self._ahead:
            self._ahead.pop().cancel()
        self._next = number
