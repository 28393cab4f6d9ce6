"""Preference rows become groups of two documents, with the ids and targets of TRL's DPOTrainer."""

import types

import pytest
from encoding_helpers import (
    GPT2_LIKE,
    SMOLLM2_LIKE,
    auto_tokenizer,
    documents,
    encode,
    encoder_for,
    runs,
    spec_of,
    template,
    template_tokenizer,
    turns,
)

from thdpack import ThdpackError
from thdpack.pipelines.documents import detect
from thdpack.pipelines.options import SourceOptions

ASKED = [{"role": "system", "content": "Be brief."}, *turns("Hi", "Yes?", "Is the café wet?")]
GOOD, BAD = ({"role": "assistant", "content": text} for text in ("It is.", "It is not."))
TIDE = {"name": "tide", "description": "Its height", "parameters": {"type": "object"}}
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"at": "noon"}}}
CALLING = [GOOD | {"content": "", "tool_calls": [CALL]}, {"role": "tool", "content": "high"}, GOOD]
CONVERSATIONAL = [
    {"prompt": ASKED, "chosen": [GOOD], "rejected": [BAD]},
    {"chosen": [*ASKED, GOOD], "rejected": [*ASKED, BAD]},
    {"chosen": [*ASKED, GOOD, *turns("Sure?", "Yes.")], "rejected": [*ASKED, GOOD]},
    {"prompt": ASKED, "chosen": [GOOD], "rejected": [BAD | {"content": ""}]},
    {
        "prompt": ASKED,
        "chosen": CALLING,
        "rejected": [BAD],
        "tools": [{"type": "function", "function": TIDE}],
        "chat_template_kwargs": {"enable_thinking": False},
    },
]


def by_trl(row, tokenizer):
    """Each side's ids and mask."""
    from trl import DPOTrainer

    class Rows(list):  # a Dataset would fill each message with the keys of all others
        def map(self, function, fn_kwargs=None):
            return Rows(each | function(dict(each), **fn_kwargs or {}) for each in self)

    trainer = types.SimpleNamespace(_tokenizer=tokenizer)
    settings = types.SimpleNamespace(max_length=None)
    (made,) = DPOTrainer._prepare_dataset(trainer, Rows([row]), tokenizer, settings, "train")
    prompt = made["prompt_ids"]
    sides = (made["chosen_ids"], made["rejected_ids"])
    return [(prompt + side, [False] * len(prompt) + [True] * len(side)) for side in sides]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "glm4moe", "gptoss"])
def test_conversations_are_encoded_as_trl_does(name):
    folder = template_tokenizer(chat_template=template(name))
    for row in CONVERSATIONAL:
        encoded = encode([row], folder)
        assert documents(encoded) == by_trl(row, auto_tokenizer(folder))
        assert encoded.group_sizes.tolist() == [2, 2]
        assert not encoded.remarks.ignored.counts or "chat_template_kwargs" in row


@pytest.mark.parametrize(
    "tokenizer",
    [GPT2_LIKE, SMOLLM2_LIKE, template_tokenizer()],
    ids=["gpt2", "smollm2", "template"],
)
def test_strings_are_encoded_as_trl_does(tokenizer):
    eos = auto_tokenizer(tokenizer).eos_token
    for row in (
        {"prompt": "The sky is", "chosen": " blue.", "rejected": " green."},
        {"prompt": "Ask the use", "chosen": f"r.{eos}", "rejected": " of é"},
        {"chosen": "The sky is blue.", "rejected": "The sky is green."},
        {"chosen": "The sky is blue", "rejected": "The sky is blue today"},
    ):
        assert documents(encode([row], tokenizer)) == by_trl(row, auto_tokenizer(tokenizer))


def spoken(message):
    who = {"user": "human", "assistant": "gpt"}.get(message["role"], message["role"])
    return {"from": who, "value": message["content"]}


QUESTION, SYSTEM, HISTORY = ASKED[-1]["content"], {"system": "Be brief."}, [["Hi", "Yes?"]]
TEXTS = {"chosen": GOOD["content"], "rejected": BAD["content"]}
SAME_PAIR = {
    "sharegpt": {
        "conversations": list(map(spoken, ASKED[1:])),
        "chosen": spoken(GOOD),
        "rejected": spoken(BAD),
        **SYSTEM,
    },
    "alpaca": {"instruction": QUESTION, "input": "", "history": HISTORY, **TEXTS, **SYSTEM},
    "orca": {"question": QUESTION, "history": HISTORY, **TEXTS, **SYSTEM},
    "ultrafeedback": {"prompt": QUESTION, **CONVERSATIONAL[1], "messages": [*ASKED, GOOD]},
    "repeated prompt": {"prompt": ASKED, **CONVERSATIONAL[1]},
    "swift": {"messages": [*ASKED, GOOD], "rejected_response": BAD["content"]},
    "swift whole": {"messages": [*ASKED, GOOD], "rejected_messages": [*ASKED, BAD]},
    "openai": {
        "input": {"messages": ASKED},
        "preferred_output": [GOOD],
        "non_preferred_output": [BAD],
    },
    "any case": {"Prompt": ASKED, "CHOSEN": [GOOD], "Rejected": [BAD], "label": 0},
}


@pytest.mark.parametrize("layout", SAME_PAIR)
def test_other_layouts_give_the_same_pair(layout):
    expected = by_trl(CONVERSATIONAL[0], auto_tokenizer(SMOLLM2_LIKE))
    encoded = encode([SAME_PAIR[layout]], SMOLLM2_LIKE)
    assert documents(encoded) == expected
    assert encoded.remarks.ignored.counts.keys() <= {"messages", "label"}


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"rejected": None}, "null_field"),
        ({"rejected": []}, "bad_pair"),
        ({"rejected": "[]"}, "bad_pair"),
        ({"rejected": 3}, "wrong_type"),
        ({"chosen": [GOOD | {"weight": 0}]}, "bad_pair"),
        ({"rejected": [BAD | {"content": "\ud800"}]}, "lone_surrogate"),
        ({"prompt": []}, "bad_pair"),
    ],
)
def test_a_pair_with_an_unusable_side_is_one_bad_row(fault, reason):
    good = CONVERSATIONAL[0]
    encoded = encode([good, good | fault, good], SMOLLM2_LIKE)
    assert {row: error.reason for row, error in encoded.errors.items()} == {1: reason}
    assert encoded.group_sizes.tolist() == [2, 2, 0, 2, 2]
    pair = documents(encode([good], SMOLLM2_LIKE))
    assert documents(encoded) == [*pair, ([], []), *pair]


def test_identical_and_empty_sides_are_kept_and_counted():
    sides = [("a", "a"), ("a", ""), ("", ""), ("a", "b")]
    rows = [{"prompt": "q", "chosen": chosen, "rejected": other} for chosen, other in sides]
    encoded = encode(rows, "bytes")
    assert list(encoded.errors) == [2]
    assert encoded.documents_per_row.tolist() == [2, 2, 1, 2]
    assert encoded.remarks.notes.first_rows == {"identical_sides": 0, "empty_side": 1}
    unasked = encode([{"context": "q", "chosen": "a", "rejected": "b"}], "bytes")
    assert unasked.remarks.notes.counts == {"pair_without_prompt": 1}


def test_a_completions_flags_and_weights_hold():
    chosen = [GOOD | {"weight": 0.5}, {"role": "user", "content": "Sure?", "loss_weight": 0}, BAD]
    row = {"prompt": [ASKED[1] | {"weight": 0}], "chosen": chosen, "rejected": [BAD]}
    encoded, reference = encode([row], SMOLLM2_LIKE), auto_tokenizer(SMOLLM2_LIKE)
    assert runs(reference, encoded.ids, encoded.values["weight"] == 0.5) == ["It is.<|im_end|>"]
    assert "Sure?" not in "".join(runs(reference, encoded.ids, encoded.loss_mask))


def test_what_is_no_pair():
    def kind(*rows, **options):
        return detect(list(rows), SourceOptions(**options), spec_of("bytes")).kind

    plain = {"messages": [*ASKED, GOOD]}
    assert kind(SAME_PAIR["swift"], plain) == "preference"
    assert kind(SAME_PAIR["swift"], plain, plain) == "chat"
    assert kind(SAME_PAIR["swift"], ignore_fields="rejected_response") == "chat"
    assert kind(plain | {"rejected": True}) == "chat"
    assert kind({"text": "a", **TEXTS}) == "text"
    assert kind(plain | {"chosen_ids": [1], "rejected_ids": [2]}) == "chat"
    assert kind(CONVERSATIONAL[1], messages_field="chosen") == "chat"
    with pytest.raises(ThdpackError, match="cannot be split"):
        kind(CONVERSATIONAL[0], overlong="split")


def test_ids_are_read_as_trl_collates_them():
    from trl.trainer.dpo_trainer import DataCollatorForPreference

    row = {"prompt_ids": [1, 2, 3], "chosen_ids": [4, 5], "rejected_ids": [4, 6]}
    batch = DataCollatorForPreference(pad_token_id=0)([row])
    expected = list(
        zip(*(batch[k].tolist() for k in ("input_ids", "completion_mask")), strict=True)
    )
    assert documents(encode([row], None)) == expected
    assert documents(encode([row | TEXTS], None, format="tokens")) == expected
    labelled = {
        "prompt_input_ids": [1],  # which labels make needless
        "chosen_input_ids": [1, 2, 3, 4, 5],
        "chosen_labels": [-100, -100, -100, 4, 5],
        "rejected_input_ids": [1, 2, 3, 4, 6, 0],
        "rejected_labels": [-100, -100, -100, 4, 6, -100],
        "rejected_attention_mask": [1, 1, 1, 1, 1, 0],
    }
    assert documents(encode([labelled], None)) == expected
    whole = {"input_ids_chosen": [1, 2, 3], "input_ids_rejected": [1, 2, 4]}
    assert documents(encode([whole], None)) == [([1, 2, 3], [0, 0, 1]), ([1, 2, 4], [0, 0, 1])]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"chosen_ids": [1, 2, 3], "rejected_ids": [1, 2, 4]}, "bad_pair"),
        ({"rejected_ids": []}, "bad_pair"),
        ({"rejected_attention_mask": [1, 2]}, "bad_pair"),
        ({"prompt_ids": None}, "null_field"),
        ({"chosen_ids": [999]}, "bad_token_id"),
    ],
)
def test_a_bad_pair_of_ids_is_one_bad_row(fault, reason):
    good = {"prompt_ids": [1, 2], "chosen_ids": [3], "rejected_ids": [4, 5]}
    encoder = encoder_for([good], "bytes")
    assert encoder.encode([good | fault]).errors[0].reason == reason
    assert encoder.encode([good | fault, good]).ids.tolist() == [1, 2, 3, 1, 2, 4, 5]
