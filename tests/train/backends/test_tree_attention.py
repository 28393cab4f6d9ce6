"""Attention over trees, against masks by brute force and against one document at a time."""

import dataclasses
import random
from unittest import mock

import numpy as np
import pytest
import torch
from gloo_ranks import on_ranks

import thdpack
from thdpack.train.backends import load_backend
from thdpack.train.backends.forest import Forest
from thdpack.train.backends.magi_slices import branches_of, mask_slices
from thdpack.train.backends.protocol import BackendSetup, longest_document
from thdpack.train.backends.te import TeBackend
from thdpack.train.backends.variant import Variant
from thdpack.train.distributed.mesh import make_mesh
from thdpack.train.doctor.comparison import batch_of, batch_of_trees, compare, document_positions

CPU = torch.device("cpu")


def setup_of(cp_size=1, cp_rank=0, **others):
    return BackendSetup(
        cp_group=None, cp_size=cp_size, cp_rank=cp_rank, device=CPU, dtype=torch.float32, **others
    )


def random_documents(seed, longest_run):
    """Each continues a part of an earlier one, so there are duplicates, prefixes and forks."""
    rng, documents = random.Random(seed), [b"aaaa", b"aaab"]
    for _ in range(rng.randint(0, 14)):
        earlier = rng.choice(documents)
        start = earlier[: rng.choice([0, 3, len(earlier), *rng.choices(range(len(earlier)), k=4)])]
        run = rng.choice([0, 1, 2, rng.randint(1, longest_run), rng.randint(1, longest_run)])
        documents.append(start + bytes([rng.choice(b"abcd")]) * run or b"e")
    return documents


def visible(batch, window):
    seen = np.zeros((len(batch.input_ids),) * 2, dtype=int)
    for path in document_positions(batch):
        for depth, position in enumerate(path.tolist()):
            seen[position, path[: depth + 1][-(window or 9999) :].numpy()] = 1
    return seen


@pytest.mark.parametrize("seed", range(10))
def test_the_references_paths_spell_the_documents(seed):
    documents = random_documents(seed, 9)
    batch = batch_of_trees(documents, pack_size=192, alignment=3)
    spelt = [bytes(batch.input_ids[path].tolist()) for path in document_positions(batch)]
    assert set(spelt) <= set(documents)
    assert all(any(each.startswith(document) for each in spelt) for document in documents)
    assert longest_document(batch) == max(map(len, documents))


@pytest.mark.parametrize("window", [None, 1, 2, 3, 7, 20])
def test_magis_slices_cover_each_visible_pair_once(window):
    for seed in range(60):
        batch = batch_of_trees(random_documents(seed, 9), pack_size=192, alignment=1 + seed % 3)
        branches, forks = branches_of(batch)
        slices, covered = mask_slices(branches, window, forks), np.zeros((192, 192), dtype=int)
        for (q0, q1), (k0, k1), kind in slices:
            block = np.ones((q1 - q0, k1 - k0), dtype=int)
            if kind in ("CAUSAL", "BICAUSAL"):
                block = np.tril(block, (k1 - k0) - (q1 - q0))
            if kind in ("INVCAUSAL", "BICAUSAL"):
                block = np.triu(block)
            assert block.size and block.any(axis=1).all()  # Magi's planner takes that for granted
            covered[q0:q1, k0:k1] += block
        assert (covered == visible(batch, window)).all(), seed
        assert window or len(slices) < 2 * len(document_positions(batch))


def test_replies_to_one_prompt_share_a_slice():
    batch = batch_of_trees([b"pppp" + reply for reply in (b"aa", b"bb", b"c")], pack_size=12)
    branches, forks = branches_of(batch)
    assert mask_slices(branches, None, forks) == [
        ((0, 6), (0, 6), "CAUSAL"),
        ((6, 9), (6, 9), "CAUSAL"),
        ((6, 11), (0, 3), "FULL"),
        ((9, 11), (9, 11), "CAUSAL"),
    ]


@pytest.mark.parametrize("window", [None, 1, 300])
@pytest.mark.parametrize(("cp_size", "static"), [(1, False), (2, True), (3, False)])
def test_flex_sees_each_path_and_skips_other_branches(cp_size, static, window):
    replies = [b"b" * 400, b"b" * 9 + b"c" * 300, b"d", b"e" * 280]
    documents = [*(b"a" * 290 + reply for reply in replies), b"f" * 30, b"ffg", b"h"]
    batch = batch_of_trees(documents, pack_size=1400, alignment=4)
    real = batch.real_mask.numpy()
    wanted = torch.from_numpy(visible(batch, window)[:, real] > 0)
    backend = load_backend("torch", setup_of(cp_size, cp_size - 1, static_shapes=static))
    plan = backend.plan(batch)
    tiles = backend._flex_mask(plan, window).tiles
    assert tiles.seq_lengths == backend._flex_mask(backend.plan(ONE_FORK), None).tiles.seq_lengths
    queries, keys = map(torch.arange, tiles.seq_lengths)
    seen, held = tiles.mask_mod(0, 0, queries[:, None], keys), (plan.positions >= 0).nonzero()[:, 0]
    assert seen[held, : real.sum()].equal(wanted[plan.positions[held]])
    assert not seen[held, real.sum() :].any()
    assert seen.any(dim=1).all()
    idle = 0
    for row, pairs in enumerate(seen.view(len(queries) // 128, 128, -1, 128).sum((1, 3))):
        partial = tiles.kv_indices[0, 0, row, : tiles.kv_num_blocks[0, 0, row]].tolist()
        full = tiles.full_kv_indices[0, 0, row, : tiles.full_kv_num_blocks[0, 0, row]].tolist()
        assert full == [n for n, x in enumerate(pairs) if x == 128 * 128]
        assert set(partial) >= {n for n, x in enumerate(pairs) if 0 < x < 128 * 128}
        assert not set(partial) & set(full)
        idle += int((pairs[partial] == 0).sum())
    assert idle <= len(keys) // 128


ONE_FORK = batch_of_trees([b"aaab", b"aaac"], pack_size=1400)
LONG = [b"s" * 4000 + bytes([n]) * (2000 + 300 * n) for n in range(8)]
TURNS = [b"s" * 60 * n + b"t" * (20 + n % 7 * 9) for n in range(1, 200)]


@pytest.mark.parametrize("cp_size", [2, 8])
@pytest.mark.parametrize("documents", [LONG, TURNS], ids=["long branches", "short branches"])
def test_the_ranks_have_even_work(documents, cp_size):
    batch, costs = batch_of_trees(documents, pack_size=32768), []
    for rank in range(cp_size):
        positions = load_backend("torch", setup_of(cp_size, rank)).plan(batch).positions
        costs.append(int((batch.position_ids[positions[positions >= 0]] + 1).sum()))
    assert max(costs) < 1.05 * np.mean(costs)


def test_copies_of_a_prompts_keys_are_not_kept_for_the_backward_pass():
    batch = batch_of_trees([b"p" * 300 + bytes([n]) for n in range(100)], pack_size=512)
    local = thdpack.ContextParallel("torch", device="cpu").split(batch)
    q, saved = torch.ones(len(local.positions), 1, 8, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        local.attend(q, q, q)
    stored = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in saved}
    assert sum(stored.values()) <= 6 * q.nbytes


PLAIN = Variant.plain(4, 2, 8)
VARIANTS = [
    dataclasses.replace(PLAIN, **changes)
    for changes in (
        {},
        {"window": 2, "value_dim": 3},
        {"window": 90},
        {"window": 40, "softcap": 1.5, "sinks": True, "scale": 0.9, "value_dim": 12},
    )
]


def compare_trees(cp_size):
    mesh, found = make_mesh(CPU, cp_size), {}
    replies = [
        b"",
        b"",
        b"b",
        b"c" * 270,
        b"c" * 5 + b"d" * 70,
        b"cce",
        *(b"f%d" % n for n in (1, 2)),
    ]
    batches = [
        batch_of_trees([b"a" * 130 + reply for reply in replies] + [b"z"], pack_size=512),
        batch_of([9, 30], pack_size=48),
        batch_of_trees([b"aaa", b"aaa", b"aaaaa", b"b"], pack_size=8),  # no fork
        batch_of_trees([b"aab", b"aac"], pack_size=5),
        batch_of_trees(random_documents(cp_size, 40), pack_size=384, alignment=4),
    ]
    for number, batch in enumerate(batches):
        static = bool(number % 2)
        setup = BackendSetup.on_mesh(mesh, dtype=torch.float64, options={}, static_shapes=static)
        backend = load_backend("torch", setup)
        plan = backend.plan(batch)
        assert not static or len(plan.positions) == -(-len(batch.input_ids) // cp_size)
        for variant in VARIANTS:
            found[f"{number}, {variant}"] = compare(backend, setup, batch, plan, variant)
    return found


@pytest.mark.parametrize("cp_size", [1, 2, 4])
def test_torch_is_one_document_at_a_time(cp_size):
    for name, comparison in on_ranks(cp_size, compare_trees, cp_size)[0].items():
        assert comparison.faults == [], name
        assert max(comparison.errors.values()) < 1e-10, name


@pytest.mark.parametrize("window", [None, 3])
def test_a_pack_trains_after_a_pass_in_inference_mode(window):
    """As in DPO, whose reference model goes first."""
    batch = batch_of_trees([b"aaaab", b"aaaac"], pack_size=7)
    local = thdpack.ContextParallel("torch", device="cpu").split(batch)
    zeros, v = torch.zeros(7, 1, 1), torch.randn(7, 1, 1, requires_grad=True)
    with torch.inference_mode():
        before = local.attend(zeros, zeros, v, window=window)
    after = local.attend(zeros, zeros, v, window=window)
    after.sum().backward()
    seen = torch.from_numpy(visible(batch, window))
    assert torch.equal(before, after) and not before.requires_grad
    torch.testing.assert_close(v.grad.flatten(), (seen / seen.sum(1, keepdim=True)).sum(0))


def test_weights_that_were_first_read_in_inference_mode_still_train():
    batch = batch_of_trees([b"aaaab", b"aaaac"], pack_size=7)
    local = thdpack.ContextParallel("torch", device="cpu").split(batch)
    with torch.inference_mode():
        assert local.weights.sum() == 8
    losses = torch.ones(7, requires_grad=True)
    (losses @ local.weights).backward()
    assert losses.grad.tolist() == [2, 2, 2, 1, 0, 1, 0]


def test_documents_that_never_fork_are_attended_to_as_plain_ones():
    assert Forest.of(batch_of_trees([b"aaa", b"aaa", b"aaaaa", b"b"], pack_size=8)) is None


def test_weights_count_a_shared_target_once_for_each_document():
    cp = thdpack.ContextParallel("torch", device="cpu", static_shapes=True)
    local = cp.split(batch_of_trees([b"aaab", b"aaac", b"aa"], pack_size=8))
    assert local.weights.tolist() == [3, 2, 1, 0, 1, 0, 0, 0]
    plain = dataclasses.replace(batch_of([3], pack_size=4), labels=torch.tensor([5, -100, 7, -100]))
    weights = cp.split(plain).weights
    assert (weights.tolist(), weights.dtype) == ([1, 0, 1, 0], torch.float32)


def test_te_refuses_trees_and_gives_the_repack():
    repack = "thdpack build DATASET --pack-size 1400 --backend te --cp-size 1 --out"
    with pytest.raises(thdpack.ThdpackError, match=repack):
        thdpack.ContextParallel("te", device="cpu").split(ONE_FORK)
    with pytest.raises(thdpack.ThdpackError, match=repack):
        TeBackend(setup_of(), mock.Mock()).plan(ONE_FORK)
