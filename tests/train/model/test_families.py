"""Today's model families against plain transformers, and the table of them in docs/models.md."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from gloo_ranks import on_ranks
from plain_training import (
    assert_same_steps,
    open_model,
    options,
    random_documents,
    reference,
    run,
    run_each,
    save_model,
    tiny_config,
)
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint import FileSystemReader
from transformers import AutoConfig, AutoModelForCausalLM

from thdpack.packing.errors import ThdpackError
from thdpack.train.checkpoint.run_folder import RunFolder
from thdpack.train.doctor.model_report import verdict
from thdpack.train.model.probe import probe
from thdpack.train.model.support import empty_model

LENGTHS = [41, 1, 7, 23, 6, 5, 30]
# Only sizes change. Each family keeps its own pattern of layers, and has one period of it.
WINDOWED = {"sliding_window": 6, "head_dim": 8}
LATENT = dict(q_lora_rank=16, kv_lora_rank=16, qk_nope_head_dim=8, qk_rope_head_dim=4, v_head_dim=8)
ROUTED = dict(n_routed_experts=4, n_group=2, topk_group=1, num_experts_per_tok=2)
ROUTED |= dict(first_k_dense_replace=1, moe_intermediate_size=16)
FAMILIES = {
    "mistral": WINDOWED,
    "gemma2": {**WINDOWED, "query_pre_attn_scalar": 1, "attn_logit_softcapping": 3.0},
    "gemma3_text": {**WINDOWED, "num_hidden_layers": 6},
    "olmo3": {**WINDOWED, "num_hidden_layers": 4},
    "cohere2": {"sliding_window": 6, "num_hidden_layers": 4},
    "gpt_oss": {**WINDOWED, "num_local_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v3": {**LATENT, **ROUTED, "num_key_value_heads": 4},
    # Its window is in its mask, and is not passed to attention.
    "phimoe": {"sliding_window": 6, "num_local_experts": 4, "router_jitter_noise": 0.0},
}
MULTIMODAL = "gemma3"


def save_multimodal(folder):
    text = tiny_config(
        "gemma3_text", **WINDOWED, layer_types=["sliding_attention", "full_attention"]
    )
    vision = {"hidden_size": 8, "intermediate_size": 8, "image_size": 8, "patch_size": 4}
    vision |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model(
        MULTIMODAL, text_config=text.to_dict(), vision_config=vision, mm_tokens_per_image=4
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"image_seq_length": 4}')
    return str(folder)


@pytest.fixture(scope="module")
def documents():
    return random_documents(LENGTHS)


@pytest.fixture(scope="module")
def cases(make_dataset, tmp_path_factory, documents):
    dataset, folder = make_dataset(documents, pack_size=64), tmp_path_factory.mktemp
    models = {kind: save_model(folder(kind), kind, **sizes) for kind, sizes in FAMILIES.items()}
    models[MULTIMODAL] = save_multimodal(folder(MULTIMODAL))
    common = {"steps": 2, "global_batch": 1, "activation_checkpointing": True}
    return {kind: options(dataset, model, **common) for kind, model in models.items()}


@pytest.fixture(scope="module")
def at_cp_2(cases):
    return on_ranks(2, run_each, {kind: replace(c, cp_size=2) for kind, c in cases.items()})[0]


@pytest.mark.parametrize("kind", [*FAMILIES, MULTIMODAL])
def test_a_family_trains_as_in_plain_transformers(cases, at_cp_2, documents, kind):
    expected, _ = reference(cases[kind], documents)
    for records in (run(cases[kind]), at_cp_2[kind]):
        assert_same_steps([record | {"expert_tokens": None} for record in records], expected)


def test_a_multimodal_model_resumes_and_is_exported_whole(cases, documents, tmp_path):
    settings = replace(cases[MULTIMODAL], out=tmp_path, weight_decay=0.5)
    run(replace(settings, steps=1))
    expected, trained = reference(settings, documents)
    assert_same_steps(run(replace(settings, resume=True)), expected[1:])
    saved = FileSystemReader(RunFolder(tmp_path).checkpoint(2)).read_metadata().state_dict_metadata
    assert {name.partition(".")[0] for name in saved if "vision_tower" in name} == {"model"}

    source = Path(settings.model)
    before, after = (load_file(folder / "model.safetensors") for folder in (source, tmp_path))
    assert before.keys() == after.keys()
    for name, tensor in before.items():
        assert torch.equal(after[name], tensor) == ("language_model" not in name), name
    ids = torch.tensor(documents[:1])
    exported = open_model(tmp_path)
    torch.testing.assert_close(exported(ids).logits, trained(ids).logits, atol=1e-3, rtol=0)
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == MULTIMODAL
    assert (tmp_path / "preprocessor_config.json").exists()


def test_gpt_oss_trains_from_its_published_mxfp4_form(make_dataset, documents, tmp_path):
    plain, quantized = tmp_path / "plain", tmp_path / "quantized"
    save_model(plain, "gpt_oss", **FAMILIES["gpt_oss"], intermediate_size=32)
    shutil.copytree(plain, quantized)
    weights = load_file(plain / "model.safetensors")
    stored = dict(weights)
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])  # of a 4-bit code; its top bit is the sign
    for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = stored.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs))
        weights[name] = (torch.cat([values, -values])[codes] / 16).mT.contiguous()
        stored[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).byte().unsqueeze(2)
        stored[f"{name}_scales"] = torch.full((experts, outputs, 1), 127 - 4, dtype=torch.uint8)
    save_file(weights, plain / "model.safetensors")
    save_file(stored, quantized / "model.safetensors")
    config = json.loads((plain / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4"}
    (quantized / "config.json").write_text(json.dumps(config))

    settings = options(make_dataset(documents, pack_size=64), plain, steps=1, global_batch=1)
    (record,) = run(replace(settings, model=str(quantized), out=tmp_path / "out"))
    assert record["loss"] == pytest.approx(reference(settings, documents)[0][0]["loss"], rel=1e-4)
    assert load_file(tmp_path / "out/model.safetensors").keys() == weights.keys()
    assert "quantization_config" not in (tmp_path / "out/config.json").read_text()


def test_model_flops_count_windows_and_unequal_heads(make_dataset, tmp_path):
    dataset = make_dataset(random_documents([10, 3]), pack_size=16)

    def flops(kind, **changes):
        tiny_config(kind, **changes).save_pretrained(tmp_path)
        (record,) = run(options(dataset, tmp_path))
        return record["model_flops_per_second"] * record["step_seconds"]

    hidden_pairs = sum(key <= query - 4 for query in range(10) for key in range(10))
    saved = flops("mistral", sliding_window=None) - flops("mistral", sliding_window=4)
    assert saved == pytest.approx(6 * 2 * 4 * (8 + 8) * hidden_pairs)  # 2 layers of 4 heads

    latent = FAMILIES["deepseek_v3"]
    added = flops("deepseek_v3", **latent | {"v_head_dim": 9}) - flops("deepseek_v3", **latent)
    weights, pairs = 16 + 32, 55 + 6  # of a head's new column, in and out
    assert added == pytest.approx(6 * 2 * 4 * (weights * 13 + pairs))


def table_rows():
    page = (Path(__file__).parents[3] / "docs/models.md").read_text()
    table = page.partition("| Family |")[2].partition("\n\n")[0].replace("`", "")
    return [re.split(r"\s*\|\s*", line)[1:-1] for line in table.splitlines()[2:]]


@pytest.mark.parametrize("row", table_rows(), ids=lambda row: row[1])
def test_the_table_in_the_docs(row):
    """Each row, with transformers' default configuration, which has a published model's heads."""
    _family, kind, _attention, *cells = row
    config = AutoConfig.for_model(kind)
    text = config.get_text_config()
    text.num_hidden_layers = min(text.num_hidden_layers, 6)
    try:
        needs = probe(empty_model(config))
    except ThdpackError as error:
        assert "cannot run exactly" in str(error)
        assert cells == ["no"] * 3
    else:
        said = (verdict(needs, backend, 2) for backend in ("torch", "magi", "te"))
        assert cells == [
            each.partition(", since")[0].replace("--backend-option ", "") for each in said
        ]
