import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from thdpack.packing.errors import ThdpackError
from thdpack.train.adapters.automodel import PackedDataset

HERE = Path(__file__).parent
LENGTHS = [3, 5, 4000, 698, 3001]  # two packs
DOCUMENTS = [[n + 1 + k % 7 for k in range(length)] for n, length in enumerate(LENGTHS)]


@pytest.fixture(scope="module")
def seen(make_dataset, tmp_path_factory):
    if not importlib.util.find_spec("nemo_automodel"):
        pytest.skip("see tests/requirements-peers.txt")
    folder = tmp_path_factory.mktemp("automodel")
    (folder / "packed").symlink_to(make_dataset(DOCUMENTS, pack_size=4096, backend="te", cp_size=2))
    (folder / "documents.json").write_text(json.dumps(DOCUMENTS))
    recipe = HERE.parents[2] / "examples/automodel.yaml"
    command = [sys.executable, HERE / "automodel_probe.py", recipe, "documents.json", "out.pt"]
    subprocess.run(command, cwd=folder, check=True)
    return torch.load(folder / "out.pt")


def test_the_example_recipe_gives_each_rank_a_pack(seen):
    assert seen["emits_thd"]
    lengths = sorted(batch["seq_lens"].tolist() for (batch,) in seen["ranks"])
    assert lengths == [[[3, 5, 4000]], [[698, 3001]]]


def test_rows_collate_like_automodels_own_packs(seen):
    ours, own = seen["ours"], seen["own"]
    assert ours.keys() == own.keys()
    assert ours["seq_lens_padded"].tolist() == [[4, 8, 4084], [700, 3396, -1000]]
    for name in ("input_ids", "labels", "position_ids", "seq_lens", "seq_lens_padded"):
        assert torch.equal(ours[name], own[name]), name


def test_automodels_thd_form_finds_every_document(seen):
    thd = seen["thd"]
    assert thd["cu_seqlens"].diff().tolist() == LENGTHS
    assert thd["cu_seqlens_padded"].tolist() == [0, 4, 12, 4096, 4796, 8192]
    real = ~thd["padding_mask"]
    assert thd["input_ids"][real].tolist() == [token for d in DOCUMENTS for token in d]
    assert thd["labels"][real].tolist() == [t for d in DOCUMENTS for t in [*d[1:], -100]]


def test_data_that_is_not_aligned_for_the_recipe_is_refused(make_dataset):
    path = make_dataset([[1, 2, 3], [4, 5]], pack_size=8, backend="magi", cp_size=2)
    with pytest.raises(ThdpackError, match="thdpack build"):
        PackedDataset(path, cp_size=2)
    assert PackedDataset(path, backend="magi", cp_size=2)[0]["seq_lens_padded"] == [3, 5]
