"""Float32 training on real ranks against plain transformers, one document at a time."""

import functools
from dataclasses import dataclass, replace

import pytest
import torch
from gloo_ranks import on_ranks
from plain_training import (
    assert_same_steps,
    options,
    random_documents,
    reference,
    run,
    run_each,
    save_model,
)

from thdpack.train.optimizer import squared_norm
from thdpack.train.options import TrainOptions

SPLITS = [(1, 1), (2, 1), (1, 2), (4, 1), (2, 2), (1, 4)]
KINDS = ["llama", "qwen3", "qwen3_moe"]
ALIGNED = {"backend": "te", "cp_size": 4}
# Five packs. With a global batch of 3, an epoch's second step is short and no step fills 4 ranks.
MIXED = [141, 1, 7, 2, 200, 3, 5, 64, 33, 90, 150, 9, 17, 131]
CASES = [
    *(f"{kind} {layout}" for kind in KINDS for layout in ("aligned", "unaligned")),
    "698 aligned",
    "698 unaligned",
    "7 tokens",
    "packs with 5, 1 and 0 targets",
    "a step without targets",
    "documents with 0 to 5 targets, by document",
]


@dataclass(frozen=True)
class Case:
    settings: TrainOptions
    documents: list
    masks: list | None


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {kind: save_model(tmp_path_factory.mktemp(kind), kind) for kind in KINDS}


@pytest.fixture(scope="module")
def cases(make_dataset, models):
    def case(lengths, layout, kind="llama", masks=None, **changes):
        documents = random_documents(lengths)
        dataset = make_dataset(documents, masks=masks, shard_packs=2, **layout)
        settings = options(dataset, models[kind], **{"steps": 1, "global_batch": 1} | changes)
        return Case(settings, documents, masks)

    found = {}
    for kind in KINDS:
        run = {"steps": 2, "global_batch": 3}
        run |= {"router_loss_coef": 0.5} if kind == "qwen3_moe" else {}
        found[f"{kind} aligned"] = case(MIXED, {"pack_size": 208, **ALIGNED}, kind, **run)
        run |= {"activation_checkpointing": True, "loss_chunk": 32}
        found[f"{kind} unaligned"] = case(MIXED, {"pack_size": 203}, kind, **run)
    found["698 aligned"] = case([698], {"pack_size": 704, **ALIGNED})
    found["698 unaligned"] = case([698], {"pack_size": 1021})
    found["7 tokens"] = case([7], {"pack_size": 8, **ALIGNED})
    uneven = [[False] * (8 - targets) + [True] * targets for targets in (5, 1, 0)]
    found["packs with 5, 1 and 0 targets"] = case(
        [8, 8, 8], {"pack_size": 8}, masks=uneven, global_batch=3
    )
    found["a step without targets"] = case([8, 8], {"pack_size": 8}, masks=uneven[1:], steps=2)
    found["documents with 0 to 5 targets, by document"] = case(
        [8] * 6, {"pack_size": 16}, masks=uneven * 2, global_batch=3, average_by="document"
    )
    assert list(found) == CASES
    return found


@pytest.fixture(scope="module")
def expected(cases):
    return {name: reference(c.settings, c.documents, c.masks)[0] for name, c in cases.items()}


@pytest.fixture(scope="module")
def trained(cases):
    @functools.cache
    def train_all(dp_size, cp_size):
        settings = {name: replace(case.settings, cp_size=cp_size) for name, case in cases.items()}
        return on_ranks(dp_size * cp_size, run_each, settings)[0]

    return train_all


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("dp_size", "cp_size"), SPLITS)
def test_loss_and_gradient_norm_are_those_of_plain_transformers(
    trained, expected, dp_size, cp_size, name
):
    assert_same_steps(trained(dp_size, cp_size)[name], expected[name])


def test_a_step_without_targets_reports_zero(trained):
    records = trained(2, 2)["a step without targets"]
    (empty,) = (record for record in records if record["target_tokens"] == 0)
    assert (empty["loss"], empty["grad_norm"]) == (0, 0)


def test_expert_statistics_are_the_same_at_alignment_1_and_16(make_dataset, models):
    lengths = [5, 17, 3, 33]
    documents = random_documents(lengths)
    tight, padded = (
        run(options(make_dataset(documents, pack_size=128, align=align), models["qwen3_moe"]))
        for align in (1, 16)
    )
    assert_same_steps(padded, tight)
    assert sum(padded[0]["expert_tokens"]) == sum(lengths) * 2 * 2  # layers, experts a token


def test_a_document_repeated_within_a_pack_has_the_same_loss(make_dataset, models):
    (document,) = random_documents([19])
    once, thrice = (
        run(options(make_dataset([document] * copies, pack_size=64), models["llama"]))[0]
        for copies in (1, 3)
    )
    assert thrice["target_tokens"] == 3 * once["target_tokens"] == 54
    assert thrice["loss"] == pytest.approx(once["loss"], rel=1e-6)
    assert thrice["grad_norm"] == pytest.approx(once["grad_norm"], rel=1e-5)


@pytest.mark.parametrize(
    ("documents", "targets"), [([[1, 2, 3], [4, 5]], 3), ([[5, 9, 6, 9, 9]], 4)]
)
def test_targets_come_from_lengths_and_not_from_token_values(
    make_dataset, models, documents, targets
):
    dataset = make_dataset(documents, pack_size=8, pad_id=9)
    settings = options(dataset, models["llama"], steps=1, global_batch=1)
    records = run(settings)
    assert records[0]["target_tokens"] == targets
    assert_same_steps(records, reference(settings, documents)[0])


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("granite", {"logits_scaling": 4.0, "attention_multiplier": 0.7}),
        ("cohere", {"logit_scale": 0.3}),
        ("phi", {}),  # its head has a bias
        ("gpt2", {"attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0, "num_key_value_heads": 4}),
        (
            "gemma2",
            {
                "final_logit_softcapping": 1.5,
                "attn_logit_softcapping": None,
                "layer_types": ["full_attention"] * 2,
                "head_dim": 8,
            },
        ),
    ],
)
def test_what_a_model_does_to_its_logits_is_honoured(make_dataset, tmp_path, kind, changes):
    documents = random_documents([30, 9, 21])
    model = save_model(tmp_path, kind, **changes)
    dataset = make_dataset(documents, pack_size=64)
    settings = options(dataset, model, steps=2, global_batch=1, loss_chunk=16)
    assert_same_steps(run(settings), reference(settings, documents)[0])


def test_the_norm_of_a_gradient_as_large_as_a_real_embedding_is_exact():
    gradient = torch.randn(20_000_000, generator=torch.Generator().manual_seed(0))
    exact = gradient.double().square().sum().item()
    assert squared_norm([gradient, torch.zeros(0)]).item() == pytest.approx(exact, rel=1e-6)


def test_bfloat16_stays_close_to_float32(cases, expected):
    names = ["llama unaligned", "qwen3_moe unaligned"]
    settings = {name: replace(cases[name].settings, cp_size=2, dtype="bfloat16") for name in names}
    for name, records in on_ranks(2, run_each, settings)[0].items():
        for record, wanted in zip(records, expected[name], strict=True):
            assert record["loss"] == pytest.approx(wanted["loss"], rel=5e-3)
            assert record["loss"] != pytest.approx(wanted["loss"], rel=1e-6)
            assert record["grad_norm"] == pytest.approx(wanted["grad_norm"], rel=5e-2)
