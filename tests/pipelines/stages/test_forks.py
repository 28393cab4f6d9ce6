"""Long branches that part a few tokens from each other."""

import numpy as np
import pytest
from built import build, ids_of

from thdpack.pipelines.corpus.sharing import forks

SYSTEM = "You answer briefly, and in English. "
GREETINGS = ["Hello, ", "Hi! I ", "Hi! My ", "Hi there, "]


def fork_depths(documents, folder, pack_size):
    """Build one pack, check its documents, and give the depths at which its branches start."""
    (pack,) = build(iter(documents), folder, share_prefixes=True, pack_size=pack_size)
    found = sorted(document.input_ids.tolist() for document in pack.documents())
    assert found == sorted(map(ids_of, documents))
    return set(pack.trees.segments(pack.cu_seqlens_padded).depths[1:].tolist())


def conversations(length):
    return [SYSTEM + greeting + "." * length for greeting in GREETINGS]


def depth_of_last(prefix):
    return len(ids_of(prefix)) - 2  # without the end of the text


AFTER_EACH = {depth_of_last(SYSTEM + common) for common in ("H", "Hi", "Hi! ")}


def test_long_branches_fork_at_one_place(tmp_path):
    assert fork_depths(conversations(600), tmp_path / "out", 4096) == {min(AFTER_EACH)}


def test_short_branches_share_every_token(tmp_path):
    assert fork_depths(conversations(100), tmp_path / "out", 4096) == AFTER_EACH


def test_a_full_pack_shares_every_token(tmp_path):
    documents = [tuple(ids_of(text)) for text in conversations(600)]
    prefixes = {ids[:n] for ids in documents for n in range(1, len(ids) + 1)}
    size = len(prefixes) + len(documents) - 1
    assert fork_depths(conversations(600), tmp_path / "out", size) == AFTER_EACH


def test_forks_that_are_far_apart_stay(tmp_path):
    question = SYSTEM + "What is the capital of France? "
    documents = [start + "." * 600 for start in (SYSTEM + "Hi", question + "A", question + "B")]
    wanted = {depth_of_last(SYSTEM), depth_of_last(question)}
    assert fork_depths(documents, tmp_path / "out", 4096) == wanted


@pytest.mark.parametrize("seed", range(3))
def test_random_sets_keep_their_documents_and_their_packs(tmp_path, monkeypatch, cli, seed):
    rng, documents = np.random.default_rng(seed), [SYSTEM]
    for _ in range(120):
        base = documents[rng.integers(len(documents))]
        own = "".join(rng.choice(list("ab"), rng.choice([0, 3, 40])))
        documents.append((base[: rng.integers(20, len(base) + 9)] + own)[:100])
    layout = dict(share_prefixes=True, pack_size=256, align=[1, 4, 1][seed])
    tight = build(iter(documents), tmp_path / "tight", **layout)
    monkeypatch.setattr(forks, "LONG_BRANCH", 2)
    gathered = build(iter(documents), tmp_path / "gathered", **layout)
    assert len(gathered) == len(tight)
    assert gathered.manifest.totals.real > tight.manifest.totals.real
    found = [document.input_ids.tolist() for pack in gathered for document in pack.documents()]
    assert sorted(found) == sorted(map(ids_of, documents))
    assert cli("verify", tmp_path / "gathered").exit_code == 0
