"""How `torch.compile` is applied, so that no pack makes it compile again.

A layer is compiled once for a pack size, since a rank holds equally many positions of each pack.
Attention and the experts stay outside its graphs, and so do all the lengths that vary.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch
import torch._functorch.config
from torch._dynamo.exc import TorchDynamoException

from thdpack.packing.errors import ThdpackError

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])


def compile_layer(layer: torch.nn.Module) -> None:
    """Compile a decoder layer. All layers of a class share the result."""
    # Torch's limit is 8 graphs for a function. Layers and attention share a decorator, and each
    # kind needs a graph for training and one for evaluation, at each pack size of a run.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 256)
    # Or the gradients of queries, keys and values are each copied. It is the default in torch 2.13.
    torch._functorch.config.guess_tangent_strides_as_outputs = True
    layer.forward = torch.compile(layer.forward, dynamic=False)


def leave_out_last_projection(layer: torch.nn.Module) -> None:
    """Keep a layer's last matrix product out of its graphs, so that it is not recomputed.

    Recomputation stops once it has all that the backward pass needs, but never within a graph.
    """
    for module in reversed(list(layer.modules())):
        if isinstance(module, torch.nn.Linear):
            module.forward = torch.compiler.disable(module.forward)  # type: ignore[method-assign]
            return


def compile_for_any_length(function: FunctionT) -> FunctionT:
    """Compile a function whose tensors vary in their first dimension, and in no other."""
    # Not before the first call, since it imports Inductor, which takes seconds.
    compiled = functools.cache(lambda: torch.compile(function, dynamic=False))

    def call(*arguments: Any) -> Any:
        if not torch.is_grad_enabled():  # or a view would bring along the shape of its base
            arguments = tuple(x.detach() if isinstance(x, torch.Tensor) else x for x in arguments)
        tensors = [x for x in arguments if isinstance(x, torch.Tensor)]
        if min(map(len, tensors)) < 2:  # torch would compile once more for 0, and again for 1
            return function(*arguments)
        for tensor in tensors:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return compiled()(*arguments)

    return cast(FunctionT, call)


@contextlib.contextmanager
def explain_compile_errors() -> Iterator[None]:
    """Give a remedy for a failure to compile, which torch meets only in a pass of the model."""
    try:
        yield
    except TorchDynamoException as error:
        cause = str(error).partition("\n\nSet TORCH")[0].strip()  # without torch's debugging hints
        raise ThdpackError(
            f"torch.compile failed: {cause}\n"
            "Compiling needs Python's headers, and a C compiler on a GPU or a C++ compiler on the "
            "CPU. Install what is missing, or pass --no-compile to train more slowly without."
        ) from error
