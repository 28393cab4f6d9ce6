"""One whole pack as torch tensors, before any split over context-parallel ranks.

T is the pack size. The pack has S slots, N documents and G segments, and its documents have K
targets. Without trees, S equals N.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from thdpack.packing.errors import ThdpackError
from thdpack.packing.format.extras import NO_EXTRAS, Extras, extra_columns
from thdpack.packing.layout import needed_alignment
from thdpack.packing.pack import IGNORE_INDEX, NO_GROUP, Pack, numbers_in_row
from thdpack.packing.tree import ROOT

__all__ = ["FILLER", "IGNORE_INDEX", "Batch"]

FILLER = -1


class Targets(NamedTuple):
    """The documents' targets, one document after another. A shared one stands once for each."""

    positions: torch.Tensor  # int64 [K]: the position whose label it is
    documents: torch.Tensor  # int64 [K]: the document's number in the pack
    weights: torch.Tensor  # float32 [K]


@dataclass(frozen=True, kw_only=True, eq=False)
class Batch:
    """A pack, ready for a model.

    The labels are already shifted, so a rank can take any subset of the positions.
    """

    input_ids: torch.Tensor  # int64 [T]
    labels: torch.Tensor  # int64 [T]: the next token of the same document, or IGNORE_INDEX
    position_ids: torch.Tensor  # int64 [T]: from 0 in each document, and on through padding
    real_mask: torch.Tensor  # bool [T]: False on padding
    cu_seqlens: torch.Tensor  # int32 [S + 1]: running sum of real lengths
    cu_seqlens_padded: torch.Tensor  # int32 [S + 1]: slot offsets, ending at T
    max_seqlen: int  # the longest slot
    pack: int  # the pack's number in its dataset, or FILLER
    dataset: int = 0  # that dataset's number in its blend
    sources: torch.Tensor | None = None  # int32 [N]: each document's number in `manifest.sources`
    # The rest is None or empty unless the dataset has trees, weights, groups or kept fields.
    weights: torch.Tensor | None = None  # float32 [T]: of each label, summed over the documents
    segment_ends: torch.Tensor | None = None  # int32 [G]
    segment_parent: torch.Tensor | None = None  # int32 [G]: -1 for a root
    document_counts: torch.Tensor | None = None  # int64 [T]: how many documents hold each position
    groups: torch.Tensor | None = None  # int64 [N]: from 0 in each pack, or -1 for none
    members: torch.Tensor | None = None  # int64 [N]: in a preference pair, 0 is chosen
    document_fields: dict[str, torch.Tensor] = field(default_factory=dict)  # each float32 [N]
    token_fields: dict[str, torch.Tensor] = field(default_factory=dict)  # each float32 [K]
    _targets: tuple[torch.Tensor, ...] = ()  # those that the labels alone do not give

    @classmethod
    def from_pack(cls, pack: Pack, number: int, dataset: int = 0) -> Self:
        """The batch of a stored pack. It is a copy, so it outlives the shard's memory map."""
        return cls.from_packs([pack], [number], dataset)[0]

    @classmethod
    def from_packs(
        cls, packs: Sequence[Pack], numbers: Sequence[int], dataset: int = 0
    ) -> list[Self]:
        """The batches of several packs of one dataset. For short packs, faster than one by one."""
        joined, size = _join(packs), len(packs[0].input_ids)
        ids, labels, positions, real = (
            values.reshape(-1, size)
            for values in (
                joined.input_ids,
                joined.labels(),
                joined.position_ids(),
                joined.real_mask(),
            )
        )
        offsets = joined.cu_seqlens_padded
        longest = np.maximum.reduceat(np.diff(offsets), np.flatnonzero(offsets[:-1] % size == 0))
        batches = [
            cls(
                input_ids=torch.from_numpy(ids[n]),
                labels=torch.from_numpy(labels[n]),
                position_ids=torch.from_numpy(positions[n]),
                real_mask=torch.from_numpy(real[n]),
                cu_seqlens=torch.from_numpy(pack.cu_seqlens.copy()),
                cu_seqlens_padded=torch.from_numpy(pack.cu_seqlens_padded.copy()),
                max_seqlen=int(longest[n]),
                pack=numbers[n],
                dataset=dataset,
                sources=_sources(pack),
            )
            for n, pack in enumerate(packs)
        ]
        if extra_columns(packs[0]):
            return [replace(b, **_extras(pack)) for b, pack in zip(batches, packs, strict=True)]
        return batches

    @classmethod
    def filler(cls, pack_size: int, extras: Extras = NO_EXTRAS, dataset: int = 0) -> Self:
        """A pack of only padding, for a rank that must take part in a step but has no pack left.

        It has no real token and no target: `cu_seqlens` is [0, 0]. It has the fields of a pack with
        these `extras`, for one empty document, so that a loop needs no special case.
        """
        return cls(
            input_ids=torch.zeros(pack_size, dtype=torch.int64),
            labels=torch.full((pack_size,), IGNORE_INDEX, dtype=torch.int64),
            position_ids=torch.arange(pack_size),
            real_mask=torch.zeros(pack_size, dtype=torch.bool),
            cu_seqlens=torch.zeros(2, dtype=torch.int32),
            cu_seqlens_padded=torch.tensor([0, pack_size], dtype=torch.int32),
            max_seqlen=pack_size,
            pack=FILLER,
            dataset=dataset,
            sources=torch.zeros(1, dtype=torch.int32),
            **_empty_extras(extras, pack_size),
        )

    def targets(self) -> Targets:
        """Each document's targets, in the order of `token_fields`."""
        if self._targets:
            return Targets(*self._targets)
        positions = (self.labels != IGNORE_INDEX).nonzero().squeeze(1)
        documents = torch.searchsorted(self.cu_seqlens_padded[1:].long(), positions, right=True)
        if self.weights is not None:
            return Targets(positions, documents, self.weights[positions])
        return Targets(positions, documents, torch.ones_like(positions, dtype=torch.float32))

    def to(self, device: torch.device | str) -> Self:
        """Move every tensor. A copy to an accelerator from pinned memory does not block."""
        leaves_host = torch.device(device).type != "cpu"
        return self._map(lambda tensor: tensor.to(device, non_blocking=leaves_host))

    def pin_memory(self) -> Self:
        return self._map(lambda tensor: tensor.pin_memory())

    def __reduce__(self) -> tuple[Any, Any]:
        # Pickle CPU tensors as numpy arrays. To send a tensor to another process torch opens a file
        # descriptor, and the steps that a DataLoader has in flight would use them all up.
        values = _map_leaves(vars(self), torch.Tensor, lambda t: t.numpy() if t.is_cpu else t)
        return _from_arrays, (values,)

    def _map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Self:
        return replace(self, **_map_leaves(vars(self), torch.Tensor, change))


def require_flat(batch: Batch, who: str, backend: str, cp_size: int) -> None:
    """Refuse trees, as `Dataset.require_flat` does. A batch does not know its dataset's folder."""
    if batch.segment_ends is not None:
        step = needed_alignment(backend, cp_size)
        pack_size = -(-len(batch.input_ids) // step) * step
        raise ThdpackError(
            f"{who} cannot take the trees of pack {batch.pack}, whose dataset was built with "
            "--share-prefixes. Repack it to flatten them, without tokenizing:\n"
            f"  thdpack build DATASET --pack-size {pack_size} --backend {backend} "
            f"--cp-size {cp_size} --out DATASET-{backend}-cp{cp_size}"
        )


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy a CPU tensor to the device without waiting for the work queued there."""
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def _sources(pack: Pack) -> torch.Tensor | None:
    """A pack that was made by hand may have no origins."""
    named = len(pack.origins) and pack.origins.dtype.names
    return torch.from_numpy(pack.origins["source"].copy()) if named else None


def _empty_extras(extras: Extras, pack_size: int) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "document_fields": {name: torch.zeros(1).float() for name in extras.document_fields},
        "token_fields": {name: torch.zeros(0).float() for name in extras.token_fields},
    }
    if extras.trees or extras.weights:
        fields["weights"] = torch.zeros(pack_size, dtype=torch.float32)
    if extras.trees:
        fields["segment_ends"] = torch.tensor([0], dtype=torch.int32)
        fields["segment_parent"] = torch.tensor([ROOT], dtype=torch.int32)
        fields["document_counts"] = torch.zeros(pack_size, dtype=torch.int64)
    if extras.groups:
        fields["groups"], fields["members"] = torch.tensor([NO_GROUP]), torch.tensor([0])
    return fields


def _extras(pack: Pack) -> dict[str, Any]:
    """The fields of a batch that come from a pack's trees, weights, groups and kept fields."""
    paths, size = pack.paths(), len(pack.input_ids)
    tokens = np.flatnonzero(pack.document_mask())
    positions = paths[tokens - 1]
    documents = np.cumsum(pack.lengths()).searchsorted(tokens, side="right")
    weights = np.ones(len(tokens), np.float32) if pack.weights is None else pack.weights[tokens]
    arrays: dict[str, Any] = {
        "document_fields": pack.document_fields,
        "token_fields": {name: values[tokens] for name, values in pack.token_fields.items()},
    }
    if pack.trees or pack.weights is not None:
        arrays["weights"] = np.bincount(positions, weights, size).astype(np.float32)
    if pack.trees:
        arrays["position_ids"] = pack.position_ids()
        arrays["segment_ends"] = pack.trees.segment_ends
        arrays["segment_parent"] = pack.trees.segment_parent
        arrays["document_counts"] = np.bincount(paths, minlength=size)
        arrays["_targets"] = (positions, documents, weights)
    if pack.groups is not None:
        arrays["groups"] = pack.groups.astype(np.int64)
        arrays["members"] = numbers_in_row(pack.origins["row"]) * (pack.groups >= 0)
    tensors: dict[str, Any] = _map_leaves(arrays, np.ndarray, torch.tensor)
    return tensors


def _map_leaves(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """Change each value of this kind, also inside dicts and tuples."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, dict):
        return {name: _map_leaves(item, kind, change) for name, item in value.items()}
    if isinstance(value, tuple):
        return tuple(_map_leaves(item, kind, change) for item in value)
    return value


def _join(packs: Sequence[Pack]) -> Pack:
    """The packs joined into one long pack, without origins.

    No label crosses from one pack to the next, since a document's first token is never a target.
    """
    return Pack(
        input_ids=np.concatenate([pack.input_ids for pack in packs], dtype=np.int64),
        loss_mask=np.concatenate([pack.loss_mask for pack in packs]),
        cu_seqlens=_chain([pack.cu_seqlens for pack in packs]),
        cu_seqlens_padded=_chain([pack.cu_seqlens_padded for pack in packs]),
        origins=packs[0].origins[:0],
    )


def _chain(sums: list[NDArray[np.int32]]) -> NDArray[np.int32]:
    """Join running sums that each start at 0 into one running sum."""
    spans = [part[1:] - part[:-1] for part in sums]
    return np.concatenate([sums[0][:1], *spans]).cumsum(dtype=np.int32)


def _from_arrays(values: dict[str, Any]) -> Batch:
    return Batch(**_map_leaves(values, np.ndarray, torch.from_numpy))
