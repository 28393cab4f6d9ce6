"""One optimizer step, and one pass of evaluation.

Each pack's summed loss is divided by the targets of the whole step, or by its documents, and
gradients are summed. So the result is the step's mean, however its packs are spread over the ranks.
The host first waits for the device after it has queued the whole step.
"""

import resource
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule

from thdpack.train.data.batch import upload
from thdpack.train.data.loader import Step
from thdpack.train.model.compiling import explain_compile_errors
from thdpack.train.model.packed_model import LocalPack, PackedModel, PackSums
from thdpack.train.model.scoring import document_tokens, documents_with_targets
from thdpack.train.prefetch import Prefetcher


class _SourceSums:
    """This rank's share of each source's loss, and of what that is a mean over.

    Dataset d's sources are numbered from `first_sources[d]`. The last entry is the number of all.
    """

    def __init__(self, first_sources: Sequence[int], device: torch.device) -> None:
        self._first_sources = first_sources
        self._loss = torch.zeros(first_sources[-1], dtype=torch.float64, device=device)
        self._counts = np.zeros((2, first_sources[-1]))

    def add(self, pack: LocalPack, sums: PackSums) -> None:
        scoring = pack.scoring
        first = self._first_sources[pack.local.batch.dataset]
        own = slice(first, first + scoring.counts.shape[1])
        self._counts[:, own] += scoring.counts
        scoring.add_by_source(self._loss[own], sums.loss.detach(), sums.losses)

    def shares(self) -> dict[str, torch.Tensor]:
        targets, count = upload(torch.from_numpy(self._counts), self._loss.device)
        return {"source_loss": self._loss, "source_count": count, "source_targets": targets}


@explain_compile_errors()
def accumulate(
    model: PackedModel, step: Step, packs: Iterable[LocalPack], first_sources: Sequence[int]
) -> dict[str, torch.Tensor]:
    """Queue each pack's forward and backward pass. Returns this rank's share of the results."""
    device = model.context_parallel.device
    count, tokens = _divisors(model, step)
    by_source, flops = _SourceSums(first_sources, device), 0.0
    shares: dict[str, torch.Tensor] = {}
    for pack in packs:
        sums = model(pack)
        objective = sums.loss / count
        if model.router is not None and sums.router_loss is not None:
            router_loss = sums.router_loss / tokens
            objective = objective + model.router.loss_coefficient * router_loss
            parts = {"router_loss": router_loss, "expert_tokens": sums.expert_tokens}
            shares = {name: shares.get(name, 0) + x.detach().double() for name, x in parts.items()}
        objective.backward()
        by_source.add(pack, sums)
        flops += pack.flops
    shares |= by_source.shares()
    shares["loss"] = shares["source_loss"].sum() / count
    shares["flops"] = torch.full_like(shares["loss"], flops)
    return shares


def _divisors(model: PackedModel, step: Step) -> tuple[torch.Tensor | int, torch.Tensor | int]:
    """What the whole step's loss is a mean over, and what its router's loss is.

    The index has neither the documents with a target nor the tokens that trees share. So each CP
    group counts its own packs', and the sums over the groups stay on the device.
    """
    targets, group = max(step.target_tokens, 1), model.context_parallel
    if not model.by_document and model.router is None:
        return targets, 1
    documents = sum(map(documents_with_targets, step.batches)) if model.by_document else 0
    tokens = sum(map(document_tokens, step.batches))
    if group.size == dist.get_world_size():
        return max(documents, 1) if model.by_document else targets, max(tokens, 1)
    totals = upload(torch.tensor([documents, tokens]), group.device)
    dist.all_reduce(totals)
    totals = (totals // group.size).clamp(min=1)
    return totals[0] if model.by_document else targets, totals[1]


def sum_over_ranks(shares: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Sum each tensor over all ranks, and copy it to the host. This waits for the step's work."""
    flat = torch.cat([share.flatten() for share in shares.values()])
    dist.all_reduce(flat)
    totals = flat.cpu().split([share.numel() for share in shares.values()])
    return {name: total.view_as(shares[name]) for name, total in zip(shares, totals, strict=True)}


def max_over_ranks(values: list[float], device: torch.device) -> list[float]:
    largest = torch.tensor(values, dtype=torch.float64, device=device)
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    return largest.tolist()


def router_metrics(totals: dict[str, torch.Tensor]) -> dict[str, Any]:
    """The metrics of a mixture of experts, from a step's totals. A dense model has none."""
    if "expert_tokens" not in totals:
        return {}
    counts = totals["expert_tokens"]  # [layers, experts]
    return {
        "router_loss": totals["router_loss"].item(),
        "expert_imbalance": (counts.amax(1) / counts.mean(1)).max().item(),
        "expert_tokens": counts.sum(0).long().tolist(),
    }


def peak_memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


@explain_compile_errors()
@torch.no_grad()
def evaluation_sums(
    model: PackedModel, prefetcher: Prefetcher, device: torch.device, first_sources: Sequence[int]
) -> dict[str, torch.Tensor]:
    """Each source's summed loss and counts, over the prefetcher's steps and over all ranks."""
    by_source = _SourceSums(first_sources, device)
    model.eval()
    for _, packs in prefetcher:
        for pack in packs:
            by_source.add(pack, model(pack))
    model.train()
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()  # some stay whole for a backward pass, and none will come
    return sum_over_ranks(by_source.shares())
