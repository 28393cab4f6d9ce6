"""Compare a backend's results on a pack with attention on one unpadded document at a time.

The reference is float64 and knows nothing of CP. The same plain formula in the backend's own dtype
shows how large rounding alone makes the error, and so sets the tolerance.
Shapes are those of `backends.protocol`.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from thdpack.packing.folding import fold
from thdpack.packing.layout import Layout
from thdpack.packing.pack import ORIGIN, Pack
from thdpack.train.backends.protocol import Backend, BackendSetup, PackPlan
from thdpack.train.backends.variant import Variant
from thdpack.train.data.batch import Batch

RESULTS = ("out", "dq", "dk", "dv")
# Ranks round their partial sums once more than the plain formula does.
TOLERANCE_FACTOR = 3
_TOLERANCE_FLOOR = 1e-5

Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """Largest absolute errors over the real tokens of all CP ranks, for each of RESULTS.

    With sinks there is also `dsinks`, the error in the sum of the ranks' shares.
    """

    errors: dict[str, float]
    plain_errors: dict[str, float]
    finite: bool  # at every position, padding included
    complete: bool  # each real token is on exactly one rank

    @property
    def faults(self) -> list[str]:
        faults = [] if self.complete else ["the ranks do not hold each real token exactly once"]
        faults += [] if self.finite else ["some values are not finite"]
        for name, error in self.errors.items():
            tolerance = max(TOLERANCE_FACTOR * self.plain_errors[name], _TOLERANCE_FLOOR)
            if not error <= tolerance:
                faults.append(f"{name} is off by {error:.3g}, over the limit of {tolerance:.3g}")
        return faults

    def __str__(self) -> str:
        return ", ".join(
            f"{name} {error:.2g} (plain {self.plain_errors[name]:.2g})"
            for name, error in self.errors.items()
        )


def batch_of(lengths: Sequence[int], *, pack_size: int, alignment: int = 1) -> Batch:
    """A pack of documents with these lengths, for attention alone: its ids are all 0."""
    offsets = np.cumsum([0, *(-(-length // alignment) * alignment for length in lengths)])
    assert offsets[-1] <= pack_size
    offsets[-1] = pack_size
    pack = Pack(
        input_ids=np.zeros(pack_size, dtype=np.int64),
        loss_mask=np.zeros(pack_size, dtype=np.bool_),
        cu_seqlens=np.cumsum([0, *lengths]).astype(np.int32),
        cu_seqlens_padded=offsets.astype(np.int32),
        origins=np.zeros(len(lengths), dtype=ORIGIN),
    )
    return Batch.from_pack(pack, 0)


def batch_of_trees(documents: Iterable[bytes], *, pack_size: int, alignment: int = 1) -> Batch:
    """A pack of these documents, folded into trees. Each byte is an id."""
    documents = sorted(documents)
    lengths = np.array(list(map(len, documents)))
    shared = np.array([0, *(_common_length(*pair) for pair in pairwise(documents))])
    pack = fold(
        np.frombuffer(b"".join(documents), dtype=np.uint8),
        np.concatenate([np.arange(length) > 0 for length in lengths]),
        lengths,
        np.where(shared < 2, 0, shared),
        np.zeros(len(lengths), dtype=ORIGIN),
        layout=Layout(backend="torch", pack_size=pack_size, align=alignment),
        pad_id=0,
    )
    return Batch.from_pack(pack, 0)


def _common_length(first: bytes, second: bytes) -> int:
    differences = (n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def draw_inputs(batch: Batch, setup: BackendSetup, variant: Variant | None = None) -> Tensors:
    """The whole pack's q, k, v and dout, and any sinks: random, and the same on every rank.

    As in training, padding holds values that must not leak, and gets no gradient.
    """
    variant = variant or setup.expected_variants[0]
    generator, size = torch.Generator().manual_seed(0), len(batch.input_ids)
    shapes: dict[str, tuple[int, ...]] = {
        "q": (size, variant.heads, variant.head_dim),
        "k": (size, variant.kv_heads, variant.head_dim),
        "v": (size, variant.kv_heads, variant.value_dim),
        "dout": (size, variant.heads, variant.value_dim),
    }
    inputs = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    inputs["dout"][~batch.real_mask] = 0
    if variant.sinks:  # large enough to take a fair part of the softmax
        inputs["sinks"] = 2 + torch.randn(variant.heads, generator=generator)
    return {name: tensor.to(setup.device, setup.dtype) for name, tensor in inputs.items()}


def run_backend(
    backend: Backend[Any], plan: PackPlan, inputs: Tensors, variant: Variant | None = None
) -> Tensors:
    """The backend's RESULTS at this rank's positions, and with sinks its share of `dsinks`."""
    positions = plan.positions.to(inputs["q"].device)
    leaves = {name: inputs[name][positions].requires_grad_() for name in "qkv"}
    if "sinks" in inputs:
        precise = torch.promote_types(inputs["sinks"].dtype, torch.float32)
        leaves["sinks"] = inputs["sinks"].to(precise, copy=True).requires_grad_()
    q, k, v, *sinks = leaves.values()
    out = backend.attend(q, k, v, plan, variant or q.shape[-1] ** -0.5, *sinks)
    dout = inputs["dout"][positions].masked_fill((positions < 0).view(-1, 1, 1), 0)
    return _with_gradients(out, leaves, dout)


def run_reference(batch: Batch, inputs: Tensors, dtype: torch.dtype, variant: Variant) -> Tensors:
    """The reference's results on the whole pack, with zeros on padding."""
    results = {
        "out" if name == "dout" else f"d{name}": torch.zeros_like(tensor, dtype=dtype)
        for name, tensor in inputs.items()
    }
    done = torch.zeros(len(batch.input_ids), 1, 1, dtype=torch.bool, device=inputs["q"].device)
    for document in document_positions(batch):
        given = {name: x if name == "sinks" else x[document] for name, x in inputs.items()}
        # Of the documents that share a position, the first gives its output and takes its `dout`.
        dout = given.pop("dout").to(dtype).masked_fill(done[document], 0)
        leaves = {name: x.to(dtype, copy=True).requires_grad_() for name, x in given.items()}
        found = _with_gradients(_attention(variant, **leaves), leaves, dout)
        found["out"] = found["out"].masked_fill(done[document], 0)
        done[document] = True
        for name, value in found.items():
            results[name][slice(None) if name == "dsinks" else document] += value
    return results


def document_positions(batch: Batch) -> list[torch.Tensor]:
    """Where each document lies in the pack: for a tree, the path to each of its leaves."""
    starts = batch.cu_seqlens_padded[:-1].tolist()
    if batch.segment_ends is None or batch.segment_parent is None:
        lengths = batch.cu_seqlens.diff().tolist()
        return [start + torch.arange(n) for start, n in zip(starts, lengths, strict=True)]
    ends, parents, roots = batch.segment_ends.tolist(), batch.segment_parent.tolist(), iter(starts)
    paths: list[torch.Tensor] = []
    for segment, (end, parent) in enumerate(zip(ends, parents, strict=True)):
        own = torch.arange(next(roots) if parent < 0 else ends[segment - 1], end)
        paths.append(own if parent < 0 else torch.cat([paths[parent], own]))
    return [paths[leaf] for leaf in sorted(set(range(len(paths))) - set(parents))]


def _with_gradients(out: torch.Tensor, leaves: Tensors, dout: torch.Tensor) -> Tensors:
    gradients = torch.autograd.grad(out, list(leaves.values()), dout)
    return {"out": out.detach(), **{f"d{n}": x for n, x in zip(leaves, gradients, strict=True)}}


def _attention(
    variant: Variant,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for tensor in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * variant.scale
    if variant.softcap:
        scores = (scores / variant.softcap).tanh() * variant.softcap
    seen = torch.ones(len(q), len(q), dtype=torch.bool, device=q.device).tril()
    if variant.window:
        seen = seen.triu(1 - variant.window)
    scores = scores.masked_fill(~seen, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(-1, 1, 1).expand(-1, len(q), 1)], dim=2)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(k)], v)


def compare(
    backend: Backend[Any],
    setup: BackendSetup,
    batch: Batch,
    plan: PackPlan | None = None,
    variant: Variant | None = None,
) -> Comparison:
    """Run forward and backward. All CP ranks call this together, and get the same answer."""
    variant = variant or setup.expected_variants[0]
    plan = backend.plan(batch) if plan is None else plan
    inputs = draw_inputs(batch, setup, variant)
    results = run_backend(backend, plan, inputs, variant)
    exact = run_reference(batch, inputs, torch.float64, variant)
    plain = run_reference(batch, inputs, setup.dtype, variant)
    real = (plan.positions >= 0) & batch.real_mask[plan.positions]
    positions = plan.positions[real]
    errors = {name: _largest(results[name][real] - exact[name][positions]) for name in RESULTS}
    plain_errors = {name: _largest(plain[name] - exact[name]) for name in errors}
    if variant.sinks:
        shares = _gather(results["dsinks"].double().cpu(), setup)
        errors["dsinks"] = _largest(sum(shares) - exact["dsinks"].cpu())
        # So few values may all round well by chance, so one unit in the last place is allowed.
        last_place = torch.finfo(setup.dtype).eps * _largest(exact["dsinks"])
        plain_errors["dsinks"] = max(_largest(plain["dsinks"] - exact["dsinks"]), last_place)
    finite = all(bool(result.isfinite().all()) for result in results.values())
    all_errors, all_finite, all_positions = zip(
        *_gather((errors, finite, positions), setup), strict=True
    )
    return Comparison(
        errors={name: max(each[name] for each in all_errors) for name in errors},
        plain_errors=plain_errors,
        finite=all(all_finite),
        complete=torch.cat(all_positions).sort().values.equal(batch.real_mask.nonzero().flatten()),
    )


def _largest(difference: torch.Tensor) -> float:
    """The largest absolute value. NaN counts as infinite, so that `max` cannot pass over it."""
    if not difference.numel():
        return 0.0
    return float(difference.abs().nan_to_num(nan=torch.inf, posinf=torch.inf).max())


def _gather(value: Any, setup: BackendSetup) -> list[Any]:
    values = [value] * setup.cp_size
    if setup.cp_group is not None:
        dist.all_gather_object(values, value, group=setup.cp_group)
    return values
