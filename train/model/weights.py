"""Give an empty model its weights and shard it with FSDP2, one layer at a time.

Rank 0 initializes a layer and broadcasts it, and each rank keeps its shard. So no device ever holds
more than one whole layer, and the weights do not depend on the number of ranks. Only rank 0
reads a pretrained model, into CPU memory. A rank that is alone keeps plain tensors, without FSDP.
"""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from thdpack.train.distributed.mesh import device_of, flat_mesh
from thdpack.train.model.casting import cast_in_forward
from thdpack.train.model.compiling import compile_layer, leave_out_last_projection
from thdpack.train.model.experts import can_group, experts_of, fuse_experts
from thdpack.train.model.initialization import InitFn, own_tensors
from thdpack.train.model.packed_model import PackedModel
from thdpack.train.model.recomputing import Recomputer
from thdpack.train.model.support import layers_of

# A tenth of the 16 bytes that a weight, its gradient and AdamW's moments take.
_SPARE_BYTES_PER_WEIGHT = 1.6


def init_and_shard(
    packed: PackedModel,
    init: InitFn | None,
    mesh: DeviceMesh,
    dtype: torch.dtype,
    *,
    recompute: bool,
) -> None:
    """Keep float32 shards, compute in `dtype`, and sum gradients over all ranks in float32.

    `init` is None on every rank but the first. `recompute` turns on activation checkpointing.
    """
    all_ranks, device = flat_mesh(mesh), device_of(mesh)
    alone = all_ranks.size() == 1
    own_weights = sum(parameter.numel() for parameter in packed.parameters()) / all_ranks.size()
    recomputer = Recomputer(int(_SPARE_BYTES_PER_WEIGHT * own_weights))
    layers = layers_of(packed.causal_lm.get_decoder())
    grouped = all(can_group(experts, dtype) for experts in experts_of(packed.causal_lm))
    if not grouped:
        packed.causal_lm.set_experts_implementation("eager")  # one expert at a time
    idle = [layer for layer in layers_of(packed.causal_lm) if layer not in layers]
    for layer in idle:  # a vision tower's, which are never run and so never gathered
        _materialize(list(_children_first(layer, set())), init, device)
        if not alone:
            _shard(layer, all_ranks, dtype, keep_whole=False)
    for layer in layers:
        modules = list(_children_first(layer, set()))
        _materialize(modules, init, device)
        # The last layer's backward pass comes next, so whatever it freed it would need at once.
        is_last = layer is layers[-1]
        for experts in experts_of(layer):
            if packed.compiled and grouped:
                fuse_experts(experts)
            if packed.expert_parallel:
                packed.expert_parallel.spread(experts)
                _shard(experts, packed.expert_parallel.mesh["efsdp"], dtype, keep_whole=is_last)
            experts.forward = torch.compiler.disable(experts.forward)
        if packed.compiled:
            compile_layer(layer)
            if recompute and not experts_of(layer):
                leave_out_last_projection(layer)
        if alone:  # within the checkpoint, so that the copies are made again and not kept
            cast_in_forward(layer, modules, dtype)
        if recompute and not is_last:
            recomputer.add(layer)
        if not alone:
            _shard(layer, all_ranks, dtype, keep_whole=is_last)
    others = list(_children_first(packed.causal_lm, {*layers, *idle}))
    _materialize(others, init, device)
    if alone:
        cast_in_forward(packed, others, dtype)
    else:
        _shard(packed, all_ranks, dtype, keep_whole=True)


def _shard(
    module: torch.nn.Module, mesh: DeviceMesh, dtype: torch.dtype, *, keep_whole: bool
) -> None:
    """With `keep_whole`, the weights stay gathered from the forward to the backward pass."""
    precision = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
    sharded = fully_shard(
        module, mesh=mesh, mp_policy=precision, reshard_after_forward=not keep_whole
    )
    if mesh.size() > 1:  # experts that one rank holds would spend a pass on dividing by 1
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)


@torch.no_grad()
def _materialize(modules: list[torch.nn.Module], init: InitFn | None, device: torch.device) -> None:
    """Allocate these modules' tensors on the device, and give every rank the values of rank 0."""
    tensors = list(dict.fromkeys(t for module in modules for _, t in own_tensors(module)))
    for tensor in tensors:
        real = torch.full_like(
            tensor, torch.nan if tensor.is_floating_point() else 0, device=device
        )
        if isinstance(tensor, torch.nn.Parameter):
            real = torch.nn.Parameter(real, tensor.requires_grad)
        torch.utils.swap_tensors(tensor, real)  # in place, so tied weights stay tied
    if init is not None:
        init(modules)
    for tensor in tensors:
        dist.broadcast(tensor.detach(), src=0)


def _children_first(
    module: torch.nn.Module, skipped: set[torch.nn.Module]
) -> Iterator[torch.nn.Module]:
    for child in module.children():
        if child not in skipped:
            yield from _children_first(child, skipped)
    yield module
