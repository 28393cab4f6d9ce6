"""A short forward and backward pass of a backend on real ranks, against the reference."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from thdpack.packing.errors import ThdpackError
from thdpack.packing.layout import is_contiguous, needed_alignment, takes_trees
from thdpack.train.backends import load_backend
from thdpack.train.backends.limits import CpComm, check_variants
from thdpack.train.backends.protocol import BackendSetup
from thdpack.train.backends.variant import Variant
from thdpack.train.data.batch import Batch
from thdpack.train.distributed.launch import describe_failure, given_world_size
from thdpack.train.distributed.mesh import join_ranks, make_mesh
from thdpack.train.doctor.comparison import Comparison, batch_of, batch_of_trees, compare
from thdpack.train.doctor.trial_ranks import launch_trial


@dataclass(frozen=True, kw_only=True)
class SelfTest:
    """A test of plain attention, or of a model's `variants`."""

    backend: str
    cp_size: int = 1
    options: Mapping[str, str] = field(default_factory=dict)
    variants: tuple[Variant, ...] = ()
    trees: bool = False  # whether to try one too, if the backend takes them


def run_self_tests(
    tests: Iterable[SelfTest], *, timeout: float
) -> Iterator[tuple[SelfTest, dict[str, Comparison] | ThdpackError]]:
    """Run the tests. Yield each with its comparisons, by the pack's name, or with its error.

    With variants, a name is the pack's followed by the variant's.

    Under torchrun the ranks that it started form the CP groups, and a pack's comparison is that
    of the group with the most faults. There an error is raised, since other ranks may be waiting.
    """
    started = given_world_size() is not None
    # Such ranks meet only once: a second time they would find the first meeting's addresses.
    with join_ranks() if started else contextlib.nullcontext():
        for test in tests:
            try:
                check_variants(test.backend, test.variants, test.cp_size, test.options)
            except ThdpackError as refusal:
                yield test, refusal
                continue
            try:
                yield test, launch_trial(_on_rank, test, test.cp_size, timeout=timeout)
            except Exception as error:  # a single rank runs here, and a library raises anything
                if started:
                    raise
                yield test, ThdpackError(describe_failure(error, 0))


def trial_packs(alignment: int, cp_size: int = 1, *, trees: bool = False) -> dict[str, Batch]:
    """The shapes of pack that context-parallel attention is known to get wrong."""
    lengths = [1, 7, 300, 64, 2, 129, 33, 450, 5]
    used = sum(-(-length // alignment) * alignment for length in lengths)
    step = math.lcm(8 * alignment, cp_size)
    pack_size = -(-(used + 50) // step) * step
    packs = {
        "tail padding": batch_of([698], pack_size=pack_size, alignment=alignment),
        "many documents": batch_of(lengths, pack_size=pack_size, alignment=alignment),
        "only padding": Batch.filler(pack_size),
    }
    if trees:
        replies = [b"b" * 140, b"b" * 30 + b"c" * 200, b"d", b"e" * 60]
        documents = [*(b"a" * 300 + reply for reply in replies), b"a" * 9 + b"f" * 5, b"g" * 70]
        packs["shared prefixes"] = batch_of_trees(documents, pack_size=pack_size)
    return packs


def trial_setup(
    mesh: DeviceMesh, options: Mapping[str, str], *, heads: int, kv_heads: int
) -> BackendSetup:
    """A setup for tests. Its head size is the usual 128, so Magi compiles training's kernel."""
    dtype = torch.bfloat16 if mesh.device_type == "cuda" else torch.float32
    return BackendSetup.on_mesh(
        mesh, dtype=dtype, heads=heads, kv_heads=kv_heads, head_dim=128, options=options
    )


def trial_variant(variant: Variant, cp_size: int) -> Variant:
    """The variant with a window and a soft cap that the trial packs reach, and with fewer heads."""
    fewer = 1 if variant.kv_heads % (2 * cp_size) else variant.kv_heads // (2 * cp_size)
    return replace(
        variant,
        heads=variant.heads // fewer,
        kv_heads=variant.kv_heads // fewer,
        window=variant.window and min(variant.window, 100),
        softcap=variant.softcap and min(variant.softcap, 2.0),
    )


def _on_rank(test: SelfTest) -> dict[str, Comparison]:
    with join_ranks() as device:
        mesh = make_mesh(device, test.cp_size)
        kv_heads = test.cp_size if test.options.get("cp_comm") == CpComm.A2A else 2
        setup = trial_setup(mesh, test.options, heads=2 * kv_heads, kv_heads=kv_heads)
        tried = {f", {each} ": trial_variant(each, test.cp_size) for each in test.variants}
        setup = replace(setup, variants=tuple(tried.values()))
        backend = load_backend(test.backend, setup)
        contiguous = is_contiguous(test.backend, test.options)
        alignment = 1 if contiguous else needed_alignment(test.backend, test.cp_size)
        own = {}
        trees = test.trees and takes_trees(test.backend)
        for name, batch in trial_packs(alignment, test.cp_size, trees=trees).items():
            plan = backend.plan(batch)
            for suffix, variant in (tried or {"": setup.expected_variants[0]}).items():
                own[name + suffix] = compare(backend, setup, batch, plan, variant)
        everyone = [own] * mesh.size()
        dist.all_gather_object(everyone, own)
    return {
        name: max((each[name] for each in everyone), key=lambda found: len(found.faults))
        for name in own
    }
