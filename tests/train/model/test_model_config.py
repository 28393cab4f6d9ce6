"""`--model-config` against plain transformers with the same configuration."""

import json
import shutil
from dataclasses import replace

import pytest
from plain_training import (
    assert_same_steps,
    options,
    random_documents,
    read_metrics,
    reference,
    run,
    save_model,
    tiny_config,
)
from test_families import save_multimodal
from transformers import AutoConfig

from thdpack.packing.errors import ThdpackError
from thdpack.train.checkpoint.run_folder import RunFolder
from thdpack.train.model.overrides import flat_overrides, parse_value
from thdpack.train.model.support import read_config

DOCUMENTS = random_documents([60, 31, 20, 64])
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
LONGER = {"max_position_embeddings": 64, "rope_parameters": YARN | {"rope_theta": 50.0}}


@pytest.fixture(scope="module")
def dataset(make_dataset):
    return make_dataset(DOCUMENTS, pack_size=64)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    rope = {"rope_type": "default", "rope_theta": 50.0}
    folder = tmp_path_factory.mktemp("llama")
    return save_model(folder, "llama", max_position_embeddings=16, rope_parameters=rope)


def edited(model, folder, change):
    """A copy of the model, with its config.json changed by hand."""
    file = shutil.copytree(model, folder) / "config.json"
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))
    return str(folder)


def test_flags_and_a_file_train_as_an_edited_model_does(cli, dataset, llama, tmp_path):
    (tmp_path / "train.yaml").write_text(
        "model_config:\n  max_position_embeddings: 32\n"
        "  rope_parameters: {rope_type: yarn, original_max_position_embeddings: 16}\n"
    )
    result = cli(
        *("train", dataset, "--config", tmp_path / "train.yaml", "--model", llama, "--lr", 1e-3),
        *("--model-config", "max_position_embeddings=64"),
        *("--model-config", 'rope_scaling={"factor": 4}'),
        *("--steps", 2, "--out", tmp_path / "run", "--metrics", tmp_path / "metrics"),
    )
    assert result.exit_code == 0, result.output
    assert "Warning" not in result.stderr
    settings = options(dataset, llama, steps=2, global_batch=1)
    by_hand = edited(llama, tmp_path / "by-hand", lambda content: content.update(LONGER))
    expected = reference(replace(settings, model=by_hand), DOCUMENTS)[0]
    assert_same_steps(read_metrics(tmp_path / "metrics"), expected)
    assert expected[0]["loss"] != pytest.approx(reference(settings, DOCUMENTS)[0][0]["loss"], 1e-3)
    assert json.loads((tmp_path / "run/config.json").read_text()).items() >= LONGER.items()


def test_a_resume_may_change_it_and_keeps_what_it_does_not_name(dataset, llama, tmp_path, capsys):
    out = tmp_path / "run"
    settings = options(dataset, llama, global_batch=1, lr=0, out=out, resume=True, quiet=False)
    run(replace(settings, steps=1))
    second = run(replace(settings, steps=2, model_config=LONGER))
    assert "max_position_embeddings from 16 to 64" in capsys.readouterr().err
    third = run(replace(settings, steps=3))
    assert "Keeping the run's --model-config max_position_embeddings=64" in capsys.readouterr().err
    by_hand = edited(llama, tmp_path / "by-hand", lambda content: content.update(LONGER))
    expected = reference(replace(settings, steps=3, model=by_hand), DOCUMENTS)[0]
    assert_same_steps(second + third, expected[1:])
    assert json.loads(RunFolder(out).read(3)[0].config).items() >= LONGER.items()

    run(replace(settings, steps=4, model_config={"rope_scaling": None}))
    saved = AutoConfig.from_pretrained(out)
    assert saved.rope_parameters == {"rope_type": "default", "rope_theta": 50.0}
    assert saved.max_position_embeddings == 64
    with pytest.raises(ThdpackError, match="--model-config intermediate_size=8 has other param"):
        run(replace(settings, steps=5, model_config={"intermediate_size": 8}))


def test_it_reaches_the_text_decoder_of_a_multimodal_model(dataset, tmp_path):
    model = save_multimodal(tmp_path / "model")
    linear = {"rope_type": "linear", "factor": 8.0, "rope_theta": 20.0}
    overrides = {"rope_parameters.full_attention": linear, "text_config.sliding_window": 9}

    def change(content):
        content["text_config"]["rope_parameters"]["full_attention"] = linear
        content["text_config"]["sliding_window"] = 9

    settings = options(dataset, model, steps=1, global_batch=1, out=tmp_path / "run")
    by_hand = edited(model, tmp_path / "by-hand", change)
    expected = reference(replace(settings, model=by_hand), DOCUMENTS)[0]
    assert_same_steps(run(replace(settings, model_config=overrides)), expected)
    saved = AutoConfig.from_pretrained(settings.out).text_config
    assert (saved.rope_parameters["full_attention"], saved.sliding_window) == (linear, 9)


def test_an_older_config_json(tmp_path):
    llama3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    content = {"model_type": "llama", "rope_theta": 5e5, "rope_scaling": llama3}
    (tmp_path / "config.json").write_text(json.dumps(content))

    def read(**given):
        return read_config(str(tmp_path), flat_overrides(given))

    assert read(rope_theta=7).rope_parameters.items() >= (llama3 | {"rope_theta": 7.0}).items()
    linear = read(rope_scaling={"factor": 2, "type": "linear"}).rope_parameters
    assert linear == {"rope_type": "linear", "factor": 2.0, "rope_theta": 5e5}
    assert read(hidden_size=64).head_dim == 2


@pytest.mark.parametrize(
    ("text", "value"),
    [("1e6", 1e6), ("yarn", "yarn"), ("null", None), ("{a: [1, 2e-1]}", {"a": [1, 0.2]})],
)
def test_values(text, value):
    assert parse_value(text) == value


@pytest.mark.parametrize(
    ("pair", "words"),
    [
        ("max_position_embedings=64", "Did you mean max_position_embeddings?"),
        ("rope_parameters.facter=2", "Did you mean factor?"),
        ("hidden_size.factor=2", "hidden_size has no setting 'factor'"),
        ("rope_parameters.factor=2", "Set rope_parameters.rope_type too"),
        ("rope_parameters.rope_type=yarm", "Use one of default"),
        ("rope_parameters.rope_type=yarn", "factor"),
        ("max_position_embeddings=32k", "transformers refuses"),
        ("sliding_window=8", "transformers makes that null"),
        ("dtype=float16", "cannot change dtype"),
        ("rope_parameters={a", "JSON or YAML"),
        ("rope_theta", "KEY=VALUE"),
    ],
)
def test_a_mistake_is_refused(cli, dataset, tmp_path, pair, words):
    tiny_config("qwen3").save_pretrained(tmp_path)
    result = cli("train", dataset, "--model", tmp_path, "--model-config", pair)
    assert result.exit_code in (1, 2)
    assert words in result.stderr
