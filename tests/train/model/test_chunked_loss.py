import pytest
import torch

from thdpack.train.model.loss import summed_cross_entropy


@pytest.mark.parametrize("chunk_tokens", [1, 7, 50, 64])
@pytest.mark.parametrize("weighted", [False, True])
def test_loss_and_gradients_equal_the_whole_and_no_more_logits_exist_than_a_chunk(
    chunk_tokens, weighted
):
    torch.manual_seed(0)
    linear, labels = torch.nn.Linear(8, 11), torch.randint(11, (50,))
    hidden = torch.randn(50, 8, requires_grad=True)
    inputs, seen = [hidden, *linear.parameters()], []

    def head(chunk):
        seen.append(len(chunk))
        return 3 * torch.tanh(linear(chunk))

    weights = torch.randn(50) if weighted else None
    each = torch.nn.functional.cross_entropy(head(hidden), labels, reduction="none")
    expected = each @ weights if weighted else each.sum()
    seen.clear()
    loss, losses = summed_cross_entropy(
        head, inputs[1:], hidden, labels, chunk_tokens, weights=weights
    )

    torch.testing.assert_close((loss, losses), (expected, each))
    torch.testing.assert_close(*(torch.autograd.grad(x / 5, inputs) for x in (loss, expected)))
    assert max(seen) <= chunk_tokens
    assert sum(seen) == 50  # no token's logits were computed twice
    with torch.no_grad():
        evaluated = summed_cross_entropy(head, [], hidden, labels, 7, weights=weights)
    torch.testing.assert_close(evaluated, (expected, each))
