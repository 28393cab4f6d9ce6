"""Model FLOPs: the arithmetic that training on a pack needs, however it is carried out.

A matrix costs 6 FLOPs for each weight and token: a multiplication and an addition, once in the
forward pass and twice in the backward pass. Padding and recomputation do not count, and a token
that documents share counts once.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Any, Self

import torch

from thdpack.train.data.batch import IGNORE_INDEX, Batch
from thdpack.train.model.experts import experts_of
from thdpack.train.model.probe import Needs


@dataclass(frozen=True, kw_only=True)
class FlopCounter:
    """What a model spends on each token, on each target, and on each query and key that meet."""

    per_token: int
    per_target: int
    per_pair: dict[int | None, int]  # by the window of the layers that spend it

    @classmethod
    def of(cls, causal_lm: Any, needs: Needs) -> Self:
        decoder = causal_lm.get_decoder()
        experts = experts_of(decoder)
        weights = 0
        for module in decoder.modules():
            own = sum(p.numel() for p in module.parameters(recurse=False) if p.ndim > 1)
            if module in experts:
                weights += own // len(module.down_proj) * _experts_per_token(decoder.config)
            elif not isinstance(module, torch.nn.Embedding):
                weights += own
        per_pair = Counter[int | None]()
        for variant in needs.variants:
            per_pair[variant.window] += 6 * variant.heads * (variant.head_dim + variant.value_dim)
        return cls(
            per_token=6 * weights + sum(layer.flops_per_token for layer in needs.delta_layers),
            per_target=6 * causal_lm.get_output_embeddings().weight.numel(),
            per_pair=per_pair,
        )

    def count(self, batch: Batch) -> int:
        """The FLOPs of a whole pack."""
        return (
            self.per_token * int(batch.cu_seqlens[-1])
            + self.per_target * int((batch.labels != IGNORE_INDEX).sum())
            + sum(flops * _pairs(batch, window) for window, flops in self.per_pair.items())
        )


def _pairs(batch: Batch, window: int | None) -> int:
    """The queries and keys that meet: a triangle at each document's start, and then a band."""
    if batch.segment_ends is not None:
        seen = batch.position_ids[batch.real_mask] + 1
        return int((seen.clamp(max=window) if window else seen).sum())
    lengths = batch.cu_seqlens.diff().long()
    width = lengths.clamp(max=window) if window else lengths
    return int((width * (width + 1) // 2 + (lengths - width) * width).sum())


def _experts_per_token(config: Any) -> int:
    names = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")
    counts = (getattr(config, name, None) for name in names)
    return next((count for count in counts if isinstance(count, int)), 1)
