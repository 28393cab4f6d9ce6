"""Cross-entropy that holds the logits of one chunk of tokens at a time.

Each chunk's gradients are taken at once, while its logits exist, so nothing is computed twice.
The price is one float32 gradient of the head, kept from the forward to the backward pass.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from thdpack.train.model.compiling import compile_for_any_length

Head = Callable[[torch.Tensor], torch.Tensor]
Softmax = Callable[..., tuple[torch.Tensor, torch.Tensor]]


def summed_cross_entropy(
    head: Head,
    parameters: Sequence[torch.Tensor],
    hidden: torch.Tensor,
    labels: torch.Tensor,
    chunk_tokens: int,
    *,
    weights: torch.Tensor | None = None,
    compiled: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The loss of `head(hidden)`, [tokens, vocabulary], against `labels`, in float32.

    Returns the sum of weight times loss, and each token's own loss, which has no gradient.
    `parameters` are those that `head` reads. Every token is a target.
    """
    softmax = _compiled_softmax if compiled else _softmax
    if torch.is_grad_enabled():
        results: tuple[torch.Tensor, torch.Tensor] = _ChunkedLoss.apply(
            head, softmax, labels, weights, chunk_tokens, hidden, *parameters
        )
        return results
    chunks = zip(hidden.split(chunk_tokens), labels.split(chunk_tokens), strict=True)
    return _sums([softmax(head(chunk), wanted, None)[1] for chunk, wanted in chunks], weights)


def _chunks(
    size: int, hidden: torch.Tensor, labels: torch.Tensor, weights: torch.Tensor | None
) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]]:
    parts = hidden.split(size)
    own_weights = [None] * len(parts) if weights is None else weights[:, None].split(size)
    return zip(parts, labels.split(size), own_weights, strict=True)


def _sums(
    at_labels: list[torch.Tensor], weights: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    losses = -torch.cat(at_labels).squeeze(1)
    return (losses if weights is None else losses * weights).sum(), losses


def _softmax(
    logits: torch.Tensor, labels: torch.Tensor, weights: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """All probabilities times the weights, and each label's log-probability in float32."""
    log_probs = logits.log_softmax(-1, dtype=torch.float32)
    at_labels = log_probs.gather(1, labels[:, None])
    probabilities = log_probs.exp_() if weights is None else log_probs.exp_().mul_(weights)
    return probabilities.to(logits.dtype), at_labels


_compiled_softmax = compile_for_any_length(_softmax)


def _log_probs_and_gradients(
    head: Head,
    softmax: Softmax,
    parameters: Sequence[torch.Tensor],
    chunk: torch.Tensor,
    labels: torch.Tensor,
    weights: torch.Tensor | None,
) -> tuple[torch.Tensor, Sequence[torch.Tensor]]:
    chunk = chunk.detach().requires_grad_()
    with torch.enable_grad():
        logits = head(chunk)
    # softmax - one_hot, written out: autograd's version moves nearly twice the memory.
    logits_grad, at_labels = softmax(logits, labels, weights)
    label_grad = at_labels.expm1() if weights is None else at_labels.expm1() * weights
    logits_grad.scatter_(1, labels[:, None], label_grad.to(logits_grad.dtype))
    return at_labels, torch.autograd.grad(
        logits, [chunk, *parameters], logits_grad, materialize_grads=True
    )


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        head: Head,
        softmax: Softmax,
        labels: torch.Tensor,
        weights: torch.Tensor | None,
        chunk_tokens: int,
        hidden: torch.Tensor,
        *parameters: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        log_probs, hidden_grads = [], []
        parameter_grads = [torch.zeros_like(p, dtype=torch.float32) for p in parameters]
        for chunk in _chunks(chunk_tokens, hidden, labels, weights):
            at_labels, (chunk_grad, *parts) = _log_probs_and_gradients(
                head, softmax, parameters, *chunk
            )
            log_probs.append(at_labels)
            hidden_grads.append(chunk_grad)
            for total in reversed(parameter_grads):
                total += parts.pop()  # so that none is left at the next chunk's peak of memory
        ctx.save_for_backward(torch.cat(hidden_grads), *parameter_grads)
        loss, losses = _sums(log_probs, weights)
        ctx.mark_non_differentiable(losses)
        ctx.set_materialize_grads(False)
        return loss, losses

    @staticmethod
    def backward(ctx: Any, scale: torch.Tensor, _: None) -> tuple[torch.Tensor | None, ...]:
        # Scaled in float32; autograd then casts each gradient to its input's dtype.
        return *[None] * 5, *(saved.float() * scale for saved in ctx.saved_tensors)
