"""Every key of a row is used, or named as ignored in all that a build and `inspect` report."""

import gzip
import json
import random
from collections import Counter

import built
import pandas as pd
import pyarrow as pa
import pytest
from encoding_helpers import SMOLLM2_LIKE, turns
from sources.source_samples import as_arrow, as_csv, as_jsonl, as_parquet, save

from thdpack.pipelines.remark_totals import MOST_FIELDS, OTHER_FIELDS
from thdpack.pipelines.sources import limits
from thdpack.pipelines.stages import encode, read

TEXT, TOKENS = {"text": "Some words."}, {"input_ids": [5, 6, 7]}
PAIR, CHAT = {"prompt": "2 + 3?", "completion": "5"}, {"messages": turns("2 + 3?", "5")}
FLAGS = ("--tokenizer", "bytes", "--pack-size", 128, "--backend", "magi", "--workers", 1)


def build(source, out, **options):
    return built.build(source, out, **{"tokenizer": str(SMOLLM2_LIKE)} | options)


def stored(folder, kind="ignored"):
    """From the manifest: each remark's count, and the file and line in which it was first met."""
    files = (file for source in built.manifest(folder)["sources"] for file in source["files"])
    return {
        key: (remark["count"], file["name"].rpartition("/")[2], remark["first"])
        for file in files
        for key, remark in file.get(kind, {}).items()
    }


def counts(folder):
    return {key: count for key, (count, _, _) in stored(folder).items()}


@pytest.fixture
def small_tasks(monkeypatch):
    monkeypatch.setattr(read, "MIN_TASK_BYTES", 1 << 10)
    monkeypatch.setattr(limits, "BATCH_ROWS", 16)


def as_cells(row):
    return {key: json.dumps(v) if isinstance(v, list) else v for key, v in row.items()}


FILES = {
    "a.jsonl": as_jsonl,
    "a.jsonl.gz": lambda rows: gzip.compress(as_jsonl(rows).encode()),
    "a.json": json.dumps,
    "a.csv": lambda rows: as_csv([as_cells(row) for row in rows]),
    "a.parquet": lambda rows: as_parquet(pa.Table.from_pylist(rows)),
    "a.arrow": lambda rows: as_arrow(pa.Table.from_pylist(rows)),
}


@pytest.mark.parametrize("row", [TEXT, TOKENS, PAIR, CHAT], ids=lambda row: next(iter(row)))
def test_every_kind_of_row_and_source_names_its_other_keys(tmp_path, row):
    rows = [{"task_id": number, **row, "reward": 0.5} for number in range(3)]
    sources = [save(tmp_path / name, write(rows)) for name, write in FILES.items()]
    sources += [rows, iter(rows), pa.Table.from_pylist(rows), pd.DataFrame(rows)]
    build([row] * 3, tmp_path / "plain")
    assert stored(tmp_path / "plain") == {}
    for number, source in enumerate(sources):
        build(source, out := tmp_path / f"out-{number}")
        assert counts(out) == {"reward": 3, "task_id": 3}, source
        assert stored(out)["reward"][2] == (2 if str(source).endswith(".csv") else 1)
        fingerprints = {built.manifest(each)["fingerprint"] for each in (out, tmp_path / "plain")}
        assert len(fingerprints) == 1


def test_a_note_does_not_change_the_fingerprint(tmp_path):
    build(save(tmp_path / "a.csv", "id,text\n1,a\n2,b\n"), tmp_path / "plain")
    build(save(tmp_path / "b.csv", "id,text\n1,a\nid,text\n2,b\n"), tmp_path / "joined")
    assert list(stored(tmp_path / "joined", "notes")) == ["repeated_header"]
    plain, joined = (built.manifest(tmp_path / name) for name in ("plain", "joined"))
    assert plain["fingerprint"] == joined["fingerprint"]


def test_every_report_names_them_and_so_does_a_repack(tmp_path, cli):
    name = "<b>\x1b[31m[red]\ud800"
    rows = [TEXT | {"trial": 1}, TEXT | {"trial": 2, "lossMask": [1], name: 0}]
    path, out = built.write_rows(tmp_path / "a.jsonl", rows), tmp_path / "out"
    shown = r"<b>\x1b[31m[red]\ud800"
    listed = f"lossMask (1), trial (2), {shown} (1)"
    warning = f"Warning: The field 'lossMask' was ignored in 1 row (first at {path}, line 2), but"
    for source, folder in ((path, out), (out, tmp_path / "again")):
        planned = cli("plan", source, *FLAGS)
        result = cli("build", source, "--out", folder, *FLAGS, "--quiet")
        assert listed in planned.stderr
        assert f"  Ignored    {listed}\n" in result.stdout
        text = cli("inspect", folder).stdout
        assert all(warning in each for each in (planned.stderr, result.stderr, text))
        assert ["trial", "2", f"{path},", "line", "1"] in map(str.split, text.splitlines())
        report = json.loads(cli("inspect", folder, "--json").stdout)
        assert report["ignored"] == report["sources"][0]["ignored"]
        found = [(each["name"], each["count"], each["warning"]) for each in report["ignored"]]
        assert found == [("lossMask", 1, True), ("trial", 2, False), (shown, 1, False)]
        cli("inspect", folder, "--html", tmp_path / "page.html")
        page = (tmp_path / "page.html").read_text()
        assert "<td>trial</td><td>2</td>" in page
        assert r"<td>&lt;b&gt;\x1b[31m[red]\ud800</td>" in page


def test_a_key_is_found_late_in_the_last_of_many_files(tmp_path, small_tasks):
    for number in range(100):
        built.write_rows(tmp_path / "in" / f"{number:03}.jsonl", [TEXT])
    built.write_rows(tmp_path / "in" / "last.jsonl", [TEXT] * 2000 + [TEXT | {"system": "Hi"}] * 2)
    built.build(tmp_path / "in", tmp_path / "out")
    assert stored(tmp_path / "out") == {"system": (2, "last.jsonl", 2001)}


def test_counts_are_exact_and_bounded_with_endless_keys(tmp_path, small_tasks, monkeypatch):
    rng = random.Random(0)
    usual = ["url", "score", "a_loss_mask_with_a_very_long_name"]
    rows = [
        TEXT | dict.fromkeys([f"k{rng.randrange(2000)}", *rng.sample(usual, 2)], 1)
        for _ in range(1500)
    ]
    expected = Counter(key for row in rows for key in row if key != "text")
    path = built.write_rows(tmp_path / "a.jsonl", rows)
    built.build(path, tmp_path / "cut")
    found = counts(tmp_path / "cut")
    assert len(found) == MOST_FIELDS + 1
    assert sum(found.values()) == expected.total()
    del found[OTHER_FIELDS]
    assert found.keys() >= set(usual)
    assert found == {key: expected[key] for key in found}
    monkeypatch.undo()
    built.build(path, tmp_path / "whole")
    assert stored(tmp_path / "whole") == stored(tmp_path / "cut")


def test_a_resumed_build_keeps_the_counts_of_finished_tasks(tmp_path, small_tasks, monkeypatch):
    rows = [TEXT | {"early": 1}] * 50 + [TEXT] * 200 + [TEXT | {"late": 1}]
    path, run, finished = (
        built.write_rows(tmp_path / "a.jsonl", rows),
        encode.TokenizeTask.run,
        [],
    )

    def interrupted_once(task):
        if len(finished) == 3:
            finished.append(None)
            raise KeyboardInterrupt
        finished.append(task.name)
        return run(task)

    monkeypatch.setattr(encode.TokenizeTask, "run", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        built.build(path, tmp_path / "out")
    built.build(path, tmp_path / "out")
    assert len(finished) == len(set(finished))
    assert stored(tmp_path / "out") == {"early": (50, "a.jsonl", 1), "late": (1, "a.jsonl", 251)}


def test_a_second_spelling_of_a_used_key_is_ignored(tmp_path):
    rows = [TEXT, {"Text": "Used."}, {"TEXT": "Not used.", **TEXT}]
    built.build(built.write_rows(tmp_path / "a.jsonl", rows), tmp_path / "out")
    assert stored(tmp_path / "out") == {"TEXT": (1, "a.jsonl", 3)}


HARMLESS = ["id", "url", "reward", "task_id", "prompt_id", "num_tools", "score", "token_count"]


@pytest.mark.parametrize(
    ("row", "options", "risky", "harmless"),
    [
        (TEXT, {}, ["loss_mask", "seq_lengths", "system", "doc_starts", "response"], []),
        (
            TOKENS,
            {},
            ["promptLength", "response_ids", "action_mask", "offsets"],
            ["prompt", "tools"],
        ),
        (PAIR, {}, ["context", "preamble", "sample_weight", "tool_schemas"], []),
        (CHAT, {}, ["unmask", "do_not_train", "sys_prompt", "completion"], []),
        (CHAT, {"ignore_fields": "Label, split_mask"}, ["weights"], ["label", "split_mask"]),
        (PAIR, {"prompt_field": "prompt", "completion_field": "completion"}, [], ["rejected"]),
    ],
)
def test_which_names_get_a_warning(tmp_path, cli, row, options, risky, harmless):
    build([row | dict.fromkeys(risky + harmless + HARMLESS, "0")], tmp_path / "out", **options)
    found = json.loads(cli("inspect", tmp_path / "out", "--json").stdout)["ignored"]
    expected = dict.fromkeys(risky, True) | dict.fromkeys(harmless + HARMLESS, False)
    assert {each["name"]: each["warning"] for each in found} == expected


def test_a_field_of_token_rows_can_be_left_unread(tmp_path):
    row = TOKENS | {"position_ids": [0, 1, 0]}
    build([row], tmp_path / "out", ignore_fields="position_ids")
    assert list(built.documents(tmp_path / "out").values()) == [[5, 6, 7]]
    assert counts(tmp_path / "out") == {"position_ids": 1}


def test_show_and_an_error_give_a_row_the_same_number(tmp_path, cli):
    rows = [{"text": "a"}, {"text": "b" * 200}]
    for name, unit in (("a.jsonl", "line"), ("a.parquet", "row")):
        path, out = save(tmp_path / name, FILES[name](rows)), tmp_path / unit
        refused = cli("build", path, "--out", tmp_path / "no", *FLAGS, "--overlong", "error")
        assert f"{path}, {unit} 2: the document has 201 tokens" in refused.stderr
        built.build(path, out, pack_size=256)
        assert f"201 tokens, 200 targets; {path}, row 2\n" in cli("show", out, 0).stdout


def test_held_out_documents_are_not_reported_as_dropped(tmp_path, cli):
    path = built.write_texts(tmp_path / "a.jsonl", [*map(str, range(50)), ""])
    built.build(path, tmp_path / "out", validation=0.2)
    held_out = len(built.documents(tmp_path / "out" / "validation"))
    _, headings, row, *_ = cli("plan", path, *FLAGS, "--validation", 0.2).stdout.splitlines()
    assert "dropped  held out" in headings
    assert row.split()[-3:-1] == ["1", str(held_out)]
    assert f"Held out for validation {held_out} " in " ".join(
        cli("inspect", tmp_path / "out").stdout.split()
    )
