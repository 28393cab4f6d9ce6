"""The torch backend: each rank attends its own queries to keys gathered from all ranks.

It needs no alignment, and computes padding only to give compiled layers a static shape. Its price
is one all-gather of the pack's keys and values in each layer, and one reduce-scatter of their
gradients, neither overlapped with computation. With a window, the kernel gets only the keys in it.

Trees go to `flex_attention` where fused kernels run. Elsewhere each branch attends to a copy of the
keys on its path, as if it ended a plain document.
"""

import functools
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from thdpack.train.backends.forest import Forest
from thdpack.train.backends.protocol import (
    BackendSetup,
    PackPlan,
    longest_document,
    pad_heads,
    variant_of_call,
)
from thdpack.train.backends.torch_blocks import attend_in_blocks
from thdpack.train.backends.torch_flex import FlexMask, attend_flex, flex_mask
from thdpack.train.backends.torch_kernels import Boundaries, attend_each, attend_fused, can_fuse
from thdpack.train.backends.torch_split import Indices, Segments, spare_depths, split_documents
from thdpack.train.backends.variant import Variant
from thdpack.train.data.batch import Batch

# Torch 2.13 renames these two and deprecates the old names.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
# Branches attend in turns, each with about this many times the pack's keys, which bounds memory.
_COPIES_AT_ONCE = 2


@dataclass(frozen=True, kw_only=True)
class _Keys:
    """Each segment's keys under one window. `indices` picks them from the gathered keys."""

    boundaries: Boundaries
    indices: torch.Tensor | None  # None without CP, where a segment is a whole document


@dataclass(frozen=True, kw_only=True)
class TorchPlan(PackPlan):
    """This rank's segments of a pack, and what its layers have needed so far, by their window."""

    segments: Segments
    gathered_index: Indices | None  # where each token lies in the gathered keys; None without CP
    capacity: int  # the most positions that a rank holds of any pack of this size
    forest: Forest | None  # with the spare tokens; None unless a tree forks
    keys: dict[int | None, _Keys] = field(default_factory=dict)
    paths: dict[int | None, list[_Keys]] = field(default_factory=dict)
    flex_masks: dict[int | None, FlexMask] = field(default_factory=dict)


class TorchBackend:
    def __init__(self, setup: BackendSetup) -> None:
        self._setup = setup
        self._can_fuse = functools.cache(functools.partial(can_fuse, setup.device, setup.dtype))

    def plan(self, batch: Batch) -> TorchPlan:
        setup = self._setup
        pack_size = len(batch.input_ids)
        split, forest = _split(batch, setup.cp_size, pack_size if setup.static_shapes else 1)
        own = split[setup.cp_rank]
        real_positions = np.full(pack_size + setup.cp_size, -1)
        real_positions[: int(batch.cu_seqlens[-1])] = np.flatnonzero(batch.real_mask.numpy())
        plan = TorchPlan(
            positions=torch.from_numpy(real_positions[own.queries()]),
            longest_document=longest_document(batch),
            segments=own,
            gathered_index=_gathered_index(split) if setup.cp_size > 1 else None,
            capacity=-(-pack_size // setup.cp_size),
            forest=forest,
        )
        unflexed = self._keys if forest is None else self._paths
        for variant in setup.expected_variants:
            prepare = self._flex_mask if self._needs_flex(plan, variant) else unflexed
            prepare(plan, variant.within(plan.longest_document).window)
        return plan

    def attend(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        plan: TorchPlan,
        variant: Variant | float,
        sinks: torch.Tensor | None = None,
    ) -> torch.Tensor:
        variant = variant_of_call(q, k, v, plan, variant, sinks)
        # The kernels take one head size.
        q, k, v = pad_heads(_common_size(variant), q, k, v)
        if self._setup.cp_size > 1:
            k, v = _Gather.apply(torch.stack([k, v], dim=1), self._setup.cp_group).unbind(1)
        if self._needs_flex(plan, variant):
            out = attend_flex(q, k, v, self._flex_mask(plan, variant.window), variant, sinks)
        elif plan.forest is not None:
            out = self._attend_paths(q, k, v, self._paths(plan, variant.window), variant, sinks)
        else:
            out = self._attend_segments(q, k, v, self._keys(plan, variant.window), variant, sinks)
        return out if out.shape[-1] == variant.value_dim else out[..., : variant.value_dim]

    def _attend_paths(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        turns: list[_Keys],
        variant: Variant,
        sinks: torch.Tensor | None,
    ) -> torch.Tensor:
        # A shared key's gradient is a sum over many branches, which half precision would spoil.
        k, v = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in (k, v))
        if len(turns) == 1:
            return self._attend_segments(q, k, v, turns[0], variant, sinks)
        again = functools.partial(
            checkpoint, self._attend_segments, use_reentrant=False, preserve_rng_state=False
        )
        parts = zip(q.split([sum(keys.boundaries.q_lengths) for keys in turns]), turns, strict=True)
        return torch.cat([again(part, k, v, keys, variant, sinks) for part, keys in parts])

    def _attend_segments(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        keys: _Keys,
        variant: Variant,
        sinks: torch.Tensor | None,
    ) -> torch.Tensor:
        if keys.indices is not None:
            k, v = (x.index_select(0, keys.indices).to(q.dtype) for x in (k, v))
        if self._can_fuse(q.shape[-1]):
            return attend_fused(q, k, v, keys.boundaries, variant.scale, variant.window, sinks)
        if variant.window or variant.softcap or variant.sinks:
            return attend_in_blocks(q, k, v, keys.boundaries, variant, sinks)
        return attend_each(q, k, v, keys.boundaries, variant.scale)

    def _needs_flex(self, plan: TorchPlan, variant: Variant) -> bool:
        """Whether FlashAttention would run, but for a tree or a soft cap: torch's has neither."""
        beyond = plan.forest is not None or variant.softcap is not None
        return beyond and self._can_fuse(_common_size(variant))

    def _flex_mask(self, plan: TorchPlan, window: int | None) -> FlexMask:
        if window not in plan.flex_masks:
            plan.flex_masks[window] = flex_mask(
                plan.segments, window, plan.gathered_index, plan.capacity, self._setup, plan.forest
            )
        return plan.flex_masks[window]

    def _keys(self, plan: TorchPlan, window: int | None) -> _Keys:
        if window not in plan.keys:
            segments, indices = plan.segments.in_window(window), None
            if plan.gathered_index is not None:
                indices = self._setup.upload(torch.from_numpy(plan.gathered_index[segments.keys()]))
            lengths = segments.stops - segments.starts, segments.stops - segments.firsts
            plan.keys[window] = _Keys(boundaries=self._boundaries(*lengths), indices=indices)
        return plan.keys[window]

    def _paths(self, plan: TorchPlan, window: int | None) -> list[_Keys]:
        """The keys on each segment's path, for one turn of consecutive segments after another."""
        if window not in plan.paths:
            forest, starts, stops = plan.forest, plan.segments.starts, plan.segments.stops
            assert forest is not None
            firsts = forest.first_depths(starts, window)
            lengths = forest.depths[stops - 1] + 1 - firsts
            turns = np.cumsum(lengths) // (_COPIES_AT_ONCE * plan.capacity * self._setup.cp_size)
            plan.paths[window] = []
            for turn in np.split(np.arange(len(turns)), np.flatnonzero(np.diff(turns)) + 1):
                tokens = forest.paths(stops[turn] - 1, firsts[turn])
                indices = tokens if plan.gathered_index is None else plan.gathered_index[tokens]
                keys = _Keys(
                    boundaries=self._boundaries(stops[turn] - starts[turn], lengths[turn]),
                    indices=self._setup.upload(torch.from_numpy(indices)),
                )
                plan.paths[window].append(keys)
        return plan.paths[window]

    def _boundaries(self, q_lengths: Indices, k_lengths: Indices) -> Boundaries:
        def running_sum(lengths: Indices) -> torch.Tensor:
            sums = np.append(0, np.cumsum(lengths)).astype(np.int32)
            return self._setup.upload(torch.from_numpy(sums))

        return Boundaries(
            q_lengths=q_lengths.tolist(),
            k_lengths=k_lengths.tolist(),
            cu_seqlens_q=running_sum(q_lengths),
            cu_seqlens_k=running_sum(k_lengths),
        )


def _split(batch: Batch, cp_size: int, least_tokens: int) -> tuple[list[Segments], Forest | None]:
    """Each rank's segments, and any trees, followed by the spare tokens of this split."""
    forest = Forest.of(batch)
    if forest is None:
        lengths = np.diff(batch.cu_seqlens.numpy()).astype(np.int64)
        return split_documents(lengths, cp_size, least_tokens), None
    depths = forest.depths
    split = split_documents(
        forest.stops - forest.starts, cp_size, least_tokens, depths[forest.starts]
    )
    spare = cp_size * int((split[0].stops - split[0].starts).sum()) - len(depths)
    return split, Forest(np.append(depths, spare_depths(spare)))


def _common_size(variant: Variant) -> int:
    return max(variant.head_dim, variant.value_dim)


def _gathered_index(split: list[Segments]) -> Indices:
    gathered_tokens = np.concatenate([segments.queries() for segments in split])
    index_of_token = np.empty_like(gathered_tokens)
    index_of_token[gathered_tokens] = np.arange(len(gathered_tokens))
    return index_of_token


class _Gather(torch.autograd.Function):
    """An all-gather whose backward pass sums each token's gradient on the rank that holds it."""

    @staticmethod
    def forward(ctx: Any, local: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
        ctx.group, ctx.local_shape = group, local.shape
        gathered = local.new_empty(group.size() * len(local), *local.shape[1:])
        _all_gather(gathered, local, group=group)
        return gathered

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        local = gradient.new_empty(ctx.local_shape)
        _reduce_scatter(local, gradient.contiguous(), group=ctx.group)
        return local, None


def create(setup: BackendSetup) -> TorchBackend:
    setup.refuse_unknown_options("torch")
    return TorchBackend(setup)
