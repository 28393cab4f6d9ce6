"""Float32 training on trees, weights and by document, against one input row at a time."""

import functools
from dataclasses import replace

import pytest
import torch
from gloo_ranks import on_ranks
from plain_training import (
    assert_same_steps,
    branching_rows,
    build_rows,
    document_loss,
    mean_loss,
    open_model,
    options,
    reference,
    run_each,
    save_model,
    steps_of,
)

import thdpack

SPLITS = [(1, 1), (1, 2), (1, 4), (2, 2)]
EVALUATED = [(1, 1), (2, 2)]
FIRST_ROWS = (0, 10)  # two sources, which share the trunk and have duplicates in common
# The model, whether there are trees, whether there are weights, and the trainer's options.
CASES = {
    "weighted trees": ("llama", True, True, {"loss_chunk": 16}),
    "trees under a window": ("mistral", True, False, {}),
    "trees and a router": ("qwen3_moe", True, False, {"router_loss_coef": 0.5}),
    "weighted trees by document": ("llama", True, True, {"average_by": "document"}),
    "weighted whole documents": ("llama", False, True, {}),
    "format 1 by document": ("llama", False, False, {"average_by": "document"}),
}


def rows_of(name):
    return branching_rows(weighted=CASES[name][2])


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    @functools.cache
    def model(kind):
        window = {"sliding_window": 6} if kind == "mistral" else {}
        return save_model(tmp_path_factory.mktemp(kind), kind, **window)

    @functools.cache
    def dataset(trees, weighted):
        rows = branching_rows(weighted=weighted)
        sources = [{"rows": rows[:10], "name": "a"}, {"rows": rows[10:], "name": "b"}]
        out = tmp_path_factory.mktemp("packs")
        return build_rows({"sources": sources}, out, share_prefixes=trees)

    return {
        name: options(dataset(*data), model(kind), steps=2, global_batch=3, **changes)
        for name, (kind, *data, changes) in CASES.items()
    }


@pytest.fixture(scope="module")
def expected(cases):
    @functools.cache
    def train_plainly(name):
        documents, masks = ([row[key] for row in rows_of(name)] for key in rows_of(name)[0])
        return reference(cases[name], documents, masks, first_rows=FIRST_ROWS)

    return train_plainly


@pytest.fixture(scope="module")
def trained(cases):
    @functools.cache
    def train_all(dp_size, cp_size):
        evaluated = (dp_size, cp_size) in EVALUATED
        settings = {
            name: replace(case, cp_size=cp_size, eval_dataset=case.dataset if evaluated else None)
            for name, case in cases.items()
        }
        return on_ranks(dp_size * cp_size, run_each, settings)[0]

    return train_all


def test_the_data_has_what_the_cases_claim(cases):
    assert not thdpack.open(cases["format 1 by document"].dataset).manifest.extras
    packs = list(thdpack.open(cases["weighted trees"].dataset))
    trunk = branching_rows()[0]["input_ids"][:20]
    holding = [p for p in packs if any(d.input_ids[:20].tolist() == trunk for d in p.documents())]
    assert len(holding) > 1  # the tree is larger than a pack
    shared_by_sources = False
    for batch in thdpack.Batch.from_packs(packs, range(len(packs))):
        positions, documents, _ = batch.targets()
        first, second = (set(positions[batch.sources[documents] == n].tolist()) for n in (0, 1))
        shared_by_sources |= bool(first & second)
    assert shared_by_sources


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("dp_size", "cp_size"), SPLITS)
def test_loss_and_gradient_norm_are_those_of_plain_transformers(
    trained, expected, dp_size, cp_size, name
):
    assert_same_steps(trained(dp_size, cp_size)[name], expected(name)[0])


def assert_losses_of(record, prefix, model, rows, numbers, average_by):
    with torch.no_grad():
        results = {n: document_loss(model, *rows[n].values()) for n in numbers}
    a, b = ([each for n, each in results.items() if (n >= 10) == later] for later in (False, True))
    assert record[f"{prefix}loss"] == pytest.approx(mean_loss(a + b, average_by).item(), rel=1e-4)
    assert record[f"{prefix}source_loss"] == pytest.approx(
        {"a": mean_loss(a, average_by).item(), "b": mean_loss(b, average_by).item()}, rel=1e-4
    )
    counts = [sum(count for _, count, _ in source) for source in (a, b)]
    assert record[f"{prefix}source_target_tokens"] == dict(zip("ab", counts, strict=True))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("dp_size", "cp_size"), EVALUATED)
def test_each_sources_training_and_validation_loss(
    cases, trained, expected, dp_size, cp_size, name
):
    settings, rows, (first, last) = cases[name], rows_of(name), trained(dp_size, cp_size)[name]
    numbers = [n for pack in steps_of(settings, FIRST_ROWS)[0] for n in pack]
    assert_losses_of(first, "", open_model(settings.model), rows, numbers, settings.average_by)
    assert_losses_of(last, "eval_", expected(name)[1], rows, range(len(rows)), settings.average_by)
