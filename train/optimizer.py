"""Gradient clipping and AdamW, on this rank's shards of the weights.

Both treat each value alike, so they run on plain tensors. Through `DTensor`, the same calls would
take the CPU longer than they take the GPU.
"""

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.optim.adamw import adamw

Moments = dict[str, torch.Tensor]


class AdamW:
    """AdamW with betas of 0.9 and 0.95, and no decay on norms and biases."""

    def __init__(self, model: torch.nn.Module, weight_decay: float) -> None:
        self._parameters = [p for p in model.parameters() if p.requires_grad]
        self._weight_decay = weight_decay
        self._moments: dict[torch.Tensor, Moments] = {}

    def moments(self, parameter: torch.Tensor) -> Moments:
        """A parameter's state, sharded like the parameter. It is made when first asked for."""
        if parameter not in self._moments:
            self._moments[parameter] = {
                "step": torch.zeros((), device=parameter.device),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }
        return self._moments[parameter]

    @torch.no_grad()
    def update(self, lr: float, clip_norm: float) -> torch.Tensor:
        """Clip, apply and free the gradients. Returns this rank's share of their squared norm."""
        gradients = {p: _shard(p.grad) for p in self._parameters if p.grad is not None}
        squared, divisor = squared_norm(list(gradients.values())), None
        if clip_norm:
            total = squared.clone()
            dist.all_reduce(total)
            divisor = ((total.sqrt() + 1e-6) / clip_norm).clamp(min=1).float()
        self._apply({p: g for p, g in gradients.items() if p.ndim > 1}, lr, divisor, decay=True)
        self._apply({p: g for p, g in gradients.items() if p.ndim <= 1}, lr, divisor, decay=False)
        for parameter in gradients:
            parameter.grad = None
        return squared

    def _apply(
        self,
        gradients: dict[torch.Tensor, torch.Tensor],
        lr: float,
        divisor: torch.Tensor | None,
        *,
        decay: bool,
    ) -> None:
        states = [self.moments(parameter) for parameter in gradients]
        adamw(
            params=[_shard(parameter) for parameter in gradients],
            grads=list(gradients.values()),
            exp_avgs=[_shard(state["exp_avg"]) for state in states],
            exp_avg_sqs=[_shard(state["exp_avg_sq"]) for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in states],
            fused=True,
            grad_scale=divisor,  # so clipping needs no pass over the gradients of its own
            amsgrad=False,
            beta1=0.9,
            beta2=0.95,
            lr=lr,
            weight_decay=self._weight_decay if decay else 0.0,
            eps=1e-8,
            maximize=False,
        )


def squared_norm(tensors: list[torch.Tensor]) -> torch.Tensor:
    if tensors[0].is_cuda:
        return torch.stack(torch._foreach_norm(tensors)).double().square().sum()
    # The CPU's norm adds in sequence, and is off by 0.3% at 30 million values. `sum` is not.
    return torch.stack([tensor.square().sum() for tensor in tensors]).double().sum()


def _shard(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
