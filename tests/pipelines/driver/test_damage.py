"""Damaged work is done again, and a damaged dataset is not up to date."""

import gzip
import os
import random
import re
import shutil

import built
import pytest
from built import all_files, build, texts, write_rows, write_texts
from small_tokenizers import gpt2_like

import thdpack
from thdpack import ThdpackError
from thdpack.packing.format.ledger import Count
from thdpack.packing.storage import Location
from thdpack.pipelines.driver import build as driver
from thdpack.pipelines.stages import encode, read
from thdpack.pipelines.stages.plan import PlanTask
from thdpack.pipelines.stages.write import WriteTask

OPTIONS = dict(shard_tokens=1 << 14, partition_documents=500, on_error="skip", validation=0.1)
DAMAGES = ("zeroed", "flipped", "emptied", "removed")


class Stopped(BaseException):
    """Ends a build as a kill does, with nothing cleaned up."""


def stop(*_):
    raise Stopped


def damage(path, how, rng):
    data = bytearray(path.read_bytes())
    if how == "removed":
        return path.unlink()
    at = rng.choice([at for at, byte in enumerate(data) if byte] or [0])
    if how == "zeroed":
        data[at : at + 512] = bytes(len(data[at : at + 512]))
    elif how == "flipped" and data:
        data[at] ^= 1 << rng.randrange(8)
    path.write_bytes(b"" if how == "emptied" else data)


def work_by_kind(*folders):
    """The files in these folders, by their paths without hashes and numbers."""
    kinds = {}
    for folder in folders:
        for path in sorted(path for path in folder.rglob("*") if path.is_file()):
            name = re.sub(
                r"(thdpack-)?[0-9a-f]{24}|validation|\d", "", str(path.relative_to(folder))
            )
            kinds.setdefault(re.sub(r"[-./]+", " ", name).strip(), []).append(path)
    return kinds


def before(monkeypatch, owner, name, action):
    """Call `action` once, before the next call of this function."""
    real, left = getattr(owner, name), [action]
    monkeypatch.setattr(owner, name, lambda *given: (left and left.pop()(), real(*given))[1])


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(read, "MIN_TASK_BYTES", 1 << 13)


@pytest.fixture
def recipe(tmp_path):
    """A mixture of a compressed file with a bad row and a packed dataset: it needs every stage."""
    rows = write_texts(tmp_path / "a.jsonl", [*texts(300), None])
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(rows.read_bytes()))
    build(write_texts(tmp_path / "b.jsonl", texts(40, seed=1)), tmp_path / "packed")
    (tmp_path / "recipe.yaml").write_text(
        "sources: [{path: a.jsonl.gz, weight: 3}, {path: packed, weight: 1}]"
    )
    return tmp_path / "recipe.yaml"


@pytest.fixture
def expected(recipe, tmp_path):
    build(recipe, tmp_path / "expected", **OPTIONS)
    return all_files(tmp_path / "expected")


def stopped_build(monkeypatch, where, recipe, out, **options):
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(*where, stop)
        build(recipe, out, **OPTIONS | options)


EARLY = {"spool spool", "spool done", "tokenize", "tokenize rejects", "tokenize done"}
EARLY |= {"unpack unpack spill", "unpack join spill", "unpack join done", "started json"}
PLANNED = EARLY | {"layout mix done", "layout shuffle spill", "layout plan plan", "staged for"}
STAGED = PLANNED | {"layout shard", "layout write index", "layout index", "layout rejects"}


@pytest.mark.parametrize(
    ("where", "kinds", "damages_each"),
    [
        ((driver, "mix"), EARLY, 1),
        ((WriteTask, "run"), PLANNED, 2),
        ((driver, "commit"), STAGED, 4),
    ],
    ids=["tokenized", "planned", "staged"],
)
def test_each_kind_of_work_file_is_made_again(
    tmp_path, monkeypatch, recipe, expected, where, kinds, damages_each
):
    out, rng = tmp_path / "out", random.Random(0)
    # A build that began with several workers spools a compressed file.
    write_rows(out / ".thdpack-work/started.json", [{"date": "2025-01-01", "workers": 8}])
    stopped_build(monkeypatch, where, recipe, out)
    shutil.copytree(out, tmp_path / "stopped")
    work = work_by_kind(out / ".thdpack-work")
    assert kinds <= work.keys()
    for paths in work.values():
        for how in rng.sample(DAMAGES, damages_each):
            damage(path := rng.choice(paths), how, rng)
            build(recipe, out, **OPTIONS)
            assert all_files(out) == expected, f"{path} was {how}"
            shutil.rmtree(out)
            shutil.copytree(tmp_path / "stopped", out)


@pytest.mark.parametrize("task", [PlanTask, WriteTask])
@pytest.mark.parametrize("how", DAMAGES)
def test_damage_while_the_build_runs(tmp_path, monkeypatch, recipe, expected, capsys, task, how):
    rng, scratch = random.Random(how), tmp_path / "scratch"
    for kind in ["layout shuffle spill", *["layout plan plan"] * (task is WriteTask)]:
        with monkeypatch.context() as patch:
            before(patch, task, "run", lambda k=kind: damage(work_by_kind(scratch)[k][0], how, rng))
            build(recipe, tmp_path / kind, scratch=scratch, **OPTIONS)
        assert all_files(tmp_path / kind) == expected
        assert capsys.readouterr().err.count("was damaged or missing") == 1


def test_a_spool_that_is_damaged_while_it_is_read(tmp_path, monkeypatch, recipe, expected):
    work = tmp_path / "out/.thdpack-work"
    write_rows(work / "started.json", [{"date": "2025-01-01", "workers": 8}])

    def flip_a_bit():
        damage(work_by_kind(work)["spool spool"][0], "flipped", random.Random(0))

    before(monkeypatch, encode.TokenizeTask, "run", flip_a_bit)
    build(recipe, tmp_path / "out", **OPTIONS)
    assert all_files(tmp_path / "out") == expected


def test_work_that_rests_on_a_damaged_spill_is_not_kept(tmp_path, monkeypatch, recipe, expected):
    """The shards are made from wrong tokens and match their checksums. Then the evidence goes."""
    out, work = tmp_path / "out", tmp_path / "out/.thdpack-work"

    def change_a_token():
        spill = work_by_kind(work)["layout shuffle spill"][0]
        spill.write_bytes(b"?" + spill.read_bytes()[1:])

    with monkeypatch.context() as patch:
        before(patch, WriteTask, "run", change_a_token)
        stopped_build(patch, (driver, "describe_build"), recipe, out)
    for marker in work_by_kind(work)["layout shuffle done"]:
        marker.unlink()
    build(recipe, out, **OPTIONS)
    assert all_files(out) == expected


def test_a_task_done_again_may_cut_its_spills_differently(tmp_path, monkeypatch):
    source = write_texts(tmp_path / "a.jsonl", texts(60, median=40_000))
    options = dict(pack_size=1 << 14, shard_tokens=1 << 19)
    monkeypatch.setattr(read, "MIN_TASK_BYTES", 1 << 23)
    build(source, tmp_path / "expected", **OPTIONS | options)
    stopped_build(monkeypatch, (WriteTask, "run"), source, out := tmp_path / "out", **options)
    (spill,) = work_by_kind(out / ".thdpack-work")["tokenize"]
    spill.unlink()
    monkeypatch.setattr(encode, "SPILL_SIZE", Count(1, 1))
    stopped_build(monkeypatch, (WriteTask, "run"), source, out, **options)
    assert len(work_by_kind(out / ".thdpack-work")["tokenize"]) > 1
    build(source, out, **OPTIONS | options)
    assert all_files(out) == all_files(tmp_path / "expected")


def test_a_changed_date_is_not_believed(tmp_path, monkeypatch):
    messages = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
    source, out = write_rows(tmp_path / "a.jsonl", [{"messages": messages}]), tmp_path / "out"
    (template := tmp_path / "t.jinja").write_text(
        "{{ strftime_now('%Y') }}{% for m in messages %}{{ m.role }}: {{ m.content }}"
        "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
    )
    stopped_build(
        monkeypatch, (driver, "commit"), source, out, chat_template=template, validation=0
    )
    started = out / ".thdpack-work/started.json"
    started.write_text(started.read_text().replace('"date":"2', '"date":"3'))
    build(source, out, chat_template=template)
    assert built.documents(out)[0, 0, 0][0] == ord("2")


@pytest.mark.parametrize("moment", ["describe_build", "commit"])
def test_a_good_dataset_outlasts_shards_that_keep_being_damaged(tmp_path, monkeypatch, moment):
    source, out = write_texts(tmp_path / "a.jsonl", texts(50)), tmp_path / "out"
    build(source, out)
    good, real = all_files(out), getattr(driver, moment)

    def empty_the_shards(*given):
        for shard in out.rglob("*.shard"):
            shard.write_bytes(b"")
        return real(*given)

    with monkeypatch.context() as patch, pytest.raises(ThdpackError, match="damaged"):
        patch.setattr(driver, moment, empty_the_shards)
        build(source, out, seed=1, overwrite=True)
    assert good.items() <= all_files(out).items()
    build(source, out, seed=1, overwrite=True)
    build(source, tmp_path / "expected", seed=1)
    assert all_files(out) == all_files(tmp_path / "expected")


@pytest.mark.parametrize("when", ["stopped", "running"])
def test_damage_in_an_object_store(tmp_path, monkeypatch, s3, when):
    source, out = write_texts(tmp_path / "a.jsonl", texts(50)), Location(f"{s3}/out")
    expected = build(source, tmp_path / "expected", **OPTIONS)

    def change_a_token():
        folder = out / ".thdpack-work/tokenize"
        spill = folder / next(name for name in folder.names() if name.endswith(".0"))
        spill.write(b"?" + spill.read()[1:])

    if when == "stopped":
        stopped_build(monkeypatch, (WriteTask, "run"), source, out.url)
        change_a_token()
    else:
        before(monkeypatch, WriteTask, "run", change_a_token)
    assert build(source, out.url, **OPTIONS).manifest == expected.manifest
    (shard := out / expected.manifest.shards[0].file).write(bytes(shard.size()))
    build(source, out.url, **OPTIONS)
    assert shard.read() == (expected.location / expected.manifest.shards[0].file).read()


def test_an_emptied_shard_never_replaces_a_good_dataset_in_a_store(tmp_path, monkeypatch, s3):
    source, out = write_texts(tmp_path / "a.jsonl", texts(50)), Location(f"{s3}/out")
    good = build(source, out.url).manifest

    def empty_the_shards():
        for path in out.fs.find(out.path):
            if path.endswith(".shard"):
                out.fs.pipe_file(path, b"")

    before(monkeypatch, driver, "commit", empty_the_shards)
    with pytest.raises(ThdpackError, match="damaged"):
        build(source, out.url, seed=1, overwrite=True)
    assert thdpack.open(out.url).manifest == good and len(thdpack.open(out.url)[0].input_ids)
    expected = build(source, tmp_path / "expected", seed=1)
    assert build(source, out.url, seed=1, overwrite=True).manifest == expected.manifest
    shard = expected.manifest.shards[0].file
    assert (out / shard).read() == (expected.location / shard).read()


def test_a_damaged_dataset_is_built_again(tmp_path, capsys):
    source, out = write_texts(tmp_path / "a.jsonl", texts(50)), tmp_path / "out"
    options, rng = dict(tokenizer=gpt2_like(), validation=0.2, quiet=False), random.Random(0)
    build(source, out, **options)
    good = all_files(out)
    names = [name for name in good if not name.endswith(("README.md", "manifest.json"))]
    assert len(names) == 6
    cases = [(name, how) for name in names for how in DAMAGES]
    for name, how in [*cases, ("validation/manifest.json", "zeroed"), ("validation", None)]:
        damage(out / name, how, rng) if how else shutil.rmtree(out / name)
        build(source, out, **options)
        said = capsys.readouterr().err
        assert name in said and "is damaged or missing" in said and "up to date" not in said
        assert all_files(out) == good
    build(source, out, **options)
    assert "up to date" in capsys.readouterr().err


@pytest.mark.parametrize("how", ["emptied", "removed"])
def test_a_dataset_without_a_manifest_is_refused_with_the_remedy(tmp_path, how):
    source, out = write_texts(tmp_path / "a.jsonl", texts(50)), tmp_path / "out"
    build(source, out)
    good = all_files(out)
    damage(out / "manifest.json", how, random.Random(0))
    with pytest.raises(ThdpackError, match=r"is damaged.* same command with --overwrite"):
        build(source, out)
    build(source, out, overwrite=True)
    assert all_files(out) == good


def test_a_damaged_dataset_is_not_replaced_unasked_by_other_data(tmp_path):
    messages = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
    source, out = write_rows(tmp_path / "a.jsonl", [{"messages": messages}]), tmp_path / "out"
    (template := tmp_path / "t.jinja").write_text(
        "{{ strftime_now('%Y') }}{% for m in messages %}{{ m.role }}: {{ m.content }}"
        "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
    )
    write_rows(out / ".thdpack-work/started.json", [{"date": "1999-12-31", "workers": 1}])
    manifest = build(source, out, chat_template=template).manifest
    (out / manifest.index.file).unlink()
    for _ in range(2):
        with pytest.raises(ThdpackError, match="--overwrite"):
            build(source, out, chat_template=template)
    assert built.manifest(out)["fingerprint"] == manifest.fingerprint
