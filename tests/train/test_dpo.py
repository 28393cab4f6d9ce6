"""The DPO example's first loss and gradient, against TRL's `DPOTrainer` on the same rows."""

import contextlib
import io
import re
import runpy
from pathlib import Path

import pytest
import torch
from gloo_ranks import on_ranks
from plain_training import build_rows, open_model, tiny_config
from small_tokenizers import smollm2_like
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers import AutoModelForCausalLM, AutoTokenizer

import thdpack

EXAMPLE = str(Path(__file__).parents[2] / "examples/dpo.py")
ROWS = [
    {
        "prompt": [{"role": "user", "content": prompt}],
        "chosen": [{"role": "assistant", "content": chosen}],
        "rejected": [{"role": "assistant", "content": rejected}],
    }
    for prompt, chosen, rejected in [
        ("say 12 words", "the user and the assistant", "the user and a tool"),
        ("say 12 words", "345", "no"),
        ("a model or a tool", "tool", "a model in a café, or a system"),
        ("and the system", "yes", "words"),
    ]
]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The policy and the reference, with different weights."""
    folders = [str(tmp_path_factory.mktemp("model")) for _ in range(2)]
    config = tiny_config("llama", vocab_size=len(AutoTokenizer.from_pretrained(smollm2_like())))
    for seed, folder in enumerate(folders):
        torch.manual_seed(seed)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folders


@contextlib.contextmanager
def gradients_at_the_step():
    """Each parameter's, sorted by size and sum, since optimizers group them differently."""
    found = []

    def note(optimizer, *_):
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        parameters.sort(key=lambda p: (p.shape, p.sum().item()))
        found.extend(p.grad.numpy().copy() for p in parameters)

    with register_optimizer_step_pre_hook(note):
        yield found


@pytest.fixture(scope="module")
def expected(models, tmp_path_factory):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    settings = DPOConfig(
        str(tmp_path_factory.mktemp("trl")),
        per_device_train_batch_size=len(ROWS),
        max_steps=1,
        max_grad_norm=0,
        bf16=False,
        use_cpu=True,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
    )
    tokenizer = AutoTokenizer.from_pretrained(smollm2_like())
    trainer = DPOTrainer(
        *map(open_model, models),
        args=settings,
        train_dataset=Dataset.from_list(ROWS),
        processing_class=tokenizer,
    )
    with gradients_at_the_step() as gradients:
        return trainer.train().training_loss, gradients


def first_steps(datasets, models, out):
    results = []
    for path in datasets:
        with gradients_at_the_step() as found, contextlib.redirect_stdout(io.StringIO()) as printed:
            runpy.run_path(EXAMPLE)["train"](path, *models, out, steps=1)
        results.append((re.findall(r"loss (\S+)", printed.getvalue()), found))
    return results


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    folder, settings = tmp_path_factory.mktemp("pairs"), {"tokenizer": smollm2_like()}
    return [
        build_rows(ROWS, folder / "whole", pack_size=256, **settings),
        build_rows(ROWS, folder / "trees", pack_size=80, share_prefixes=True, **settings),
    ]


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_first_loss_and_gradient_are_trls(datasets, models, expected, tmp_path, ranks):
    whole, trees = map(thdpack.open, datasets)
    assert len(whole) == len(trees) == 2  # one step holds all pairs
    assert trees.manifest.totals.shared > 0
    loss, gradients = expected
    assert abs(loss - 0.6931) > 0.01
    results = on_ranks(ranks, first_steps, datasets, models, str(tmp_path))
    assert [float(printed) for (printed,), _ in results[0]] == pytest.approx([loss] * 2, rel=1e-5)
    for of_rank in results:
        for _, found in of_rank:
            torch.testing.assert_close(found, gradients, rtol=1e-4, atol=1e-5)


def test_data_without_pairs_is_refused(make_dataset):
    batch = thdpack.Batch.from_pack(thdpack.open(make_dataset([[1, 2], [3, 4]], pack_size=4))[0], 0)
    with pytest.raises(SystemExit, match="holds more than pairs"):
        runpy.run_path(EXAMPLE)["pairs_of"](batch)


def test_a_filler_has_no_pairs_and_a_backward_pass(models):
    cp, model = thdpack.ContextParallel("torch", device="cpu"), open_model(models[0])
    thdpack.bind(model, cp)
    losses = runpy.run_path(EXAMPLE)["pair_losses"](model, model, cp.split(thdpack.Batch.filler(8)))
    losses.sum().backward()
    assert losses.shape == (0,)
    assert all(not parameter.grad.any() for parameter in model.parameters())
