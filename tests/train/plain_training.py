"""Tiny models, and the reference: plain transformers and AdamW, one document at a time."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

import thdpack
from thdpack.packing.dataset import Dataset
from thdpack.train.data.loader import Loader
from thdpack.train.options import TrainOptions
from thdpack.train.trainer import train

VOCABULARY = 67  # prime, so that no number of ranks shards it evenly
# Large weights make attention sharp: a single leaked or lost key then moves the loss.
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
_OWN = {
    "qwen3": {"head_dim": 16, "tie_word_embeddings": True},
    "qwen3_moe": {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
}


def tiny_config(kind, **changes):
    return AutoConfig.for_model(kind, **{**_COMMON, **_OWN.get(kind, {}), **changes})


def save_model(folder, kind, **changes):
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(tiny_config(kind, **changes)).save_pretrained(folder)
    return str(folder)


def random_documents(lengths, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(0, VOCABULARY, length).tolist() for length in lengths]


def branching_rows(*, weighted=False):
    """Rows of ids that share prefixes in every way. Their largest tree exceeds 96 positions.

    Masks and weights are random, so they differ on shared tokens.
    """
    trunk, bough, *twigs = random_documents([20, 9, 11, 3, 20, 7, 1, 16, 25, 12, 18], seed=1)
    documents = [trunk + twig for twig in twigs[:5]] + [trunk + bough + twig for twig in twigs[5:]]
    documents += [documents[0], documents[0], documents[-1], trunk + bough, trunk[:17]]
    documents += [twigs[2] + twigs[0], twigs[2] + twigs[3], *random_documents([13, 2], seed=2)]
    rng, rows = np.random.default_rng(0), []
    for ids in documents:
        mask = np.append(False, rng.random(len(ids) - 1) < 0.6)
        mask[-1] = True
        weights = mask * rng.choice([0.25, 1, 3], len(ids)) if weighted else mask * 1
        rows.append({"input_ids": ids, "loss_mask": weights.tolist()})
    return rows


def build_rows(sources, out, **settings):
    layout = {"pack_size": 96, "backend": "torch", "workers": 1, "quiet": True}
    thdpack.build(sources, out=out, **layout | settings)
    return str(out)


def options(dataset, model, **changes):
    defaults = {"backend": "torch", "cp_size": 1, "device": "cpu", "lr": 1e-3, "quiet": True}
    return TrainOptions(dataset=str(dataset), model=str(model), **defaults | changes)


def read_metrics(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def run(settings):
    """Train on this rank. Returns the metrics that it wrote, which only the first rank does."""
    with tempfile.NamedTemporaryFile() as file:
        train(replace(settings, metrics=Path(file.name)))
        return read_metrics(file.name)


def run_each(cases):
    return {name: run(settings) for name, settings in cases.items()}


def steps_of(settings, first_rows=(0,)):
    """For each step and each of its packs, the numbers of the pack's documents.

    With several sources, their rows are numbered from `first_rows`.
    """
    dataset = Dataset(settings.dataset)
    order = {name: getattr(settings, name) for name in ("global_batch", "seed", "balance_window")}
    with Loader(settings.dataset, **order) as loader:
        steps = [next(loader) for _ in range(settings.steps)]

    def numbers(origins):
        return (np.array(first_rows)[origins["source"]] + origins["row"]).tolist()

    packs = [[batch.pack for batch in step.batches if batch.pack >= 0] for step in steps]
    return [[numbers(dataset[pack].origins) for pack in step] for step in packs]


def document_loss(model, ids, mask=None):
    """The summed loss of one document, its number of targets, and the router's logits.

    `mask` has a flag or a weight for each token.
    """
    ids = torch.tensor(ids)
    weights = torch.tensor(mask[1:] if mask else [1] * (len(ids) - 1)).float()
    answer = model(input_ids=ids[None], output_router_logits=True)
    losses = torch.nn.functional.cross_entropy(answer.logits[0, :-1], ids[1:], reduction="none")
    return losses @ weights, int(weights.count_nonzero()), getattr(answer, "router_logits", None)


def mean_loss(results, average_by="token"):
    """The loss of some documents, from what `document_loss` gave for each."""
    total = sum(loss for loss, _, _ in results)
    means = [loss / count for loss, count, _ in results if count]
    if average_by == "document" and means:
        return sum(means) / len(means)
    return total / max(sum(count for _, count, _ in results), 1)


def open_model(path):
    return AutoModelForCausalLM.from_pretrained(path, attn_implementation="eager").float()


def reference(settings, documents, masks=None, rates=None, first_rows=(0,)):
    """The metrics of each step, and the trained model."""
    model = open_model(settings.model)
    matrices = [p for p in model.parameters() if p.ndim > 1]
    vectors = [p for p in model.parameters() if p.ndim == 1]
    groups = [{"params": matrices, "weight_decay": settings.weight_decay}, {"params": vectors}]
    optimizer = torch.optim.AdamW(groups, settings.lr, betas=(0.9, 0.95), weight_decay=0)
    records = []
    for number, packs in enumerate(steps_of(settings, first_rows)):
        results = [
            [document_loss(model, documents[n], masks and masks[n]) for n in pack] for pack in packs
        ]
        targets = sum(count for pack in results for _, count, _ in pack)
        loss = mean_loss([each for pack in results for each in pack], settings.average_by)
        record = {"loss": loss.item(), "target_tokens": targets}
        if model.config.model_type == "qwen3_moe":
            balance, record["expert_tokens"] = _routing(model.config, results)
            record["router_loss"] = balance.item()
            loss = loss + (settings.router_loss_coef or 0) * balance
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), settings.clip_norm or torch.inf)
        for group in optimizer.param_groups:
            group["lr"] = rates[number] if rates else settings.lr
        optimizer.step()
        records.append(record | {"grad_norm": norm.item()})
    return records, model


def _routing(config, results):
    """Transformers' own loss on each pack's real tokens, averaged over the step's tokens."""
    experts, top_k = config.num_experts, config.num_experts_per_tok
    balance, tokens, counts = 0, 0, torch.zeros(experts, dtype=torch.int64)
    for pack in results:
        layers = tuple(map(torch.cat, zip(*(logits for _, _, logits in pack), strict=True)))
        balance += load_balancing_loss_func(layers, experts, top_k) * len(layers[0])
        tokens += len(layers[0])
        counts += torch.cat(layers).topk(top_k).indices.flatten().bincount(minlength=experts)
    return balance / tokens, counts.tolist()


def assert_same_steps(records, expected, tolerance=1e-4):
    assert len(records) == len(expected) > 0
    for record, wanted in zip(records, expected, strict=True):
        for name in {"loss", "grad_norm", "router_loss", "target_tokens"} & wanted.keys():
            np.testing.assert_allclose(record[name], wanted[name], rtol=tolerance, err_msg=name)
    # Later steps may route a near tie differently.
    assert records[0].get("expert_tokens") == expected[0].get("expert_tokens")
