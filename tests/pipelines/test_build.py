import gzip
import json
import os

import built
import numpy as np
import pytest
from built import EOS, build, count, ids_of, texts, write_rows, write_texts

from thdpack import ThdpackError
from thdpack.packing.dataset import Dataset
from thdpack.pipelines.stages import read


@pytest.fixture
def small_tasks(monkeypatch):
    monkeypatch.setattr(read, "MIN_TASK_BYTES", 4096)


@pytest.mark.parametrize(("backend", "cp_size", "alignment"), [("te", 4, 8), ("magi", 4, 1)])
def test_every_document_arrives_whole(tmp_path, cli, backend, cp_size, alignment):
    source, out = texts(400), tmp_path / "out"
    result = cli(
        *("build", write_texts(tmp_path / "a.jsonl", source), "--tokenizer", "bytes"),
        *("--pack-size", 128, "--backend", backend, "--cp-size", cp_size, "--out", out),
    )
    assert result.exit_code == 0, result.output
    assert "400 read, 400 kept" in result.stdout and "Tokenizing: 100%" in result.stderr
    assert built.documents(out) == {(0, n, 0): ids_of(text) for n, text in enumerate(source)}
    assert all(mask == [False] + [True] * (len(mask) - 1) for *_, mask in built.slots(out))
    for pack in built.packs(out):
        lengths, slots = np.diff(pack["cu_seqlens"]), np.diff(pack["cu_seqlens_padded"])
        assert slots[:-1].tolist() == (-(-lengths[:-1] // alignment) * alignment).tolist()
        assert sum(pack["loss_mask"]) == sum(lengths - 1)
    assert sorted(os.listdir(out))[0] == "README.md"  # no work folder is left
    assert cli("verify", out).exit_code == 0


@pytest.mark.parametrize("size", [8191, 8192, 8193])
@pytest.mark.parametrize("policy", ["split", "truncate", "drop"])
def test_lengths_around_the_pack_size(tmp_path, size, policy):
    rows = [{"input_ids": list(range(length))} for length in (size - 1, size, size + 1)]
    build(rows, tmp_path / "out", tokenizer=None, pack_size=size, overlong=policy)
    last = {"split": [1, size], "truncate": [size], "drop": []}[policy]
    assert sorted(len(ids) for *_, ids, _ in built.slots(tmp_path / "out")) == sorted(
        [size - 1, size, *last]
    )
    ledger = built.ledger(tmp_path / "out")
    assert ledger["read"] == count(3, 3 * size)
    assert ledger["truncated"] == (count(1, 1) if policy == "truncate" else count(0, 0))
    assert ledger["dropped"] == ({"overlong": count(1, size + 1)} if policy == "drop" else {})
    assert ledger["kept"]["tokens"] == 2 * size - 1 + sum(last)


def test_overlong_error_names_the_line(tmp_path):
    source = write_texts(tmp_path / "a.jsonl", ["short", "x" * 200])
    with pytest.raises(ThdpackError, match=r"a.jsonl, line 2: .*201 tokens.*--overlong"):
        build(source, tmp_path / "out", overlong="error", on_error="skip")
    assert not (tmp_path / "out").exists()


def test_a_split_document_has_one_eos(tmp_path):
    build([{"text": "x" * 383}], tmp_path / "out")
    assert [ids.count(EOS) for *_, ids, _ in sorted(built.slots(tmp_path / "out"))] == [0, 0, 1]


def test_padding_is_never_found_by_value(tmp_path):
    rows = [{"input_ids": [5, 2, 6, 2, 2]}, {"input_ids": [7, 8]}, {"input_ids": [9]}]
    build(rows, tmp_path / "out", tokenizer=None, pad_id=2, pack_size=16)
    found = [(ids, sum(mask)) for *_, ids, mask in sorted(built.slots(tmp_path / "out"))]
    assert found == [([5, 2, 6, 2, 2], 4), ([7, 8], 1), ([9], 0)]
    assert built.packs(tmp_path / "out")[0]["input_ids"][8:] == [2] * 8


@pytest.mark.parametrize(("highest", "kind"), [(255, "uint8"), (65535, "uint16"), (65536, "int32")])
def test_the_narrowest_type(tmp_path, highest, kind):
    build([{"input_ids": [1, highest]}], tmp_path / "out", tokenizer=None)
    assert built.manifest(tmp_path / "out")["token_type"] == kind
    assert built.documents(tmp_path / "out") == {(0, 0, 0): [1, highest]}


def test_documents_without_targets_are_dropped_and_counted(tmp_path):
    rows = [
        {"input_ids": [1] * 22, "loss_mask": [0] * 20 + [1] * 2},  # truncation leaves none
        {"input_ids": [2, 2, 2], "labels": [2, -100, -100]},  # nothing predicts a first token
        {"input_ids": []},
        {"input_ids": [3] * 20, "loss_mask": [0] * 15 + [1] * 5},
    ]
    build(rows, tmp_path / "out", tokenizer=None, pack_size=16, overlong="truncate")
    assert built.slots(tmp_path / "out") == [(0, 3, 0, 0, [3] * 16, [False] * 15 + [True])]
    ledger = built.ledger(tmp_path / "out")
    assert ledger["dropped"] == {"empty": count(1, 0), "no_targets": count(2, 25)}
    assert (ledger["read"], ledger["truncated"]) == (count(4, 45), count(1, 4))


def test_conversations_are_dropped_not_split(tmp_path):
    rows = [{"prompt": "p" * size, "completion": "c"} for size in (5, 500)]
    build(rows, tmp_path / "out")
    assert list(built.documents(tmp_path / "out")) == [(0, 0, 0)]
    assert built.ledger(tmp_path / "out")["dropped"]["overlong"]["documents"] == 1


def test_the_bytes_depend_on_documents_and_seed_alone(tmp_path, monkeypatch):
    source = texts(600)
    plain = write_texts(tmp_path / "a.jsonl", source)
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(plain.read_bytes()))
    for number in range(100):
        write_texts(tmp_path / "many" / f"{number:03}.jsonl", source[6 * number : 6 * number + 6])
    options = dict(shard_tokens=8192)
    expected = build(plain, tmp_path / "expected", **options)
    assert len(expected.manifest.shards) > 3
    monkeypatch.setattr(read, "MIN_TASK_BYTES", 4096)
    arguments = sorted((tmp_path / "many").iterdir())
    cases = [(plain, 3), (tmp_path / "a.jsonl.gz", 2), (tmp_path / "many", 1), (arguments, 1)]
    for number, (sources, workers) in enumerate([*cases, (iter(source), 1)]):
        dataset = build(sources, tmp_path / str(number), workers=workers, **options)
        assert built.shard_bytes(tmp_path / str(number)) == built.shard_bytes(tmp_path / "expected")
        assert dataset.manifest.fingerprint == expected.manifest.fingerprint
    build(plain, tmp_path / "other", seed=1, **options)
    assert built.slots(tmp_path / "other") != built.slots(tmp_path / "expected")
    assert built.documents(tmp_path / "other") == built.documents(tmp_path / "expected")


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
def test_bad_rows_are_named_by_line_in_any_task(tmp_path, small_tasks, name):
    lines = [json.dumps({"text": text}) for text in texts(500)]
    lines[10], lines[299], lines[449] = "", '{"text": "ok\\ud800"}', '{"text": 7}'
    data = "\n".join(lines).encode()
    (source := tmp_path / name).write_bytes(gzip.compress(data) if "gz" in name else data)
    with pytest.raises(ThdpackError, match=rf"{name}, line 300: "):
        build(source, tmp_path / "out")
    build(source, tmp_path / "skipped", on_error="skip", workers=2)
    rejects = list(map(json.loads, (tmp_path / "skipped/rejects.jsonl").read_text().splitlines()))
    assert [(row["file"], row["line"]) for row in rejects] == [(str(source), n) for n in (300, 450)]
    ledger = built.ledger(tmp_path / "skipped")
    assert ledger["dropped"] == {row["reason"]: count(1, 0) for row in rejects}
    assert (ledger["read"]["documents"], ledger["kept"]["documents"]) == (499, 497)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(overlong="drop"), r"\(1 overlong\). Raise --pack-size"),
        (dict(tokens=5), r"\(1 not_sampled\). Raise --tokens"),
        (dict(validation=0.9999), r"\(1 held_out\). Lower --validation"),
    ],
)
def test_a_build_that_keeps_nothing_fails(tmp_path, options, message):
    with pytest.raises(ThdpackError, match=f"No document was kept of the 1 read {message}"):
        build([{"text": "x" * 500}], tmp_path / "out", **options)
    assert not (tmp_path / "out/manifest.json").exists()


def test_a_folder_of_several_kinds_becomes_several_sources(tmp_path):
    write_texts(tmp_path / "in/a.jsonl", ["plain"])
    write_rows(tmp_path / "in/b.jsonl", [{"prompt": "p", "completion": "c"}])
    dataset = build(tmp_path / "in", tmp_path / "in/out")
    assert [source.kind for source in dataset.manifest.sources] == ["text", "pairs"]
    assert build(tmp_path / "in", tmp_path / "in/out").manifest == dataset.manifest


def test_a_test_split_beside_the_training_files_gets_a_warning(tmp_path, capsys):
    for number, name in enumerate(("train-0.jsonl", "latest.jsonl", "data/test-0.jsonl")):
        write_texts(tmp_path / "test-data" / name, ["text"])
        build(tmp_path / "test-data", tmp_path / str(number))
        assert ("test-0.jsonl, which is packed" in capsys.readouterr().err) == (number == 2)


def test_the_document_limit(tmp_path):
    build(iter(["ab"] * 40), tmp_path / "out", max_documents=7)
    assert sorted(len(pack["row"]) for pack in built.packs(tmp_path / "out"))[-1] <= 7
    assert len(built.packs(tmp_path / "out")) == 6


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--pack-size", 130, "--cp-size", 2], "Use --pack-size 128 or 132"),
        (["--cp-size", 0], "--cp-size is 0"),
        (["--workers", 0], "--workers is 0"),
        (["--seed", -1], "--seed is -1"),
        (["--pad-id", 9999], "--pad-id is 9999"),
        (["--validation", 1], "--validation is 1.0"),
        (["--tokens", "many"], "no number of tokens"),
        (["--text-field", "body"], "Fields found: 'text'"),
        (["--chat-template", "absent.jinja"], "absent.jinja cannot be read"),
        (["--split", "test"], "are for Hub datasets"),
        (["--ray-address", "auto"], "needs --executor ray"),
    ],
)
def test_mistakes_get_a_message_and_leave_nothing(tmp_path, cli, flags, message):
    source = write_texts(tmp_path / "a.jsonl", ["one"])
    result = cli(
        *("build", source, "--tokenizer", "bytes", "--pack-size", 128, "--backend", "te"),
        *("--out", tmp_path / "out", *flags),
    )
    assert result.exit_code == 1 and message in result.stderr
    assert not (tmp_path / "out").exists()


def test_a_runs_folder_is_named_as_one(tmp_path):
    (tmp_path / "thdpack-run.json").write_text("{}")
    with pytest.raises(ThdpackError, match="is a training run's folder"):
        Dataset(tmp_path)
