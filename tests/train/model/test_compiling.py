"""The compiled step on the CPU. Graphs are traced as on a GPU, and run without Inductor."""

from unittest import mock

import pytest
import torch
from gloo_ranks import on_ranks
from plain_training import assert_same_steps, options, random_documents, reference, run, save_model

from thdpack.packing.errors import ThdpackError
from thdpack.train.commands.train import command
from thdpack.train.optimizer import AdamW

# The packs differ in their documents, real tokens and targets. One has a single target.
LENGTHS = [64, 30, 30, 20, 15, 10, 5, 3, 2, 57, 63]


def train_and_count_graphs(settings):
    """The metrics and the number of graphs. After the first step, recompiling is an error."""
    import torch._dynamo
    import torch._inductor.compile_fx

    graphs, update = [], AdamW.update

    def compile_graph(graph, inputs, **_):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def update_and_forbid(*arguments):
        torch._dynamo.config.error_on_recompile = True
        return update(*arguments)

    # These ranks end with the test, so nothing needs to be put back.
    torch._inductor.compile_fx.compile_fx = compile_graph
    AdamW.update = update_and_forbid
    return run(settings), len(graphs)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("qwen3", {}),  # without CP, the first layer keeps the result of its attention
        ("qwen3_moe", {"cp_size": 2, "ep_size": 2, "router_loss_coef": 0.5}),
    ],
    ids=["dense", "expert parallel"],
)
def test_the_compiled_step_is_exact_and_compiles_once(make_dataset, tmp_path, kind, changes):
    documents = random_documents(LENGTHS)
    masks = [[True] * length for length in LENGTHS]
    masks[-1] = [False] * 62 + [True]
    dataset = make_dataset(documents, masks=masks, pack_size=64)
    model = save_model(tmp_path, kind, num_hidden_layers=3)
    run = {"steps": 5, "global_batch": 1, "loss_chunk": 24, "activation_checkpointing": True}
    settings = options(dataset, model, compile=True, **run, **changes)
    records, graphs = on_ranks(2, train_and_count_graphs, settings)[0]
    assert_same_steps(records, reference(settings, documents, masks)[0])
    assert len({record["target_tokens"] for record in records}) > 3
    assert graphs >= 4  # before attention, after it, and the loss


def test_a_machine_without_a_compiler_is_told_the_remedy(make_dataset, tmp_path):
    from torch._inductor.exc import InvalidCxxCompiler

    dataset = make_dataset(random_documents([9]), pack_size=16)
    settings = options(dataset, save_model(tmp_path, "llama"), compile=True)
    with (
        mock.patch("torch._inductor.compile_fx.compile_fx", side_effect=InvalidCxxCompiler()),
        pytest.raises(ThdpackError, match=r"(?s)No working C\+\+ compiler.*--no-compile"),
    ):
        run(settings)
    torch._dynamo.reset()


@pytest.mark.parametrize("kind", ["qwen3", "qwen3_moe"])
def test_model_flops_are_those_that_torch_counts(make_dataset, tmp_path, kind):
    from torch.utils.flop_counter import FlopCounterMode
    from transformers import AutoModelForCausalLM

    lengths = [30, 9, 21]
    documents = random_documents(lengths)
    path = save_model(tmp_path, kind)
    (record,) = run(options(make_dataset(documents, pack_size=80, align=8), path))

    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = AutoModelForCausalLM.from_pretrained(path, **plain)
    with FlopCounterMode(display=False) as counter:
        for ids in documents:
            targets = torch.arange(len(ids) - 1)
            model(torch.tensor([ids]), logits_to_keep=targets).logits.sum().backward()
    by_module = counter.get_flop_counts()
    counted = by_module["Global"][torch.ops.aten.mm]
    # Eager attention computes the whole square, of which the causal half is needed.
    squares = sum(
        counts[torch.ops.aten.bmm] for name, counts in by_module.items() if name.endswith("attn")
    )
    counted += squares * sum(n * (n + 1) / 2 for n in lengths) / sum(n * n for n in lengths)
    assert record["model_flops_per_second"] * record["step_seconds"] == pytest.approx(counted)


@pytest.mark.parametrize(
    ("flags", "wanted"), [([], None), (["--compile"], True), (["--no-compile"], False)]
)
def test_without_a_flag_the_device_decides(flags, wanted):
    context = command.make_context("train", ["packed", "--model", "m", *flags])
    assert context.params["compile"] is wanted
