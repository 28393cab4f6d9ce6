"""Expert statistics and the load-balancing loss of a mixture of experts, over real tokens only.

The loss is the one that transformers uses: the Switch Transformer's, pooled over the layers. It is
computed for each whole pack, so that it does not depend on the number of ranks. A shared token
counts once for each document that holds it.

That loss takes each token's experts to be those with the highest logits. A router with a bias
sends it to others, so the statistics count the indices that each layer's experts were given.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from thdpack.train.model.experts import experts_of


class ExpertChoices:
    """The experts to which one layer sent each position in its latest forward pass.

    A pass overwrites `indices` and never reads it. So a layer that is recomputed counts once, and
    torch.compile needs no graph for each layer or pass.
    """

    indices: torch.Tensor  # int64 [T_local, top_k]

    def __init__(self, experts: torch.nn.Module) -> None:
        experts.register_forward_pre_hook(self._record)

    def _record(self, _experts: torch.nn.Module, arguments: tuple[Any, ...]) -> None:
        _hidden_states, self.indices, _weights = arguments


def watch_experts(model: torch.nn.Module) -> tuple[ExpertChoices, ...]:
    """Start recording the choices of each layer that has transformers' usual `experts` module."""
    return tuple(map(ExpertChoices, experts_of(model)))


@dataclass(frozen=True, kw_only=True)
class Router:
    """The settings of a top-k router: experts for each token, and the weight of its loss."""

    top_k: int
    loss_coefficient: float
    choices: tuple[ExpertChoices, ...] = ()  # without them, the highest logits are counted

    def measure(
        self,
        logits: Sequence[torch.Tensor],
        document_counts: torch.Tensor,
        pack_tokens: int,
        cp_group: dist.ProcessGroup | None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """This rank's share of the pack's loss (times `pack_tokens`), and its tokens per expert.

        `logits` has one [T_local, experts] for each routed layer, and `document_counts` says how
        many documents hold each position. The result's counts are int64 [layers, experts]. Summed
        over the CP ranks, both are the whole pack's.
        """
        layers, experts = len(logits), logits[0].shape[-1]
        held = document_counts[:, None]
        real = held.bool()
        votes = held.long().expand(-1, self.top_k).flatten()
        counts = votes.new_zeros(layers, experts)
        probability = real.new_zeros(experts, dtype=torch.float32)
        with torch.set_grad_enabled(torch.is_grad_enabled() and self.loss_coefficient > 0):
            for layer, scores in enumerate(logits):
                scores = torch.where(real, scores.reshape(-1, experts), 0)
                scores = scores.softmax(-1, dtype=torch.float32)
                chosen = scores.detach().topk(self.top_k).indices
                counts[layer].scatter_add_(0, chosen.flatten(), votes)
                probability = probability + (scores * held).sum(0)
        pack_counts = counts.sum(0)
        if cp_group is not None:
            dist.all_reduce(pack_counts, group=cp_group)
        scale = experts / (layers**2 * max(pack_tokens, 1))
        if self.choices:
            counts = torch.zeros_like(counts)
            for layer_counts, choices in zip(counts, self.choices, strict=True):
                layer_counts.scatter_add_(0, choices.indices.flatten(), votes)
        return (pack_counts * probability).sum() * scale, counts
