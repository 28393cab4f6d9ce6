"""Activation checkpointing that keeps attention's results."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.multiprocessing.reductions import StorageWeakRef

from thdpack.train.model.recomputing import Recomputer

SHAPE = (12, 2, 8)  # positions, heads, head size
RESULT_BYTES = 12 * 2 * 8 * 4


class Layer(torch.nn.Module):
    """It attends twice, and its queries, keys and values are views of one tensor."""

    def __init__(self):
        super().__init__()
        self.project, self.projected = torch.nn.Linear(8, 24), []

    def forward(self, x, *, local_batch):
        for scale in (0.3, 0.7):
            fused = self.project(x)
            self.projected.append(StorageWeakRef(fused.untyped_storage()))
            x = x + F.dropout(local_batch.attend(*fused.chunk(3, -1), scale=scale).sin(), 0.2)
        return x


def train_once(layers, group=None):
    """The gradients, how often attention ran, and whether its inputs outlived the forward pass."""
    calls = []

    def attend(q, k, v, *, scale):
        calls.append(scale)
        q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)
        return out[0].transpose(0, 1)

    torch.manual_seed(1)
    x, local = torch.randn(SHAPE), SimpleNamespace(attend=attend, group=group)
    for layer in layers:
        x = layer(x, local_batch=local)
    held = any(not memory.expired() for layer in layers for memory in layer.projected)
    return torch.autograd.grad(x.square().sum(), list(layers.parameters())), len(calls), held


@pytest.mark.parametrize(
    ("spare_bytes", "group", "repeated"),
    [(0, None, 6), (int(3.5 * RESULT_BYTES), None, 3), (10**9, None, 0), (10**9, "a group", 6)],
)
def test_attention_runs_again_only_where_its_result_was_not_kept(spare_bytes, group, repeated):
    torch.manual_seed(0)
    layers = torch.nn.ModuleList(Layer() for _ in range(3))
    wanted, calls, held = train_once(layers)
    assert (calls, held) == (6, True)
    recomputer = Recomputer(spare_bytes)
    for layer in layers:
        recomputer.add(layer)
    for _ in range(2):  # each pack has the spare memory anew
        gradients, calls, held = train_once(layers, group)
        torch.testing.assert_close(gradients, wanted, rtol=0, atol=0)
        assert (calls, held) == (6 + repeated, False)
