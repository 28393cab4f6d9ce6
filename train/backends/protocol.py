"""The interface of an attention backend.

Shapes: T is the pack size, T_local the number of positions that one CP rank holds, H the query
heads, H_kv the key and value heads (a divisor of H), D the head size of queries and keys, and D_v
that of values.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from thdpack.packing.errors import ThdpackError
from thdpack.train.backends.variant import Variant
from thdpack.train.data.batch import Batch, upload
from thdpack.train.distributed.mesh import device_of


@dataclass(frozen=True, kw_only=True)
class BackendSetup:
    """The settings of a backend that hold for a whole run. `cp_group` is None at CP size 1.

    With `static_shapes`, T_local must depend on the pack size alone, as compiled layers need.

    The rest is optional, and only lets a backend act early. It refuses any of `variants` that it
    cannot take when it is loaded, where a window of `longest_document` or more counts as none, and
    prepares their masks in `plan`. Without `variants`, it expects layers with `heads`, `kv_heads`
    and `head_dim`.
    """

    cp_group: dist.ProcessGroup | None
    cp_size: int
    cp_rank: int
    device: torch.device
    dtype: torch.dtype
    heads: int = 1
    kv_heads: int = 1
    head_dim: int = 128
    options: Mapping[str, str] = field(default_factory=dict)
    static_shapes: bool = False
    variants: tuple[Variant, ...] = ()
    longest_document: int | None = None

    @classmethod
    def on_mesh(
        cls,
        mesh: DeviceMesh,
        *,
        dtype: torch.dtype,
        heads: int = 1,
        kv_heads: int = 1,
        head_dim: int = 128,
        options: Mapping[str, str],
        static_shapes: bool = False,
        variants: Iterable[Variant] = (),
        longest_document: int | None = None,
    ) -> BackendSetup:
        """The setup of this rank, in a mesh that has a dimension "cp"."""
        group = mesh.get_group("cp")
        return cls(
            cp_group=group if group.size() > 1 else None,
            cp_size=group.size(),
            cp_rank=group.rank(),
            device=device_of(mesh),
            dtype=dtype,
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            options=options,
            static_shapes=static_shapes,
            variants=tuple(dict.fromkeys(variants)),
            longest_document=longest_document,
        )

    @property
    def expected_variants(self) -> list[Variant]:
        """The variants that layers are expected to pass, without windows that do nothing."""
        declared = self.variants or [Variant.plain(self.heads, self.kv_heads, self.head_dim)]
        return list(dict.fromkeys(each.within(self.longest_document) for each in declared))

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        return upload(tensor, self.device)

    def refuse_unknown_options(self, backend: str, *known: str) -> None:
        """Refuse a `--backend-option` that this backend would otherwise ignore."""
        for key in self.options:
            if key not in known:
                raise ThdpackError(
                    f"--backend-option {key} is not an option of the {backend} backend. "
                    f"Its options are: {', '.join(known) or 'none'}."
                )


@dataclass(frozen=True, kw_only=True)
class PackPlan:
    """How one pack is split over the CP ranks. A backend adds its own state in a subclass.

    `positions` is int64 [T_local], on the CPU. It lists the positions in the pack that this rank
    holds, in the order in which `attend` takes them, with -1 for padding that the backend adds.
    Each real token is on exactly one rank, the pack's padding may be left out, and every rank
    holds at least one position.
    """

    positions: torch.Tensor
    longest_document: int | None = None  # in this pack


PlanT = TypeVar("PlanT", bound=PackPlan)


class Backend(Protocol[PlanT]):
    """Causal attention inside each document of a pack that is split over the CP ranks.

    In a tree, a token attends along its path. A backend that cannot do so refuses it in `plan`.
    """

    def plan(self, batch: Batch) -> PlanT:
        """Split a whole pack, given on the CPU. It may be a filler, with no real token.

        All CP ranks call this together, so it may be a collective. The trainer plans the next
        pack while the device works on this one: do not wait for the device here, and keep
        each pack's state in its plan.
        """
        ...

    def attend(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        plan: PlanT,
        variant: Variant | float,
        sinks: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Attend, and return [T_local, H, D_v].

        q is [T_local, H, D], k is [T_local, H_kv, D] and v is [T_local, H_kv, D_v].
        One plan serves layers of any variants, declared or not. A number in place of the variant
        is the scale of plain causal attention. `sinks` is [H] and the same on all CP ranks. Each
        gets its share of their gradient, so that, as for any weight, the shares add up.

        The inputs may be strided. The result and its gradients are finite at every position,
        padding included. All CP ranks call this together: once for each layer, and again when it
        is recomputed.
        """
        ...


def variant_of_call(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    plan: PackPlan,
    variant: Variant | float,
    sinks: torch.Tensor | None,
) -> Variant:
    """The variant that `attend` must compute on this pack. It is checked against the tensors."""
    if not isinstance(variant, Variant):
        variant = Variant(
            heads=q.shape[1],
            kv_heads=k.shape[1],
            head_dim=q.shape[2],
            value_dim=v.shape[2],
            scale=variant,
            sinks=sinks is not None,
        )
    held = len(plan.positions)
    given = (q.shape, k.shape, v.shape, None if sinks is None else sinks.shape)
    wanted = (
        (held, variant.heads, variant.head_dim),
        (held, variant.kv_heads, variant.head_dim),
        (held, variant.kv_heads, variant.value_dim),
        (variant.heads,) if variant.sinks else None,
    )
    if given != wanted:
        shapes = tuple(shape and tuple(shape) for shape in given)
        raise ThdpackError(
            f"q, k, v and sinks have the shapes {shapes}, but attention with {variant} on this "
            f"rank's {held} positions takes {wanted}."
        )
    return variant.within(plan.longest_document)


def longest_document(batch: Batch) -> int:
    """The most tokens in one document. In a tree that is the longest path, and not the slot."""
    if batch.segment_ends is None:
        return int(batch.cu_seqlens.diff().max())
    return int(batch.position_ids.numpy()[batch.real_mask.numpy()].max(initial=-1)) + 1


def pad_heads(size: int, *tensors: torch.Tensor) -> list[torch.Tensor]:
    """Widen each head to `size` with zeros, which add nothing to a score or to a value."""
    return [
        x if x.shape[-1] == size else torch.nn.functional.pad(x, (0, size - x.shape[-1]))
        for x in tensors
    ]


def share_gradient(sinks: torch.Tensor, cp_size: int) -> torch.Tensor:
    """The same values, for a library that gives each CP rank the sum of all ranks' gradients."""
    return sinks.detach() + (sinks - sinks.detach()) / cp_size
