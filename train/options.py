"""The options of `thdpack train` and `thdpack doctor`. Each field is a flag."""

import math
from collections.abc import Mapping
from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import Any

import click

from thdpack.packing.cache import DEFAULT_CACHE_BYTES
from thdpack.packing.errors import ThdpackError
from thdpack.packing.layout import BACKENDS, check_backend
from thdpack.packing.options import Choice, check_options, flag_of, option
from thdpack.train.model.overrides import flat_overrides, parse_value


class DeviceType(Choice):
    CPU = "cpu"
    CUDA = "cuda"


class Precision(Choice):
    """The dtype in which the model computes. Each value is the name of a torch dtype."""

    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"


class Schedule(Choice):
    """How the learning rate changes after the warm-up."""

    CONSTANT = "constant"
    COSINE = "cosine"


class AverageBy(Choice):
    """What counts equally in a step's loss."""

    TOKEN = "token"
    DOCUMENT = "document"


class _LocalPath(click.Path):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if "://" in str(value):
            self.fail("give a local path, not a URL.", param, ctx)
        return Path(value)


def _parse_pairs(_context: click.Context, _flag: Any, pairs: tuple[str, ...]) -> dict[str, str]:
    for pair in pairs:
        if "=" not in pair:
            raise click.BadParameter(f"{pair!r} is not of the form KEY=VALUE.")
    return dict(pair.split("=", 1) for pair in pairs)


def _parse_overrides(context: click.Context, flag: Any, pairs: tuple[str, ...]) -> dict[str, Any]:
    overrides: dict[str, Any] = {}
    for pair in pairs:  # one at a time, so that a mapping adds to an earlier one of the same key
        [(key, text)] = _parse_pairs(context, flag, (pair,)).items()
        try:
            overrides |= flat_overrides({key.strip(): parse_value(text)})
        except ValueError as error:
            raise click.BadParameter(f"{key}: {error}.") from None
    return overrides


def _backend_options() -> Any:
    """The field for `--backend-option`, which both commands have."""
    return option(
        "A setting of the backend. May be repeated.",
        default_factory=dict,
        names=("--backend-option",),
        metavar="KEY=VALUE",
        multiple=True,
        callback=_parse_pairs,
    )


@dataclass(frozen=True, kw_only=True)
class TrainOptions:
    """The options of a training run. None stands for a default that depends on the run."""

    dataset: str
    model: str = option(
        "A Hub name or a folder with weights; a config.json alone starts from random weights.",
        default=MISSING,
        metavar="NAME_OR_PATH",
    )
    model_config: Mapping[str, Any] = option(
        "Change a value of the model's config.json, such as rope_parameters.rope_theta=1e6. "
        "May be repeated.",
        default_factory=dict,
        metavar="KEY=VALUE",
        multiple=True,
        callback=_parse_overrides,
    )
    allow_other_tokenizer: bool = option(
        "Train even if the data's ids are other tokens to the model's tokenizer.", default=False
    )
    backend: str | None = option(
        "The attention backend. [default: the dataset's]", type=click.Choice(BACKENDS)
    )
    backend_options: Mapping[str, str] = _backend_options()
    cp_size: int | None = option(
        "Ranks that share one pack. [default: the dataset's]", least=1, metavar="C"
    )
    ep_size: int = option(
        "Ranks over which a mixture's experts are spread.", default=1, least=1, metavar="N"
    )
    nproc: int | None = option(
        "Ranks to start on this machine. [default: the CP size]", least=1, metavar="N"
    )
    device: DeviceType | None = option("Where to train. [default: cuda if there is a GPU]")
    dtype: Precision | None = option(
        "The precision of the computation. [default: bfloat16 on a GPU, else float32]"
    )
    activation_checkpointing: bool = option("Recompute layers, to save memory.", default=False)
    compile: bool | None = option(
        "Compile the layers and the loss. [default: on a GPU]", names=("--compile/--no-compile",)
    )
    loss_chunk: int | None = option(
        "Tokens whose logits are in memory at one time. [default: 4096 if compiled, else 2048]",
        least=1,
        metavar="TOKENS",
    )

    steps: int | None = option(
        "Steps in the whole run, including those taken before a resume. [default: a blend's]",
        least=1,
        metavar="N",
    )
    epochs: int | None = option(
        "Epochs in the whole run, in place of --steps. [default: 1]", least=1, metavar="N"
    )
    global_batch: int | None = option(
        "Packs in a step, unless its stage has its own. [default: one for each CP group]",
        least=1,
        metavar="PACKS",
    )
    seed: int = option(
        "Seeds the order of packs and the random weights.", default=0, least=0, metavar="S"
    )
    balance_window: int = option(
        "Within this many steps, put packs of similar cost in the same step.",
        default=1,
        least=1,
        metavar="STEPS",
    )
    cache_dir: Path | None = option(
        "Where a remote dataset's shards are cached.", type=_LocalPath(), metavar="DIR"
    )
    cache_bytes: int = option(
        "The most that the cache may hold.", default=DEFAULT_CACHE_BYTES, least=0, metavar="N"
    )

    lr: float = option("AdamW's learning rate.", default=1e-4, least=0, metavar="X")
    schedule: Schedule = option("The learning rate after the warm-up.", default=Schedule.CONSTANT)
    warmup_steps: int = option(
        "Steps over which the learning rate rises to --lr.", default=0, least=0, metavar="N"
    )
    decay_steps: int | None = option(
        "The step at which the cosine ends. [default: the run's last]", least=1, metavar="N"
    )
    min_lr_ratio: float = option(
        "Where the cosine ends, as a fraction of --lr.", default=0.1, least=0, most=1, metavar="X"
    )
    weight_decay: float = option(
        "AdamW's weight decay, for all but norms and biases.", default=0.0, least=0, metavar="X"
    )
    clip_norm: float = option(
        "Clip the gradient to this norm; 0 does not clip.", default=1.0, least=0, metavar="X"
    )
    average_by: AverageBy = option(
        "Whether each target or each document counts equally in the loss.", default=AverageBy.TOKEN
    )
    router_loss_coef: float | None = option(
        "The weight of the experts' load-balancing loss. [default: the model's]",
        least=0,
        metavar="X",
    )

    out: Path | None = option(
        "Write checkpoints and the final model here.", type=_LocalPath(), metavar="DIR"
    )
    resume: bool = option("Continue from the newest intact checkpoint in --out.", default=False)
    save_every: int | None = option(
        "Steps between checkpoints. [default: only at the end]", least=1, metavar="N"
    )
    keep_checkpoints: int = option(
        "Keep this many checkpoints, and delete older ones.", default=2, least=1, metavar="N"
    )
    eval_dataset: str | None = option(
        "A dataset or a blend to evaluate on. [default: the data's validation splits, if any]",
        names=("--eval",),
        metavar="DIR_OR_BLEND",
    )
    eval_first: bool = option("Also evaluate before the first step.", default=False)
    eval_every: int | None = option(
        "Steps between evaluations. [default: only at the end]", least=1, metavar="N"
    )
    eval_steps: int | None = option(
        "Evaluate on only this many global batches of each dataset.", least=1, metavar="N"
    )
    metrics: Path | None = option(
        "Write one line of JSON for each step.", type=_LocalPath(), metavar="FILE"
    )
    tensorboard: Path | None = option(
        "Write the same metrics for TensorBoard.", type=_LocalPath(), metavar="DIR"
    )
    quiet: bool = option("Print no progress.", default=False, names=("--quiet", "-q"))

    def __post_init__(self) -> None:
        check_options(self)
        object.__setattr__(self, "model_config", flat_overrides(self.model_config))
        if self.backend is not None:
            check_backend(self.backend)
        for name, value in vars(self).items():
            if isinstance(value, int | float) and value >= 2**63:  # torch and numpy would overflow
                raise ThdpackError(f"{flag_of(name)} is {value}; give a number below 2**63.")
        if self.steps and self.epochs:
            raise ThdpackError("--steps and --epochs both set the run's length; give only one.")
        if self.decay_steps and self.schedule != Schedule.COSINE:
            raise ThdpackError("--decay-steps says where the cosine ends. Add --schedule cosine.")
        for name in ("resume", "save_every"):
            if getattr(self, name) and self.out is None:
                raise ThdpackError(f"{flag_of(name)} needs --out, the folder of the checkpoints.")

    def learning_rate(self, step: int, steps: int) -> float:
        """The learning rate of `step`, counted from 1, in a run of `steps`."""
        if step <= self.warmup_steps:
            return self.lr * step / self.warmup_steps
        if self.schedule == Schedule.CONSTANT:
            return self.lr
        peak, end = max(self.warmup_steps, 1), self.decay_steps or steps
        wave = (1 + math.cos(math.pi * min((step - peak) / max(end - peak, 1), 1))) / 2
        return self.lr * (self.min_lr_ratio + (1 - self.min_lr_ratio) * wave)


@dataclass(frozen=True, kw_only=True)
class DoctorOptions:
    """Which backends `thdpack doctor` tests, and how."""

    model: str | None = option(
        "Say which backends and CP sizes serve this model, and test with its attention.",
        metavar="MODEL",
    )
    self_test: bool = option("Check each backend against the reference.", default=False)
    trees: bool = option(
        "Also test shared prefixes, on backends that take them. On a GPU that compiles a kernel.",
        default=False,
    )
    backends: tuple[str, ...] = option(
        "Test this backend, and fail if it cannot run. [default: all that can run here]",
        default=(),
        names=("--backend",),
        type=click.Choice(BACKENDS),
        multiple=True,
    )
    cp_size: int | None = option("Test at this CP size. [default: 1]", least=1, metavar="C")
    backend_options: Mapping[str, str] = _backend_options()
    timeout: int = option(
        "End a test that hangs for this long. Magi may first compile for minutes.",
        default=900,
        least=1,
        most=86_400,
        metavar="SECONDS",
    )

    def __post_init__(self) -> None:
        check_options(self)
        if self.backend_options and len(self.backends) != 1:
            raise ThdpackError("--backend-option is for one backend. Name it with --backend.")
