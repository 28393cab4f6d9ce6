"""Mixed precision on one rank, which does without FSDP."""

import weakref
from dataclasses import replace

import pytest
import torch
from gloo_ranks import on_ranks
from plain_training import options, random_documents, run_each, save_model

from thdpack.train.model.casting import cast_in_forward


def test_one_rank_takes_the_steps_that_fsdp_takes_on_two(make_dataset, tmp_path):
    """Each pack meets the same bfloat16 weights, and their gradients add up in float32."""
    dataset = make_dataset(random_documents([30, 9, 21, 17, 32, 12, 25, 28]), pack_size=32)
    common = {"steps": 2, "global_batch": 4, "dtype": "bfloat16", "activation_checkpointing": True}
    cases = {
        kind: options(dataset, save_model(tmp_path / kind, kind), **common)
        for kind in ("qwen3", "qwen3_moe")  # the first has tied weights
    }
    sharded = on_ranks(2, run_each, cases)[0]
    alone = run_each(cases | {"float32": replace(cases["qwen3"], dtype="float32")})
    for kind in cases:
        for record, wanted in zip(alone[kind], sharded[kind], strict=True):
            assert record["loss"] == pytest.approx(wanted["loss"], rel=1e-5)
            assert record["grad_norm"] == pytest.approx(wanted["grad_norm"], rel=1e-5)
    assert alone["float32"][0]["loss"] != pytest.approx(alone["qwen3"][0]["loss"], rel=1e-5)


def test_only_used_and_trained_weights_get_gradients_and_no_copy_is_kept():
    layer = torch.nn.Linear(4, 4)
    layer.unused = torch.nn.Parameter(torch.ones(4))
    layer.bias.requires_grad_(False)
    parameters, copies = list(layer.parameters()), []

    def forward(x):
        copies.append(weakref.ref(layer.weight))
        return torch.nn.functional.linear(x, layer.weight, layer.bias)

    layer.forward = forward
    cast_in_forward(layer, [layer], torch.bfloat16)
    layer(torch.ones(3, 4, dtype=torch.bfloat16)).sum().backward()
    assert torch.equal(layer.weight.grad, torch.full((4, 4), 3.0))
    assert layer.bias.grad is None and layer.unused.grad is None
    assert copies[0]() is None

    with pytest.raises(RuntimeError, match="shapes"):
        layer(torch.ones(3, 5, dtype=torch.bfloat16))
    assert all(now is before for now, before in zip(layer.parameters(), parameters, strict=True))
