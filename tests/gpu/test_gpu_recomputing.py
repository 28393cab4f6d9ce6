"""A recomputed layer that keeps attention's result, against one that is not recomputed."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from attention_cases import many_documents

from thdpack.train.context_parallel import ContextParallel
from thdpack.train.distributed.mesh import join_ranks
from thdpack.train.model.recomputing import Recomputer

pytestmark = pytest.mark.gpu

LIBRARIES = {"te": "transformer_engine.pytorch", "magi": "magi_attention", "torch": "torch"}
WIDTH, HEADS = 512, 4


class Layer(torch.nn.Module):
    """Its dropout shows whether the random state after attention is the same the second time."""

    def __init__(self):
        super().__init__()
        self.projections = torch.nn.ModuleList(torch.nn.Linear(WIDTH, WIDTH) for _ in "qkv")

    def forward(self, x, *, local_batch):
        out = local_batch.attend(*(each(x).view(len(x), HEADS, -1) for each in self.projections))
        return F.dropout(out, 0.5).square()


def gradient(layer, local):
    torch.manual_seed(0)
    x = torch.randn(len(local.positions), WIDTH, device="cuda", dtype=torch.bfloat16)
    out = layer(x.requires_grad_(), local_batch=local)
    return torch.autograd.grad(out[local.real_mask].sum(), x)[0].float()


@pytest.mark.parametrize("backend", LIBRARIES)
def test_attention_runs_once_and_gives_the_same_gradient(backend):
    pytest.importorskip(LIBRARIES[backend])
    with join_ranks() as device:
        local = ContextParallel(backend).split(many_documents(1))
        layer = Layer().to(device, torch.bfloat16)
        wanted = gradient(layer, local)
        recomputer = Recomputer(2**30)
        recomputer.add(layer)
        local.attend = mock.Mock(wraps=local.attend)
        found = gradient(layer, local)
    kept = (2**30 - recomputer.bytes_left) / (2 * found.numel())
    print(f"{backend} keeps {kept:.2f} times the bytes of attention's result")
    assert local.attend.call_count == 1
    assert (found - wanted).norm() < 0.01 * wanted.norm()  # atomic sums have no fixed order
