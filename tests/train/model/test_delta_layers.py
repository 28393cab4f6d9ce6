"""Gated delta-rule hybrids on real ranks against plain transformers, one document at a time."""

import copy
from dataclasses import replace
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
from delta_rule_cases import batch_of, hybrid_model, save_hybrid
from gloo_ranks import on_ranks
from plain_training import (
    assert_same_steps,
    options,
    random_documents,
    reference,
    run,
    run_each,
    tiny_config,
)
from test_compiling import train_and_count_graphs
from transformers import AutoModelForCausalLM

import thdpack
from thdpack.packing.errors import ThdpackError
from thdpack.train.doctor.model_report import describe_model, examine_model

# Some documents are shorter than the convolution, and one spans three chunks of the rule.
LENGTHS = [150, 1, 7, 2, 70, 3, 5, 33, 20, 11, 90]
HAS_EXPERT_PARALLELISM = find_spec("transformers.distributed.expert_parallel")  # from 5.27
CASES = {
    "qwen3_next": ({"backend": "te", "cp_size": 2}, {}),
    "qwen3_5_text": ({}, {"activation_checkpointing": True}),
    "qwen3_5_moe_text": ({}, {"ep_size": 2 if HAS_EXPERT_PARALLELISM else 1}),
    "qwen3_5": ({}, {}),  # as published, with a vision tower
}


@pytest.fixture(scope="module")
def cases(make_dataset, tmp_path_factory):
    documents, found = random_documents(LENGTHS), {}
    for kind, (layout, changes) in CASES.items():
        # With large weights, plain transformers' own gradient is 50% off in bfloat16.
        sizes = {"initializer_range": 0.05} if kind == "qwen3_5" else {}
        model = save_hybrid(tmp_path_factory.mktemp(kind), kind, **sizes)
        dataset = make_dataset(documents, pack_size=160, **layout)
        found[kind] = options(dataset, model, steps=2, global_batch=2, **changes)
    return found


@pytest.fixture(scope="module")
def expected(cases):
    documents = random_documents(LENGTHS)
    return {kind: reference(settings, documents)[0] for kind, settings in cases.items()}


def train_on_two_ranks(cases):
    found = run_each({kind: replace(case, cp_size=2) for kind, case in cases.items()})
    dense = replace(cases["qwen3_5_text"], cp_size=2)
    found["filler"] = run(replace(dense, cp_size=1))
    found["bfloat16"] = run(replace(cases["qwen3_5"], cp_size=2, dtype="bfloat16"))
    found["compiled"], _ = train_and_count_graphs(replace(dense, compile=True))
    return found


@pytest.fixture(scope="module")
def trained(cases):
    alone = {kind: replace(case, ep_size=1) for kind, case in cases.items()}
    return {1: run_each(alone), 2: on_ranks(2, train_on_two_ranks, cases)[0]}


@pytest.mark.parametrize("kind", CASES)
@pytest.mark.parametrize("cp_size", [1, 2])
def test_training_is_that_of_plain_transformers(trained, expected, cp_size, kind):
    records = [record | {"expert_tokens": None} for record in trained[cp_size][kind]]
    assert_same_steps(records, expected[kind])


@pytest.mark.parametrize("name", ["filler", "compiled"])
def test_so_it_is_with_a_filler_and_when_compiled_once(trained, expected, name):
    assert_same_steps(trained[2][name], expected["qwen3_5_text"])


def test_bfloat16_stays_close(trained, expected):
    for record, wanted in zip(trained[2]["bfloat16"], expected["qwen3_5"], strict=True):
        assert record["loss"] == pytest.approx(wanted["loss"], rel=5e-3)
        assert record["grad_norm"] == pytest.approx(wanted["grad_norm"], rel=5e-2)


def bound(model):
    context_parallel = thdpack.ContextParallel("torch", device="cpu")
    thdpack.bind(model, context_parallel)
    return context_parallel


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("qwen3_next", {"hidden_act": "gelu", "linear_conv_kernel_dim": 2}),
        ("qwen3_5_text", {"layer_types": ["linear_attention"] * 3}),
        ("olmo_hybrid", {}),
    ],
)
def test_a_bound_model_has_the_logits_and_gradients_of_an_unbound_one(kind, changes, caplog):
    plain, lengths = hybrid_model(kind, **changes), [70, 1, 2, 19]
    documents = [torch.tensor([ids]) for ids in random_documents(lengths)]
    before = plain(documents[0], use_cache=False).logits
    model, batch = copy.deepcopy(plain), batch_of(lengths, align=4)
    batch.input_ids[batch.real_mask] = torch.cat(documents, dim=1)[0]
    local = bound(model).split(batch)
    assert "runs on PyTorch, which is slower, since flash-linear-attention needs" in caplog.text

    logits = model(**local.model_inputs).logits[:, local.real_mask]
    wanted = torch.cat([plain(ids, use_cache=False).logits for ids in documents], dim=1)
    assert torch.equal(wanted[:, :70], before)
    torch.testing.assert_close(logits, wanted, rtol=1e-4, atol=1e-4)
    for each in (logits, wanted):
        each.square().sum().backward()
    for (name, given), want in zip(model.named_parameters(), plain.parameters(), strict=True):
        assert (given.grad - want.grad).norm() <= 1e-4 * want.grad.norm(), name


def test_an_unbound_model_still_generates_with_its_cache():
    plain, prompt = hybrid_model("qwen3_5_text").eval(), torch.tensor(random_documents([5]))
    bound(copy.deepcopy(plain))
    cached, uncached = (
        plain.generate(prompt, max_new_tokens=4, use_cache=cache) for cache in (True, False)
    )
    assert torch.equal(cached, uncached)


def test_a_cp_size_that_the_heads_do_not_allow_is_refused_without_weights():
    with torch.device("meta"):
        model = hybrid_model("qwen3_next")
    three_ranks = SimpleNamespace(size=lambda: 3, rank=lambda: 0)
    with pytest.raises(ThdpackError, match=r"4 value heads.*--cp-size 3.*sizes: 1, 2, 4\."):
        thdpack.bind(model, thdpack.ContextParallel("torch", three_ranks, device="cpu"))


def test_doctor_gives_the_cp_sizes_and_the_kernel(cases):
    report = list(describe_model(examine_model(cases["qwen3_5"].model), [1, 2, 3, 4, 8]))
    assert "2 gated delta-rule layer(s) with 4 value heads of size 12, which allow" in report[1]
    assert "cannot take the trees" in report[3]
    assert "flash-linear-attention" in report[2]
    assert "torch  CP size 1, 2, 4: yes" in report
    assert any(line.startswith("torch  CP size 3, 8: no, since") for line in report)


def test_a_batch_that_was_split_before_binding_is_refused():
    model = hybrid_model("qwen3_5_text")
    local = thdpack.ContextParallel("torch", device="cpu").split(batch_of([5], align=1))
    bound(model)
    with pytest.raises(ThdpackError, match="and then split the batch"):
        model(**local.model_inputs)


def test_mamba_layers_stay_refused():
    config = tiny_config("bamba", attn_layer_indices=[1], mamba_n_heads=4, mamba_d_head=16)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    with pytest.raises(ThdpackError, match="BambaMixer mixes tokens outside attention"):
        bound(model)


def test_model_flops_count_the_rule_and_only_the_layers_that_attend(make_dataset, cases):
    dataset = make_dataset(random_documents([30, 9]), pack_size=64)
    (record,) = run(options(dataset, cases["qwen3_5_text"].model))
    model = hybrid_model("qwen3_5_text")
    matrices = sum(p.numel() for p in model.model.layers.parameters() if p.ndim > 1)
    state_products = 2 * 3 * (4 * 8 * 12)  # layers, products, and the size of the state
    pairs = (30 * 31 + 9 * 10) // 2
    products = 39 * (matrices + state_products) + 37 * 32 * 67 + pairs * 2 * 4 * 32
    assert record["model_flops_per_second"] * record["step_seconds"] == pytest.approx(6 * products)
