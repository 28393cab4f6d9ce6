"""`thdpack train`: check the options, launch the ranks, and print the result."""

import functools
import signal
from typing import Any

import click

from thdpack.packing.config_command import ConfigurableCommand
from thdpack.packing.errors import printable, require
from thdpack.packing.options import flags, take_options
from thdpack.train.distributed.launch import given_world_size, launch
from thdpack.train.distributed.slurm import become_srun_rank, srun_tasks
from thdpack.train.metrics import TrainResult
from thdpack.train.options import TrainOptions
from thdpack.train.preflight import ResolvedOptions, resolve


@click.command(
    "train",
    short_help="Train a Hugging Face model on a dataset or a blend.",
    cls=ConfigurableCommand,
    alternatives=[["steps"], ["epochs"]],
)
@click.argument("dataset", metavar="DIR_OR_BLEND")
@flags(TrainOptions)
def command(**given: Any) -> None:
    """Train a Hugging Face causal language model on a packed dataset or a blend.

    DIR_OR_BLEND is a dataset's folder or a blend's file, local or at a URL. Any number of ranks and
    any CP size give the same steps, as long as --global-batch is the same.

    \b
    Examples:
      thdpack train packed --model examples/tiny-llama --backend torch \\
          --cp-size 2 --steps 10
      thdpack train packed --model Qwen/Qwen3-8B --nproc 8 --global-batch 16 \\
          --activation-checkpointing --out run --save-every 100 --resume
      thdpack train blend.yaml --model MODEL --out run --resume \\
          --model-config max_position_embeddings=131072
      thdpack train --config train.yaml --lr 1e-5
      torchrun --nnodes 2 --nproc-per-node 8 --rdzv-backend c10d \\
          --rdzv-endpoint HOST -m thdpack.train packed --model MODEL
      srun --nodes 2 --ntasks-per-node 8 thdpack train packed --model MODEL
    """
    options = TrainOptions(**take_options(TrainOptions, given))
    if options.nproc is None:
        become_srun_rank()
    if given_world_size() is None:
        if (tasks := srun_tasks()) > 1:
            click.echo(
                f"Warning: with --nproc, each of srun's {tasks} tasks is a separate run. For one "
                "run, leave --nproc out and start a task for each GPU.",
                err=True,
            )
        resolved = resolve(options)
        result = launch(
            functools.partial(train_on_rank, resolved=resolved), options, resolved.nproc
        )
    else:
        # Ranks from torchrun or srun check only after they have met, so a refusal ends them all.
        result = train_on_rank(options)
    if result.rank == 0:
        click.echo(printable(result.describe()))
    if not result.finished:
        raise click.exceptions.Exit(128 + signal.SIGTERM)


def train_on_rank(options: TrainOptions, resolved: ResolvedOptions | None = None) -> TrainResult:
    """The work of one rank. Only this imports torch, which the launching process does not need."""
    for module in ("torch", "transformers"):
        require(module, "pip install 'thdpack[train]'")
    from thdpack.train.trainer import train

    return train(options, resolved)
