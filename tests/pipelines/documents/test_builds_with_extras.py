"""Weights, pairs, kept fields and `--targets each`, from files to the documents of packs."""

import json
import signal
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import built
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from encoding_helpers import template, turns

from thdpack import ThdpackError
from thdpack.packing.dataset import Dataset

PAIRS = [
    {
        "prompt": f"Is {n} wet? ",
        "chosen": "Yes.",
        "rejected": "No.",
        "ref_chosen_logps": -n - 0.5,
        "ref_rejected_logps": -n - 0.25,
        "chosen_q": [n, 1, 2, 3, 4.5],
        "rejected_q": [-n, 1, 2, 3.5],
        "reward": 1,
    }
    for n in range(30)
]
WRITERS = {
    "jsonl": lambda rows, path: built.write_rows(path, rows),
    "json": lambda rows, path: path.write_text(json.dumps(rows, indent=1)),
    "parquet": lambda rows, path: pq.write_table(pa.Table.from_pylist(rows), path),
    "csv": lambda rows, path: pd.DataFrame(rows).to_csv(path, index=False),
}


def saved(rows, folder, form):
    if form == "python":
        return rows
    WRITERS[form](rows, folder / f"rows.{form}")
    return folder / f"rows.{form}"


def packs_of(dataset):
    return [dataset[number].documents() for number in range(len(dataset))]


def trained(document):
    return bytes(id_ for id_ in document.input_ids[document.loss_mask].tolist() if id_ < 256)


@pytest.mark.parametrize("form", [*WRITERS, "python"])
def test_pairs_and_their_fields_reach_one_pack(form, tmp_path):
    options = {"keep_fields": "ref_logps,q", "share_prefixes": form == "jsonl"}
    dataset = built.build(saved(PAIRS, tmp_path, form), tmp_path / "out", **options)
    rows = []
    for documents in packs_of(dataset):
        for group in {document.group for document in documents}:
            sides = {trained(each): each for each in documents if each.group == group}
            rows.append(int(sides[b"Yes."].origin["row"]))
            for name, reply in (("chosen", b"Yes."), ("rejected", b"No.")):
                row, side = PAIRS[rows[-1]], sides[reply]
                assert side.input_ids.tolist() == built.ids_of(row["prompt"] + row[name])
                assert side.fields["ref_logps"] == row[f"ref_{name}_logps"]
                assert side.fields["q"][side.loss_mask].tolist() == row[f"{name}_q"]
    assert sorted(rows) == list(range(len(PAIRS)))


@pytest.mark.parametrize("form", ["parquet", "csv"])
def test_a_table_keeps_a_field_beside_named_ones(form, tmp_path, cli):
    named = {"prompt_field": "prompt", "completion_field": "chosen"}
    source, out = saved(PAIRS, tmp_path, form), tmp_path / "out"
    dataset = built.build(source, out, keep_fields="ref_chosen_logps", **named)
    found = [each.fields["ref_chosen_logps"] for own in packs_of(dataset) for each in own]
    assert sorted(found, reverse=True) == [row["ref_chosen_logps"] for row in PAIRS]
    ignored = json.loads(cli("inspect", out, "--json").output)["ignored"]
    messages = {field["name"]: field["message"] for field in ignored}
    assert "ref_chosen_logps" not in messages and "--keep-fields" in messages["reward"]


@pytest.mark.parametrize("form", ["parquet", "csv"])
def test_pairs_of_ids_need_no_tokenizer(form, tmp_path):
    row = {"prompt_ids": [1, 2], "chosen_ids": [3], "rejected_ids": [4, 5]}
    source = saved([row | {"chosen_q": [0.5], "rejected_q": [1, 2]}], tmp_path, form)
    (pack,) = packs_of(built.build(source, tmp_path / "out", tokenizer=None, keep_fields="q"))
    found = [(d.input_ids.tolist(), d.fields["q"][d.loss_mask].tolist(), d.group) for d in pack]
    assert found == [([1, 2, 3], [0.5], 0), ([1, 2, 4, 5], [1, 2], 0)]


@pytest.mark.parametrize("form", ["jsonl", "csv"])
def test_a_text_has_the_weight_in_a_named_field(form, tmp_path):
    weights = {"ab": 0.5, "cd": None, "ef": 0, "gh": -1, "i" * 9: 2}
    source = saved([{"text": text, "w": w} for text, w in weights.items()], tmp_path, form)
    built.build(source, tmp_path / "split", loss_field="w", on_error="skip", pack_size=4)
    assert built.ledger(tmp_path / "split")["dropped"].keys() == {"no_targets", "bad_message"}
    (pack,) = packs_of(built.build(tmp_path / "split", tmp_path / "joined"))
    found = {int(each.origin["row"]): each.weights.tolist() for each in pack}
    assert found == {0: [0, 0.5, 0.5], 1: [0, 1, 1], 4: [0] + [2] * 9}


def test_a_weight_may_be_a_decimal_column(tmp_path):
    rows = [{"prompt": "a", "completion": "b", "loss_weight": Decimal("0.25")}]
    (pack,) = built.build(saved(rows, tmp_path, "parquet"), tmp_path / "out")
    assert pack.weights.tolist() == [0, 0.25, 0.25]


def test_fields_to_keep_are_names(tmp_path):
    with pytest.raises(ThdpackError, match="keep_fields is True"):
        built.build(PAIRS, tmp_path, keep_fields=True)


def test_a_named_weight_beside_a_pair_is_warned_of(tmp_path, cli):
    built.build(PAIRS[:1], tmp_path, loss_field="reward")
    ignored = json.loads(cli("inspect", tmp_path, "--json").output)["ignored"]
    assert [field["name"] for field in ignored if field["warning"]].count("reward") == 1


@pytest.mark.parametrize(("key", "named"), [("approved", "aproved"), ("isGood", "is_good")])
def test_a_field_that_is_spelled_nearly_as_loss_field_is_warned_of(tmp_path, cli, key, named):
    messages = turns("q", "a")
    messages[1] |= {key: False, "author": "me"}
    built.build([{"messages": messages}], tmp_path, loss_field=named)
    ignored = json.loads(cli("inspect", tmp_path, "--json").output)["ignored"]
    warned = {field["name"]: field["message"] for field in ignored if field["warning"]}
    assert list(warned) == [f"messages[].{key}"]
    assert "meant by --loss-field" in warned[f"messages[].{key}"]


def test_a_switch_that_is_given_as_a_word_has_its_meaning(tmp_path):
    rows = [{"text": "the same"}] * 2
    for word, documents in (("false", 2), ("yes", 1)):
        built.build(rows, tmp_path / word, deduplicate=word)
        assert Dataset(tmp_path / word).manifest.totals.documents == documents
    with pytest.raises(ThdpackError, match="--deduplicate is 'exact'; give True or False"):
        built.build(rows, tmp_path / "other", deduplicate="exact")
    with pytest.raises(ThdpackError, match="--overwrite"):
        built.build(rows[:1], tmp_path / "false", overwrite="no")


def weighted_chats(weights):
    chats = [turns(f"q{n}", "a", "r", "b") for n in range(len(weights))]
    for messages, weight in zip(chats, weights, strict=True):
        messages[1]["weight"] = weight
    return [{"messages": messages} for messages in chats]


def test_weights_reach_the_packs_and_only_fractions_need_format_2(tmp_path):
    dataset = built.build(weighted_chats([0, 1, 0.5]), tmp_path / "weights")
    documents = sorted(packs_of(dataset)[0], key=lambda each: each.origin["row"])
    weights = [each.weights[each.loss_mask].tolist() for each in documents]
    assert weights == [[1, 1], [1, 1, 1, 1], [0.5, 0.5, 1, 1]]
    built.build(weighted_chats([0.0, 1.0]), tmp_path / "floats")
    built.build(weighted_chats([False, None]), tmp_path / "flags")
    assert built.shard_bytes(tmp_path / "floats") == built.shard_bytes(tmp_path / "flags")
    assert built.manifest(tmp_path / "floats")["format_version"] == 1


@pytest.fixture
def recipe(tmp_path):
    """Weighted conversations under `--targets each`, and pairs with a kept field."""
    (tmp_path / "qwen3.jinja").write_text(template("qwen3"))
    built.write_rows(tmp_path / "chats.jsonl", weighted_chats([0.5, 1] * 8))
    built.write_rows(tmp_path / "pairs.jsonl", PAIRS[:8])
    sources = [
        {"path": "chats.jsonl", "targets": "each", "chat_template": "qwen3.jinja"},
        {"path": "pairs.jsonl", "keep_fields": "ref_logps"},
    ]
    (tmp_path / "recipe.yaml").write_text(json.dumps({"sources": sources}))
    return tmp_path / "recipe.yaml"


KILLED_AT_ITS_SECOND_MARKER = """
import os, signal, sys, built
markers = []
def hook(event, arguments):
    if event == "os.rename" and "/tokenize/" in arguments[1] and arguments[1].endswith(".done"):
        markers.append(arguments[1])
        if len(markers) == 2:
            os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(hook)
built.build(sys.argv[1], sys.argv[2], pack_size=256)
"""


def test_a_killed_build_resumes_to_the_same_bytes(recipe, tmp_path):
    whole = built.build(recipe, tmp_path / "whole", pack_size=256)
    assert sum(map(len, packs_of(whole))) == 2 * 16 + 2 * 8
    script = [sys.executable, "-c", KILLED_AT_ITS_SECOND_MARKER, recipe, tmp_path / "out"]
    killed = subprocess.run(script, cwd=Path(built.__file__).parent, timeout=600)
    assert killed.returncode == -signal.SIGKILL and any(tmp_path.glob("out/*/tokenize/*.done"))
    built.build(recipe, tmp_path / "out", pack_size=256)
    assert built.shard_bytes(tmp_path / "out") == built.shard_bytes(tmp_path / "whole")


def test_ray_gives_the_local_bytes(recipe, tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    options = dict(pack_size=256, validation=0.3, share_prefixes=True, deduplicate=True)
    assert built.build(recipe, tmp_path / "local", **options).manifest.extras.trees
    flags = ["--tokenizer", "bytes", "--pack-size", 256, "--backend", "magi"]
    flags += ["--validation", 0.3, "--share-prefixes", "--deduplicate"]
    flags += ["--workers", 1, "--executor", "ray", "--out", tmp_path / "ray"]
    command = [sys.executable, "-m", "thdpack", "build", recipe, *flags]
    subprocess.run(list(map(str, command)), check=True, timeout=600)
    for split in ("", "validation"):
        shards = built.shard_bytes(tmp_path / "ray" / split)
        assert shards and shards == built.shard_bytes(tmp_path / "local" / split)


def test_a_name_may_be_a_number_in_one_source_and_a_list_in_another(tmp_path):
    sources = [{"rows": [{"text": "ab", "r": r}], "keep_fields": "r"} for r in (7, [1, 2, 3])]
    (pack,) = built.build({"sources": sources}, tmp_path)
    fields = {int(own.origin["source"]): own.fields["r"] for own in pack.documents()}
    assert (fields[0], fields[1].tolist()) == (7, [1, 2, 3])
