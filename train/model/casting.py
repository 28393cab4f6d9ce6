"""Mixed precision on a single rank, where there is nothing to shard.

FSDP would do this too, but its hooks take the CPU so long that a small model's GPU waits for them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

# A module's own table of parameters, and the name of one of them.
_Place = tuple[dict[str, Any], str]


def cast_in_forward(
    module: torch.nn.Module, owners: Sequence[torch.nn.Module], dtype: torch.dtype
) -> None:
    """While `module` runs, its submodules `owners` hold copies of their parameters in `dtype`.

    The float32 parameters receive the gradients. A copy lives only while autograd needs it.
    """
    places: dict[torch.Tensor, list[_Place]] = {}  # a tied weight has several
    for owner in owners:
        for name, parameter in owner.named_parameters(recurse=False, remove_duplicate=False):
            if parameter.is_floating_point() and parameter.dtype != dtype:
                places.setdefault(parameter, []).append((owner._parameters, name))
    if places:
        module.forward = functools.partial(_run_on_copies, module.forward, places, dtype)


def _run_on_copies(
    forward: Callable[..., Any],
    places: dict[torch.Tensor, list[_Place]],
    dtype: torch.dtype,
    /,
    *arguments: Any,
    **keywords: Any,
) -> Any:
    def put(tensors: Sequence[torch.Tensor]) -> None:
        for tensor, its_places in zip(tensors, places.values(), strict=True):
            for table, name in its_places:
                table[name] = tensor

    before = [table[name] for (table, name), *_ in places.values()]
    put(_Cast.apply(dtype, *places))
    try:
        return forward(*arguments, **keywords)
    finally:
        put(before)


def _copies(tensors: Sequence[torch.Tensor], dtype: torch.dtype) -> list[torch.Tensor]:
    """`to(dtype)` of each tensor, in a single kernel."""
    copies = [torch.empty_like(tensor, dtype=dtype) for tensor in tensors]
    torch._foreach_copy_(copies, list(tensors))
    return copies


class _Cast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *weights: torch.Tensor) -> tuple[torch.Tensor, ...]:
        copies = _copies(weights, dtype)
        frozen = (copy for copy, w in zip(copies, weights, strict=True) if not w.requires_grad)
        ctx.mark_non_differentiable(*frozen)
        ctx.set_materialize_grads(False)  # an unused weight gets no gradient, and so no decay
        return tuple(copies)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        given = [gradient for gradient in gradients if gradient is not None]
        copies = iter(_copies(given, torch.float32) if given else ())
        return None, *(None if gradient is None else next(copies) for gradient in gradients)
