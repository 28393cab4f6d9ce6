"""The public API and the flags. What is pinned here may grow, and must never shrink."""

import dataclasses
import importlib.util
import inspect
import subprocess
import sys

import click
import datasets
import pytest
from small_tokenizers import gpt2_like

import thdpack
from thdpack.cli import main
from thdpack.packing.layout import BACKENDS
from thdpack.pipelines.options import DatasetOptions, RunOptions, SourceOptions, recorded

OPTIONS = """tokenizer overlong seed format text_field messages_field prompt_field completion_field
chat_template targets on_error tokens validation config split revision streaming pad_id shard_tokens
partition_documents workers executor ray_address scratch quiet share_prefixes keep_fields
min_length max_length deduplicate"""
CHOICES = {
    "overlong": "split truncate drop error",
    "format": "text tokens chat pairs alpaca",
    "targets": "assistant last all each",
    "on_error": "fail skip",
    "executor": "local ray",
}
PARAMETERS = {
    "build": "sources out pack_size backend cp_size=1 align=1 max_documents=None overwrite=False "
    "options",
    "plan": "sources=None lengths=None pack_sizes backends=('te','magi') cp_sizes=(1,) align=1 "
    "max_documents=None dp_size=8 global_batch=32 options",
    "open": "path",
    "load": "path global_batch dp_rank=0 dp_size=1 seed=0 epochs=None shuffle=True "
    "balance_window=1 prefetch=2 pin_memory=False cache_dir=None "
    "cache_bytes=8589934592",
    "bind": "model context_parallel",
    "log_probs": "model local hidden=None chunk_tokens=2048",
    "te_rows": "cu_seqlens_padded cp_size cp_rank",
}
MEMBERS = {
    "Dataset": "index require require_flat serves validation __len__ __getitem__",
    "Pack": "input_ids loss_mask cu_seqlens cu_seqlens_padded origins max_seqlen "
    "labels position_ids real_mask documents",
    "LayoutCost": "layout totals ledger lower_bound slowest_rank_factor unshared shareable",
    "Loader": "state_dict load_state_dict close __iter__ __enter__",
    "Step": "number epoch batches rows real_tokens target_tokens stage packs",
    "Batch": "input_ids labels position_ids real_mask cu_seqlens cu_seqlens_padded "
    "max_seqlen pack to dataset sources weights segment_ends segment_parent document_counts "
    "groups members document_fields token_fields targets",
    "ContextParallel": "split check start",
    "LocalBatch": "input_ids position_ids labels real_mask real_indices target_indices positions "
    "batch group attend model_inputs weights",
    "LogProbs": "documents targets",
    "ThdpackError": "",
}
FLAGS = {
    "build": "out pack-size backend cp-size align max-documents tokenizer overlong seed format "
    "text-field messages-field prompt-field completion-field chat-template targets "
    "on-error tokens validation config split revision streaming workers executor "
    "ray-address scratch partition-documents quiet pad-id shard-tokens overwrite "
    "share-prefixes keep-fields min-length max-length deduplicate",
    "plan": "lengths pack-size backend cp-size dp-size global-batch json align max-documents "
    "tokenizer overlong seed format text-field messages-field prompt-field "
    "completion-field chat-template targets on-error tokens validation config split "
    "revision streaming workers executor ray-address scratch partition-documents "
    "quiet share-prefixes min-length max-length deduplicate",
    "inspect": "json html global-batch steps",
    "show": "ids brief ranks cp-size step json lines config seed global-batch balance-window",
    "verify": "",
    "train": "model backend backend-option cp-size nproc device dtype activation-checkpointing "
    "loss-chunk steps epochs global-batch seed balance-window cache-dir cache-bytes "
    "lr schedule warmup-steps min-lr-ratio weight-decay clip-norm router-loss-coef "
    "out resume save-every keep-checkpoints eval eval-every eval-steps metrics "
    "tensorboard quiet model-config eval-first average-by decay-steps",
    "doctor": "model self-test backend cp-size backend-option timeout trees",
}


def command(name):
    return main.get_command(click.Context(main), name)


def test_the_names():
    assert sorted(thdpack.__all__) == sorted([*PARAMETERS, *MEMBERS])
    assert set(thdpack.__all__) <= set(dir(thdpack))


@pytest.mark.parametrize("name", PARAMETERS)
def test_the_parameters(name):
    found = [
        p.name if p.default is p.empty else f"{p.name}={p.default!r}".replace(" ", "")
        for p in inspect.signature(getattr(thdpack, name)).parameters.values()
    ]
    assert found == PARAMETERS[name].split()


@pytest.mark.parametrize("name", MEMBERS)
def test_the_members(name):
    kind = getattr(thdpack, name)
    assert set(MEMBERS[name].split()) <= {*dir(kind), *getattr(kind, "__annotations__", ())}


@pytest.mark.parametrize("name", FLAGS)
def test_the_flags(name, cli):
    flags = {flag for parameter in command(name).params for flag in parameter.opts}
    assert {f"--{flag}" for flag in FLAGS[name].split()} <= flags
    assert f"thdpack {name}" in cli(name, "--help").stdout.partition("Example")[2]


def test_the_keywords_and_their_choices():
    kinds = (SourceOptions, DatasetOptions, RunOptions)
    assert set(OPTIONS.split()) <= {f.name for kind in kinds for f in dataclasses.fields(kind)}
    flags = {parameter.name: parameter for parameter in command("build").params}
    for name, choices in CHOICES.items():
        assert set(choices.split()) <= set(flags[name].type.choices)


def test_a_misspelt_keyword_is_refused(tmp_path):
    with pytest.raises(TypeError, match="unknown option text_feild"):
        thdpack.build("a.jsonl", out=tmp_path, pack_size=8, backend="te", text_feild="body")


@pytest.mark.parametrize("kind", [SourceOptions, DatasetOptions])
def test_a_new_option_is_recorded_only_where_it_is_used(kind):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Later(kind):
        new: int = 7

    assert recorded(Later()) == recorded(kind())
    assert recorded(Later(new=0)) == recorded(kind()) | {"new": 0}


@pytest.mark.parametrize("kind", ["list", "dataset", "iterable dataset", "two datasets"])
def test_rows_from_python(tmp_path, kind):
    rows = [{"text": "ab"}, {"text": "c"}]
    whole = datasets.Dataset.from_list(rows)
    sources = {
        "list": rows,
        "dataset": whole,
        "iterable dataset": whole.to_iterable_dataset(),
        "two datasets": [whole.select([0]), whole.select([1])],
    }[kind]
    (pack,) = thdpack.build(sources, out=tmp_path, tokenizer="bytes", pack_size=5, backend="magi")
    assert pack.input_ids.tolist() in ([97, 98, 256, 99, 256], [99, 256, 97, 98, 256])


def test_light_commands_import_nothing_heavy(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "hello"}')
    (tmp_path / "tokenizer").symlink_to(gpt2_like())
    script = """
import sys
from thdpack.cli import main
build = "build a.jsonl --tokenizer tokenizer --pack-size 8 --backend te --out o"
for line in ("--help", "--version", "train --help", build, "inspect o", "verify o", "show o 0"):
    main(line.split(), standalone_mode=False)
print({"torch", "transformers", "datasets"} & set(sys.modules))
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert output.splitlines()[-1] == "set()" and f"version {thdpack.__version__}" in output


def test_without_torch_its_users_give_the_install_command():
    script = """
import importlib, pydoc, sys
sys.modules["torch"] = None
import thdpack
assert "Tokenize and pack" in pydoc.render_doc(thdpack)
adapter = "thdpack.train.adapters.pytorch"
for use in (lambda: thdpack.load, lambda: importlib.import_module(adapter)):
    try:
        use()
    except thdpack.ThdpackError as error:
        print(error)
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.count("pip install 'thdpack[train]'") == 2


def test_a_module_for_each_backend():
    assert all(importlib.util.find_spec(f"thdpack.train.backends.{name}") for name in BACKENDS)
    for name in ("build", "plan", "train", "doctor"):
        (flag,) = (flag for flag in command(name).params if "--backend" in flag.opts)
        assert tuple(flag.type.choices) == BACKENDS


def test_shell_completion(cli, monkeypatch):
    monkeypatch.setenv("_THDPACK_COMPLETE", "bash_complete")
    monkeypatch.setenv("COMP_WORDS", "thdpack build --backend m")
    monkeypatch.setenv("COMP_CWORD", "3")
    assert cli().stdout.strip() == "plain,magi"
