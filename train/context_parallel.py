"""Context parallelism for any training loop: a rank's part of each pack, and attention over it.

Shapes are those of `backends/protocol.py`. This module does not import transformers.
"""

import contextlib
import functools
import logging
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NoReturn, TypeVar, cast

import torch
import torch.distributed as dist

from thdpack.packing.blend import Blend
from thdpack.packing.dataset import Dataset
from thdpack.packing.errors import ThdpackError
from thdpack.packing.layout import check_backend, takes_trees
from thdpack.train.backends import load_backend
from thdpack.train.backends.limits import alternatives, check_variants, obstacle
from thdpack.train.backends.protocol import Backend, BackendSetup, longest_document
from thdpack.train.backends.variant import Variant
from thdpack.train.data.batch import IGNORE_INDEX, Batch, require_flat
from thdpack.train.data.length_limit import LengthLimit
from thdpack.train.delta_rule.parallel import DeltaPlan, DeltaRule
from thdpack.train.delta_rule.shape import DeltaShape

_LOG = logging.getLogger("thdpack")
_RECURRENT = "A model with gated delta-rule layers"

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])


def outside_graphs(function: FunctionT) -> FunctionT:
    """Keep a function out of `torch.compile`'s graphs. Torch's own decorator loses its types."""
    return cast(FunctionT, torch.compiler.disable(function))


@contextlib.contextmanager
def _outside_inference_mode() -> Iterator[None]:
    """For tensors that are kept, such as masks. Autograd would refuse those of that mode."""
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False), torch.no_grad():
            yield
    else:
        yield


class _NotBoundError(ThdpackError, AttributeError):
    """An AttributeError too, so that wrappers such as DDP may ask `hasattr` of any input."""


class BindingGuard:
    """Stops a transformers model that is not bound, which would ignore `local_batch`.

    It is passed as the attention mask. A bound model takes it out, and any other tries to use it.
    """

    def __getattr__(self, name: str) -> NoReturn:
        raise _NotBoundError(
            "This model is not bound, so it would attend only to what this rank holds. Call "
            "thdpack.bind on every model that takes local.model_inputs, and again after "
            "set_attn_implementation."
        )


class _WeightsWatch:
    """Warns once of a loop whose loss is a plain sum, on data for which that is wrong.

    It waits until the first such batch is gone, since a loop may split many batches ahead.
    """

    def __init__(self) -> None:
        self.done = False  # the loop has taken the weights, or has been warned
        self._first: weakref.ref[LocalBatch] | None = None

    def see(self, local: "LocalBatch") -> None:
        weights = local.batch.weights
        if self.done or weights is None:
            return
        if self._first is None:
            if (weights != (local.batch.labels != IGNORE_INDEX)).any():
                self._first = weakref.ref(local)
        elif self._first() is None:
            self.done = True
            _LOG.warning(
                "The data has weights, or targets that documents share, and this loop has not read "
                "local.weights. Multiply each label's loss by it, unless you apply the batch's "
                "weights in another way."
            )


class LocalBatch:
    """One rank's part of a batch, on the device. `ContextParallel.split` makes it.

    Every tensor but `positions` is on the device. On padding, ids and position ids are 0.
    """

    input_ids: torch.Tensor  # int64 [T_local]
    position_ids: torch.Tensor  # int64 [T_local]: from 0 in each document
    labels: torch.Tensor  # int64 [T_local]: already shifted, and IGNORE_INDEX where no target is
    real_mask: torch.Tensor  # bool [T_local]: False on padding
    real_indices: torch.Tensor  # int64: where real_mask is true
    target_indices: torch.Tensor  # int64: where labels has a target
    positions: torch.Tensor  # int64 [T_local], on the CPU: where in the pack, or -1 if nowhere
    batch: Batch  # the whole pack, on the CPU
    group: dist.ProcessGroup | None  # the ranks that share it; None if this one is alone
    delta_plan: DeltaPlan | None  # internal: for a bound model's gated delta-rule layers
    weights_watch: _WeightsWatch  # internal: the one of the `ContextParallel` that made it

    def __init__(
        self, batch: Batch, backend: Backend[Any], setup: BackendSetup, delta_rule: DeltaRule | None
    ) -> None:
        self._backend, self._plan = backend, backend.plan(batch)
        self.batch, self.group, self.positions = batch, setup.cp_group, self._plan.positions
        self.delta_plan = delta_rule.plan(batch, self.positions) if delta_rule else None
        real = batch.real_mask[self.positions] & (self.positions >= 0)
        labels = torch.where(real, batch.labels[self.positions], IGNORE_INDEX)
        upload = self._upload = setup.upload
        # The pad id, and a position deep in the tail, may lie outside a model's tables.
        self.input_ids = upload(torch.where(real, batch.input_ids[self.positions], 0))
        self.position_ids = upload(torch.where(real, batch.position_ids[self.positions], 0))
        self.labels, self.real_mask = upload(labels), upload(real)
        self.real_indices = upload(real.nonzero().squeeze(1))
        self.target_indices = upload((labels != IGNORE_INDEX).nonzero().squeeze(1))

    @functools.cached_property
    def weights(self) -> torch.Tensor:
        """float32 [T_local]: what multiplies each label's loss, and 0 where no target is.

        In a tree it is the sum over the documents for which the label is a target.
        """
        self.weights_watch.done = True
        with _outside_inference_mode():
            targets = self.labels != IGNORE_INDEX
            if self.batch.weights is None:
                return targets.float()
            return torch.where(targets, self._upload(self.batch.weights[self.positions]), 0)

    @outside_graphs
    def attend(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        *,
        scale: float | None = None,
        window: int | None = None,
        softcap: float | None = None,
        sinks: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Causal attention within each document of the whole pack, for this rank's positions.

        Takes q [T_local, H, D], k [T_local, H_kv, D] and v [T_local, H_kv, D_v], and returns
        [T_local, H, D_v]. `scale` defaults to D ** -0.5. With `window`, a query sees that many
        keys, its own included. `softcap` bounds the scores by tanh. `sinks` is [H]: one more score
        in each head's softmax. In a tree, keys and windows follow the query's path. All ranks of
        the group call this together.
        """
        if not q.ndim == k.ndim == v.ndim == 3:
            raise ThdpackError(
                f"q, k and v have the shapes {[tuple(x.shape) for x in (q, k, v)]}. Give each as "
                f"[{len(self.positions)} positions, heads, head size], with no batch dimension."
            )
        variant = Variant(
            heads=q.shape[1],
            kv_heads=k.shape[1],
            head_dim=q.shape[2],
            value_dim=v.shape[2],
            scale=q.shape[2] ** -0.5 if scale is None else scale,
            window=window,
            softcap=softcap,
            sinks=sinks is not None,
        )
        if torch.is_autocast_enabled(q.device.type):  # RoPE and norms may have left float32
            q, k, v = (x.to(torch.get_autocast_dtype(q.device.type)) for x in (q, k, v))
        with torch.autocast(q.device.type, enabled=False), _outside_inference_mode():
            return self._backend.attend(q, k, v, self._plan, variant, sinks)

    @property
    def model_inputs(self) -> dict[str, Any]:
        """The keyword arguments of a transformers model that `bind` has bound."""
        return {
            "input_ids": self.input_ids.unsqueeze(0),
            "position_ids": self.position_ids.unsqueeze(0),
            "local_batch": self,
            "use_cache": False,
            "attention_mask": BindingGuard(),
            "labels": None,  # so that none can be given: the model would shift them a second time
        }


class ContextParallel:
    """Splits each pack over the ranks of `group`, for an attention backend: te, magi or torch.

    Without a group, this process holds whole packs. `device` defaults to the current GPU, if there
    is one. `dtype` is that of queries, keys and values: by default bfloat16 on a GPU and float32
    on the CPU. `options` are the backend's, as in `--backend-option`. With `static_shapes`, a rank
    holds equally many positions of every pack, as `torch.compile` needs.
    """

    def __init__(
        self,
        backend: str,
        group: dist.ProcessGroup | None = None,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        options: Mapping[str, object] | None = None,
        static_shapes: bool = False,
    ) -> None:
        check_backend(backend)
        if group is not None and not hasattr(group, "rank"):
            raise ThdpackError(
                f"group is {group!r}. Give the process group that shares each pack, such as "
                'mesh.get_group("cp"), or leave it out for a single rank.'
            )
        device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        self.backend, self.device = backend, device
        self.size, self.rank = (1, 0) if group is None else (group.size(), group.rank())
        self._setup = BackendSetup(
            cp_group=group if self.size > 1 else None,
            cp_size=self.size,
            cp_rank=self.rank,
            device=device,
            dtype=dtype or (torch.bfloat16 if device.type == "cuda" else torch.float32),
            options={key: str(value) for key, value in (options or {}).items()},
            static_shapes=static_shapes,
        )
        self._limits: list[LengthLimit] = []
        self._weights_watch = _WeightsWatch()
        self._loaded: Backend[Any] | None = None
        self._delta_layers: list[DeltaShape] = []
        self._delta_rule: DeltaRule | None = None

    def split(self, batch: Batch) -> LocalBatch:
        """This rank's part of a batch. All ranks of the group call this, with the same batch.

        It does not wait for the device, so the next batch can be split while this one is computed.
        """
        if not isinstance(batch, Batch):
            raise ThdpackError(
                f"split takes a Batch, not a {type(batch).__name__}. Give it each of step.batches."
            )
        if not batch.input_ids.is_cpu:
            raise ThdpackError(
                f"The batch is on {batch.input_ids.device}. Leave it on the CPU: split copies "
                "this rank's part to the device."
            )
        if not takes_trees(self.backend):
            require_flat(batch, f"The {self.backend} backend", self.backend, self.size)
        if self._delta_layers:
            require_flat(batch, _RECURRENT, self.backend, self.size)
        for limit in self._limits:
            limit.check_length(longest_document(batch), f"pack {batch.pack}")
        self.start()
        local = LocalBatch(batch, self._backend(), self._setup, self._delta_rule)
        local.weights_watch = self._weights_watch
        if self.rank == 0:
            self._weights_watch.see(local)
        return local

    def check(self, dataset: Dataset | Blend) -> None:
        """Refuse now data of which `split` would refuse a pack. One rank's call is enough."""
        if not isinstance(dataset, Dataset | Blend):
            raise ThdpackError(
                f"check takes opened data, not a {type(dataset).__name__}. Give it loader.blend, "
                "or thdpack.open(path)."
            )
        dataset.require(self.backend, self.size, self._setup.options)
        for each in dataset.datasets if isinstance(dataset, Blend) else [dataset]:
            if self._delta_layers:
                each.require_flat(_RECURRENT, self.backend, self.size)
            for limit in self._limits:
                limit.check_dataset(each)

    def start(self, say: Callable[[str], object] = _LOG.warning) -> None:
        """Load the backend's library now, and not in the first `split`. All ranks call this.

        If a bound model has gated delta-rule layers, the first rank will `say` which kernels run.
        """
        self._backend()
        if self._delta_layers and self._delta_rule is None:
            self._delta_rule = DeltaRule(self._delta_layers, self._setup)
            if self.rank == 0:
                say(self._delta_rule.describe())

    def _backend(self) -> Backend[Any]:
        if self._loaded is None:
            self._loaded = load_backend(self.backend, self._setup)
        return self._loaded

    def expect(
        self,
        variants: Iterable[Variant],
        limits: Iterable[LengthLimit],
        delta_layers: Iterable[DeltaShape] = (),
    ) -> None:
        """Internal, for `bind`: take on a model's layers and its limits, or refuse them.

        A window that the backend cannot apply is one more limit: it does nothing to a document
        that fits in it.
        """
        for layer in delta_layers:
            layer.check_cp_size(self.size)
            self._delta_layers.append(layer)
            self._delta_rule = None
        name, options = self.backend, self._setup.options
        variants = tuple(dict.fromkeys((*self._setup.variants, *variants)))
        blocked = {
            variant.window: reason
            for variant in variants
            if variant.window and (reason := obstacle(name, variant, self.size, options))
        }
        window = min(blocked, default=None)
        if any(obstacle(name, each.within(window), self.size, options) for each in variants):
            check_variants(name, variants, self.size, options)
        self._setup = replace(self._setup, variants=variants, longest_document=window)
        self._limits += limits
        if window is not None:
            self._limits.append(
                LengthLimit(
                    tokens=window,
                    reason=f"that is its sliding window, which the {name} backend cannot apply "
                    f"at CP size {self.size}: {blocked[window]}",
                    remedies=tuple(alternatives(variants, self.size)),
                )
            )
