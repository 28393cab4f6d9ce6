"""`show --step` from a run's settings, and `inspect` and `verify` on a blend."""

import gzip
import json
import os
import re
import shutil
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from built import build, manifest, write_texts

from thdpack.pipelines.reports import source_lines

JSON_LINES = '\n{"text": "L2"}\n\n  \nbroken\n{"text": "L6"}\n'
# Each document's text is L and the line at which it starts.
FILES = {
    "a.jsonl": JSON_LINES.encode(),
    "b.jsonl.gz": gzip.compress(JSON_LINES.encode()),
    "c.json": b'[\n {\n  "text": "L2"\n },\n {\n  "text": "L5"\n }\n]\n',
    "d.csv": b'text,id\r\n"L2\r\ngoes on",1\r\n\r\nL5,2\r\n',
    "e.csv": "\ufefftext\nL2\nL3\n".encode("utf-16-le"),
}


@pytest.fixture
def packed(tmp_path, monkeypatch):
    """One pack, built from relative paths."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in").mkdir()
    for name, content in FILES.items():
        (tmp_path / "in" / name).write_bytes(content)
    pq.write_table(pa.table({"text": ["R1", "R2"]}), "in/f.parquet")
    build("in", "packed", on_error="skip")
    return tmp_path / "packed"


def places(result):
    """For each document: its file, "line" or "row", that number, and the start of its text."""
    assert result.exit_code == 0, result.output
    return re.findall(r"in/(\S+), (\w+) (\d+)\n +context . (\w)\n +target +. (\d)", result.stdout)


def test_lines_are_those_of_the_file(packed, cli, monkeypatch):
    monkeypatch.chdir("in")  # not where the build ran
    result = cli("show", packed, "--step", 1, "--global-batch", 1)
    assert len(places(result)) == 12
    for _, unit, number, letter, written in places(result):
        assert (unit[0].upper(), number) == (letter, written)
    assert result.stderr == ""
    assert places(cli("show", packed, 0, "--lines")) == places(result)


def test_rows_are_given_where_lines_cannot_be_had(packed, cli, monkeypatch):
    def show(*flags):
        result = cli("show", packed, "--step", 1, "--global-batch", 1, *flags)
        return {name for name, unit, *_ in places(result) if unit == "line"}, result.stderr

    assert show("--no-lines") == (set(), "")
    with monkeypatch.context() as patch:
        patch.setattr(source_lines, "UNASKED_BYTES", 10)
        assert "--lines reads" in show()[1]
        assert show("--lines") == ({*FILES}, "")
    os.remove("in/c.json")
    os.utime("in/e.csv", (1, 1))
    (packed.parent / "in/d.csv").write_bytes(FILES["d.csv"] + b"more,3\r\n")
    (packed.parent / "in/a.jsonl").write_text(JSON_LINES.replace("broken", " " * 6))
    with_lines, said = show()
    assert with_lines == {"b.jsonl.gz", "e.csv"}
    for words in ("c.json (not found", "d.csv (changed", "a.jsonl (it has other", "e.csv (copied"):
        assert words in said


@pytest.fixture(scope="module")
def blend(tmp_path_factory):
    """web has 8 packs of 10 real tokens, and <long> has 2 of 30."""
    folder = tmp_path_factory.mktemp("blend")
    for name, packs, size, tokens in (("web", 8, 16, 10), ("<long>", 2, 32, 30)):
        texts = [f"{number}".ljust(tokens - 1, "x") for number in range(packs)]
        build(write_texts(folder / f"{size}.jsonl", texts), folder / name, pack_size=size)
    (folder / "blend.yaml").write_text(
        "stages:\n"
        "  - {steps: 3, datasets: {web: 1}}\n"
        "  - {steps: 2, global_batch: 4, datasets: {web: 1, <long>: 3}}\n"
    )
    return folder / "blend.yaml"


def test_inspect_gives_tokens_and_epochs(blend, cli, tmp_path):
    def taken(datasets):
        return [(d["name"], d["packs"], d["tokens"], d["epochs"]) for d in datasets]

    summary = json.loads(cli("inspect", blend, "--global-batch", 2, "--json").stdout)
    first, second = summary["stages"]
    assert taken(first["datasets"]) == [("web", 6, 60, 0.75)]
    assert taken(second["datasets"]) == [("web", 2, 20, 0.25), ("<long>", 6, 180, 3)]
    assert taken(summary["datasets"]) == [("web", 8, 80, 1), ("<long>", 6, 180, 3)]
    assert (summary["steps"], summary["tokens"], second["first_step"]) == (5, 260, 4)

    result = cli("inspect", blend, "--steps", 4, "--html", tmp_path / "page.html")
    assert re.search(r"<long> +75.00% +3 +90 +90.00% +87 +1.50 +1.50\n", result.stdout)
    assert "--global-batch" in result.stderr
    assert "&lt;long&gt;" in (tmp_path / "page.html").read_text()
    assert "ends after 5" in cli("inspect", blend, "--steps", 6).stderr


def test_verify_checks_every_dataset_and_names_the_damaged(blend, cli, tmp_path):
    assert "blend.yaml is sound (2 datasets)" in cli("verify", blend).stdout
    copy = shutil.copytree(blend.parent, tmp_path / "copy")
    (copy / "web" / manifest(copy / "web")["shards"][0]["file"]).write_bytes(b"damaged")
    result = cli("verify", copy / "blend.yaml")
    assert result.exit_code == 1
    assert "web failed verification" in result.stderr
    assert "<long> is sound" in result.stdout


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "either a PACK"),
        ([0, "--step", 1], "either a PACK"),
        ([0], "Give --step N"),
        ([0, "--seed", 1], "need --step"),
        (["--step", 0], "x>=1"),
        (["--step", 6], "has steps 1 to 5"),
        (["--step", 1], "--global-batch 1, the default"),
    ],
)
def test_what_show_says_of_its_flags(blend, cli, flags, words):
    assert words in cli("show", blend, *flags).stderr


def test_a_step_needs_no_torch(blend):
    command = [sys.executable, "-X", "importtime", "-m", "thdpack", "show", blend, "--step", "4"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout.startswith(f"Step 4 of {blend}, in stage 2: 4 packs\n")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "numpy" in imported
    assert not imported & {"torch", "transformers"}
