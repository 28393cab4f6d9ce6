"""A Hugging Face causal language model, run on one rank's part of a pack."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from thdpack.train.context_parallel import ContextParallel, LocalBatch
from thdpack.train.data.batch import Batch, upload
from thdpack.train.model.binding import bind, needs_of
from thdpack.train.model.expert_parallel import ExpertParallel
from thdpack.train.model.flops import FlopCounter
from thdpack.train.model.head import head_logits, head_modules
from thdpack.train.model.loss import summed_cross_entropy
from thdpack.train.model.moe import Router
from thdpack.train.model.scoring import Scoring, document_tokens
from thdpack.train.model.support import body_of


@dataclass(frozen=True, kw_only=True)
class LocalPack:
    """This rank's part of a pack, and what the trainer counts of it."""

    local: LocalBatch
    scoring: Scoring
    document_counts: torch.Tensor  # [T_local]: the documents that hold each position
    flops: float  # an equal share of the whole pack's model FLOPs


class PackSums(NamedTuple):
    """One rank's part of a pack's sums. The last two are None without a router."""

    loss: torch.Tensor  # of weight times loss
    losses: torch.Tensor  # each label's own, without a gradient
    router_loss: torch.Tensor | None
    expert_tokens: torch.Tensor | None


class PackedModel(torch.nn.Module):
    """A causal language model together with its loss.

    They are one module so that FSDP keeps the head's weights gathered while the loss is computed.
    With `by_document`, a target's weight is divided by the number of its document's targets.
    """

    def __init__(
        self,
        causal_lm: Any,
        context_parallel: ContextParallel,
        *,
        router: Router | None,
        loss_chunk: int | None = None,
        ep_size: int = 1,
        compiled: bool = False,
        by_document: bool = False,
    ) -> None:
        super().__init__()
        bind(causal_lm, context_parallel)
        self.causal_lm = causal_lm
        self.context_parallel = context_parallel
        self.router = router
        self.expert_parallel = (
            ExpertParallel(causal_lm, ep_size, context_parallel.device) if ep_size > 1 else None
        )
        self.compiled, self.by_document = compiled, by_document
        # The compiled loss keeps no float32 logits, and larger chunks add to the head's gradient
        # less often.
        self._loss_chunk = loss_chunk or (4096 if compiled else 2048)
        self._flops = FlopCounter.of(causal_lm, needs_of(causal_lm))
        self._head_modules = head_modules(causal_lm)

    def prepare(self, batch: Batch) -> LocalPack:
        """Plan a pack and start copying this rank's part to the device, without waiting for it."""
        local = self.context_parallel.split(batch)
        counts = local.real_mask
        if self.router is not None and batch.document_counts is not None:
            own = batch.document_counts[local.positions] * (local.positions >= 0)
            counts = upload(own, counts.device)
        return LocalPack(
            local=local,
            scoring=Scoring.of(local, by_document=self.by_document),
            document_counts=counts,
            flops=self._flops.count(batch) / self.context_parallel.size,
        )

    def forward(self, pack: LocalPack) -> PackSums:
        local = pack.local
        if self.expert_parallel:
            self.expert_parallel.real_indices = local.real_indices
        decoded = body_of(self.causal_lm)(
            **local.model_inputs, return_dict=True, output_router_logits=self.router is not None
        )
        scored, weights = local.target_indices, pack.scoring.weights
        if not len(scored):  # this rank must still run the same backward pass as its peers
            scored, weights = scored.new_zeros(1), scored.new_zeros(1, dtype=torch.float32)
        head = (p for module in self._head_modules for p in module.parameters(recurse=False))
        loss, losses = summed_cross_entropy(
            functools.partial(head_logits, self.causal_lm, self.causal_lm, type(decoded)),
            [parameter for parameter in dict.fromkeys(head) if parameter.requires_grad],
            decoded.last_hidden_state.squeeze(0).index_select(0, scored),
            local.labels.index_select(0, scored).clamp(min=0),
            self._loss_chunk,
            weights=weights,
            compiled=self.compiled,
        )
        if self.router is None or not getattr(decoded, "router_logits", None):
            return PackSums(loss, losses, None, None)
        routed = self.router.measure(
            decoded.router_logits, pack.document_counts, document_tokens(local.batch), local.group
        )
        return PackSums(loss, losses, *routed)
