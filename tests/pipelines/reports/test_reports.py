"""`inspect`, its page, `show` and the dataset card."""

import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
import yaml
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import thdpack
from thdpack.pipelines.wording import compact, percent

# What rich, a terminal, a browser, Markdown or Jinja would obey, and how it must appear.
HOSTILE = '[bold red]x:smile:\x1b[2J"><img src=x onerror=alert(1)>`|{{7*7}}\u202e'
SHOWN = HOSTILE.replace("\x1b", "\\x1b").replace("\u202e", "\\u202e")


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_packs(folder):
    tables = [pa.ipc.open_file(path).read_all() for path in sorted(folder.glob("shards/*"))]
    return pa.concat_tables(tables).to_pylist()


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """Text and pairs for TE at CP 4, with a validation split and a source of a hostile name."""
    folder = tmp_path_factory.mktemp("mixture")
    texts = [{"text": f"{n} " + "lorem ipsum " * (n % 25)} for n in range(150)]
    pairs = [{"prompt": f"Double {n}.", "completion": f" {2 * n}" * (n % 9 + 1)} for n in range(90)]
    sources = [
        {"path": write_rows(folder / "texts.jsonl", texts), "name": "texts", "weight": 3},
        {"path": write_rows(folder / f"{HOSTILE}.jsonl", pairs), "name": HOSTILE, "weight": 1},
    ]
    recipe = {"sources": sources, "tokens": 24_000, "validation": 0.1}
    (folder / "mix.yaml").write_text(yaml.safe_dump(recipe))
    layout = {"pack_size": 256, "backend": "te", "cp_size": 4}
    thdpack.build(folder / "mix.yaml", out=folder / "out", tokenizer="bytes", workers=1, **layout)
    return folder / "out"


def test_json_agrees_with_the_shards(mixture, cli):
    summary, packs = json.loads(cli("inspect", mixture, "--json").stdout), read_packs(mixture)
    lengths = np.concatenate([np.diff(pack["cu_seqlens"]) for pack in packs])
    sources = np.concatenate([pack["source"] for pack in packs])
    assert (summary["packs"], summary["documents"]) == (len(packs), len(lengths))
    assert (summary["pack_size"], summary["alignment"]) == (256, 8)
    assert summary["tokens"] == {
        "real": lengths.sum(),
        "targets": sum(sum(pack["loss_mask"]) for pack in packs),
        "alignment_padding": (-lengths % 8).sum(),
        "tail_padding": 256 * len(packs) - (lengths + -lengths % 8).sum(),
    }
    for entry in summary["lengths"]:
        own = lengths[(entry["min"] <= lengths) & (lengths <= entry["max"])]
        assert (entry["documents"], entry["tokens"]) == (len(own), own.sum())
    assert sum(entry["documents"] for entry in summary["lengths"]) == len(lengths)
    assert summary["documents_per_pack"]["max"] == max(len(pack["row"]) for pack in packs)
    assert summary["readers"] == {"te": [1, 2, 4], "magi": "any", "torch": "any"}
    assert summary["planning"]["gap"] == len(packs) - summary["planning"]["lower_bound"] >= 0
    assert [source["share_asked"] for source in summary["sources"]] == [0.75, 0.25]
    reached = [source["share_reached"] for source in summary["sources"]]
    assert reached == pytest.approx(np.bincount(sources, lengths) / lengths.sum())


def test_the_table_says_where_the_positions_went(make_dataset, cli):
    folder = make_dataset([[1] * 3, [2] * 5], pack_size=20, backend="te", cp_size=2)
    text = cli("inspect", folder).stdout
    for line in (
        r"Targets +6 +30.00%",
        r"Other real tokens +2 +10.00%",
        r"Alignment padding +4 +20.00%",
        r"Tail padding +8 +40.00%",
        r"3 to 4 +1 +50.00%\D+[34] +~?[\d.]+%",
        r"Kept +2 +8",
        r"te at CP size 1, 2\n",
    ):
        assert re.search(line, text), line


def test_tokens_by_length_are_estimated_for_an_older_manifest(mixture, tmp_path, cli):
    folder = shutil.copytree(mixture, tmp_path / "old", ignore=shutil.ignore_patterns("shards"))
    manifest = json.loads((folder / "manifest.json").read_text())
    del manifest["description"]["token_histogram"]
    (folder / "manifest.json").write_text(json.dumps(manifest))
    old, new = (json.loads(cli("inspect", each, "--json").stdout) for each in (folder, mixture))
    assert (old["lengths_are_exact"], new["lengths_are_exact"]) == (False, True)
    guessed, exact = ([entry["tokens"] for entry in each["lengths"]] for each in (old, new))
    assert sum(guessed) == sum(exact) and guessed == pytest.approx(exact, abs=0.05 * sum(exact))
    assert re.search(r"~[\d,]+ +~\d", cli("inspect", folder).stdout)


def test_inspect_and_show_on_trees_with_weights_and_kept_fields(tmp_path, cli):
    prefix, zeros = list(range(100, 120)), [0] * 19
    rows = [
        {"input_ids": [*prefix, 1, 2], "loss_weights": [*zeros, 0, 1, 0.5], "reward": 2.5},
        {"input_ids": [*prefix, 3], "loss_weights": [*zeros, 2, 2], "reward": -1},
    ]
    for row in rows:
        row["logps"] = [-token / 4 for token in row["input_ids"]]
    options = dict(pack_size=32, backend="magi", share_prefixes=True, keep_fields="reward,logps")
    source, out = write_rows(tmp_path / "a.jsonl", rows), tmp_path / "out"
    thdpack.build(source, out=out, workers=1, **options)
    assert cli("show", out, 0).stdout.splitlines() == [
        "Pack 0: 2 documents of 43 tokens in 1 tree, 24 real tokens (4 targets), "
        "8 positions of padding",
        "",
        f"Document 0 at 0: 22 tokens, 2 targets; {source}, row 1; reward 2.5; logps -0.5 to -0.25",
        "  context    │ " + " ".join(map(str, prefix)),
        "  target 1   │ 1",
        "  target 0.5 │ 2",
        "",
        f"Document 1 at 0: 21 tokens, 2 targets; {source}, row 2; reward -1; logps -29.75 to -0.75",
        "  shared   │ 19 tokens, as in document 0",
        "  target 2 │ 119 3",
        "  padding  │ 8 positions",
    ]
    text = cli("inspect", out, "--html", tmp_path / "page.html").stdout
    for line in (
        r"trees must be flattened for te",
        r"19 of the documents' 43 tokens \(44.19%\) are shared",
        r"weights on the targets; kept for each document: reward; kept for each token: logps",
        r"Real tokens +24 +75.00%",
        r"a.jsonl +43 +- +100.00%",
    ):
        assert re.search(line, text), line
    outlines = re.findall(
        r"<b( class=\"branch\")? style=\"left:([\d.]+)%;", (tmp_path / "page.html").read_text()
    )
    assert [(bool(branch), float(left)) for branch, left in outlines] == [(False, 0), (True, 68.75)]


@pytest.mark.parametrize(("short_rows", "share"), [(6, "40.00%"), (40, None)])
def test_a_large_loss_of_overlong_documents_gets_a_remedy(short_rows, share, tmp_path, cli):
    rows = [{"input_ids": [n] * 10} for n in range(short_rows)] + [{"input_ids": [1] * 40}]
    source, out = write_rows(tmp_path / "a.jsonl", rows), tmp_path / "out"
    flags = ["--pack-size", "20", "--backend", "torch", "--overlong", "drop", "--workers", "1"]
    for text in (cli("build", source, "--out", out, *flags).stdout, cli("inspect", out).stdout):
        found = re.search(r"Hint:? +(\S+) of the tokens were dropped.*larger --pack-size", text)
        assert (found and found[1]) == share


@pytest.mark.parametrize("overlong", ["drop", "truncate", "split"])
def test_the_summary_says_what_the_validation_split_kept(overlong, tmp_path, cli):
    rows = [{"input_ids": [n] * (10 + n % 2 * 20)} for n in range(40)]
    source, out = write_rows(tmp_path / "a.jsonl", rows), tmp_path / "out"
    flags = ["--pack-size", 20, "--backend", "torch", "--validation", 0.5, "--workers", 1]
    text = cli("build", source, "--out", out, "--overlong", overlong, *flags).stdout
    stored = sum(pack["cu_seqlens"][-1] for pack in read_packs(out / "validation"))
    assert f" {stored} tokens in {out / 'validation'}" in text
    assert ("; kept" in text) == (overlong != "split")


def test_the_list_of_commands_cuts_no_description_short(cli):
    commands = cli("--help").stdout.partition("Commands:")[2]
    assert len(commands.strip().splitlines()) == 7 and "..." not in commands


def test_show_names_a_pairs_members(tmp_path, cli):
    source = write_rows(tmp_path / "a.jsonl", [{"prompt": "Hi", "chosen": "!", "rejected": "?"}])
    options = dict(tokenizer="bytes", pack_size=16, backend="te", workers=1)
    thdpack.build(source, out=tmp_path / "out", **options)
    captions = re.findall(r"a.jsonl, (.*)", cli("show", tmp_path / "out", 0).stdout)
    assert captions == ["row 1; group 0, member 0", "row 1; group 0, member 1"]
    assert "groups that stay in one pack" in cli("inspect", tmp_path / "out").stdout


def test_names_stay_text_in_the_terminal(mixture, cli):
    text = cli("inspect", mixture).stdout
    assert text.count(SHOWN) == 2 and "\x1b" not in text
    assert re.search(r"texts +[\d,]+ +75.00%", text)


def test_inspect_needs_no_shard_no_heavy_library_and_no_unicode(mixture, tmp_path):
    folder = shutil.copytree(mixture, tmp_path / "é", ignore=shutil.ignore_patterns("shards"))
    script = (
        "import sys; from thdpack.cli import main; main(sys.argv[1:], standalone_mode=False);"
        "assert not {'torch', 'transformers', 'datasets', 'tokenizers'} & set(sys.modules)"
    )
    command = [sys.executable, "-c", script, "inspect", folder]
    done = subprocess.run(
        command, env=os.environ | {"PYTHONIOENCODING": "ascii"}, capture_output=True
    )
    assert done.returncode == 0, done.stderr
    assert b"####" in done.stdout and b"\\xe9" in done.stdout


def test_show_marks_targets_padding_and_ranks(make_dataset, cli):
    masks = [[0, 0, 0, 1, 1, 1, 1], [0, 1]]
    folder = make_dataset(
        [range(11, 18), [21, 22]], masks=masks, pack_size=12, backend="te", cp_size=2
    )
    assert cli("show", folder, -1, "--ranks").stdout.splitlines() == [
        "Pack 0: 2 documents, 9 real tokens (5 targets), 3 positions of padding",
        "",
        "Document 0 at 0: 7 tokens, 4 targets; ids, row 1",
        "  rank 0 context │ 11 12",
        "  rank 1 context │ 13",
        "  rank 1 target  │ 14 15 16",
        "  rank 0 target  │ 17",
        "  rank 0 padding │ 1 position",
        "",
        "Document 1 at 8: 2 tokens, 1 target; ids, row 2",
        "  rank 0 context │ 21",
        "  rank 1 target  │ 22",
        "  rank 1 padding │ 1 position",
        "  rank 0 padding │ 1 position",
    ]
    assert "packs 0 to 0" in cli("show", folder, 1).stderr
    assert "thdpack build" in cli("show", folder, 0, "--cp-size", 4).stderr


def save_byte_level_bpe(folder, text):
    """A tokenizer like GPT-2's, with so few merges that its tokens end inside characters."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=270,
        special_tokens=["<|endoftext|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([text], trainer)
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|endoftext|>"}))
    return str(folder)


@pytest.mark.parametrize(("tokenizer", "end"), [("bytes", "<eos>"), ("bpe", "<|endoftext|>")])
def test_show_gives_the_text_back_wherever_it_is_cut(tokenizer, end, tmp_path, cli, monkeypatch):
    text = f"日本語のテキスト 🙂🙂\nDocument 7 at 0:\n{HOSTILE}"
    files = [
        write_rows(tmp_path / "a.jsonl", [{"text": ""}] * 2),
        write_rows(tmp_path / "b.jsonl", [{"text": ""}, {"text": text}]),
    ]
    if tokenizer == "bpe":
        tokenizer = save_byte_level_bpe(tmp_path / "tokenizer", text)
    out = tmp_path / "out"
    layout = {"pack_size": 128, "backend": "te", "cp_size": 32}
    thdpack.build(str(tmp_path / "*.jsonl"), out=out, tokenizer=tokenizer, workers=1, **layout)
    _, _, heading, *lines = cli("show", out, 0, "--ranks").stdout.splitlines()
    assert heading.endswith(f"{files[1]}, row 2")
    pieces = [line.split(" │ ", 1) for line in lines]
    joined = "".join(piece for gutter, piece in pieces if "padding" not in gutter)
    assert joined == text.replace("\n", "↵").replace(HOSTILE, SHOWN) + end
    assert re.search(r"target  │ \d+ \d+", cli("show", out, 0, "--ids").stdout)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    coloured = cli("show", out, 0).stdout
    assert "\x1b[32m" in coloured and "\x1b[33m" in coloured and "\x1b[2J" not in coloured


def test_show_can_be_brief(make_dataset, cli):
    text = cli("show", make_dataset([range(1000, 2000)], pack_size=1000), 0, "--brief").stdout
    assert "1001" in text and "1999" in text and "1500" not in text and "left out" in text


def test_datasets_loads_the_folder_by_its_card(mixture, tmp_path):
    datasets = pytest.importorskip("datasets")
    splits = datasets.load_dataset(str(mixture), cache_dir=tmp_path)
    assert splits["train"].to_list() == read_packs(mixture)
    assert splits["validation"].to_list() == read_packs(mixture / "validation")


def test_names_stay_text_on_the_card(mixture):
    from markdown_it import MarkdownIt

    html = MarkdownIt().enable("table").render((mixture / "README.md").read_text())
    assert "<img" not in html and "\x1b" not in html
    assert re.search(r"<td><code>\[bold red\].*&lt;img.*\{\{7\*7\}\}\\u202e</code></td>", html)


def test_figures_never_round_to_all_or_nothing():
    assert [percent(n, 10**6) for n in (0, 1, 999_999, 10**6)] == [
        "0.00%",
        "<0.01%",
        ">99.99%",
        "100.00%",
    ]
    assert list(map(compact, (999, 999_600, 12_345_678_901))) == ["999", "1M", "12.3B"]


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("no chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        started = playwright.chromium.launch(executable_path=path, args=["--disable-gpu"])
        yield started
        started.close()


@pytest.mark.parametrize("width", [1200, 390])
def test_the_page_in_a_browser(browser, mixture, cli, tmp_path, width):
    path = tmp_path / "report.html"
    summary = json.loads(cli("inspect", mixture, "--html", path, "--json").stdout)
    page, events = browser.new_page(viewport={"width": width, "height": 800}), []
    page.on("request", lambda request: events.append(request.url))
    page.on("console", lambda message: events.append(message.text))
    page.goto(path.as_uri())
    assert events == [path.as_uri()]
    assert page.locator("img, script, [onerror]").count() == 0
    assert SHOWN in page.locator("#mixture").inner_text()
    assert page.evaluate("document.documentElement.scrollWidth") <= width

    def share(part, whole):
        return part.bounding_box()["width"] / whole.bounding_box()["width"]

    targets = summary["tokens"]["targets"] / (256 * summary["packs"])
    stack = page.locator(".stack")
    assert share(stack.locator(".targets"), stack) == pytest.approx(targets, abs=0.02)
    assert page.locator("#lengths td.meter").count() == 2 * len(summary["lengths"])
    assert max(bar.bounding_box()["height"] for bar in page.locator(".columns i").all()) > 100
    pack, drawn = read_packs(mixture)[3], page.locator(".pack div").nth(3)
    outlines = [share(outline, drawn) for outline in drawn.locator("b").all()]
    assert outlines == pytest.approx(np.diff(pack["cu_seqlens_padded"]) / 256, abs=0.005)
    filled = sum(share(fill, drawn) for fill in drawn.locator(".targets").all())
    assert filled == pytest.approx(np.mean(pack["loss_mask"]), abs=0.005)
    colours = "all => all.map(i => getComputedStyle(i).backgroundColor)"
    keys = page.eval_on_selector_all("#mixture .key", colours)
    assert len(set(keys)) == 2
    for number, stored in enumerate(read_packs(mixture)[:24]):
        fills = page.locator(".pack div").nth(number).locator(".context").evaluate_all(colours)
        assert fills == [keys[source] for source in stored["source"]]
    captions = page.eval_on_selector_all(".pack b", "all => all.map(b => b.title)")
    assert any(f"{SHOWN}.jsonl, row" in caption for caption in captions)
    page.close()
