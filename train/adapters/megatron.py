"""Megatron-Core: the loader's batches as a GPT model's inputs, and a forward step on them."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import fields
from typing import Any

import torch

from thdpack.packing.errors import ThdpackError, require
from thdpack.packing.pack import IGNORE_INDEX, te_rows
from thdpack.train.data.batch import FILLER, Batch, require_flat

__all__ = ["forward_step", "megatron_batch"]

_INSTALL = "pip install megatron-core"
_ROUTES_ONLY_PADDING = (0, 20, 1)  # earlier routers divide by their count of real tokens, even 0
_Loss = tuple[torch.Tensor, torch.Tensor, dict[str, torch.Tensor]]


def forward_step(
    batches: Iterator[Batch], model: torch.nn.Module
) -> tuple[torch.Tensor, Callable[[torch.Tensor], _Loss]]:
    """The `forward_step_func` for Megatron's schedules, whose `data_iterator` is a step's batches.

    The schedule returns one `{"lm loss": [summed loss, targets]}` for each batch, of this rank's
    positions. The model's configuration needs `calculate_per_token_loss=True`.
    """
    core = require("megatron.core", _INSTALL)
    if not core.utils.get_model_config(model).calculate_per_token_loss:
        raise ThdpackError(
            "The model's calculate_per_token_loss is False, so Megatron would give every pack and "
            "rank the same weight, however many targets it holds. Set it to True in the "
            "TransformerConfig, with finalize_model_grads_func=finalize_model_grads."
        )
    inputs = megatron_batch(
        next(batches),
        cp_size=core.parallel_state.get_context_parallel_world_size(),
        cp_rank=core.parallel_state.get_context_parallel_rank(),
        device=next(model.parameters()).device,
    )
    # The model itself takes `loss_mask` too, for the loss of multi-token prediction.
    losses = model(inputs.pop("tokens"), inputs.pop("position_ids"), None, **inputs)
    return losses, functools.partial(_summed_loss, inputs["loss_mask"])


def megatron_batch(
    batch: Batch, *, cp_size: int = 1, cp_rank: int = 0, device: torch.device | str | None = None
) -> dict[str, Any]:
    """This rank's `tokens`, `labels`, `loss_mask`, `position_ids` and `padding_mask`, each
    [1, pack size / cp_size], and the whole pack's `packed_seq_params`.

    Labels are shifted, and 0 where `loss_mask` is 0. On a target, that mask is its weight.
    `padding_mask` is True on padding, except on a filler's first position in releases whose MoE
    router gives NaN without a real token.
    """
    require_flat(batch, "Megatron-Core", "te", cp_size)
    _refuse_pairs(batch)
    positions = torch.from_numpy(te_rows(batch.cu_seqlens_padded.cpu().numpy(), cp_size, cp_rank))
    if device is not None:
        batch = batch.to(device)
    positions = positions.to(batch.input_ids.device, non_blocking=True).unsqueeze(0)
    labels = batch.labels[positions]
    is_target = labels != IGNORE_INDEX
    params = _packed_seq_params(batch)
    padding = ~batch.real_mask[positions]
    if batch.pack == FILLER:
        release = require("megatron.core.package_info", _INSTALL)
        if (release.MAJOR, release.MINOR, release.PATCH) < _ROUTES_ONLY_PADDING:
            padding &= positions != 0
    return {
        "tokens": batch.input_ids[positions],
        "labels": labels.clamp(min=0),
        "loss_mask": is_target.float() if batch.weights is None else batch.weights[positions],
        "position_ids": batch.position_ids[positions],
        "padding_mask": padding,
        "packed_seq_params": params,
    }


def _refuse_pairs(batch: Batch) -> None:
    if batch.groups is not None and bool((batch.groups >= 0).any()):
        raise ThdpackError(
            f"Megatron-Core's loss cannot take the preference pairs of pack {batch.pack}: it would "
            "train on the rejected replies too. Use a loss of your own that reads batch.members."
        )


def _summed_loss(loss_mask: torch.Tensor, losses: torch.Tensor) -> _Loss:
    """The sum to differentiate, the targets that Megatron will divide by, and both for a log."""
    loss, targets = (losses.float() * loss_mask).sum(), loss_mask.count_nonzero()
    return loss, targets.int(), {"lm loss": torch.stack([loss.detach(), targets.float()])}


def _packed_seq_params(batch: Batch) -> Any:
    """Megatron's description of a pack, in which padding counts as the end of its document.

    Both pairs of boundaries are therefore the slots'. Causality hides the padding from real tokens,
    and its results stay finite for Megatron to multiply by `loss_mask`. The real lengths would be
    unsafe: older releases cannot tell Transformer Engine that there is padding, and it does not
    notice a pack's tail by itself.
    """
    module = require("megatron.core.packed_seq_params", _INSTALL)
    known = {field.name for field in fields(module.PackedSeqParams)}
    newer = {"total_tokens": len(batch.input_ids), "pad_between_seqs": False}
    return module.PackedSeqParams(
        qkv_format="thd",
        cu_seqlens_q=batch.cu_seqlens_padded,
        cu_seqlens_kv=batch.cu_seqlens_padded,
        cu_seqlens_q_padded=batch.cu_seqlens_padded,
        cu_seqlens_kv_padded=batch.cu_seqlens_padded,
        max_seqlen_q=batch.max_seqlen,
        max_seqlen_kv=batch.max_seqlen,
        **{name: value for name, value in newer.items() if name in known},
    )
