"""Trees on the backends that take them, against float64 on one document at a time.

A test is one start of its ranks, so `-n` runs them side by side. All packs have one size and all
layers one shape, so torch compiles once, and Magi needs only the kernels of plain attention.
"""

import dataclasses

import pytest
from attention_cases import Case, run_cases

from thdpack.train.backends.variant import Variant
from thdpack.train.data.batch import Batch
from thdpack.train.doctor.comparison import batch_of, batch_of_trees

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("cp_size", [1, 2, 4], ids="cp{}".format)]

PACK_SIZE = 2048
PROMPT = b"p" * 515
REPLIES = [
    *(b"", b"a" * 300, b"a" * 300, b"a" * 77),  # duplicates, and prefixes of other documents
    b"a" * 130 + b"b" * 260,
    b"a" * 130 + b"b" * 129 + b"c" * 40,
    *(b"d", b"de", b"dee", b"def", b"df"),  # segments of one token
    b"g" * 257,
]
SMALL = [b"q", b"rrs", b"rrt", b"u" * 150, b"u" * 20 + b"v" * 3]
PACKS = {
    "trees": batch_of_trees(
        [*(PROMPT + reply for reply in REPLIES), *SMALL], pack_size=PACK_SIZE, alignment=16
    ),
    # Each turn's reply leaves the history, and lies before it in one tree, after it in the other.
    "turns": batch_of_trees(
        [
            history * 37 * turn + b"m" * (1 + 5 * turn)
            for history in (b"h", b"x")
            for turn in range(1, 13)
        ],
        pack_size=PACK_SIZE,
    ),
    # These two have the same branches, and so the same slices but for the fork's.
    "one fork": batch_of_trees([b"a" * 900, b"a" * 501 + b"b" * 699], pack_size=PACK_SIZE),
    "plain": batch_of([900, 700], pack_size=PACK_SIZE),
    "no fork": batch_of_trees([b"a" * 900, b"a" * 900, b"a" * 5, b"b" * 70], pack_size=PACK_SIZE),
    "filler": Batch.filler(PACK_SIZE),
}
FULL = Variant.plain(8, 4, 128)
VARIANTS = {
    "full": FULL,
    "window": dataclasses.replace(FULL, window=100),
    "long window, sinks": dataclasses.replace(FULL, window=600, sinks=True),
    "window of 2, values of 64": dataclasses.replace(FULL, window=2, value_dim=64),
}


def cases():
    """Plain packs and trees take turns, and masks recur."""
    found = {
        f"{pack}, {name}": Case(batch=PACKS[pack], variant=variant)
        for pack in ("trees", "turns")
        for name, variant in VARIANTS.items()
    }
    turns = ["plain", "one fork", "plain", "trees", "filler", "one fork", "no fork", "turns"]
    for step, pack in enumerate(turns):
        for name in ("window", "full"):
            found[f"step {step}: {pack}, {name}"] = Case(batch=PACKS[pack], variant=VARIANTS[name])
    return found


def check(backend, cp_size, cases, folder):
    outcome = run_cases(backend, cp_size, cases, folder)
    faults = {name: outcome(name).comparison.faults for name in cases}
    assert {name: found for name, found in faults.items() if found} == {}
    return outcome


def test_magi(cp_size, tmp_path, monkeypatch):
    """The cache is so small that a mask recurs while cached, and after it was evicted."""
    pytest.importorskip("magi_attention")
    monkeypatch.setenv("MAGI_ATTENTION_DIST_ATTN_RUNTIME_DICT_SIZE", "12")
    odd = batch_of_trees([PROMPT + b"a" * 200, PROMPT + b"b" * 290], pack_size=1009)
    added = {"padding added by Magi": Case(batch=odd, variant=VARIANTS["long window, sinks"])}
    check("magi", cp_size, cases() | added, tmp_path)


def test_torch_compiles_once(cp_size, tmp_path):
    outcome = check("torch", cp_size, cases(), tmp_path)
    first, *later = (outcome(name).graphs for name in cases())
    assert first <= 1  # a single rank is this process, which may have compiled it before
    assert not any(later)
