"""Whole runs: the optimizer, evaluation, metrics, checkpoints and the final model."""

import math
import os
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from gloo_ranks import on_ranks, start
from plain_training import (
    assert_same_steps,
    document_loss,
    open_model,
    options,
    random_documents,
    read_metrics,
    reference,
    run,
    save_model,
    tiny_config,
)
from torch.distributed.checkpoint import filesystem

from thdpack.packing.errors import ThdpackError
from thdpack.packing.storage import Location
from thdpack.train import train_step
from thdpack.train.backends.torch import TorchBackend
from thdpack.train.checkpoint.run_folder import RunFolder
from thdpack.train.model import weights
from thdpack.train.optimizer import AdamW
from thdpack.train.trainer import train

DOCUMENTS = random_documents([60, 31, 20, 64, 7, 40, 9, 50, 3, 11])  # five packs of 64
TINY_LLAMA = Path(__file__).parents[2] / "examples" / "tiny-llama"


@pytest.fixture(scope="module")
def dataset(make_dataset):
    return make_dataset(DOCUMENTS, pack_size=64, shard_packs=2)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture
def settings(dataset, llama, tmp_path):
    return options(dataset, llama, steps=4, global_batch=2, out=tmp_path / "run")


def assert_same_weights(path, model):
    saved = open_model(path).state_dict()
    torch.testing.assert_close(saved, model.state_dict(), atol=5e-5, rtol=0)


def test_warm_up_cosine_decay_and_clipping_give_the_reference_model(settings):
    settings = replace(
        settings, steps=6, schedule="cosine", warmup_steps=2, weight_decay=0.5, clip_norm=0.2
    )
    waves = [(1 + math.cos(math.pi * quarter / 4)) / 2 for quarter in (1, 2, 3, 4)]
    rates = [5e-4, 1e-3, *(1e-4 + 9e-4 * wave for wave in waves)]
    expected, model = reference(settings, DOCUMENTS, rates=rates)
    records = run(settings)
    assert [record["lr"] for record in records] == pytest.approx(rates)
    assert_same_steps(records, expected)
    assert_same_weights(settings.out, model)


@pytest.mark.parametrize("kind", ["qwen3", "qwen3_moe"])
def test_resuming_twice_on_other_topologies_across_an_epochs_end(settings, tmp_path, kind):
    model = save_model(tmp_path / "model", kind)
    (tmp_path / "model" / "chat_template.jinja").write_text("{{ messages }}")
    settings = replace(settings, model=model, steps=6, metrics=tmp_path / "metrics")
    expected, trained = reference(settings, DOCUMENTS)
    resumed = replace(settings, resume=True, global_batch=None)
    on_ranks(2, train, replace(settings, steps=2))
    on_ranks(3, train, replace(resumed, steps=4, cp_size=3))
    on_ranks(1, train, resumed)
    records = read_metrics(settings.metrics)
    assert [(r["step"], r["epoch"]) for r in records] == [(n + 1, n // 3) for n in range(6)]
    assert_same_steps(records, expected)
    assert_same_weights(settings.out, trained)
    assert RunFolder(settings.out).steps() == [4, 6]
    assert (settings.out / "chat_template.jinja").read_text() == "{{ messages }}"


def test_a_resume_that_would_not_continue_the_run_is_refused(settings, make_dataset, tmp_path):
    run(replace(settings, steps=2))
    tiny_config("llama", hidden_size=16).save_pretrained(tmp_path / "narrow")
    resumed = replace(settings, resume=True)
    for words, wrong in {
        "Pass --resume": settings,
        "fingerprint": replace(resumed, dataset=str(make_dataset(DOCUMENTS[1:], pack_size=64))),
        "global_batch": replace(resumed, global_batch=3),
        "seed": replace(resumed, seed=1),
        "other parameters": replace(resumed, model=str(tmp_path / "narrow")),
        "past the 1 asked for": replace(resumed, steps=1),
    }.items():
        with pytest.raises(ThdpackError, match=words):
            train(wrong)
    assert train(replace(resumed, steps=2)).last is None


def test_a_model_that_transformers_cannot_initialize_resumes(settings, tmp_path):
    settings = replace(settings, model=save_model(tmp_path / "model", "apertus"), steps=2)
    run(replace(settings, steps=1))
    assert_same_steps(run(replace(settings, resume=True)), reference(settings, DOCUMENTS)[0][1:])


def die_in_second_save(settings):
    commit = RunFolder.commit_checkpoint

    def die_or_commit(folder, state, *arguments):
        if state.step == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        commit(folder, state, *arguments)

    RunFolder.commit_checkpoint = die_or_commit
    train(settings)


def test_a_crash_during_a_save_leaves_the_previous_checkpoint_usable(settings, tmp_path):
    settings = replace(settings, save_every=1, keep_checkpoints=1, metrics=tmp_path / "metrics")
    process = start(die_in_second_save, settings)
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert RunFolder(settings.out).steps() == [1]
    train(replace(settings, resume=True))
    assert_same_steps(read_metrics(settings.metrics), reference(settings, DOCUMENTS)[0])
    assert os.listdir(settings.out / "checkpoints") == ["step-00000004"]


def test_the_final_model_replaces_the_runs_own_weights_and_no_others(settings):
    train(replace(settings, steps=1))
    own, other = (settings.out / f"model-{n}.safetensors" for n in ("00001-of-00002", "best"))
    own.write_text("an earlier export")
    other.write_text("mine")
    train(replace(settings, steps=2, resume=True))
    assert not own.exists()
    assert other.read_text() == "mine"


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="writes to /dev/full")
def test_a_full_disk_gets_a_message_and_harms_no_checkpoint(settings, monkeypatch):
    def on_a_full_disk(self, path, mode):
        return open("/dev/full" if "w" in mode else path, mode)

    run(replace(settings, steps=1))
    monkeypatch.setattr(filesystem.FileSystem, "create_stream", on_a_full_disk)
    with pytest.raises(ThdpackError, match="No space left"):
        train(replace(settings, resume=True))
    assert RunFolder(settings.out).steps() == [1]


def terminate_last_rank_in_step_2(settings):
    update, calls = AdamW.update, []

    def signal_and_update(*arguments):
        calls.append(None)
        if len(calls) == 2 and os.environ["RANK"] == "1":
            os.kill(os.getpid(), signal.SIGTERM)
        return update(*arguments)

    AdamW.update = signal_and_update
    return train(settings)


def test_sigterm_on_one_rank_saves_the_step_on_all(settings):
    results = on_ranks(2, terminate_last_rank_in_step_2, settings)
    assert [(result.step, result.finished) for result in results] == [(2, False)] * 2
    assert_same_steps(run(replace(settings, resume=True)), reference(settings, DOCUMENTS)[0][2:])


def test_evaluation_is_the_mean_over_all_targets_and_leaves_training_alone(settings, make_dataset):
    held_out = random_documents([30, 12, 25, 2, 29], seed=1)
    data = str(make_dataset(held_out, pack_size=32))
    settings = replace(settings, steps=3, eval_dataset=data, eval_every=2, cp_size=2)
    records = on_ranks(4, run, settings)[0]
    expected, model = reference(settings, DOCUMENTS)
    assert_same_steps(records, expected)
    assert ["eval_loss" in record for record in records] == [False, True, True]
    loss = sum(document_loss(model, document)[0].item() for document in held_out)
    assert records[-1]["eval_target_tokens"] == 93
    assert records[-1]["eval_loss"] == pytest.approx(loss / 93, rel=1e-4)


def most_whole_layers(settings):
    """Train, and count how many layers this rank ever held whole while the model was built."""
    fully_shard, counts = weights.fully_shard, []

    def count_and_shard(unit, **arguments):
        counts.append(sum(type(p) is torch.nn.Parameter and not p.is_meta for p in routers()))
        return fully_shard(unit, **arguments)

    def remember(model):
        layers[:] = layers_of(model)
        return layers

    def routers():
        return [layer.mlp.gate.weight for layer in layers]

    layers, layers_of = [], weights.layers_of
    weights.layers_of, weights.fully_shard = remember, count_and_shard
    return run(settings), max(counts)


def test_random_weights_come_a_layer_at_a_time_and_depend_on_the_seed_alone(settings, tmp_path):
    changes = {"num_hidden_layers": 3, "output_router_logits": True, "router_aux_loss_coef": 0.5}
    tiny_config("qwen3_moe", **changes).save_pretrained(tmp_path)
    settings = replace(settings, model=str(tmp_path / "config.json"), steps=1, lr=0)
    alone = run(settings)
    settings, saved = replace(settings, out=None), str(settings.out)
    (together, whole), (_, whole_on_peer) = on_ranks(2, most_whole_layers, settings)
    assert whole == whole_on_peer == 1
    assert_same_steps(together, alone)
    as_configured = replace(settings, model=saved, router_loss_coef=0.5)
    assert_same_steps(alone, reference(as_configured, DOCUMENTS)[0])
    assert run(replace(settings, seed=1))[0]["loss"] != alone[0]["loss"]


def test_bfloat16_keeps_float32_master_weights(settings, llama):
    # One step of 1e-3 is less than half of bfloat16's spacing at 1, where the norms' weights are.
    run(replace(settings, dtype="bfloat16", steps=12))
    norm = open_model(settings.out).model.norm.weight
    assert (norm != 1).any()


def test_the_next_pack_is_planned_after_this_ones_backward_pass(settings, monkeypatch):
    events = []

    def logged(event, function):
        return lambda *arguments: events.append(event) or function(*arguments)

    monkeypatch.setattr(TorchBackend, "plan", logged("plan", TorchBackend.plan))
    monkeypatch.setattr(torch.Tensor, "backward", logged("backward", torch.Tensor.backward))
    monkeypatch.setattr(train_step, "sum_over_ranks", logged("wait", train_step.sum_over_ranks))
    run(replace(settings, steps=2, out=None))
    assert " ".join(events) == "plan backward plan backward plan wait backward plan backward wait"


def test_the_command_trains_an_epoch_and_reports_it(cli, dataset, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    outputs = ["--metrics", tmp_path / "new" / "metrics", "--tensorboard", tmp_path / "board"]
    result = cli("train", dataset, "--model", TINY_LLAMA, "--balance-window", 2, *outputs)
    records = read_metrics(tmp_path / "new" / "metrics")
    assert result.stdout == f"Trained 5 step(s). Last loss: {records[-1]['loss']:.4f}.\n"
    assert "step 5/5" in result.stderr
    assert sum(record["real_tokens"] for record in records) == sum(map(len, DOCUMENTS))
    for record in records:
        assert record["rows"] == 64
        assert 0 <= record["data_wait_seconds"] < record["step_seconds"]
        assert record["peak_memory_bytes"] > 0
        for name in ("rows", "real_tokens", "target_tokens"):
            assert record[f"{name}_per_second"] == record[name] / record["step_seconds"]
    events = EventAccumulator(str(tmp_path / "board")).Reload().Scalars("loss")
    assert {e.step: e.value for e in events} == pytest.approx(
        {r["step"]: r["loss"] for r in records}
    )
    assert cli("train", dataset, "--model", TINY_LLAMA, "--steps", 1, "--quiet").stderr == ""


def test_a_remote_dataset_trains_through_the_cache(settings, dataset, s3, tmp_path):
    for file in filter(Path.is_file, dataset.rglob("*")):
        (Location(s3) / file.relative_to(dataset).as_posix()).write(file.read_bytes())
    records = run(replace(settings, dataset=s3, cache_dir=tmp_path / "cache", out=None))
    assert_same_steps(records, reference(settings, DOCUMENTS)[0])
    assert any((tmp_path / "cache").iterdir())


def test_a_damaged_shard_is_never_trained_on(settings, dataset, tmp_path):
    copy = shutil.copytree(dataset, tmp_path / "copy")
    shard = sorted(copy.glob("shards/*"))[1]
    data = bytearray(shard.read_bytes())
    data[len(data) // 2] ^= 1
    shard.write_bytes(data)
    with pytest.raises(ThdpackError, match=shard.name):
        train(replace(settings, dataset=str(copy), steps=3))
    assert not settings.out.exists()
