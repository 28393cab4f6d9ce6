"""`log_probs` on one and two ranks, against one document at a time without thdpack."""

import functools

import pytest
import torch
import torch.distributed as dist
from gloo_ranks import on_ranks
from peft import LoraConfig, get_peft_model
from plain_training import VOCABULARY, branching_rows, build_rows, tiny_config
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModel, AutoModelForCausalLM

import thdpack
from thdpack.train.doctor.comparison import batch_of

ROWS = branching_rows()
# Alone in a pack, it leaves one of two ranks without a target.
ROWS.append({"input_ids": [5] * 96, "loss_mask": [0] * 95 + [1]})
KINDS = ["soft cap and DDP", "LoRA on the head", "scale and FSDP", "own head"]


def model_of(kind, auto=AutoModelForCausalLM, **changes):
    torch.manual_seed(0)
    return auto.from_config(tiny_config(kind, **changes), attn_implementation="eager")


class OwnHead(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = model_of("llama", AutoModel), torch.nn.Linear(32, VOCABULARY)

    def forward(self, local):
        hidden = self.body(**local.model_inputs).last_hidden_state[0]
        return thdpack.log_probs(self.head, local, hidden, chunk_tokens=7)


def make_model(kind):
    if kind == "soft cap and DDP":  # its head is tied, too
        caps = {"final_logit_softcapping": 1.5, "attn_logit_softcapping": None}
        return model_of("gemma2", head_dim=8, sliding_window=6, **caps)
    if kind == "LoRA on the head":
        model = model_of("llama")
        model.gradient_checkpointing_enable({"use_reentrant": False})
        adapter = {"target_modules": ["q_proj", "lm_head"], "init_lora_weights": False}
        return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **adapter))
    return model_of("granite", logits_scaling=4.0) if kind == "scale and FSDP" else OwnHead()


def loss_of(documents, targets):
    """No sum of one term for each rank, and with another gradient for each target."""
    return (documents / 30).logsumexp(0) + targets @ torch.arange(len(targets)).cos() / 100


def gradients(model):
    found = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    return {n: (g.full_tensor() if isinstance(g, DTensor) else g).numpy() for n, g in found.items()}


def batches_of(path):
    return [thdpack.Batch.from_pack(pack, n) for n, pack in enumerate(thdpack.open(path))]


def on_packs(paths):
    results = {}
    for kind, layout in zip(KINDS * 2, ["whole"] * 4 + ["trees"] * 4, strict=True):
        cp, model = thdpack.ContextParallel("torch", dist.group.WORLD), make_model(kind)
        thdpack.bind(model, cp)
        if kind == "scale and FSDP":
            wrapped = [*map(fully_shard, model.model.layers), fully_shard(model)][-1]
        else:
            wrapped = DistributedDataParallel(model)
        score = functools.partial(thdpack.log_probs, wrapped, chunk_tokens=7)
        score, values = wrapped if kind == "own head" else score, []
        for batch in batches_of(paths[layout]):
            scores = score(cp.split(batch))
            loss_of(*scores).backward()
            values.append([each.detach().numpy() for each in scores])
        filler = score(cp.split(thdpack.Batch.filler(96)))
        assert (filler.documents.tolist(), filler.targets.tolist()) == ([0], [])
        filler.documents.sum().backward()
        results[kind, layout] = values, gradients(model)
    return results


@functools.cache
def one_at_a_time(kind, path):
    model, values = make_model(kind), []

    def score(row):
        ids, mask = torch.tensor([row["input_ids"]]), torch.tensor(row["loss_mask"][1:]).bool()
        logits = model.head(model.body(ids)[0]) if kind == "own head" else model(ids).logits
        return -torch.nn.functional.cross_entropy(logits[0, :-1], ids[0, 1:], reduction="none")[
            mask
        ]

    for pack in thdpack.open(path):
        each = [score(ROWS[row]) for row in pack.origins["row"]]
        scores = torch.stack([targets.sum() for targets in each]), torch.cat(each)
        loss_of(*scores).backward()
        values.append([each.detach().numpy() for each in scores])
    return values, gradients(model)


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packs")
    return {
        "whole": build_rows(ROWS, folder / "whole", align=4),
        "trees": build_rows(ROWS, folder / "trees", share_prefixes=True),
    }


@pytest.fixture(scope="module")
def results(paths):
    return functools.cache(lambda ranks: on_ranks(ranks, on_packs, paths))


@pytest.mark.parametrize("layout", ["whole", "trees"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("ranks", [1, 2])
def test_every_rank_has_the_values_and_the_gradient(paths, results, ranks, kind, layout):
    assert thdpack.open(paths[layout]).manifest.extras.trees == (layout == "trees")
    expected = one_at_a_time(kind, paths[layout])
    for of_rank in results(ranks):
        torch.testing.assert_close(of_rank[kind, layout], expected, rtol=1e-4, atol=1e-5)


def bound(model):
    cp = thdpack.ContextParallel("torch", device="cpu")
    thdpack.bind(model, cp)
    batch = batch_of([30, 20], pack_size=50)
    batch.labels[:-1] = torch.arange(49)
    return cp.split(batch)


def test_logits_exist_for_one_chunk_and_none_are_kept():
    model, sizes, kept = model_of("llama"), [], []
    local = bound(model)
    model.lm_head.register_forward_hook(lambda _, __, logits: sizes.append(logits.shape[1]))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        scores = thdpack.log_probs(model, local, chunk_tokens=16)
    scores.documents.sum().backward()
    assert max(sizes) == 16
    wide = {t.data_ptr() for t in kept if t.shape[-1:] == (VOCABULARY,)}
    assert kept and wide <= {model.lm_head.weight.data_ptr()}
    assert model(**local.model_inputs).logits.shape == (1, 50, VOCABULARY)  # it is as it was


def test_the_backward_pass_repeats_the_heads_dropout_and_autocast():
    local, linear = bound(model_of("llama")), torch.nn.Linear(8, VOCABULARY)
    head, hidden = torch.nn.Sequential(torch.nn.Dropout(), linear), torch.randn(50, 8)
    scored, labels = hidden[local.target_indices], local.labels[local.target_indices]
    with torch.autocast("cpu", torch.bfloat16):
        torch.manual_seed(0)
        ours = thdpack.log_probs(head, local, hidden).documents.sum()
        torch.manual_seed(0)
        plain = -torch.nn.functional.cross_entropy(head(scored).float(), labels, reduction="sum")
    torch.testing.assert_close(*(torch.autograd.grad(x, linear.weight) for x in (ours, plain)))


def test_what_cannot_be_scored_is_refused():
    body, head = model_of("llama", AutoModel), torch.nn.Linear(32, VOCABULARY)
    local = bound(body)
    for model in (body, head):
        with pytest.raises(thdpack.ThdpackError, match=r"log_probs\(head, local, hidden\)"):
            thdpack.log_probs(model, local)
    with pytest.raises(thdpack.ThdpackError, match="no batch dimension"):
        thdpack.log_probs(head, local, torch.zeros(1, 50, 32))
    with pytest.raises(thdpack.ThdpackError, match="not bound"):
        thdpack.log_probs(model_of("llama"), local)

    def with_a_sharded_head():
        model = model_of("llama")
        local = bound(model)
        fully_shard(model.lm_head)
        thdpack.log_probs(fully_shard(model), local)

    with pytest.raises(thdpack.ThdpackError, match="sharded on its own"):
        on_ranks(1, with_a_sharded_head)
