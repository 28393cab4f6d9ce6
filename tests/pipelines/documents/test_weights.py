"""Weights on messages, parts, rows and tokens."""

import json
import math
from itertools import groupby

import numpy as np
import pytest
from encoding_helpers import (
    GPT2_LIKE,
    SMOLLM2_LIKE,
    T5_LIKE,
    auto_tokenizer,
    documents,
    encode,
    template,
    template_tokenizer,
    turns,
)


def weights(encoded):
    """A weight for each token, with 0 where it is no target."""
    assert not encoded.errors, encoded.errors
    return encoded.loss_mask * encoded.values.get("weight", 1)


def weighed(row, tokenizer="bytes", **options):
    """The text and the weight of each run of targets, with `$` for a special token of `bytes`."""
    encoded = encode([row], tokenizer, **options)

    def text(ids):
        if tokenizer != "bytes":
            return auto_tokenizer(tokenizer).decode(ids)
        return bytes(id_ if id_ < 256 else ord("$") for id_ in ids).decode()

    runs = groupby(
        zip(weights(encoded).tolist(), encoded.ids.tolist(), strict=True), lambda t: t[0]
    )
    return [(text([id_ for _, id_ in run]), weight) for weight, run in runs if weight]


def retried(first, second=None):
    messages = turns("q", "bad", "again", "good")
    messages[1] |= first
    messages[3] |= second or {}
    return {"messages": messages}


def parts(*given):
    return [{"type": "text", "text": text, "weight": weight} for text, weight in given]


@pytest.mark.parametrize("name", ["weight", "loss_scale", "loss_weight", "loss_mask"])
def test_a_replys_weight_covers_its_targets(name):
    for value in (0.5, "0.5", [0.5], np.float32(0.5)):
        assert weighed(retried({name: value}, {name: 2})) == [("bad$", 0.5), ("good$", 2)]


def test_a_switch_takes_a_weight_only_if_it_is_named():
    assert weighed(retried({"loss": 2.5})) == [("bad$", 1), ("good$", 1)]
    assert weighed(retried({"loss": 2.5}), loss_field="loss") == [("bad$", 2.5), ("good$", 1)]


def test_zeros_and_ones_are_only_a_mask():
    rows = [retried({"weight": 0.0}, {"weight": 1.0}), retried({"weight": 2}) | {"loss_weight": 0}]
    assert encode(rows, "bytes").values == {}
    assert encode([{"input_ids": [1, 2], "loss_weights": [0.0, 1.0]}], None).values == {}


def test_weights_that_cover_the_same_text_multiply():
    row = retried({"weight": 0.5, "content": parts(("b", 3), ("a", 0), ("d", None))})
    row |= {"loss_weight": 4, "loss_mask": [0, 1, 0, 0.25]}
    assert weighed(row) == [("b", 6), ("d$", 2), ("good$", 1)]
    assert encode([row] * 2, "bytes").remarks.notes.counts == {"weighted_row": 2}


@pytest.mark.parametrize(
    "tokenizer", [SMOLLM2_LIKE, template_tokenizer()], ids=["smollm2", "template"]
)
@pytest.mark.parametrize("spelled", ["", "<|im_end|>"])
def test_a_token_has_the_weight_of_its_last_target_character(tokenizer, spelled):
    said = parts((f"é{spelled} ", 2), ("the ", 0.5), ("user ", 0.25), ("the", 0))
    found = weighed({"messages": turns("q", said)}, tokenizer, chat_template=template("qwen2_5"))
    assert found == [(f"é{spelled}", 2), (" the", 0.5), (" user the", 0.25), ("<|im_end|>", 1)]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_training", "glm4moe", "gptoss", "llama3_1"])
@pytest.mark.parametrize("targets", ["assistant", "last", "each"])
def test_each_replys_weight_lies_where_it_alone_would_be_trained(name, targets):
    def encoded(given):
        messages = turns(*"aAbBcC")
        for message, weight in zip(messages[1::2], given, strict=True):
            message |= {"weight": weight, "reasoning_content": "Hm", "thinking": "Hm"}
        options = {"chat_template": template(name), "targets": targets}
        return encode([{"messages": messages}], template_tokenizer(), **options)

    found, plain = encoded([0.5, 2, 4]), encoded([1, 1, 1])
    assert documents(found) == documents(plain)
    for weight, alone in zip([0.5, 2, 4], np.eye(3).tolist(), strict=True):
        own = encoded(alone)
        assert found.ids[weights(found) == weight].tolist() == own.ids[own.loss_mask].tolist()


def test_under_targets_all_a_row_weighs_everything_and_a_user_its_text():
    row = retried({"weight": 0.5}) | {"loss_weight": 2}
    row["messages"][2]["weight"] = 4
    found = weighed(row, targets="all")
    assert [run for run in found if run[1] != 2] == [("bad$", 1), ("again", 8)]
    assert weights(encode([row], "bytes", targets="all")).all()
    assert weighed(retried({}) | {"loss_weight": 0.5}) == [("bad$", 0.5), ("good$", 0.5)]


def test_pieces_ranges_and_calls():
    pieces = [{"role": "assistant", "content": text, "loss_scale": 2} for text in ("No, ", "yes")]
    pieces[0]["loss_scale"] = 0.5
    assert weighed({"messages": turns("q") + pieces}) == [("No, ", 0.5), ("yes", 2), ("$", 1)]
    ranged = retried({"train_detail": [{"begin_offset": 1, "end_offset": 2, "weight": 2}]})
    assert weighed(ranged)[:2] == [("ad", 2), ("$", 1)]
    call = {"role": "tool_call", "content": '{"name": "f", "arguments": {}}', "loss_scale": 3}
    row = {"messages": [*turns("q", "wait"), call]}
    found = weighed(row, SMOLLM2_LIKE, chat_template=template("qwen2_5"))
    assert [weight for _, weight in found] == [1, 3]
    assert found[0][0] == "wait" and '"f"' in found[1][0]
    row["messages"].append(call | {"loss_scale": 2})
    notes = encode([row], SMOLLM2_LIKE, chat_template=template("qwen2_5")).remarks.notes
    assert notes.counts["weight_not_applied"] == 1


def test_replies_that_a_template_merges_need_one_weight():
    source = """{% for m in messages %}{% if m.role == 'user' %}<|im_start|>{{ m.content }}
        {%- elif loop.previtem.role == 'user' %}<|im_start|>A{{ m.content }}
        {%- if loop.nextitem and loop.nextitem.role != 'user' %}{{ loop.nextitem.content }}
        {%- endif %}<|im_end|>{% endif %}{% endfor %}
        {%- if add_generation_prompt %}<|im_start|>A{% endif %}"""
    merged = [[{"role": "assistant", "content": "a", "weight": w} for w in (2, n)] for n in (2, 3)]
    rows = [{"messages": [*turns("q"), *replies, *turns("r", "b")]} for replies in merged]
    errors = encode(rows, SMOLLM2_LIKE, chat_template=source).errors
    assert {row: error.reason for row, error in errors.items()} == {1: "uncertain_mask"}


def test_rows_without_a_template():
    pair = {"prompt": "q", "completion": "a"}
    assert weighed(pair | {"loss_weight": 0.5}) == [("a$", 0.5)]
    assert weighed(pair | {"loss_mask": [0.25, 2], "loss_scale": 2}) == [("q", 0.5), ("a$", 4)]
    segments = [{"text": "a ", "label": True, "weight": 2}, {"text": "b ", "label": False}]
    row = {"segments": [*segments, {"text": "the", "label": True, "weight": 0.5}]}
    assert weighed(row) == [("a ", 2), ("the$", 0.5)]
    for tokenizer in (GPT2_LIKE, T5_LIKE):
        assert [weight for _, weight in weighed(row, tokenizer)] == [2, 0.5]


@pytest.mark.parametrize("value", [-0.5, math.inf, "nan", 1e39, 1e-50])
def test_a_weight_that_cannot_be_used_makes_a_bad_row(value):
    for row in (retried({"weight": value}), {"input_ids": [1, 2], "loss_weights": [1, value]}):
        assert list(encode([row], "bytes").errors) == [0]
    overflowing = retried({"weight": 1e30}) | {"loss_weight": 1e30}
    assert "float32" in encode([overflowing], "bytes").errors[0].message


@pytest.mark.parametrize("container", [list, np.array, json.dumps])
@pytest.mark.parametrize("name", ["loss_mask", "loss_weights", "loss_scale", "weights", "mine"])
def test_weights_on_token_ids(name, container):
    row = {"input_ids": [1, 2, 3, 4, 0], name: container([0, 0.5, 2, 3, 1])}
    row |= {"labels": [-100, 2, -100, 4, -100], "attention_mask": [1, 1, 1, 1, 0]}
    encoded = encode([{"input_ids": [7, 8]}, row], None, loss_field="mine")
    assert weights(encoded).tolist() == [1, 1, 0, 0.5, 0, 3]
    assert not encoded.remarks.ignored.counts


def test_weights_on_packed_rows():
    packed = {"input_ids": [1, 2, 3, 4, 5], "seq_lengths": [2, 3], "loss_weight": 2}
    encoded = encode([packed | {"loss_weights": [0, 0.5, 0, 1, 2]}], None)
    assert (encoded.lengths.tolist(), weights(encoded).tolist()) == ([2, 3], [0, 1, 0, 2, 4])
    shifted = {"input_ids": [1, 2, 3, 4, 5], "seq_start_id": [0, 2]}
    encoded = encode([shifted | {"loss_mask": [0.5, 0, 1, 2, 0]}], None)
    assert weights(encoded).tolist() == [0, 0.5, 0, 1, 2]


def test_weights_of_another_length_are_something_else():
    encoded = encode([{"input_ids": [1, 2, 3], "weights": [0.5], "weight": 70}], None)
    assert (encoded.values, encoded.remarks.ignored.counts) == ({}, {"weights": 1, "weight": 1})
