"""What `thdpack train` refuses, each by name and without a traceback."""

import json
import subprocess
import sys

import pytest
import torch
from plain_training import random_documents, save_model, tiny_config

from thdpack.packing.dataset import Dataset
from thdpack.packing.errors import ThdpackError
from thdpack.train.model.attention import WINDOW, packed_attention
from thdpack.train.preflight import needless_padding


@pytest.fixture(scope="module")
def dataset(make_dataset):
    return make_dataset(random_documents([40, 9, 30]), pack_size=48)


@pytest.fixture
def refusal(cli, dataset, tmp_path):
    def attempt(*flags, kind="llama", data=dataset, **changes):
        tiny_config(kind, **changes).save_pretrained(tmp_path / "model")
        result = cli("train", data, "--model", tmp_path / "model", "--device", "cpu", "-q", *flags)
        assert result.exit_code in (1, 2)
        assert result.stdout == ""
        return result.stderr

    return attempt


@pytest.mark.parametrize(
    ("kind", "changes", "words"),
    [
        ("mamba", {}, "MambaForCausalLM cannot run exactly"),
        ("bloom", {}, "bypass transformers' AttentionInterface"),
        ("roberta", {"is_decoder": True, "pad_token_id": 1}, "counted from the pad id"),
        ("llama", {"attention_dropout": 0.1}, "attention dropout"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "quantized with awq"),
        ("llama", {"vocab_size": 60}, "vocabulary of 60"),
        ("llama", {"num_key_value_heads": 3}, "num_key_value_heads 3"),
        ("gpt2", {"attn_pdrop": 0, "n_positions": 32}, "32 tokens at most"),
        ("t5", {}, "give a causal language model"),
        (
            "llama",
            {"max_position_embeddings": 32, "rope_scaling": {"type": "dynamic", "factor": 2.0}},
            "dynamic RoPE",
        ),
    ],
)
def test_a_model_that_cannot_be_trained_exactly(refusal, kind, changes, words):
    assert words in refusal(kind=kind, **changes)


@pytest.mark.parametrize(
    "argument",
    [
        {"attention_mask": torch.zeros(1, 1, 3, 3)},
        {"position_bias": torch.zeros(1, 2, 3, 3)},
        {"dropout": 0.5},
    ],
    ids=lambda argument: next(iter(argument)),
)
def test_an_argument_that_only_the_running_model_shows(argument):
    q, module = torch.zeros(1, 2, 3, 4), torch.nn.Module()
    setattr(module, WINDOW, None)
    with pytest.raises(ThdpackError, match=next(iter(argument))):
        packed_attention(module, q, q, q, local_batch=object(), **argument)


def test_a_layer_that_attends_on_its_own(refusal, monkeypatch):
    monkeypatch.setattr(
        "transformers.models.llama.modeling_llama.LlamaAttention.forward",
        lambda self, hidden_states, **_: (hidden_states, None),
    )
    assert "bypass transformers' AttentionInterface" in refusal()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--steps", 0], "--steps is 0"),
        (["--lr", "nan"], "--lr is nan"),
        (["--lr", "inf"], "--lr is inf"),
        (["--min-lr-ratio", 1.5], "from 0 to 1"),
        (["--seed", 2**63], "below 2**63"),
        (["--global-batch", -1], "--global-batch is -1"),
        (["--steps", 1, "--epochs", 1], "give only one"),
        (["--resume"], "--resume needs --out"),
        (["--nproc", 3, "--cp-size", 2], "does not divide the 3 rank(s)"),
        (["--backend-option", "mode"], "KEY=VALUE"),
        (["--backend-option", "mode=folded"], "not an option of the torch backend"),
        (["--router-loss-coef", 0.1], "has no router"),
        (["--eval-every", 2], "--eval"),
        (["--out", "s3://bucket/run"], "local path"),
        (["--out", __file__], "not a folder"),
        (["--metrics", f"{__file__}/metrics"], "--metrics cannot be written"),
        (["--model", "./absent"], "does not exist"),
        (["--lr", 1e18, "--steps", 4, "--weight-decay", 1], "Lower --lr"),
    ],
)
def test_a_wrong_flag(refusal, flags, words):
    assert words in refusal(*flags)


def test_weights_that_are_missing_or_truncated(cli, dataset, tmp_path):
    save_model(tmp_path, "llama")
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 3}))
    assert "lacks 9 of the weights" in cli("train", dataset, "--model", tmp_path).stderr
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    assert "cannot be read" in cli("train", dataset, "--model", tmp_path).stderr


def test_out_never_overwrites_a_model(refusal, tmp_path):
    for flags in ([], ["--resume"]):
        assert "holds a model" in refusal("--out", tmp_path / "model", *flags)


@pytest.mark.parametrize("name", ["model.safetensors", "chat_template.jinja"])
def test_out_never_overwrites_a_part_of_a_model(refusal, tmp_path, name):
    (tmp_path / name).write_text("mine")
    assert name in refusal("--out", tmp_path)
    assert (tmp_path / name).read_text() == "mine"


def test_cp_2_data_at_cp_4_is_refused_before_torch_or_the_model_is_loaded(make_dataset):
    dataset = make_dataset(random_documents([9]), pack_size=16, backend="te", cp_size=2)
    command = ["-X", "importtime", "-m", "thdpack", "train", dataset, "--cp-size", "4"]
    done = subprocess.run(
        [sys.executable, *command, "--model", "./absent"], capture_output=True, text=True
    )
    assert done.returncode == 1
    assert f"thdpack build {dataset} --pack-size 16 --backend te --cp-size 4" in done.stderr
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "numpy" in imported
    assert not imported & {"torch", "transformers", "transformer_engine"}


def test_padding_that_magi_does_not_need_gets_a_warning_with_its_cost(make_dataset, refusal):
    aligned = make_dataset(random_documents([5, 5]), pack_size=32, backend="te", cp_size=4)
    said = refusal("--backend", "magi", "--cp-size", 1, data=aligned)
    assert "takes 18.8% of the packs" in said  # 6 of 32
    assert f"thdpack build {aligned} --pack-size 32 --backend magi" in said
    assert needless_padding(Dataset(aligned), "te", 4) is None
    tight = make_dataset(random_documents([5, 5]), pack_size=32, backend="magi")
    assert needless_padding(Dataset(tight), "magi", 4) is None
