"""The magi backend, which lets MagiAttention split the pack and compute the attention.

Shapes are those of `protocol`. Magi describes a pack's mask and its split by a key, which here
holds the slices of `magi_slices`. Padding is in no slice, so it costs no attention, and Magi's
kernel writes zeros there. The split is made for the full mask. A layer with a window gets a key of
its own on the same split.

Making a key takes tens of milliseconds of CPU, which overlap the previous pack's GPU work as long
as nothing in it waits for the GPU. Its blocking copies therefore go to a stream of their own, and
its object collectives to gloo.
"""

import contextlib
import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from thdpack.packing.errors import ThdpackError, require
from thdpack.train.backends.limits import check_variants
from thdpack.train.backends.magi_slices import Fork, Range, Slice, branches_of, mask_slices
from thdpack.train.backends.protocol import (
    BackendSetup,
    PackPlan,
    longest_document,
    pad_heads,
    share_gradient,
    variant_of_call,
)
from thdpack.train.backends.releases import MAGI_INSTALL, MAGI_PLACEHOLDER, is_magi_placeholder
from thdpack.train.backends.variant import Variant
from thdpack.train.data.batch import Batch

DEFAULT_CHUNK_SIZE = 512
_MIN_CHUNKS_PER_RANK = 8  # Magi lowers a chunk size that would give fewer


class _Mask(NamedTuple):
    """The part of a variant that a key depends on."""

    window: int | None
    heads: int
    kv_heads: int
    head_dim: int

    @classmethod
    def of(cls, variant: Variant) -> "_Mask":
        head_dim = -(-max(variant.head_dim, variant.value_dim) // 8) * 8
        return cls(variant.window, variant.heads, variant.kv_heads, head_dim)


class _Keyed(NamedTuple):
    """A key, and what Magi had cached under it when it was made."""

    key: Any
    runtime: Any


@dataclass(frozen=True, kw_only=True)
class MagiPlan(PackPlan):
    key: Any  # Magi's DistAttnRuntimeKey, which set the split
    runtime: Any
    documents: list[Range]  # of a tree, its branches
    forks: list[Fork]
    masks: dict[_Mask, _Keyed] = field(default_factory=dict)


class MagiBackend:
    def __init__(self, setup: BackendSetup, api: ModuleType) -> None:
        """`api` is the module `magi_attention.api`."""
        setup.refuse_unknown_options("magi", "chunk_size")
        self._setup = setup
        self._api = api
        self._largest_chunk = _chunk_size_option(setup)
        self._group = _own_group(setup)
        self._streams = torch.get_device_module(setup.device)
        self._planning_stream = self._streams.Stream()
        # The masks that were declared or have been met. Each plan keys them ahead.
        self._masks = dict.fromkeys(map(_Mask.of, setup.variants and setup.expected_variants))

    def plan(self, batch: Batch) -> MagiPlan:
        api, setup, pack_size = self._api, self._setup, len(batch.input_ids)
        (branches, forks), longest = branches_of(batch), longest_document(batch)
        chunk_size = choose_chunk_size(pack_size, setup.cp_size, self._largest_chunk)
        full = next(iter(self._masks), _Mask.of(setup.expected_variants[0]))._replace(window=None)
        with self._planning():
            key = api.magi_attn_flex_key(
                **self._mask_arguments(mask_slices(branches, None, forks)),
                total_seqlen_q=pack_size,
                total_seqlen_k=pack_size,
                num_heads_q=full.heads,
                num_heads_kv=full.kv_heads,
                head_dim=full.head_dim,
                pad_size=0,  # Magi works this out itself
                cp_group_or_mesh=self._group,
                dist_attn_config=api.DistAttnConfig(api.DispatchConfig(chunk_size=chunk_size)),
            )
        plan = MagiPlan(
            positions=api.dispatch(torch.arange(pack_size), key, pad_value=-1),
            longest_document=longest,
            key=key,
            runtime=api.dist_attn_runtime_dict_mgr.get(key),
            documents=branches,
            forks=forks,
        )
        plan.masks[full] = _Keyed(key, plan.runtime)
        for mask in self._masks:
            if mask.window is None or mask.window < longest:
                self._keyed(plan, mask)
        return plan

    def attend(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        plan: MagiPlan,
        variant: Variant | float,
        sinks: torch.Tensor | None = None,
    ) -> torch.Tensor:
        variant = variant_of_call(q, k, v, plan, variant, sinks)
        mask = _Mask.of(variant)
        if mask not in self._masks:
            check_variants("magi", [variant], self._setup.cp_size)
            self._masks[mask] = None
        key = self._cached(self._keyed(plan, mask))
        extras: dict[str, Any] = {}
        if variant.softcap:
            extras["softcap"] = variant.softcap
        if sinks is not None:
            summed = os.environ.get("MAGI_ATTENTION_DSINK_ALL_REDUCE_OP") == "sum"
            shared = share_gradient(sinks.float(), self._setup.cp_size) if summed else sinks.float()
            extras["sink"] = shared.unsqueeze(0).contiguous()
        q, k, v = (x.contiguous() for x in pad_heads(mask.head_dim, q, k, v))
        results = self._api.calc_attn(q, k, v, key, softmax_scale=variant.scale, **extras)
        out: torch.Tensor = results[0]
        return out if mask.head_dim == variant.value_dim else out[..., : variant.value_dim]

    def _keyed(self, plan: MagiPlan, mask: _Mask) -> _Keyed:
        """The key of a mask on this plan's split.

        Magi caches a key by its mask alone. If it has met the mask on another split, it returns
        that one's key, and attention is wrong with no error. So the split is checked.
        """
        if mask not in plan.masks:
            keyed = self._new_key(plan, mask)
            if keyed.runtime.dispatch_meta_q.partitions != plan.runtime.dispatch_meta_q.partitions:
                self._streams.synchronize()  # queued kernels may still read what the cache holds
                self._api.clear_cache(self._group)
                keyed = self._new_key(plan, mask)
            plan.masks[mask] = keyed
        return plan.masks[mask]

    def _new_key(self, plan: MagiPlan, mask: _Mask) -> _Keyed:
        api = self._api
        with self._planning():
            key = api.make_flex_key_for_new_mask_after_dispatch(
                **self._mask_arguments(mask_slices(plan.documents, mask.window, plan.forks)),
                key_for_dispatch=self._cached(_Keyed(plan.key, plan.runtime)),
                num_heads_q=mask.heads,
                num_heads_kv=mask.kv_heads,
                head_dim=mask.head_dim,
            )
        return _Keyed(key, api.dist_attn_runtime_dict_mgr.get(key))

    def _mask_arguments(self, slices: list[Slice]) -> dict[str, Any]:
        queries, keys, kinds = zip(*slices, strict=True)
        return {
            "q_ranges": self._api.AttnRanges.from_ranges(list(queries)),
            "k_ranges": self._api.AttnRanges.from_ranges(list(keys)),
            "attn_mask_type": [getattr(self._api.AttnMaskType, kind) for kind in kinds],
        }

    def _cached(self, keyed: _Keyed) -> Any:
        """The key, with its own runtime back in Magi's cache if later plans have displaced it."""
        cache = self._api.dist_attn_runtime_dict_mgr
        if cache.get(keyed.key) is not keyed.runtime:
            cache[keyed.key] = keyed.runtime
        return keyed.key

    @contextlib.contextmanager
    def _planning(self) -> Iterator[None]:
        with self._streams.stream(self._planning_stream):
            yield
        self._streams.current_stream().wait_stream(self._planning_stream)


def choose_chunk_size(pack_size: int, cp_size: int, largest: int) -> int:
    """The largest chunk size that divides the pack evenly, so that Magi adds no padding.

    Sizes below half the limit are not tried, since planning them costs more than a little padding.
    """
    largest = max(1, min(largest, pack_size // (_MIN_CHUNKS_PER_RANK * cp_size)))
    sizes = range(largest, largest // 2, -1)
    return next((size for size in sizes if pack_size % (size * cp_size) == 0), largest)


def _chunk_size_option(setup: BackendSetup) -> int:
    value = setup.options.get("chunk_size", str(DEFAULT_CHUNK_SIZE))
    if not value.isdecimal() or int(value) < 1:
        raise ThdpackError(
            f"--backend-option chunk_size is {value!r}. Give a whole number of 1 or more."
        )
    return int(value)


def _own_group(setup: BackendSetup) -> dist.ProcessGroup:
    """A new group of the CP ranks, which uses gloo for objects and NCCL for tensors.

    Magi needs a group at CP size 1 too.
    """
    alone = setup.cp_group is None
    group: dist.ProcessGroup = dist.new_group(
        [dist.get_rank()] if alone else dist.get_process_group_ranks(setup.cp_group),
        backend="cpu:gloo,cuda:nccl" if setup.device.type == "cuda" else "gloo",
        use_local_synchronization=True,
    )
    return group


def create(setup: BackendSetup) -> MagiBackend:
    if os.environ.get("MAGI_ATTENTION_HIERARCHICAL_COMM") == "1":
        raise ThdpackError(
            "MAGI_ATTENTION_HIERARCHICAL_COMM is 1. That mode needs the CP ranks as a 2-D mesh, "
            "and the magi backend gives Magi a single group. Unset the variable."
        )
    if setup.device.type != "cuda" or setup.dtype == torch.float32:
        raise ThdpackError(
            f"The magi backend needs an NVIDIA GPU and --dtype bfloat16, but this run is on "
            f"{setup.device.type} in {setup.dtype}. The same data trains with --backend torch."
        )
    check_variants("magi", setup.expected_variants, setup.cp_size)
    # A key serves one pack. Magi would keep a thousand, for the garbage collector to walk.
    os.environ.setdefault("MAGI_ATTENTION_DIST_ATTN_RUNTIME_DICT_SIZE", "32")
    # Each rank is meant to keep its share of the sinks' gradient.
    warnings.filterwarnings("ignore", "The dsink reduction is skipped")
    if is_magi_placeholder(require("magi_attention", MAGI_INSTALL)):
        raise ThdpackError(MAGI_PLACEHOLDER)
    return MagiBackend(setup, require("magi_attention.api", MAGI_INSTALL))
