"""Activation checkpointing that does not compute attention a second time, where memory allows.

On long documents attention is the slowest part of a layer, and its result is small. So a layer may
keep that result, with whatever else the backend saves. Queries, keys and values are still dropped
and recomputed. Under context parallelism nothing is kept: ranks hold unequal amounts, and would
hang if only some of them attended again.
"""

import copy
import functools
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint, get_device_states, set_device_states

from thdpack.train.context_parallel import outside_graphs


class Recomputer:
    """Recomputes a model's layers. The first ones keep attention's results, up to `spare_bytes`."""

    def __init__(self, spare_bytes: int) -> None:
        self._spare_bytes = self.bytes_left = spare_bytes
        self._layers = 0

    def add(self, layer: torch.nn.Module) -> None:
        """Recompute this layer too. Add them in the order in which they run."""
        layer.forward = functools.partial(self._run, layer.forward, self._layers == 0)
        self._layers += 1

    def _run(
        self, forward: Callable[..., Any], is_first: bool, /, *arguments: Any, **keywords: Any
    ) -> Any:
        if is_first:
            self.bytes_left = self._spare_bytes
        local = keywords.get("local_batch")
        if local is None or local.group is not None or not torch.is_grad_enabled():
            return checkpoint(forward, *arguments, use_reentrant=False, **keywords)
        attention = _KeptAttention(local.attend, self)
        keywords["local_batch"] = own = copy.copy(local)
        own.attend = attention.attend
        result = checkpoint(forward, *arguments, use_reentrant=False, **keywords)
        attention.replaying = True
        return result


class _KeptAttention:
    """`LocalBatch.attend` for one pass through a layer, and then for its recomputation."""

    def __init__(self, attend: Callable[..., torch.Tensor], recomputer: Recomputer) -> None:
        self.replaying = False
        self._attend, self._recomputer = attend, recomputer
        # For each call: its result and the random state after it, or None if it was not kept.
        self._calls: deque[tuple[torch.Tensor, Any] | None] = deque()

    @outside_graphs
    def attend(self, *inputs: torch.Tensor, **options: Any) -> torch.Tensor:
        if not self.replaying:
            if inputs[0].nbytes <= self._recomputer.bytes_left:  # about the size of the result
                return self._attend_and_keep(inputs, options)
            self._calls.append(None)
        elif kept := self._calls.popleft():
            out, random_state = kept
            _Save.apply(*inputs)
            set_device_states(*random_state)  # TE advances it, and dropout may come next
            return out.requires_grad_()
        return self._attend(*inputs, **options)

    def _attend_and_keep(
        self, inputs: tuple[torch.Tensor, ...], options: dict[str, Any]
    ) -> torch.Tensor:
        # The hooks live until the backward pass, so they must not refer to the inputs themselves.
        numbers = {_memory_of(tensor): number for number, tensor in enumerate(inputs)}
        handle, sizes = _Save.apply(*inputs), {}
        recomputed = functools.cache(lambda: handle.grad_fn.saved_tensors)

        def pack(tensor: torch.Tensor) -> Any:
            if (memory := _memory_of(tensor)) in numbers:
                return numbers[memory], tensor.shape, tensor.stride(), tensor.storage_offset()
            sizes[memory] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        def unpack(packed: Any) -> Any:
            if isinstance(packed, torch.Tensor):
                return packed
            number, *layout = packed
            return recomputed()[number].detach().as_strided(*layout)

        with saved_tensors_hooks(pack, unpack):
            out = self._attend(*inputs, **options)
        sizes[_memory_of(out)] = out.untyped_storage().nbytes()
        self._recomputer.bytes_left -= sum(sizes.values())
        self._calls.append((out.detach(), get_device_states(out)))
        return out


def _memory_of(tensor: torch.Tensor) -> tuple[int, torch.dtype]:
    return tensor.untyped_storage().data_ptr(), tensor.dtype


class _Save(torch.autograd.Function):
    """Hand tensors to the enclosing checkpoint. The result's `grad_fn` gives them, recomputed."""

    @staticmethod
    def forward(ctx: Any, *tensors: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(*tensors)
        return torch.empty(0)
