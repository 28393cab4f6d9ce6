"""Evaluation: one pass over each held-out dataset, in its stored order."""

from collections.abc import Callable

import torch

from thdpack.packing.dataset import Dataset
from thdpack.train import train_step
from thdpack.train.data.loader import Loader
from thdpack.train.metrics import Sources, StepMetrics
from thdpack.train.model.packed_model import PackedModel
from thdpack.train.prefetch import Prefetcher
from thdpack.train.run_data import HeldOut


def evaluate(
    model: PackedModel,
    held_out: HeldOut,
    open_loader: Callable[[Dataset], Loader],
    most_steps: int | None,
) -> StepMetrics:
    """The mean loss over all of the datasets, and each source's. Every rank must call this."""
    if not held_out.datasets:
        return {}
    parts, device = [], model.context_parallel.device
    for dataset in held_out.datasets:
        with open_loader(dataset) as loader:
            steps = min(loader.steps_per_epoch, most_steps or loader.steps_per_epoch)
            prefetcher, sources = Prefetcher(loader, model.prepare, steps), dataset.manifest.sources
            parts.append(train_step.evaluation_sums(model, prefetcher, device, (0, len(sources))))
    sums = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    loss, count = sums["source_loss"].sum().item(), sums["source_count"].sum().item()
    metrics = {
        "loss": loss / max(count, 1),
        "target_tokens": int(sums["source_targets"].sum()),
        **Sources(held_out.names, held_out.datasets, is_dataset=held_out.is_dataset).losses(sums),
    }
    return {f"eval_{name}": value for name, value in metrics.items()}
