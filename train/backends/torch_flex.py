"""Attention over trees, or with a soft cap, on a GPU: by compiled `flex_attention`.

The keys are the whole pack's, in the order of its tokens, so each query sees one run of them, less
other branches of its tree. The kernel visits only the tiles that hold such keys. Queries and keys
are padded to lengths that depend on the pack size alone, and windows and trees are data. So a
variant compiles once for all plain packs, and once for all packs of trees.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from thdpack.train.backends.forest import Forest
from thdpack.train.backends.protocol import BackendSetup, pad_heads
from thdpack.train.backends.torch_split import Indices, Segments, ranges
from thdpack.train.backends.variant import Variant

_TILE = 128


@dataclass(frozen=True, kw_only=True)
class FlexMask:
    """One window's mask of a pack. `key_indices` orders and pads the gathered keys."""

    tiles: BlockMask
    key_indices: torch.Tensor | None  # None without CP, where they are in order


def flex_mask(
    segments: Segments,
    window: int | None,
    gathered_index: Indices | None,
    capacity: int,
    setup: BackendSetup,
    forest: Forest | None = None,
) -> FlexMask:
    """The mask of these segments, on a rank that holds at most `capacity` positions."""

    def upload(values: NDArray[Any]) -> torch.Tensor:
        return setup.upload(torch.from_numpy(np.ascontiguousarray(values, dtype=np.int32)))

    queries, keys = (-(-size // _TILE) * _TILE for size in (capacity, capacity * setup.cp_size))
    lasts = segments.queries()
    if forest is not None:
        firsts = forest.ancestors(lasts, forest.first_depths(lasts, window))
    else:
        firsts = np.repeat(segments.firsts, segments.stops - segments.starts)
        if window is not None:
            firsts = np.maximum(firsts, lasts - (window - 1))
    # The queries that are added see one key, so that their softmax is finite.
    firsts, lasts = (np.pad(x, (0, queries - len(x))) for x in (firsts, lasts))
    first_key, last_key = upload(firsts), upload(lasts)

    def in_run(batch: Any, head: Any, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        return (first_key[query] <= key) & (key <= last_key[query])

    def on_path(batch: Any, head: Any, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        token = last_key[query]
        return (first_key[query] <= key) & (key <= token) & (token < descendant_stop[key])

    partial, full = visible_tiles(firsts, lasts, keys // _TILE)
    if forest is not None:
        stops = np.pad(forest.descendant_stops, (0, keys - len(forest.depths)))
        descendant_stop = upload(stops)
        partial, full = _without_other_branches(partial, full, lasts, stops)
    sees = in_run if forest is None else on_path
    lists = [upload(x[None, None]) for tiles in (partial, full) for x in _as_lists(tiles)]
    return FlexMask(
        tiles=BlockMask.from_kv_blocks(
            lists[0], lists[1], lists[2], lists[3], BLOCK_SIZE=_TILE, mask_mod=sees
        ),
        key_indices=None if gathered_index is None else upload(gathered_index),
    )


def visible_tiles(
    firsts: Indices, lasts: Indices, key_tiles: int
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """The tiles that are seen in part, and in full, if query i sees keys firsts[i] to lasts[i]."""
    rows = len(firsts) // _TILE
    runs = np.stack([np.arange(len(firsts)), firsts, lasts], axis=1) // _TILE
    runs = runs[np.diff(runs, axis=0, prepend=-1).any(axis=1)]  # neighbours mostly agree
    touched = np.zeros((rows, key_tiles), dtype=np.bool_)
    touched[
        np.repeat(runs[:, 0], runs[:, 2] + 1 - runs[:, 1]), ranges(runs[:, 1], runs[:, 2] + 1)
    ] = True
    starts = np.arange(key_tiles) * _TILE
    full = (firsts.reshape(rows, -1).max(1, keepdims=True) <= starts) & (
        starts + _TILE - 1 <= lasts.reshape(rows, -1).min(1, keepdims=True)
    )
    return touched & ~full, full


def _without_other_branches(
    partial: NDArray[np.bool_], full: NDArray[np.bool_], tokens: Indices, stops: Indices
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """The same, if key j is also hidden from the queries whose token is stops[j] or later."""
    tokens, stops = tokens.reshape(-1, _TILE), stops.reshape(-1, _TILE)
    touched = (partial | full) & (tokens.min(1, keepdims=True) < stops.max(1))
    full = full & (tokens.max(1, keepdims=True) < stops.min(1))
    return touched & ~full, full


def _as_lists(tiles: NDArray[np.bool_]) -> tuple[Indices, Indices]:
    """How many tiles each row has, and its columns with those first."""
    return tiles.sum(1), np.argsort(~tiles, axis=1, kind="stable")


def attend_flex(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: FlexMask,
    variant: Variant,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """Attend with this rank's queries to the gathered keys and values."""
    if mask.key_indices is not None:
        k, v = (x.index_select(0, mask.key_indices) for x in (k, v))
    queries, keys = mask.tiles.seq_lengths
    held = len(q)
    q, k, v = pad_heads(max(16, 1 << (q.shape[-1] - 1).bit_length()), q, k, v)
    kernel = _kernel(variant.scale, variant.softcap)
    out, lse = kernel(_lay_out(q, queries), _lay_out(k, keys), _lay_out(v, keys), mask.tiles)
    if sinks is not None:
        out = (out * torch.sigmoid(lse - sinks.unsqueeze(1)).unsqueeze(3)).to(out.dtype)
    return out[0].transpose(0, 1)[:held]


def _lay_out(x: torch.Tensor, length: int) -> torch.Tensor:
    """[tokens, heads, D] as [1, heads, length, D], with the same strides whatever it had."""
    padded = torch.cat([x, x.new_zeros(length - len(x), *x.shape[1:])]).contiguous()
    return padded.unsqueeze(0).transpose(1, 2)


@functools.cache
def _kernel(
    scale: float, softcap: float | None
) -> Callable[..., tuple[torch.Tensor, torch.Tensor]]:
    def cap(score: torch.Tensor, batch: Any, head: Any, query: Any, key: Any) -> torch.Tensor:
        return score if softcap is None else softcap * torch.tanh(score / softcap)

    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, tiles: BlockMask) -> Any:
        out, aux = flex_attention(
            q, k, v, cap, tiles, scale=scale, enable_gqa=True, return_aux=AuxRequest(lse=True)
        )
        return out, aux.lse

    # Past the limit, `fullgraph` makes it an error to fall back to scores of the pack's square.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
    return torch.compile(attend, dynamic=False, fullgraph=True)
