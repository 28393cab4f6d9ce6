"""Log-probabilities of a pack's documents and targets, for losses such as DPO's.

Each rank scores its own positions, a chunk at a time, and one all-reduce gives all ranks the whole
pack's. A chunk's logits are computed again in the backward pass: its gradient depends on a loss
that is not known yet, so it cannot be taken at once as in `loss.py`.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from thdpack.packing.errors import ThdpackError, check_number
from thdpack.train.context_parallel import LocalBatch, outside_graphs
from thdpack.train.data.batch import upload
from thdpack.train.model.head import head_logits, head_modules, replace_forward
from thdpack.train.model.loss import Head
from thdpack.train.model.scoring import sources_of
from thdpack.train.model.support import body_of


class LogProbs(NamedTuple):
    """A whole pack's log-probabilities, in float32 on the device. They are not weighted."""

    documents: torch.Tensor  # [N]: the sum over each document's targets
    targets: torch.Tensor  # [K]: in the order of `Batch.targets()` and of the token fields


def log_probs(
    model: Callable[..., Any],
    local: LocalBatch,
    hidden: torch.Tensor | None = None,
    *,
    chunk_tokens: int = 2048,
) -> LogProbs:
    """The log-probabilities of the whole pack, on each rank that shares it, with gradients.

    `model` is a bound transformers model, which may be wrapped by PEFT, DDP or FSDP2. For a model
    of your own, pass its head as `model`, and `hidden`, [T_local, width], for the head to take.
    Logits exist for only `chunk_tokens` targets at a time.

    All ranks of the group call this together, and all take the backward pass. Their gradients add
    up to that of the sum of their losses. So if each computes the same loss, average the gradients
    over the group, as DDP does, or divide the loss by the group's size and sum them.
    """
    chunk_tokens = check_number("chunk_tokens", chunk_tokens, 1)
    local.weights_watch.done = True  # a shared target is given once for each document
    if hidden is None:
        own = _run_and_score(model, local, chunk_tokens)
    elif hidden.ndim == 2 and len(hidden) == len(local.labels):
        own = _score(model, hidden, local, chunk_tokens)
    else:
        raise ThdpackError(
            f"hidden has the shape {tuple(hidden.shape)}. Give it as [{len(local.labels)} "
            "positions, width], with no batch dimension."
        )
    return _whole_pack(own, local)


def _run_and_score(model: Any, local: LocalBatch, chunk_tokens: int) -> torch.Tensor:
    """Score within the model's call, so that its wrappers see one ordinary forward pass."""
    causal_lm = _causal_lm(model)
    own_forward, body = causal_lm.forward, body_of(causal_lm)
    decoded = []

    def keep_hidden(_body: Any, _arguments: Any, output: Any) -> Any:
        decoded.append(output)
        return type(output)(last_hidden_state=output.last_hidden_state[:, :1])

    @outside_graphs
    def forward(*arguments: Any, **keywords: Any) -> torch.Tensor:
        with body.register_forward_hook(keep_hidden):
            own_forward(*arguments, **keywords | {"return_dict": True})
        output = decoded.pop()
        head = functools.partial(head_logits, causal_lm, own_forward, type(output))
        return _score(head, output.last_hidden_state.squeeze(0), local, chunk_tokens)

    with replace_forward(causal_lm, forward):
        scores: torch.Tensor = model(**local.model_inputs, output_router_logits=False)
    return scores


def _causal_lm(model: Any) -> Any:
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    found = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
    if found is None or found.get_output_embeddings() is None or body_of(found) is found:
        raise ThdpackError(
            f"{type(model).__name__} is not a transformers model with a language-model head. Give "
            "a head and the hidden states that it takes: log_probs(head, local, hidden)."
        )
    for module in (body_of(found), *head_modules(found)[1:]):
        if isinstance(module, FSDPModule):  # ranks have unequally many chunks, and would hang
            raise ThdpackError(
                f"{type(module).__name__} is sharded on its own, so each chunk of logits would "
                "gather it again. Call fully_shard on the layers and on the whole model only."
            )
    return found


@outside_graphs
def _score(head: Head, hidden: torch.Tensor, local: LocalBatch, chunk_tokens: int) -> torch.Tensor:
    """The log-probability of the label at each of `local.target_indices`."""
    count = len(local.target_indices)
    # A rank without targets must still run the same backward pass as its peers.
    scored = local.target_indices if count else local.target_indices.new_zeros(1)
    chunks = zip(
        hidden.index_select(0, scored).split(chunk_tokens),
        local.labels.index_select(0, scored).clamp(min=0).split(chunk_tokens),
        strict=True,
    )
    scores = [checkpoint(_at_labels, head, *chunk, use_reentrant=False) for chunk in chunks]
    return torch.cat(scores)[:count].clone()  # FSDP's hooks cannot follow a view


def _at_labels(head: Head, hidden: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return head(hidden).log_softmax(-1, dtype=torch.float32).gather(1, labels[:, None]).squeeze(1)


@outside_graphs
def _whole_pack(own: torch.Tensor, local: LocalBatch) -> LogProbs:
    batch, targets = local.batch, local.batch.targets()
    places = upload(local.positions, own.device).index_select(0, local.target_indices)
    by_position = own.new_zeros(len(batch.labels)).index_copy(0, places, own)
    if local.group is not None:
        by_position = _SumOverRanks.apply(by_position, local.group)
    by_target = by_position.index_select(0, upload(targets.positions, own.device))
    # In float64, since a GPU adds in any order, and all ranks should get the same sums.
    sums = own.new_zeros(len(sources_of(batch)), dtype=torch.float64)
    sums = sums.index_add(0, upload(targets.documents, own.device), by_target.double())
    return LogProbs(sums.float(), by_target)


class _SumOverRanks(torch.autograd.Function):
    """Every rank's loss depends on every rank's part, so the gradients are summed too."""

    @staticmethod
    def forward(ctx: Any, part: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
        ctx.group, total = group, part.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _SumOverRanks.apply(gradient, ctx.group), None
