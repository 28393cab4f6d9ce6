import numpy as np
import pytest
from encoding_helpers import document, documents, encode


def test_rows_are_taken_as_they_are():
    rows = [
        {"input_ids": [5, 2, 6, 2, 2]},
        {"INPUT_IDS": np.array([65536, 1])},
        {"input_ids": "[7, 8.0]"},
    ]
    encoded = encode([*rows, {"input_ids": []}], None)
    assert [ids for ids, _ in documents(encoded)] == [[5, 2, 6, 2, 2], [65536, 1], [7, 8], []]
    assert encoded.loss_mask is None
    assert not encoded.errors


@pytest.mark.parametrize("container", [list, np.array])
@pytest.mark.parametrize(
    ("columns", "ids", "mask"),
    [
        ({"labels": [-100, 2, -100, 4]}, [1, 2, 3, 4], [0, 1, 0, 1]),
        ({"loss_mask": [False, True, True, False]}, [1, 2, 3, 4], [0, 1, 1, 0]),
        ({"completion_mask": [0, 0, 1, 1]}, [1, 2, 3, 4], [0, 0, 1, 1]),
        ({"labels": [-100, 2, 3, 4], "loss_mask": [1, 1, 1, 0]}, [1, 2, 3, 4], [0, 1, 1, 0]),
        ({"attention_mask": [1, 1, 0, 0]}, [1, 2], [1, 1]),
        ({"attention_mask": [0, 1, 1, 1], "labels": [0, -100, 3, 4]}, [2, 3, 4], [0, 1, 1]),
        ({"attention_mask": [0, 0, 0, 0]}, [], []),
    ],
)
def test_masks_and_padding(container, columns, ids, mask):
    row = {name: container(value) for name, value in {"input_ids": [1, 2, 3, 4], **columns}.items()}
    assert document(row, None) == (ids, mask)


def test_a_mask_that_only_a_later_row_has_is_honoured():
    rows = [{"input_ids": [1, 2], "labels": None}, {"input_ids": [3, 4], "Labels": [-100, 4]}]
    assert encode(rows, None).loss_mask.tolist() == [True, True, False, True]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"input_ids": [1, -1]}, "bad_token_id"),
        ({"input_ids": [1, 2**32]}, "bad_token_id"),
        ({"input_ids": [1, 2**70]}, "wrong_type"),
        ({"input_ids": [1, 2.5]}, "wrong_type"),
        ({"input_ids": np.array([1, np.nan])}, "wrong_type"),
        ({"input_ids": [1, True]}, "wrong_type"),
        ({"input_ids": [1, None]}, "wrong_type"),
        ({"input_ids": [1, "2"]}, "wrong_type"),
        ({"input_ids": [[1], [2, 3]]}, "wrong_type"),
        ({"input_ids": 7}, "wrong_type"),
        ({"input_ids": None}, "null_field"),
        ({"input_ids": [1, 2], "labels": [1]}, "unequal_lengths"),
        ({"input_ids": [1, 2, 3], "labels": [2, 3, -100]}, "bad_labels"),
        ({"input_ids": [1, 2], "loss_mask": [1, 2]}, "bad_mask"),
        ({"input_ids": [1, 2, 3], "attention_mask": [1, 0, 1]}, "bad_mask"),
    ],
)
def test_bad_rows(row, reason):
    encoded = encode([{"input_ids": [9]}, row], None)
    assert encoded.errors[1].reason == reason
    assert encoded.lengths.tolist() == [1, 0]


def test_ids_must_be_the_tokenizers():
    encoded = encode([{"input_ids": [260]}, {"input_ids": [261]}], "bytes")
    assert list(encoded.errors) == [1]
    assert "261" in encoded.errors[1].message
