"""Recipes given as dicts, whose sources may be rows from Python."""

import copy

import built
import pyarrow as pa
import pytest
import yaml
from built import build, ids_of, texts, write_texts

import thdpack
from thdpack import ThdpackError


def test_rows_of_any_kind_mix_as_their_files_do(tmp_path, monkeypatch):
    import datasets

    monkeypatch.chdir(tmp_path)
    parts = [texts(60, seed=n, tag="abcde"[n]) for n in range(5)]
    files = [write_texts(tmp_path / f"{n}.jsonl", part) for n, part in enumerate(parts)]
    amounts = [{"weight": 2}, {"weight": "50%"}, {"repeat": 1.5}, {"weight": 1}, {"weight": 1}]
    top = {"tokens": 2e4, "validation": 0.1}
    listed = [{"path": file.name} | own for file, own in zip(files, amounts, strict=True)]
    (tmp_path / "mix.yaml").write_text(yaml.dump(top | {"sources": listed}))
    build("mix.yaml", tmp_path / "file")

    table = datasets.Dataset.from_dict({"text": parts[3]})
    given = [
        {"path": "0.jsonl"},
        {"rows": parts[1], "name": "notes"},
        {"rows": ({"body": text} for text in parts[2]), "text_field": "body"},
        {"path": datasets.DatasetDict(train=table)},
        {"path": files[4]},
    ]
    sources = [entry | own for entry, own in zip(given, amounts, strict=True)]
    dataset = build(top | {"sources": sources}, tmp_path / "dict")
    for folder in (".", "validation"):
        expected = built.shard_bytes(tmp_path / "file" / folder)
        assert built.shard_bytes(tmp_path / "dict" / folder) == expected
    names = [source.name for source in dataset.manifest.sources]
    assert names == ["0.jsonl", "notes", "generator 3", "DatasetDict 4", str(files[4])]


def test_bare_sources_and_a_generator_that_is_listed_twice(tmp_path):
    packed = build(iter(["packed"]), tmp_path / "packed")
    rows = iter(["a", "long text"])
    bands = [{"rows": rows, "max_length": 4}, {"rows": rows, "min_length": 5, "repeat": 2}]
    build({"sources": (packed, iter(["bare"]), *bands)}, tmp_path / "out")
    assert built.documents(tmp_path / "out") == {
        (0, 0, 0): ids_of("packed"),
        (1, 0, 0): ids_of("bare"),
        (2, 0, 0): ids_of("a"),
        (3, 1, 0): ids_of("long text"),
        (3, 1, 1): ids_of("long text"),
    }


def test_rows_that_can_only_be_indexed(tmp_path):
    table = pa.table({"text": ["a"]})
    build({"sources": [table, {"path": table}]}, tmp_path)
    assert built.documents(tmp_path) == {(0, 0, 0): ids_of("a"), (1, 0, 0): ids_of("a")}


def test_plan_takes_one_and_leaves_it_unchanged():
    recipe = {"tokens": "1k", "sources": [{"rows": ["abcd"], "weight": 1}]}
    before = copy.deepcopy(recipe)
    (cost,) = thdpack.plan(recipe, tokenizer="bytes", pack_sizes=[50], backends=["magi"], workers=1)
    assert (cost.totals.real, cost.totals.packs, recipe) == (1000, 20, before)


@pytest.mark.parametrize(
    "recipe",
    [
        {"sources": []},
        {"source": ["a.jsonl"]},
        {"sources": [{"path": "a.jsonl", "wieght": 1}]},
        {"sources": [{"path": "a.jsonl", "weight": 0}]},
        {"sources": [{"path": "a.jsonl", "weight": 1}, "b.jsonl"]},
        {"sources": [{"path": "a.jsonl", "min_length": "4k"}]},
        {"sources": [{"path": "a.jsonl", "min_length": 9, "max_length": 8}]},
        {"sources": [{"path": "a.jsonl", "max_length": 0}]},
        {"sources": ["a.jsonl"], "tokens": "many"},
    ],
)
def test_a_fault_is_worded_as_for_a_file(tmp_path, recipe):
    (tmp_path / "mix.yaml").write_text(yaml.dump(recipe))
    faults = []
    for given in (recipe, tmp_path / "mix.yaml"):
        with pytest.raises(ThdpackError) as caught:
            build(given, tmp_path / "out")
        faults.append(str(caught.value).partition(": ")[2])
    assert faults[0] == faults[1] != ""


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ({"sources": ["a.jsonl", {"weight": 1}]}, r"sources\[1\]: Source 2 needs a `path`.*`rows`"),
        ({"sources": [{"path": ["a.jsonl", "b.jsonl"]}]}, "needs a `path`"),
        ({"sources": [["a.jsonl", "b.jsonl"]]}, "needs a `path`.*texts from Python as `rows`"),
        ({"sources": [{"path": "a.jsonl", "rows": ["a"]}]}, "a `path` and `rows`"),
        ({"sources": [{"rows": "a.jsonl"}]}, "Give it as `path`"),
        ({"sources": [{"rows": 5}]}, "type int is not a sequence of rows"),
        ({"sources": ["a.jsonl"], "seed": 1}, "Give it as a keyword"),
        (["a.jsonl", {"sources": [["a"]]}], "List the other sources in it"),
        ({"text": ["a"]}, "a recipe with the key `sources`"),
    ],
)
def test_faults_that_only_a_dict_can_have(tmp_path, recipe, message):
    with pytest.raises(ThdpackError, match=message):
        build(recipe, tmp_path / "out")
