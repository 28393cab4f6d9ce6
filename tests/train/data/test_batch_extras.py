"""Trees, weights, groups and kept fields in a batch, and on their way to a loop."""

import pickle

import numpy as np
import pytest
import torch
from plain_training import branching_rows, build_rows
from torch.utils.data import DataLoader

import thdpack
from thdpack.packing.pack import ORIGIN
from thdpack.train.adapters.pytorch import StepDataset

PAIRS = [
    {"prompt": f"{n} is a number", "chosen": ", yes", "rejected": ", no", "reward": n}
    for n in range(6)
]
WEIGHTED = [
    row | {"place": list(range(len(row["input_ids"])))} for row in branching_rows(weighted=True)
]


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder, shared = tmp_path_factory.mktemp("extras"), {"share_prefixes": True}
    pairs = {"tokenizer": "bytes", "keep_fields": ["reward"]}
    return {
        "pairs": build_rows(PAIRS, folder / "pairs", **pairs),
        "weighted trees": build_rows(WEIGHTED, folder / "trees", keep_fields=["place"], **shared),
    }


def kinds(batch):
    """The type of each public tensor that the batch has."""
    fields = vars(batch) | batch.document_fields | batch.token_fields
    return {name: value.dtype for name, value in fields.items() if torch.is_tensor(value)}


@pytest.mark.parametrize("name", ["pairs", "weighted trees"])
def test_a_filler_has_the_fields_of_the_other_ranks_packs(paths, name):
    steps = (StepDataset(paths[name], global_batch=1, dp_rank=n, dp_size=2)[0] for n in (0, 1))
    filler, real = sorted((step.batches[0] for step in steps), key=lambda batch: batch.pack)
    assert filler.pack == -1
    assert kinds(filler) == kinds(real)
    local = thdpack.ContextParallel("torch", device="cpu").split(filler)
    scores = thdpack.log_probs(torch.nn.Identity(), local, torch.ones(len(local.labels), 2))
    assert not local.weights.any()
    assert all(len(each) == len(scores.documents) for each in filler.document_fields.values())
    assert all(len(each) == len(scores.targets) for each in filler.token_fields.values())


def test_each_target_keeps_its_rows_values_through_a_worker_and_a_move(paths):
    path, found = paths["weighted trees"], []
    for step in DataLoader(StepDataset(path, global_batch=2), batch_size=None, num_workers=1):
        for batch in pickle.loads(pickle.dumps(step)).batches:
            positions, documents, weights = batch.targets()
            rows = thdpack.open(path)[batch.pack].origins["row"][documents]
            columns = rows, batch.token_fields["place"], batch.labels[positions], weights
            found += zip(*(column.tolist() for column in columns), strict=True)
            moved = batch.to("meta")
            assert all(each.is_meta for each in (*moved.targets(), moved.token_fields["place"]))
    assert sorted(found) == [
        (number, place, row["input_ids"][place], weight)
        for number, row in enumerate(WEIGHTED)
        for place, weight in enumerate(row["loss_mask"])
        if weight
    ]


@pytest.mark.parametrize("origins", [np.empty(0), np.empty(0, ORIGIN), np.arange(2)])
def test_a_pack_made_by_hand_needs_no_origins(origins):
    offsets, mask = np.array([0, 2, 4], np.int32), np.array([False, True] * 2)
    pack = thdpack.Pack(
        input_ids=np.array([0, 1, 0, 1]),
        loss_mask=mask,
        cu_seqlens=offsets,
        cu_seqlens_padded=offsets,
        origins=origins,
    )
    local = thdpack.ContextParallel("torch", device="cpu").split(thdpack.Batch.from_pack(pack, 0))
    scores = thdpack.log_probs(torch.nn.Identity(), local, torch.ones(4, 2))
    assert scores.documents.tolist() == pytest.approx([np.log(0.5)] * 2)


LOOPS = {
    "labels alone": lambda local: local.labels,
    "weights": lambda local: local.weights,
    "log_probs": lambda local: thdpack.log_probs(abs, local, torch.ones(len(local.labels), 300)),
}


@pytest.mark.parametrize("ahead", [False, True])
@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("name", ["pairs", "weighted trees"])
def test_a_loop_that_ignores_the_weights_is_warned_once(paths, caplog, name, loop, ahead):
    cp = thdpack.ContextParallel("torch", device="cpu")
    for step in StepDataset(paths[name], global_batch=3, epochs=3):
        locals_ = map(cp.split, step.batches)
        for local in list(locals_) if ahead else locals_:
            LOOPS[loop](local)
    assert caplog.text.count("local.weights") == (
        (name, loop) == ("weighted trees", "labels alone")
    )
