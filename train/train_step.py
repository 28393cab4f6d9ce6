"""One optimizer step, and one pass of evaluation.

Each pack's summed loss is divided by the targets of the whole step, which the loader knows in
advance, and gradients are summed. So the result is the mean over the step's targets, however
they are spread over ranks and packs. The host first waits for the device after it has queued the
whole step.
"""

import resource
import sys
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule

from thdpack.train.data.loader import Step
from thdpack.train.model.compiling import explain_compile_errors
from thdpack.train.model.packed_model import LocalPack, PackedModel
from thdpack.train.prefetch import Prefetcher


@explain_compile_errors()
def accumulate(
    model: PackedModel, step: Step, packs: Iterable[LocalPack]
) -> dict[str, torch.Tensor]:
    """Queue each pack's forward and backward pass. Returns this rank's share of the results."""
    shares: dict[str, torch.Tensor] = {}
    for pack in packs:
        sums = model(pack)
        parts = {"loss": sums.loss / max(step.target_tokens, 1)}
        parts["flops"] = torch.full_like(sums.loss, pack.flops, dtype=torch.float64)
        objective = parts["loss"]
        if model.router is not None and sums.router_loss is not None:
            parts["router_loss"] = sums.router_loss / max(step.real_tokens, 1)
            parts["expert_tokens"] = sums.expert_tokens
            objective = objective + model.router.loss_coefficient * parts["router_loss"]
        objective.backward()
        shares = {
            name: shares.get(name, 0) + part.detach().double() for name, part in parts.items()
        }
    return shares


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
def evaluate(model: PackedModel, prefetcher: Prefetcher, device: torch.device) -> dict[str, float]:
    """The mean loss over all targets in the prefetcher's steps."""
    loss, targets = torch.zeros((), dtype=torch.float64, device=device), 0
    model.eval()
    for step, packs in prefetcher:
        targets += step.target_tokens
        for pack in packs:
            loss += model(pack).loss
    model.train()
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()  # some stay whole for a backward pass, and none will come
    total = sum_over_ranks({"loss": loss})["loss"].item()
    return {"eval_loss": total / max(targets, 1), "eval_target_tokens": targets}
