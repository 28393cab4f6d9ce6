"""The settings of a training run. This module does not import torch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from thdpack.packing.cache import DEFAULT_CACHE_BYTES
from thdpack.packing.errors import ThdpackError
from thdpack.packing.layout import BACKENDS

DTYPES = ("float32", "bfloat16")
DEVICES = ("cpu", "cuda")
SCHEDULES = ("constant", "cosine")

_CHOICES = {"backend": BACKENDS, "dtype": DTYPES, "device": DEVICES, "schedule": SCHEDULES}
_COUNTS = (
    *("cp_size", "nproc", "steps", "epochs", "global_batch", "loss_chunk", "balance_window"),
    *("save_every", "keep_checkpoints", "eval_every", "eval_steps"),
)
_AMOUNTS = (
    *("lr", "warmup_steps", "min_lr_ratio", "weight_decay", "clip_norm", "router_loss_coef"),
    *("seed", "cache_bytes"),
)


@dataclass(frozen=True, kw_only=True)
class TrainOptions:
    """One field for each flag of `thdpack train`. None is a default that depends on the run."""

    dataset: str
    model: str
    backend: str | None = None
    backend_options: Mapping[str, str] = field(default_factory=dict)
    cp_size: int | None = None
    nproc: int | None = None
    device: str | None = None
    dtype: str | None = None
    activation_checkpointing: bool = False
    loss_chunk: int = 2048

    steps: int | None = None
    epochs: int | None = None
    global_batch: int | None = None
    seed: int = 0
    balance_window: int = 1
    cache_dir: Path | None = None
    cache_bytes: int = DEFAULT_CACHE_BYTES

    lr: float = 1e-4
    schedule: str = "constant"
    warmup_steps: int = 0
    min_lr_ratio: float = 0.1
    weight_decay: float = 0.0
    clip_norm: float = 1.0
    router_loss_coef: float | None = None

    out: Path | None = None
    resume: bool = False
    save_every: int | None = None
    keep_checkpoints: int = 2
    eval_dataset: str | None = None
    eval_every: int | None = None
    eval_steps: int | None = None
    metrics: Path | None = None
    tensorboard: Path | None = None
    quiet: bool = False

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in (None, *choices):
                raise self._wrong(name, f"one of {', '.join(choices)}")
        for name in (*_COUNTS, *_AMOUNTS):
            least, value = int(name in _COUNTS), getattr(self, name)
            if value is not None and not least <= value < 2**63:
                raise self._wrong(name, f"a number from {least} to 2**63 - 1")
        if self.min_lr_ratio > 1:
            raise self._wrong("min_lr_ratio", "a number from 0 to 1")
        if self.steps and self.epochs:
            raise ThdpackError("--steps and --epochs both set the run's length; give only one.")
        for name in ("resume", "save_every"):
            if getattr(self, name) and self.out is None:
                raise ThdpackError(f"{_flag(name)} needs --out, the folder of the checkpoints.")

    def learning_rate(self, step: int, steps: int) -> float:
        """The rate of `step`, counted from 1, in a run of `steps`."""
        if step <= self.warmup_steps:
            return self.lr * step / self.warmup_steps
        if self.schedule == "constant":
            return self.lr
        peak = max(self.warmup_steps, 1)
        wave = (1 + math.cos(math.pi * (step - peak) / max(steps - peak, 1))) / 2
        return self.lr * (self.min_lr_ratio + (1 - self.min_lr_ratio) * wave)

    def _wrong(self, name: str, wanted: str) -> ThdpackError:
        return ThdpackError(f"{_flag(name)} is {getattr(self, name)!r}; give {wanted}.")


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
