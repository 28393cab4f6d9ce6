"""What a row says about training on its replies: loss flags, KTO's labels and preference data."""

import json
import shlex

import numpy as np
import pytest
from encoding_helpers import document, documents, encode, encoder_for, spec_of, turns

from thdpack.packing.errors import ThdpackError
from thdpack.pipelines.documents import detect
from thdpack.pipelines.documents.chat.messages import read_conversation
from thdpack.pipelines.options import SourceOptions


def trained(row, **options):
    """The targets of a row under the `bytes` tokenizer, with `$` for a special token."""
    ids, mask = document(row, "bytes", **options)
    return bytes(id_ if id_ < 256 else ord("$") for id_ in np.array(ids)[mask]).decode()


def notes(row, **options):
    return encode([row], "bytes", **options).remarks.notes.counts


def read(row):
    return read_conversation(row, detect([row], SourceOptions(), spec_of("bytes")))


def retried(**first_reply):
    messages = turns("q", "bad", "again", "good")
    messages[1] |= first_reply
    return {"messages": messages}


@pytest.mark.parametrize(
    "name", ["weight", "loss", "loss_scale", "loss_weight", "loss_mask", "train", "training"]
)
def test_flags_on_messages(name):
    for off in (False, 0, 0.0, "false", "False", "0", "0.0", np.int8(0), [0]):
        assert trained(retried(**{name: off})) == "good$"
    for on in (True, 1, 1.0, "TRUE", "1", None, "", float("nan")):
        assert trained(retried(**{name: on})) == "bad$good$"
    assert read(retried(**{name: 0})).switched_off == {1}
    assert not encode([retried(**{name: 0})], "bytes").remarks.ignored.counts


def test_the_keys_of_a_sharegpt_message_match_in_any_case():
    said = [("human", "q", 0), ("gpt", "bad", 0), ("human", "again", 0), ("gpt", "good", 1)]
    for key, options in (("Weight", {}), ("Keep", {"loss_field": "Keep"})):
        row = {"conversations": [{"from": who, "value": what, key: on} for who, what, on in said]}
        assert trained(row, **options) == "good$"


def test_masked_is_inverted_and_off_wins():
    assert trained(retried(masked=True)) == "good$"
    assert trained(retried(masked=False)) == "bad$good$"
    assert trained(retried(loss=True, loss_scale=0)) == "good$"


@pytest.mark.parametrize("value", ["perhaps", -1, {"a": 1}, [0, 1]])
def test_a_flag_that_cannot_be_read_is_refused(value):
    assert "loss flag 'train'" in encode([retried(train=value)], "bytes").errors[0].message


def test_a_key_that_only_has_a_flags_name_can_be_left_unread():
    row, path = retried(training="sft"), "messages[].training"
    assert f"--ignore-fields '{path}'" in encode([row], "bytes").errors[0].message
    assert trained(row, ignore_fields=path) == "bad$good$"
    assert encode([row], "bytes", ignore_fields=path).remarks.ignored.counts == {path: 1}
    assert trained(retried(training=False), ignore_fields="training") == "good$"


def test_what_a_flag_cannot_do_is_said():
    assert trained(retried(loss=0.5)) == "bad$good$"
    assert notes(retried(loss=0.5)) == {"weight_not_applied": 1}
    row = retried() | {"loss_mask": [1, 0, 0, 1]}
    assert notes(row) == {"flag_trains_other_role": 1}
    assert notes(row, targets="all") == {}


@pytest.mark.parametrize(
    "flags",
    [
        {"loss_mask": [0, 0, 0, 1]},
        {"loss_mask": "[0, 0, 0, 1]", "system": "s"},
        {"Loss Mask": np.array([False, False, False, True])},
        {"loss_weight": [0.0, 0.0, 0.0, 1.0]},
        {"only_last": True},
        {"train": [False, False, False, True]},
        {"loss_mask": "[False, False, False, True]"},
        {"loss_mask": "[0 0 0 1]"},
    ],
)
def test_flags_on_rows(flags):
    assert trained(retried() | flags) == "good$"


def test_a_flag_of_any_name_is_named_as_ignored_until_it_is_asked_for():
    for row in (retried(learn=False), retried() | {"learn": [0, 0, 0, 1]}):
        assert trained(row) == "bad$good$"
        assert encode([row], "bytes").remarks.ignored.counts
        assert trained(row, loss_field="learn") == "good$"
        assert not encode([row], "bytes", loss_field="learn").remarks.ignored.counts
    assert trained({"prompt": "q", "completion": "a", "Keep": 0}, loss_field="Keep") == ""


def test_flags_for_a_whole_row():
    for flag in ({"loss_weight": 0}, {"weight": 0}, {"train": False}, {"training": "false"}):
        assert trained(retried() | flag) == ""
        assert notes(retried() | flag) == {"row_switched_off": 1}
        assert trained(retried() | flag, ignore_fields=next(iter(flag))) == "bad$good$"
    for other in ({"weight": 72.5}, {"training": "a course"}, {"train": [1, 0]}):
        assert trained(retried() | other) == "bad$good$"
        assert list(encode([retried() | other], "bytes").remarks.ignored.counts) == list(other)
    assert trained(retried() | {"mask": "User"}) == "bad$good$"
    assert notes(retried() | {"mask": "System,User"}) == {}
    assert trained(retried() | {"mask": "Assistant"}) == ""


def test_a_mask_of_another_length_is_refused_with_a_remedy():
    row = retried() | {"loss_mask": [0, 1]}
    assert "--ignore-fields loss_mask" in encode([row], "bytes").errors[0].message
    assert trained(row, ignore_fields="loss_mask") == "bad$good$"


def detail(*ranges):
    return [{"begin_offset": a, "end_offset": b, "train": train} for a, b, train in ranges]


PARTLY = [
    {"content": [{"type": "text", "text": "No, ", "train": False}, {"text": "yes"}]},
    {"content": [{"text": "No, ", "weight": 0}, {"text": "yes", "weight": 1}]},
    {"content": ["No, ", "yes"], "loss": [False, True]},
    {"content": "No, yes", "train_detail": detail((0, 3, False), (4, 6, True))},
    {"content": "No, yes", "train_detail": detail((4, 99, True))},
]


@pytest.mark.parametrize("reply", PARTLY)
def test_flags_on_parts(reply):
    row = {"messages": [*turns("q"), {"role": "assistant", **reply}]}
    assert read(row).untrained == {1: [(0, 4)]}
    assert read(row).is_target == [False, True]
    assert document(row, "bytes")[0] == document({"messages": turns("q", "No, yes")}, "bytes")[0]


def test_a_reply_with_no_trained_part_is_switched_off():
    assert trained(retried(content=[{"text": "bad", "train": False}])) == "good$"
    assert trained(retried(train_detail=[])) == "good$"


def test_reasoning_that_is_switched_off_takes_its_reply_with_it():
    row = retried(reasoning_content=[{"type": "text", "text": "hm", "train": False}])
    assert trained(row) == "good$"
    assert notes(row)["reply_switched_off_whole"] == 1


def test_a_call_joins_its_reply_as_far_as_their_flags_allow():
    def joined(text_flag, *call_flags):
        call = {"role": "tool_call", "content": '{"name": "f", "arguments": {}}'}
        text = {"role": "assistant", "content": "wait", "loss": text_flag}
        return read({"messages": [*turns("q"), text, *(call | {"loss": f} for f in call_flags)]})

    assert joined(False, False, None).is_target == [False, False]
    assert joined(False, None).is_target == [False, True]
    assert joined(False, None).untrained == {1: [(0, 4)]}
    assert joined(None, False, None).is_target == [False, True, False]


def test_replies_in_a_row_are_one_reply_only_with_ms_swifts_flags():
    def pieces(**flag):
        said = [{"role": "assistant", "content": text} for text in ("No, ", "yes")]
        return {"messages": [*turns("q"), said[0] | flag, said[1]]}

    whole = document({"messages": turns("q", "No, yes")}, "bytes")
    assert document(pieces(loss=True), "bytes") == whole
    assert document(pieces(loss=False), "bytes")[0] == whole[0]
    assert trained(pieces(loss=False)) == "yes$"
    assert trained(pieces(weight=1)) == trained(pieces(loss=None)) == "No, $yes$"


KTO = [
    {"messages": turns("q", "a")},
    {"prompt": "q", "completion": "a"},
    {"prompt": turns("q"), "completion": turns("q", "a")[1:]},
    {"instruction": "q", "output": "a"},
]


@pytest.mark.parametrize("row", KTO)
@pytest.mark.parametrize("name", ["label", "kto_tag"])
def test_an_undesirable_reply_is_no_target(row, name):
    for value in (False, 0, "False"):
        assert trained(row | {name: value}) == ""
        assert notes(row | {name: value}) == {"undesirable_reply": 1}
    for value in (True, 1, "true", "yes", 2):
        assert trained(row | {name: value}) == "a$"
    assert trained(row | {name: "no"}) == ("a$" if name == "label" else "")  # a label may answer
    assert trained(row | {name: False}, ignore_fields=f"other, {name}") == "a$"


@pytest.mark.parametrize("name", ["label", "kto_tag"])
def test_a_true_label_judges_only_the_last_reply(name):
    row = retried() | {name: True}
    assert trained(row) == "good$"
    assert notes(row) == {"unjudged_replies": 1}
    assert trained(row, ignore_fields="label,kto_tag") == "bad$good$"
    for plain in (KTO[0], {"prompt": turns("hi", "yes?", "q"), "completion": "a"}):
        assert notes(plain | {name: True}) == {}


def test_a_label_that_numbers_classes_is_no_verdict():
    encoded = encode([KTO[0] | {"label": label} for label in (0, 1, 2)], "bytes")
    assert [sum(mask) for _, mask in documents(encoded)] == [2, 2, 2]
    assert encoded.remarks.ignored.counts == {"label": 3}


@pytest.mark.parametrize("dump", [list, json.dumps, repr])
def test_segments_are_joined_and_trained_as_they_are_labelled(dump):
    def row(*labels):
        pairs = zip(["é ", "b ", "c"], labels, strict=True)
        return {"segments": dump([{"label": label, "text": text} for text, label in pairs])}

    assert document(row(True, False, True), "bytes")[0] == [*"é b c".encode(), 256]
    assert trained(row(True, False, True)) == "é c$"
    assert trained(row(False, True, False), targets="all") == "b "


def test_a_transcript_is_not_read_as_segments():
    row = {"segments": [{"text": "Hello", "label": "speaker 1"}]}
    assert "none of the usual fields" in refusal_of(row)


def test_flags_of_pairs_without_a_template():
    pair = KTO[1]
    rows = [pair | {"label": False}, pair, pair | {"loss_mask": [0, 1]}]
    masks = [mask for _, mask in documents(encode(rows, "bytes", targets="all"))]
    assert masks == [[1, 0, 0], [1, 1, 1], [0, 1, 1]]
    assert trained(pair | {"loss_mask": [1, 1]}) == "qa$"


GOOD, BAD = ({"role": "assistant", "content": text} for text in ("good", "bad"))
ASKED = turns("hi", "yes?", "q")
PREFERENCES = [
    {"prompt": "q", "chosen": "good", "rejected": "bad"},
    {"prompt": ASKED, "chosen": [GOOD], "rejected": [BAD]},
    {"chosen": [*turns("q"), GOOD], "rejected": [*turns("q"), BAD]},
    {"chosen": "good", "rejected": "bad"},
    {
        "prompt": "q",
        "chosen": turns("q", "good"),
        "rejected": turns("q", "bad"),
        "messages": turns("q", "good"),
    },
    {"conversations": ASKED, "chosen": GOOD, "rejected": BAD},
    {"instruction": "q", "input": "x", "chosen": "good", "rejected": "bad"},
    {"chosen_messages": turns("q", "good"), "rejected_messages": turns("q", "bad")},
    {"messages": turns("q", "good"), "rejected_response": "bad"},
    {"messages": turns("q", "good"), "rejected_messages": turns("q", "bad")},
    {"query": "q", "response": "good", "rejected_response": "bad"},
    {"question": "q", "answer": "good", "rejected_answer": "bad"},
    {"question": "q", "response_chosen": "good", "response_rejected": "bad"},
    {"input": {"messages": ASKED}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
]


def refusal_of(row, **options):
    try:
        return encode([row], "bytes", **options).errors[0].message
    except ThdpackError as error:
        return str(error)


@pytest.mark.parametrize("row", PREFERENCES)
def test_preference_data_gives_a_pair_and_the_flags_for_its_chosen_side(row):
    texts = [
        bytes(id_ for id_, is_target in zip(*side, strict=True) if is_target and id_ < 256)
        for side in documents(encode([row], "bytes"))
    ]
    assert [text.strip() for text in texts] == [b"good", b"bad"]
    words = shlex.split(described(row).partition("alone, give ")[2])
    remedy = {
        flag[2:].replace("-", "_"): name for flag, name in zip(words[::2], words[1::2], strict=True)
    }
    assert trained(row, **remedy) == "good$"
    assert document(row, "bytes", **remedy)[0] == documents(encode([row], "bytes"))[0][0]


def described(row):
    return detect([row], SourceOptions(), spec_of("bytes")).description


def test_a_chosen_reply_alone_is_refused():
    assert "--completion-field chosen" in refusal_of({"prompt": "q", "chosen": "good"})


def test_a_request_and_its_replies_may_be_json_text():
    row = {name: json.dumps(value) for name, value in PREFERENCES[-1].items()}
    assert "--prompt-field input" in described(row)
    assert documents(encode([row], "bytes")) == documents(encode([PREFERENCES[-1]], "bytes"))
    named = {"prompt_field": "input", "completion_field": "preferred_output"}
    assert document(row, "bytes", **named) == document(PREFERENCES[-1], "bytes", **named)


def test_scored_completions_are_preference_data():
    scored = [{"score": 1, "completion": GOOD}, {"score": 0, "completion": BAD}]
    row = {"messages": ASKED, "completions": scored}
    assert "--ignore-fields completions" in refusal_of(row)
    assert trained(row, ignore_fields="completions") == "yes?$"


def test_a_late_preference_row_is_refused():
    for plain, late in ((KTO[0], PREFERENCES[8]), (KTO[1], PREFERENCES[0])):
        errors = encoder_for([plain], "bytes").encode([plain, late]).errors
        assert {number: error.reason for number, error in errors.items()} == {1: "preference_row"}


def test_naming_only_the_prompt_is_not_asking():
    assert "--completion-field chosen" in refusal_of(PREFERENCES[5], messages_field="conversations")


def test_a_chosen_side_that_repeats_the_prompt_has_it_once():
    named = {"prompt_field": "prompt", "completion_field": "chosen"}
    assert document(PREFERENCES[4], "bytes", **named) == document(
        {"messages": turns("q", "good")}, "bytes"
    )
    ignored = encode([PREFERENCES[4]], "bytes", **named).remarks.ignored
    assert ignored.counts["rejected"] == 1
