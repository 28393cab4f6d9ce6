"""The te backend: Transformer Engine's `DotProductAttention` in THD, over a CP group.

Shapes are those of `protocol`; N is the pack's documents. Padding is described in one of two ways:

    mode     cu_seqlens   cu_seqlens_padded   pad_between_seqs
    folded   padded       padded              False    padding comes last, so causality hides it
    exact    real         padded              True     TE skips padding; its results are undefined

`pad_between_seqs` is always passed. Up to 2.17.1 TE's own guess misses a pack's tail padding,
and real boundaries without the flag give wrong results and no error.

A rank holds two chunks of every slot, or with `split=contiguous` one run of the pack.
"""

import warnings
from dataclasses import dataclass
from importlib import metadata
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from thdpack.packing.errors import ThdpackError, require
from thdpack.packing.layout import TE_ALL_GATHER_DOCUMENT_LIMIT, TE_DOCUMENT_LIMIT
from thdpack.packing.pack import te_rows
from thdpack.train.backends.limits import (
    TE_SINKS_CUDNN,
    TE_SOFTCAP_FLASH_ATTN,
    CpComm,
    PaddingMode,
    Split,
    TeOptions,
    alternatives,
    check_variants,
    extra_needs,
)
from thdpack.train.backends.protocol import (
    BackendSetup,
    PackPlan,
    longest_document,
    pad_heads,
    share_gradient,
    variant_of_call,
)
from thdpack.train.backends.releases import TE_INSTALL, Version, dotted, parse_version, te_problem
from thdpack.train.backends.variant import Variant
from thdpack.train.data.batch import Batch, require_flat


@dataclass(frozen=True, kw_only=True)
class TePlan(PackPlan):
    """A pack as TE takes it. The boundaries are those of the whole pack, on the device."""

    cu_seqlens: torch.Tensor  # int32 [N' + 1], where N' >= N counts empty documents at the end
    cu_seqlens_padded: torch.Tensor  # int32 [N' + 1]
    max_seqlen: int
    padding: torch.Tensor | None  # int64: where `positions` has padding, in exact mode

    @property
    def pad_between_seqs(self) -> bool:
        return self.padding is not None


class TeBackend:
    def __init__(self, setup: BackendSetup, te: ModuleType) -> None:
        """`te` is the module `transformer_engine.pytorch`."""
        setup.refuse_unknown_options("te", "mode", "cp_comm", "split")
        self._setup = setup
        self._te = te
        options = TeOptions.parse(setup.options)
        self._mode, self._cp_comm = options.mode, options.cp_comm
        self._contiguous = options.split == Split.CONTIGUOUS and setup.cp_size > 1
        self._modules: dict[Variant, Any] = {}
        if setup.variants or setup.kv_heads > 1:  # or else nothing is known of the layers yet
            self._check(setup.expected_variants)

    def plan(self, batch: Batch) -> TePlan:
        setup = self._setup
        require_flat(batch, "The te backend", "te", setup.cp_size)
        positions = self._positions(batch)
        count = self._document_count(batch)
        padded = setup.upload(_repeat_last(batch.cu_seqlens_padded, count + 1))
        cu_seqlens, padding = padded, None
        # A filler has no real token to hand to the kernel, so it is folded in either mode.
        if self._mode == PaddingMode.EXACT and batch.cu_seqlens[-1] > 0:
            cu_seqlens = setup.upload(_repeat_last(batch.cu_seqlens, count + 1))
            padding = setup.upload((~batch.real_mask[positions]).nonzero().flatten())
        return TePlan(
            positions=positions,
            longest_document=longest_document(batch),
            cu_seqlens=cu_seqlens,
            cu_seqlens_padded=padded,
            max_seqlen=round_max_seqlen(batch.max_seqlen, setup.cp_size, len(batch.input_ids)),
            padding=padding,
        )

    def attend(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        plan: TePlan,
        variant: Variant | float,
        sinks: torch.Tensor | None = None,
    ) -> torch.Tensor:
        variant = variant_of_call(q, k, v, plan, variant, sinks)
        module = self._module(variant)
        if sinks is not None:  # TE gives every rank the whole of their gradient
            module.softmax_offset = share_gradient(sinks.float(), self._setup.cp_size)
        inputs = tuple(x.contiguous() for x in _pad_for_kernel(variant, q, k, v))
        if plan.padding is not None:
            inputs = _ZeroPaddingGradient.apply(plan.padding, *inputs)
        out: torch.Tensor = module(
            *inputs,
            cu_seqlens_q=plan.cu_seqlens,
            cu_seqlens_kv=plan.cu_seqlens,
            cu_seqlens_q_padded=plan.cu_seqlens_padded,
            cu_seqlens_kv_padded=plan.cu_seqlens_padded,
            max_seqlen_q=plan.max_seqlen,
            max_seqlen_kv=plan.max_seqlen,
            pad_between_seqs=plan.pad_between_seqs,
        ).view(len(q), variant.heads, -1)
        if plan.padding is not None:
            _zero_at(out, plan.padding)
        return out if out.shape[-1] == variant.value_dim else out[..., : variant.value_dim]

    def _positions(self, batch: Batch) -> torch.Tensor:
        setup, pack_size = self._setup, len(batch.input_ids)
        if not self._contiguous:
            return torch.from_numpy(te_rows(batch.cu_seqlens_padded, setup.cp_size, setup.cp_rank))
        run, extra = divmod(pack_size, setup.cp_size)
        if extra:
            raise ThdpackError(
                f"--backend-option split=contiguous needs a pack size that divides by --cp-size "
                f"{setup.cp_size}, but it is {pack_size}. Repack with --pack-size "
                f"{(run + 1) * setup.cp_size}."
            )
        return torch.arange(setup.cp_rank * run, (setup.cp_rank + 1) * run)

    def _module(self, variant: Variant) -> Any:
        """TE's module for a variant, which it fixes at construction."""
        if variant in self._modules:
            return self._modules[variant]
        self._check([variant])
        setup = self._setup
        extras: dict[str, Any] = {}
        if variant.window:
            extras["window_size"] = (variant.window - 1, 0)
        if variant.softcap:
            extras["softcap"] = variant.softcap
        if variant.sinks:
            extras["softmax_type"] = "learnable"
        head_dim, value_dim = _kernel_sizes(variant)
        module = self._te.DotProductAttention(
            variant.heads,
            head_dim if head_dim == value_dim else (head_dim, value_dim),
            num_gqa_groups=variant.kv_heads,
            qkv_format="thd",
            attn_mask_type="padding_causal",
            softmax_scale=variant.scale,
            **extras,
        )
        if variant.sinks:
            del module.softmax_offset  # TE's own parameter, in whose place the layer's sinks go
        if setup.cp_group is not None:
            ranks = dist.get_process_group_ranks(setup.cp_group)
            stream = torch.get_device_module(setup.device).Stream()
            split = [self._te.CPLoadBalancingStrategy.NO_LOAD_BALANCE] if self._contiguous else []
            module.set_context_parallel_group(
                setup.cp_group, ranks, stream, self._cp_comm.value, *split
            )
        self._modules[variant] = module
        return module

    def _check(self, variants: list[Variant]) -> None:
        """Refuse what TE would meet with "no backend", or with a kernel that stores all scores."""
        setup = self._setup
        check_variants("te", variants, setup.cp_size, setup.options)
        for variant in variants:
            if variant.sinks and (cudnn := self._te.get_cudnn_version()) < TE_SINKS_CUDNN:
                found = f"it loaded cuDNN {dotted(cudnn)}"
            elif variant.softcap and (flash := _flash_attn_release()) < TE_SOFTCAP_FLASH_ATTN:
                found = f"flash-attn is {dotted(flash) or 'not installed'}"
            else:
                continue
            others = alternatives(variants, setup.cp_size)
            others = [flags for flags in others if not flags.startswith("--backend te")]
            raise ThdpackError(
                f"For attention with {variant}, Transformer Engine needs "
                f"{extra_needs('te', [variant])[0]} or later, but {found}. Install that, or use "
                f"{', or '.join(others)}."
            )

    def _document_count(self, batch: Batch) -> int:
        """The number of documents to declare to TE: rounded up, within its CP kernels' limit."""
        documents = len(batch.cu_seqlens) - 1
        if self._setup.cp_size == 1:
            return round_document_count(documents)
        gathers = self._cp_comm == CpComm.ALL_GATHER
        limit = TE_ALL_GATHER_DOCUMENT_LIMIT if gathers else TE_DOCUMENT_LIMIT
        if documents > limit:
            raise ThdpackError(
                f"Pack {batch.pack} holds {documents} documents, but Transformer Engine takes at "
                f"most {limit} with cp_comm={self._cp_comm}. "
                f"Build the data with --max-documents {limit}."
            )
        return min(round_document_count(documents), limit)


def _kernel_sizes(variant: Variant) -> tuple[int, int]:
    """The head sizes to give TE. cuDNN takes multiples of 8, and of unequal ones DeepSeek's."""
    sizes = variant.head_dim, variant.value_dim
    if sizes == (192, 128) and not variant.softcap:
        return sizes
    common = -(-max(sizes) // 8) * 8
    return common, common


def _pad_for_kernel(
    variant: Variant, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor
) -> list[torch.Tensor]:
    head_dim, value_dim = _kernel_sizes(variant)
    return pad_heads(head_dim, q, k) + pad_heads(value_dim, v)


def _flash_attn_release() -> Version:
    try:
        return parse_version(metadata.version("flash-attn"))
    except metadata.PackageNotFoundError:
        return ()


class _ZeroPaddingGradient(torch.autograd.Function):
    """The identity, with a backward pass that zeroes gradients on padding. TE may leave NaN."""

    @staticmethod
    def forward(ctx: Any, padding: torch.Tensor, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.padding = padding
        return inputs

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        for gradient in gradients:
            _zero_at(gradient, ctx.padding)
        return None, *gradients


def _zero_at(tensor: torch.Tensor, indices: torch.Tensor) -> None:
    """Write zeros, in place, at the positions that TE left undefined.

    TE's backward pass does not read them, so autograd need not know. A `where` over the whole
    tensors would add 30% to attention on short documents.
    """
    tensor.data.view(torch.int64).index_fill_(0, indices, 0)


def round_document_count(documents: int) -> int:
    """Round a count up to 32, to a power of two up to 512, or to a multiple of 512.

    TE selects a kernel for each new count, and on recent cuDNN builds a graph for it too. On older
    cuDNN it rounds to these same steps itself, so the empty documents add no work there.
    """
    if documents > 512:
        return -(-documents // 512) * 512
    return max(32, _next_power_of_two(documents))


def round_max_seqlen(max_seqlen: int, cp_size: int, pack_size: int) -> int:
    """Round the longest slot up to one of a few sizes that TE can cut into 2 x CP size pieces."""
    pieces = 2 * cp_size
    return min(pack_size, pieces * _next_power_of_two(max(32, -(-max_seqlen // pieces))))


def _next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()


def _repeat_last(boundaries: torch.Tensor, length: int) -> torch.Tensor:
    return torch.cat([boundaries, boundaries[-1:].expand(length - len(boundaries))])


def create(setup: BackendSetup) -> TeBackend:
    if setup.device.type != "cuda" or setup.dtype == torch.float32:
        raise ThdpackError(
            f"The te backend needs an NVIDIA GPU and --dtype bfloat16, but this run is on "
            f"{setup.device.type} in {setup.dtype}. The same data trains with --backend torch."
        )
    te = require("transformer_engine.pytorch", TE_INSTALL)
    release = parse_version(require("transformer_engine", TE_INSTALL).__version__)
    check_release(setup, release, te.get_cudnn_version())
    return TeBackend(setup, te)


def check_release(setup: BackendSetup, release: Version, cudnn: Version) -> None:
    """Warn of a bad pair of TE and cuDNN releases, and refuse options that they cannot run."""
    if problem := te_problem(release, cudnn):
        warnings.warn(problem, stacklevel=2)
    if any(variant.softcap for variant in setup.variants) and release < (2, 21):
        raise ThdpackError(
            f"A soft cap needs Transformer Engine 2.21 or later, but {dotted(release)} is "
            "installed. Upgrade it, or use --backend torch."
        )
    if setup.cp_size == 1:
        return
    if setup.options.get("split") == Split.CONTIGUOUS and release < (2, 21):
        raise ThdpackError(
            "--backend-option split=contiguous needs Transformer Engine 2.21 or later, "
            f"but {dotted(release)} is installed. Upgrade it, or use aligned data without it."
        )
    if setup.options.get("cp_comm") == CpComm.ALL_GATHER and release < (2, 18):
        raise ThdpackError(
            "--backend-option cp_comm=all_gather needs Transformer Engine 2.18 or later, "
            f"but {dotted(release)} is installed. Upgrade it, or use cp_comm=p2p."
        )
    # Seen on 9.14 and not on 9.19, where a rank has keys of a document but none of its queries.
    for key, value, remedy in (
        ("mode", PaddingMode.EXACT, "Use mode=folded"),
        ("split", Split.CONTIGUOUS, "Use aligned data without it"),
    ):
        if setup.options.get(key) == value and cudnn < (9, 19):
            raise ThdpackError(
                f"--backend-option {key}={value} needs cuDNN 9.19 or later, but Transformer Engine "
                f"loaded {dotted(cudnn)}, which can corrupt gradients without an error. {remedy}."
            )
