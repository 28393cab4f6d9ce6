"""A transformers model's head, run on hidden states that are already computed.

Some models scale or cap their logits, and only their `forward` holds that code. So it is called
with the model's body replaced by a function that returns the hidden states.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from thdpack.train.model.support import body_of


@contextlib.contextmanager
def replace_forward(module: torch.nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """Afterwards the module has its own `forward` again, or the one that a library gave it."""
    attributes = vars(module)
    before = attributes.get("forward")
    attributes["forward"] = forward
    try:
        yield
    finally:
        if before is None:
            del attributes["forward"]
        else:
            attributes["forward"] = before


def head_logits(
    causal_lm: Any, forward: Callable[..., Any], output_type: Any, hidden: torch.Tensor
) -> torch.Tensor:
    """[tokens, vocabulary] for `hidden`, [tokens, width]. The body returns an `output_type`."""
    hidden = hidden.unsqueeze(0)
    decoded = output_type(last_hidden_state=hidden)
    with replace_forward(body_of(causal_lm), lambda *_, **__: decoded):
        answer = forward(inputs_embeds=hidden, return_dict=True, output_router_logits=False)
    logits: torch.Tensor = answer.logits.squeeze(0)
    return logits


def head_modules(causal_lm: Any) -> list[torch.nn.Module]:
    """The model itself, and all its modules that are no part of its body."""
    in_body = set(body_of(causal_lm).modules())
    return [module for module in causal_lm.modules() if module not in in_body]
