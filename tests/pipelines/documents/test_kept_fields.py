"""`--keep-fields`: a row's numbers, lined up with its documents and tokens."""

import decimal
import math

import numpy as np
import pytest
from encoding_helpers import encode, template, template_tokenizer, turns

from thdpack import ThdpackError

NAN = math.nan
TEXT, PAIR = {"text": "ab"}, {"prompt": "q", "completion": "ab"}
SIDES = {"prompt": "q", "chosen": "a", "rejected": "bc"}


def kept(rows, names="x", tokenizer="bytes", **options):
    encoded = encode(rows, tokenizer, keep_fields=names, **options)
    assert not encoded.errors, encoded.errors
    assert not encoded.remarks.ignored.counts
    return {key: values.tolist() for key, values in encoded.values.items()}


def same(values):
    return pytest.approx(values, nan_ok=True)


@pytest.mark.parametrize(
    "row",
    [
        *(TEXT, PAIR, SIDES, {"input_ids": [1, 2, 3], "seq_lengths": [1, 2]}),
        *({"messages": turns("q", "a")}, {"instruction": "q", "output": "a"}),
        {"segments": [{"text": "a", "label": True}]},
    ],
)
def test_a_number_is_kept_for_each_document(row):
    plain = encode([row], "bytes")
    for value in (-2.5, " -2.5", "-25e-1", np.float32(-2.5), decimal.Decimal("-2.5")):
        assert kept([row | {" X": value}]) == {"document.x": [-2.5] * len(plain.ids)}


@pytest.mark.parametrize("given", [[-1, 2.5, 3], "[-1, 2.5, 3]", "[-1.   2.5\n  3. ]"])
def test_a_list_has_a_value_for_each_token_or_each_target(given):
    assert kept([TEXT | {"x": given}]) == {"token.x": [-1, 2.5, 3]}
    assert kept([PAIR | {"x": given}])["token.x"] == same([NAN, -1, 2.5, 3])
    assert kept([PAIR | {"x": [None, 1, 2, 3]}])["token.x"] == same([NAN, 1, 2, 3])


def test_a_list_that_may_only_lack_the_added_eos_gets_a_warning():
    encoded = encode([TEXT | {"x": [1, 2, 3]}, TEXT | {"x": [4, 5]}], "bytes", keep_fields="x")
    assert encoded.values["token.x"].tolist() == same([1, 2, 3, NAN, 4, 5])
    assert encoded.remarks.notes.first_rows == {"kept_list_one_short": 1}


def test_a_list_is_cut_as_its_token_ids_are():
    padded = {"input_ids": [0, 1, 2, 3, 4], "attention_mask": [0, 1, 1, 2, 2], "x": [5, 6, 7, 8, 9]}
    assert kept([padded]) == {"token.x": [6, 7, 8, 9]}
    shifted = {"input_ids": [1, 2, 4], "labels": [2, 3, 5], "seq_lens": [2, 1], "x": [6, 7, 8]}
    assert kept([shifted])["token.x"] == same([NAN, 6, 7, NAN, 8])


def test_a_list_runs_over_the_targets_of_all_turns():
    row = {"messages": turns("q", "a", "r", "b")}
    options = {"chat_template": template("qwen3"), "targets": "each"}
    plain = encode([row], template_tokenizer(), **options)
    given = list(range(plain.loss_mask.sum()))
    found = kept([row | {"x": given}], tokenizer=template_tokenizer(), **options)["token.x"]
    assert len(plain.lengths) == 2 and np.array(found)[plain.loss_mask].tolist() == given


@pytest.mark.parametrize(
    ("chosen", "name"),
    [("ref_chosen_logps", "ref_logps"), ("chosen_x", "x"), ("score_chosen", "score")],
)
def test_each_side_has_its_own_value(chosen, name):
    rejected = chosen.replace("chosen", "rejected")
    for names in (name, chosen, f"{rejected}, {chosen}"):
        found = kept([SIDES | {chosen: 1, rejected: 2}], names)
        assert found == {f"document.{name}": [1] * 3 + [2] * 4}
    found = kept([SIDES | {chosen: [1, 2], rejected: [3, 4, 5]}], name)
    assert found[f"token.{name}"] == same([NAN, 1, 2, NAN, 3, 4, 5])


@pytest.mark.parametrize("name", ["label", "kto_tag"])
def test_a_kept_label_leaves_an_undesirable_answer_a_target(name):
    rows = [{"messages": turns("q", "a", "r", "b"), name: label} for label in (True, False)]
    encoded = encode(rows, "bytes", keep_fields=name)
    assert encoded.ids[encoded.loss_mask].tolist()[::2] == [ord("b")] * 2
    assert encoded.values[f"document.{name}"][encoded.loss_mask].tolist() == [1, 1, 0, 0]


@pytest.mark.parametrize(
    ("good", "bad", "reason"),
    [
        (1, {}, "missing_field"),
        (1, {"x": None}, "null_field"),
        *((1, {"x": x}, "bad_kept_field") for x in ("", "0,5", NAN, -math.inf, 1e39, 9**999, [1])),
        *(([1, 2], {"x": x}, "bad_kept_field") for x in (1, [1, "a"], [1, None], [[1], [2]])),
        ([1, 2], {"x": [1]}, "unequal_lengths"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_wrong_value_makes_one_bad_row(good, bad, reason):
    row = SIDES | {"rejected": "b"}
    encoded = encode([row | {"x": good}, row | bad, row | {"x": good}], "bytes", keep_fields="x")
    assert {number: error.reason for number, error in encoded.errors.items()} == {1: reason}
    assert encoded.lengths.tolist() == [3, 3, 0, 3, 3]
    assert encoded.group_sizes.tolist() == [2, 2, 0, 2, 2]
    assert [len(values) for values in encoded.values.values()] == [12]


def test_a_value_that_float32_changes_beyond_rounding_gets_a_warning():
    rows = [TEXT | {"x": value} for value in (0.1, 2**24, 2**24 + 1, 1e-60)]
    assert encode(rows, "bytes", keep_fields="x").remarks.notes.counts == {"kept_value_changed": 2}


def test_a_field_that_no_row_has_is_an_error():
    with pytest.raises(ThdpackError, match=r"'rewrad'.*Fields found: 'text', 'reward'"):
        encode([TEXT | {"reward": 1}], "bytes", keep_fields="rewrad")


def test_a_name_that_no_column_can_have_is_an_error():
    with pytest.raises(ThdpackError, match="not valid Unicode"):
        encode([TEXT | {"r\ud800": 1}], "bytes", keep_fields="r\ud800")
