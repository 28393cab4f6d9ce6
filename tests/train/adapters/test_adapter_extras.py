"""What each adapter does with trees, weights and preference pairs."""

import re
import shlex

import pytest

import thdpack
from thdpack.packing.errors import ThdpackError
from thdpack.train.adapters import megatron
from thdpack.train.adapters.automodel import PackedDataset
from thdpack.train.adapters.huggingface import packed_dataset
from thdpack.train.adapters.pytorch import StepDataset

ROWS = {
    "plain": [{"input_ids": [9, 8, 7]}],
    "trees": [{"input_ids": [*range(1, 90), last]} for last in (100, 101)],
    "weights": [{"input_ids": [1, 2, 3, 4], "loss_weights": [0, 0.5, 0, 3]}],
    "preference pairs": [{"prompt": "The sky is", "chosen": " blue.", "rejected": " green."}],
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    def build(kind):
        options = {"share_prefixes": kind == "trees", "tokenizer": "bytes", "workers": 1}
        out = tmp_path_factory.mktemp("extras")
        thdpack.build(ROWS[kind], out=out, pack_size=128, backend="torch", quiet=True, **options)
        return out

    return {kind: build(kind) for kind in ROWS}


def first_batch(path):
    return StepDataset(path, global_batch=1)[0].batches[0]


@pytest.mark.parametrize("kind", ["trees", "weights", "preference pairs"])
@pytest.mark.parametrize("adapter", [packed_dataset, PackedDataset])
def test_what_a_trainer_would_ignore_is_refused_by_name(data, adapter, kind):
    blend = {"stages": [{"datasets": {data["plain"]: 1, data[kind]: 1}}]}
    with pytest.raises(ThdpackError, match=re.escape(f"cannot take the {kind} of {data[kind]}")):
        adapter(blend)


def test_the_printed_repack_gives_data_that_the_trainer_takes(data, cli):
    with pytest.raises(ThdpackError) as refusal:
        packed_dataset(data["trees"])
    _, *words = shlex.split(str(refusal.value).splitlines()[-1])
    assert cli(*words, "--workers", 1).exit_code == 0
    flat = packed_dataset({"stages": [{"datasets": {words[-1]: 1}}]})
    assert sorted(item["input_ids"].tolist() for item in flat) == [
        row["input_ids"] for row in ROWS["trees"]
    ]


@pytest.mark.parametrize("kind", ["trees", "preference pairs"])
def test_megatron_refuses_trees_and_pairs_which_pytorchs_adapter_hands_on(data, kind):
    with pytest.raises(ThdpackError, match=f"cannot take the {kind} of pack 0"):
        megatron.megatron_batch(first_batch(data[kind]))


def test_megatrons_loss_is_weighted_and_divided_by_the_targets(data, monkeypatch):
    monkeypatch.setattr(megatron, "_packed_seq_params", lambda batch: None)
    inputs = megatron.megatron_batch(first_batch(data["weights"]))
    losses = inputs["labels"].float()  # so that each target's loss is its id
    loss, targets, _ = megatron._summed_loss(inputs["loss_mask"], losses)
    assert (loss.item(), targets.item()) == (0.5 * 2 + 3 * 4, 2)
