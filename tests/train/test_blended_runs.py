"""Runs on blends: stages, resumes, each source's loss, and finding a step's documents."""

import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from built import build, ids_of, write_rows, write_texts
from gloo_ranks import on_ranks
from plain_training import (
    assert_same_steps,
    document_loss,
    open_model,
    options,
    random_documents,
    read_metrics,
    run,
    save_model,
)

from thdpack.packing.errors import ThdpackError
from thdpack.train.model.packed_model import PackedModel
from thdpack.train.preflight import resolve
from thdpack.train.trainer import train

FIRST = {"steps": 2, "datasets": {"../web": 2, "../code": 1}}
SECOND = {"steps": 2, "global_batch": 2, "datasets": {"../web": 1, "../long": 1}}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """web has two sources, and only long has no validation split."""
    folder = tmp_path_factory.mktemp("data")

    def source(name, count, repeats):
        texts = [f"{name} {n} " * (repeats + n % 2) for n in range(count)]
        return write_texts(folder / f"{name}.jsonl", texts)

    short = {"pack_size": 32, "backend": "torch", "validation": 0.25}
    build([source("news", 12, 1), source("wiki", 12, 1)], folder / "web", **short)
    build(source("py", 12, 2), folder / "code", **short)
    build(source("book", 5, 6), folder / "long", pack_size=64, backend="torch")
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), "llama", vocab_size=261)


@pytest.fixture
def blend_of(data, tmp_path):
    """Writes a blend's file, in a folder of its own beside the datasets."""

    def write(*stages, name="blend"):
        file = data / tmp_path.name / f"{name}.yaml"
        file.parent.mkdir(exist_ok=True)
        file.write_text(json.dumps({"stages": stages}))
        return str(file)

    return write


def shown(cli, where, step, *flags):
    result = cli("show", *filter(None, [where]), "--step", step, "--json", *flags)
    assert (result.exit_code, result.stderr) == (0, "")
    return json.loads(result.stdout)


def ids_at(file, line):
    return ids_of(json.loads(Path(file).read_text().splitlines()[line - 1])["text"])


def test_a_stage_added_at_a_resume_on_other_ranks(blend_of, model, tmp_path, cli):
    cosine = {"schedule": "cosine", "decay_steps": 4}
    settings = options(blend_of(FIRST, SECOND), model, global_batch=3, eval_first=True, **cosine)
    unbroken = run(replace(settings, out=tmp_path / "unbroken"))
    settings = replace(settings, out=tmp_path / "run", metrics=tmp_path / "metrics", resume=True)
    train(replace(settings, dataset=blend_of({"datasets": FIRST["datasets"]}, name="a"), steps=2))
    on_ranks(4, train, replace(settings, global_batch=None, cp_size=2))

    records = read_metrics(settings.metrics)
    assert [r.get("stage") for r in records] == [None, 1, 1, 2, 2]
    assert [r["rows"] for r in records[1:]] == [3 * 32, 3 * 32, 32 + 64, 32 + 64]
    assert_same_steps(records[1:], unbroken[1:])
    for found, expected in zip(records[1:], unbroken[1:], strict=True):
        assert (found["packs"], found["lr"]) == (expected["packs"], expected["lr"])
        assert found["source_loss"] == pytest.approx(expected["source_loss"], 1e-4)
        assert shown(cli, settings.out, found["step"])["packs"] == found["packs"]
    assert records[-1]["eval_source_loss"] == pytest.approx(unbroken[-1]["eval_source_loss"], 1e-4)
    weights = (open_model(tmp_path / name).state_dict() for name in ("run", "unbroken"))
    torch.testing.assert_close(*weights, atol=5e-5, rtol=0)

    other = blend_of(FIRST | {"datasets": {"../web": 1, "../code": 1}}, SECOND, name="b")
    with pytest.raises(ThdpackError, match=r"share of ../web was 66.6667% and is 50%"):
        train(replace(settings, dataset=other))
    assert shown(cli, settings.out, 1)["packs"] == records[1]["packs"]


@pytest.mark.parametrize("average_by", ["token", "document"])
def test_each_sources_loss_is_that_of_the_documents_shown(
    blend_of, data, model, tmp_path, cli, average_by
):
    blend, plain = blend_of({"datasets": FIRST["datasets"]}), open_model(model)

    def mean(documents):
        sums = [document_loss(plain, ids)[:2] for ids in documents]
        if average_by == "document":
            return sum(loss.item() / count for loss, count in sums) / len(sums)
        return sum(loss.item() for loss, _ in sums) / sum(count for _, count in sums)

    def check(record, documents, prefix=""):
        by = {"source": {}, "dataset": {}}
        for each in documents:
            ids = ids_at(each["file"], each["line"])
            by["source"].setdefault(f"{each['dataset']}: {each['source']}", []).append(ids)
            by["dataset"].setdefault(each["dataset"], []).append(ids)
        assert len(by["source"]) == 3
        for level, groups in by.items():
            losses = {name: mean(own) for name, own in groups.items()}
            targets = {name: sum(len(ids) - 1 for ids in own) for name, own in groups.items()}
            assert record[f"{prefix}{level}_loss"] == pytest.approx(losses, 1e-4)
            assert record[f"{prefix}{level}_target_tokens"] == targets
        everything = [ids for own in by["dataset"].values() for ids in own]
        assert record[f"{prefix}loss"] == pytest.approx(mean(everything), 1e-4)

    settings = options(blend, model, steps=1, global_batch=6, average_by=average_by)
    before, first = run(replace(settings, eval_first=True))
    check(first, shown(cli, blend, 1, "--global-batch", 6)["documents"])
    held_out = [
        each | {"dataset": f"../{name}"}
        for name in ("web", "code")
        for each in shown(cli, data / name / "validation", 1, "--global-batch", 99)["documents"]
    ]
    check(before, held_out, "eval_")
    assert before["step"] == 0


def test_show_gives_the_packs_that_training_saw(data, model, tmp_path, cli, monkeypatch):
    seen, prepare = [], PackedModel.prepare

    def note_and_prepare(self, batch):
        seen.append(batch.input_ids[batch.real_mask].tolist())
        return prepare(self, batch)

    monkeypatch.setattr(PackedModel, "prepare", note_and_prepare)
    packed, config = shutil.copytree(data / "long", tmp_path / "long"), tmp_path / "train.yaml"
    config.write_text(
        f"dataset: long\nmodel: {model}\nseed: 3\nglobal_batch: 2\nbalance_window: 2\nsteps: 4\n"
        "cp_size: 1\nout: run\n"
    )
    assert cli("train", "--config", config).exit_code == 0
    flags = ("--global-batch", 2, "--seed", 3, "--balance-window", 2)
    for step, count in enumerate([2, 2, 1, 2], 1):  # an epoch's last step is short
        view = shown(cli, tmp_path / "run", step)
        assert view == shown(cli, packed, step, *flags) == shown(cli, "", step, "--config", config)
        documents = [ids_at(each["file"], each["line"]) for each in view["documents"]]
        assert sorted(documents) == sorted(seen.pop(0) for _ in range(count))

    def refusal(*flags):
        return cli("show", tmp_path / "run", *flags).stderr

    assert "has steps 1 to 4" in refusal("--step", 5)
    assert "had 3" in refusal("--step", 1, "--seed", 0)
    shutil.rmtree(packed)
    assert "long cannot be read" in refusal("--step", 1)
    shutil.copytree(data / "code", packed)
    assert "has changed since the run read it" in refusal("--step", 1)
    (tmp_path / "run/thdpack-run.json").unlink()  # as an earlier release left it
    assert f"show DATASET {' '.join(map(str, flags))} --step 1" in refusal("--step", 1)


def test_a_run_that_diverges_before_any_checkpoint_can_be_shown(blend_of, model, tmp_path, cli):
    settings = options(blend_of(FIRST, SECOND), model, lr=1e18, weight_decay=1, out=tmp_path / "r")
    with pytest.raises(ThdpackError, match="was not saved") as caught:
        train(settings)
    program, *command = str(caught.value).splitlines()[-1].split()
    assert (program, command[:2]) == ("thdpack", ["show", str(settings.out)])
    assert cli(*command).stdout.startswith(f"Step {command[-1]} of {settings.dataset}")


def test_a_cosine_follows_a_longer_run_and_says_so(blend_of, model, tmp_path, capsys):
    settings = options(blend_of(FIRST), model, schedule="cosine", out=tmp_path / "r", resume=True)
    run(settings)
    third = run(replace(settings, dataset=blend_of(FIRST, SECOND)))[0]
    assert third["lr"] == pytest.approx(1e-4 + 9e-4 * (1 + math.cos(math.pi * 2 / 3)) / 2)
    assert "from 1.00e-04 to 3.25e-04 at step 3" in capsys.readouterr().err


def test_a_blend_to_evaluate_on_and_sources_of_one_name(data, blend_of, model, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    name = str(data / "py.jsonl")
    build([name, name], tmp_path / "twice", pack_size=32, backend="torch")
    held_out = blend_of({"datasets": {"../long": 1, "../code/validation": 9}})
    settings = options(tmp_path / "twice", model, steps=1, global_batch=9, eval_dataset=held_out)
    [record] = run(replace(settings, tensorboard=tmp_path / "board"))
    assert list(record["source_loss"]) == [name, f"{name} #2"]
    assert list(record["eval_dataset_loss"]) == ["../long", "../code/validation"]
    [event] = EventAccumulator(str(tmp_path / "board")).Reload().Scalars(f"source_loss/{name}")
    assert event.value == pytest.approx(record["source_loss"][name])


def test_the_default_layout_reads_every_dataset_that_is_left(blend_of, make_dataset, tmp_path):
    def te(pack_size, cp_size, backend="te"):
        documents = random_documents([5, 9], seed=pack_size + cp_size)
        return str(make_dataset(documents, pack_size=pack_size, backend=backend, cp_size=cp_size))

    def layout(*datasets, **changes):
        blend = blend_of(*({"steps": 1, "datasets": {each: 1}} for each in datasets))
        resolved = resolve(options(blend, "", **{"backend": None, "cp_size": None} | changes))
        return resolved.backend, resolved.cp_size

    short, long = te(16, 2), te(32, 4)
    assert layout(te(16, 4), long) == ("te", 4)
    assert layout(short, long) == ("te", 2)
    assert layout(te(16, 1, "magi"), long) == ("magi", 4)
    with pytest.raises(ThdpackError, match=f"{short} cannot be read by te at CP size 4"):
        layout(long, short, cp_size=4)
    (tmp_path / "checkpoints/step-00000001").mkdir(parents=True)
    assert layout(short, long, out=tmp_path, resume=True) == ("te", 4)


def test_data_that_does_not_suit_is_refused_by_name(blend_of, make_dataset, model, tmp_path, cli):
    def said(dataset, *flags):
        blend = blend_of(FIRST, {"steps": 1, "datasets": {str(dataset): 1}})
        return cli("train", blend, "--model", model, "--steps", 1, *flags).stderr

    ids = make_dataset([[1, 300]], pack_size=8)
    assert f"{ids} needs 301" in said(ids)
    assert "end after 3" in said("../long", "--steps", 4)
    assert "long has one of" in said(
        "../long",
        *("--model-config", "rope_parameters={rope_type: dynamic, factor: 2}"),
        *("--model-config", "max_position_embeddings=32"),
    )
    alike = write_texts(tmp_path / "alike.jsonl", [f"{'the same start ' * 3}{n}" for n in range(3)])
    build(alike, tmp_path / "trees", share_prefixes=True)
    assert f"thdpack build {tmp_path / 'trees'}" in said(tmp_path / "trees", "--backend", "te")
    pair = {"prompt": "2+2=", "chosen": "4", "rejected": "5"}
    build(write_rows(tmp_path / "pairs.jsonl", [pair]), tmp_path / "pairs")
    for words in ("pairs holds preference pairs", "examples/dpo.py", "chosen side alone, give --"):
        assert words in said(tmp_path / "pairs")
    rewarded = write_rows(tmp_path / "rewarded.jsonl", [{"text": "abc", "reward": 1}])
    build(rewarded, tmp_path / "rewarded", keep_fields="reward")
    assert "does not use: reward" in said(tmp_path / "rewarded")


def refusal_on_own_blend(settings, blends):
    with pytest.raises(ThdpackError) as caught:
        train(replace(settings, dataset=blends[torch.distributed.get_rank()]))
    return str(caught.value)


def test_ranks_with_different_blends_are_refused(blend_of, model):
    other = SECOND | {"datasets": {"../web": 1, "../long": 3}}
    blends = [blend_of(FIRST, SECOND), blend_of(FIRST, other, name="other")]
    first, second = on_ranks(2, refusal_on_own_blend, options("", model), blends)
    assert first == second
    assert "the share of dataset 1 in stage 2 is 1/2 on rank 0 and 1/4 on rank 1" in first
