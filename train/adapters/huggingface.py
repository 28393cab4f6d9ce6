"""Padding-free training with transformers' `Trainer` and TRL's `SFTTrainer`.

Give the trainer both `packed_dataset(path)` and `collate`. Labels are not shifted here, because
these trainers' models shift them. Not every model keeps packed documents apart, and
`check_packing` refuses one that does not.
"""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from thdpack.packing.blend import BlendSource, open_blend
from thdpack.packing.cache import DEFAULT_CACHE_BYTES
from thdpack.packing.errors import ThdpackError, require
from thdpack.packing.pack import IGNORE_INDEX
from thdpack.train.data.random_access import RandomAccess, require_plain

if TYPE_CHECKING:
    import datasets

__all__ = ["check_packing", "collate", "packed_dataset"]

_LEAK_LIMIT = 1e-7  # without a leak the gradient is zero, in any precision
# Rounding moves the logits, most of all where it changes a router's choice of experts.
_FLOAT32_LIMIT, _HALF_PRECISION_LIMIT = 0.02, 0.3
_REMEDY = (
    "Try another attn_implementation or a newer transformers, and install the kernels of any "
    "recurrent layers (flash-linear-attention, causal-conv1d, mamba-ssm). Otherwise train this "
    "model without packing."
)


def packed_dataset(
    path: BlendSource,
    *,
    global_batch: int | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_bytes: int = DEFAULT_CACHE_BYTES,
) -> "datasets.Dataset":
    """A `datasets.Dataset` with one item for each pack, read on demand and without its padding.

    An item has `input_ids`, `labels`, `position_ids` and `seq_lengths`, one for each document.
    A blend gives the packs of its steps in order. If its stages have `steps`, pass `global_batch`.
    """
    datasets = require("datasets", "pip install datasets")
    blend = open_blend(path, cache_dir, cache_bytes)
    require_plain(blend, "transformers' Trainer")
    packs = RandomAccess(blend, global_batch)
    # The table holds only the packs' numbers, in a column whose name no trainer removes as unused.
    numbers = datasets.Dataset.from_dict({"input_ids": np.arange(len(packs))})
    return numbers.with_transform(functools.partial(_read_items, packs))


def collate(rows: Sequence[Mapping[str, torch.Tensor]]) -> dict[str, Any]:
    """Join items into one sequence, [1, tokens], with the boundaries that keep documents apart."""
    _refuse_accelerate_cp()
    joined = {
        name: torch.cat([row[name] for row in rows]).unsqueeze(0)
        for name in ("input_ids", "labels", "position_ids")
    }
    lengths = torch.cat([row["seq_lengths"] for row in rows])
    boundaries = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()
    return {
        **joined,
        "cu_seq_lens_q": boundaries,
        "cu_seq_lens_k": boundaries,
        "max_length_q": int(lengths.max()),
        "max_length_k": int(lengths.max()),
        "seq_idx": torch.repeat_interleave(lengths).int().unsqueeze(0),
        # With a cache, as with an attention mask, transformers ignores the boundaries.
        "use_cache": False,
    }


def check_packing(model: Any) -> None:
    """Refuse a model that does not treat the documents from `collate` as it treats each alone.

    Two tiny documents are run packed and alone, on the model's device. The second's logits must be
    the same both ways, and must have no gradient to the first's embeddings, which shows a leak that
    rounding would hide. The model's mode, weights and gradients are left as they were.
    """
    name, table = type(model).__name__, model.get_input_embeddings()
    # Ordinary tokens, from the middle of the vocabulary: special ones lie at its ends.
    size = model.config.get_text_config().vocab_size
    documents = ((size // 2 + torch.arange(16)) % size).to(table.weight.device).split([7, 9])
    inputs = collate([_unlabelled_item(ids) for ids in documents])
    del inputs["labels"]

    with _evaluating(model):
        with torch.no_grad():
            alone = torch.cat([model(ids[None], use_cache=False).logits[0] for ids in documents])
        try:
            packed, gradient = _logits_and_last_gradient(model, inputs)
        except Exception as error:
            raise ThdpackError(f"{name} fails on packed documents ({error}). {_REMEDY}") from error

    leak = float(gradient[: len(documents[0])].norm() / gradient.norm())
    if leak > _LEAK_LIMIT:
        raise ThdpackError(
            f"{name} lets packed documents leak into each other: {leak:.1e} of one document's "
            f"gradient reached the one before it. {_REMEDY}"
        )
    difference = float((packed - alone.float()).norm() / alone.float().norm())
    is_half = table.weight.element_size() < 4 or alone.element_size() < 4
    if not difference <= (_HALF_PRECISION_LIMIT if is_half else _FLOAT32_LIMIT):
        raise ThdpackError(
            f"{name} gives packed documents other logits than it gives each alone, by "
            f"{difference:.0%}. It may ignore position_ids, or count them from another start. "
            f"{_REMEDY}"
        )


def _unlabelled_item(ids: torch.Tensor) -> dict[str, torch.Tensor]:
    return {
        "input_ids": ids,
        "labels": torch.full_like(ids, IGNORE_INDEX),
        "position_ids": torch.arange(len(ids), device=ids.device),
        "seq_lengths": ids.new_tensor([len(ids)]),
    }


@contextlib.contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Turn dropout off for the length of a block, and then give each module its own mode back."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def _logits_and_last_gradient(
    model: Any, inputs: Mapping[str, Any]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Every position's logits, and the gradient of the last document's to each embedding."""
    embeddings: list[torch.Tensor] = []

    def watch(_module: Any, _inputs: Any, output: torch.Tensor) -> torch.Tensor:
        embeddings.append(output.detach().requires_grad_())  # the table itself may be frozen
        return embeddings[-1].clone()

    with torch.enable_grad(), model.get_input_embeddings().register_forward_hook(watch):
        logits = model(**inputs).logits[0].float()
        last = logits[int(inputs["cu_seq_lens_q"][-2]) :]
        (gradient,) = torch.autograd.grad(last.logsumexp(-1).sum(), embeddings[0])
    return logits.detach(), gradient.float().reshape(len(logits), -1)


def _refuse_accelerate_cp() -> None:
    """accelerate's context parallelism drops the mask that keeps documents apart."""
    state, cp_size = sys.modules.get("accelerate.state"), 1
    if state and state.is_initialized():
        config = getattr(state.AcceleratorState(), "parallelism_config", None)
        cp_size = config.cp_size if config else 1
    elif os.environ.get("ACCELERATE_USE_PARALLELISM_CONFIG", "").lower() == "true":
        # A loader's spawned worker has no state, only what `accelerate launch` has set.
        cp_size = int(os.environ.get("PARALLELISM_CONFIG_CP_SIZE", "1"))
    if cp_size > 1:
        raise ThdpackError(
            f"accelerate's cp_size is {cp_size}, and its context parallelism would let the "
            "documents of a pack attend to each other. Set cp_size to 1 in its parallelism_config, "
            f"or use: thdpack train --cp-size {cp_size}"
        )


def _read_items(
    packs: RandomAccess, numbers: Mapping[str, list[int]]
) -> dict[str, list[torch.Tensor]]:
    columns: dict[str, list[torch.Tensor]] = {}
    for number in numbers["input_ids"]:
        pack = packs[number]
        real = pack.real_mask()
        ids = pack.input_ids[real].astype(np.int64)
        item = {
            "input_ids": ids,
            "labels": np.where(pack.loss_mask[real], ids, IGNORE_INDEX),
            "position_ids": pack.position_ids()[real],
            "seq_lengths": np.diff(pack.cu_seqlens).astype(np.int64),
        }
        for name, values in item.items():
            columns.setdefault(name, []).append(torch.from_numpy(values))
    return columns
