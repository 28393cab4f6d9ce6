"""A run warns if its final model would get another chat template than its data went through."""

import json
import shutil

import pytest
from plain_training import options, run, tiny_config
from small_tokenizers import CHATML, smollm2_like
from transformers import AutoTokenizer

import thdpack
from thdpack.train.model.chat_template import template_warning
from thdpack.train.model.companions import Companions

ROWS = [
    {"messages": [{"role": "user", "content": "say 12"}, {"role": "assistant", "content": "12"}]}
]
OTHER = CHATML.replace("Be of use.", "Be brief.")


def pack(out, tokenizer, rows=ROWS, **settings):
    layout = {"pack_size": 64, "backend": "torch", "workers": 1}
    return thdpack.build(rows, out=out, tokenizer=str(tokenizer), **layout, **settings)


def with_template(folder, template):
    tokenizer = AutoTokenizer.from_pretrained(smollm2_like())
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("template", [CHATML, {"default": CHATML, "tool_use": OTHER}])
def test_the_models_own_template_passes(tmp_path, template):
    model = with_template(tmp_path / "model", template)
    assert template_warning(Companions(model), [pack(tmp_path / "data", model)]) is None


def test_a_base_model_gets_no_template_which_matters_only_for_conversations(tmp_path):
    base = Companions(with_template(tmp_path / "model", None))
    assert "gets none" in template_warning(base, [pack(tmp_path / "chat", smollm2_like())])
    texts = pack(tmp_path / "texts", smollm2_like(), [{"text": "say 12"}])
    assert template_warning(base, [texts]) is None


def test_a_run_warns_of_a_given_template_and_the_remedy_works(tmp_path, capsys):
    model, file, out = tmp_path / "model", tmp_path / "other.jinja", tmp_path / "run"
    tiny_config("llama", vocab_size=512, num_hidden_layers=1).save_pretrained(model)
    shutil.copytree(smollm2_like(), model, dirs_exist_ok=True)
    file.write_text(OTHER)
    data = pack(tmp_path / "data", model, chat_template=str(file))
    run(options(str(data.location), model, steps=1, out=out))
    assert "the final model gets that of --model" in capsys.readouterr().err
    assert json.loads((out / "tokenizer_config.json").read_text())["chat_template"] == CHATML

    shutil.copy(file, out / "chat_template.jinja")
    prompt = AutoTokenizer.from_pretrained(out).apply_chat_template(ROWS[0]["messages"])
    assert prompt["input_ids"] == data[0].documents()[0].input_ids.tolist()
    assert template_warning(Companions(out), [data]) is None
