"""A dataset of format version 2, which every release must open. Never rebuild it.

It was built from `RECIPE` with `bytes`, for Magi, in packs of 96 with `share_prefixes`.
"""

from pathlib import Path

import numpy as np
import pyarrow as pa

import thdpack

FOLDER = Path(__file__).parents[1] / "data/format-2"
TRUNK = list(range(1, 21))
ROWS = [
    {"input_ids": [*TRUNK, 30, 31], "loss_mask": [0] * 20 + [0.5, 2], "logps": [-1, -2]},
    {"input_ids": [*TRUNK, 40], "loss_mask": [0] * 18 + [1, 1, 1], "logps": [-3, -4, -5]},
    {"input_ids": TRUNK, "loss_mask": [0] * 19 + [0.25], "logps": [-6]},
    {"input_ids": [90] * 80, "loss_mask": [0] * 79 + [1], "logps": [-7]},
]
PAIR = {"prompt": "The colour of the sky is", "chosen": " blue", "rejected": " red", "reward": 3}
RECIPE = {
    "sources": [
        {"name": "rows", "rows": ROWS, "keep_fields": "logps"},
        {"name": "pairs", "rows": [PAIR], "keep_fields": "reward"},
    ]
}


def expected():
    """For each document: its ids, its weights, its targets' `logps`, its reward and its group."""
    rows = [(row["input_ids"], row["loss_mask"], row["logps"], None, False) for row in ROWS]
    for reply in (PAIR["chosen"], PAIR["rejected"]):
        weights = [0] * len(PAIR["prompt"]) + [1] * (len(reply) + 1)
        rows.append(([*(PAIR["prompt"] + reply).encode(), 256], weights, [], 3, True))
    return rows


def found(dataset):
    documents = [document for pack in dataset for document in pack.documents()]
    for document in sorted(documents, key=lambda document: document.origin.tolist()):
        assert (document.loss_mask == (document.weights > 0)).all()
        logps, reward = document.fields["logps"], document.fields["reward"]
        yield (
            document.input_ids.tolist(),
            document.weights.tolist(),
            logps[~np.isnan(logps)].tolist(),
            None if np.isnan(reward) else reward,
            document.group is not None,
        )


def test_it_opens_whole_and_flattens(cli, tmp_path):
    assert cli("verify", FOLDER).exit_code == 0
    stored = thdpack.open(FOLDER)
    assert stored.manifest.extras.trees
    assert list(found(stored)) == expected()
    flat = thdpack.build(FOLDER, out=tmp_path, pack_size=96, backend="te", cp_size=2)
    assert not flat.manifest.extras.trees
    assert list(found(flat)) == expected()
    assert cli("verify", tmp_path).exit_code == 0


def test_a_reader_that_follows_the_description_finds_the_documents():
    documents = []
    for path in FOLDER.glob("shards/*.arrow"):
        for pack in pa.ipc.open_file(path).read_all().to_pylist():
            ends, parents, paths = pack["segment_ends"], pack["segment_parent"], []
            slots, weights = iter(pack["cu_seqlens_padded"]), pack["weight"]
            for segment, parent in enumerate(parents):
                start = next(slots) if parent == -1 else ends[segment - 1]
                paths.append(
                    [*(paths[parent] if parent >= 0 else ()), *range(start, ends[segment])]
                )
            for leaf, length in zip(pack["leaf"], pack["length"], strict=True):
                ids = [pack["input_ids"][position] for position in paths[leaf][:length]]
                documents.append((ids, weights[:length]))
                weights = weights[length:]
    assert sorted(documents) == sorted(document[:2] for document in expected())
