"""Packs, splits and a float64 reference for a delta-rule layer: one token at a time."""

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from plain_training import tiny_config
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from thdpack.packing.pack import ORIGIN, Pack, te_rows
from thdpack.train.backends.torch import TorchBackend
from thdpack.train.data.batch import Batch
from thdpack.train.delta_rule.shape import DeltaShape

SHAPE = DeltaShape(
    key_heads=2, value_heads=6, key_dim=8, value_dim=4, conv_channels=56, conv_width=4
)


def batch_of(lengths, align):
    if not lengths:
        return Batch.filler(4 * align)
    slots = [length + -length % align for length in lengths]
    slots[-1] += align
    sums, padded = (np.cumsum([0, *each]).astype(np.int32) for each in (lengths, slots))
    ids = np.zeros(padded[-1], np.int64)
    pack = Pack(
        input_ids=ids,
        loss_mask=ids > 0,
        cu_seqlens=sums,
        cu_seqlens_padded=padded,
        origins=np.zeros(len(lengths), ORIGIN),
    )
    return Batch.from_pack(pack, 0)


def scattered(batch, setup):
    """Single positions in any order, with added padding, and not equally many on each rank."""
    positions = np.append(np.arange(len(batch.input_ids)), [-1] * 7)
    shuffled = np.random.default_rng(0).permutation(positions)
    return torch.from_numpy(np.array_split(shuffled, setup.cp_size)[setup.cp_rank])


def all_on_the_last_rank(batch, setup):
    last = setup.cp_rank == setup.cp_size - 1
    return torch.arange(len(batch.input_ids)) if last else torch.tensor([-1])


SPLITS = {
    "te": lambda b, s: torch.from_numpy(te_rows(b.cu_seqlens_padded, s.cp_size, s.cp_rank)),
    "contiguous": lambda b, s: torch.arange(len(b.input_ids)).chunk(s.cp_size)[s.cp_rank],
    "torch": lambda batch, setup: TorchBackend(setup).plan(batch).positions,
    "scattered": scattered,
    "all on the last rank": all_on_the_last_rank,
}


def inputs_of(tokens, shape=SHAPE):
    """Values that bfloat16 holds exactly. The state fades slowly, so that a leak would show."""
    generator = torch.Generator().manual_seed(0)

    def random(*sizes):
        return torch.randn(*sizes, generator=generator)

    inputs = {
        "x": random(tokens, shape.conv_channels),
        "g": -random(tokens, shape.value_heads).sigmoid() / 20,
        "beta": random(tokens, shape.value_heads).sigmoid(),
        "upstream": random(tokens, shape.value_heads, shape.value_dim),
        "weight": random(shape.conv_channels, shape.conv_width) / 2,
        "bias": random(shape.conv_channels) / 4,
    }
    return {name: x.bfloat16().double() for name, x in inputs.items()}


def heads_of(x, shape):
    keys = shape.key_heads * shape.key_dim
    q, k, v = x.split([keys, keys, shape.value_heads * shape.value_dim], dim=1)
    sizes = shape.key_dim, shape.key_dim, shape.value_dim
    return [part.unflatten(1, (-1, size)) for part, size in zip((q, k, v), sizes, strict=True)]


def token_by_token(x, g, beta, weight, bias, shape):
    """One document through the convolution and the rule, as their definitions have it."""
    windows = F.pad(x, (0, 0, shape.conv_width - 1, 0)).unfold(0, shape.conv_width, 1)
    q, k, v = heads_of(F.silu((windows * weight).sum(2) + bias), shape)
    q, k = (
        (each / (each.square().sum(2, keepdim=True) + 1e-6).sqrt()).repeat_interleave(
            shape.value_heads // shape.key_heads, dim=1
        )
        for each in (q, k)
    )
    state, outputs = x.new_zeros(shape.value_heads, shape.key_dim, shape.value_dim), []
    for query, key, value, fade, rate in zip(q, k, v, g.exp(), beta, strict=True):
        state = state * fade[:, None, None]
        missed = value[:, None] - key[:, None] @ state
        state = state + rate[:, None, None] * key[:, :, None] * missed
        outputs.append((query[:, None] @ state).squeeze(1) / shape.key_dim**0.5)
    return torch.stack(outputs)


def _expected(batch, inputs, shape):
    leaves = {name: x.clone().requires_grad_() for name, x in inputs.items() if name != "upstream"}
    x, g, beta, weight, bias = leaves.values()
    out = torch.zeros_like(inputs["upstream"]) + 0 * sum(each.sum() for each in leaves.values())
    for start, length in zip(batch.cu_seqlens_padded, batch.cu_seqlens.diff(), strict=False):
        if length:
            own = slice(start, start + length)
            out[own] = token_by_token(x[own], g[own], beta[own], weight, bias, shape)
    return [out.detach(), *torch.autograd.grad(out, list(leaves.values()), inputs["upstream"])]


def errors_by_split(delta_rule, batch, splits, setup, shape=SHAPE):
    """For each split's positions, the largest relative error in the output and the gradients."""
    inputs = inputs_of(len(batch.input_ids), shape)
    inputs["upstream"] *= batch.real_mask[:, None, None]
    expected, errors = _expected(batch, inputs, shape), {}
    for name, positions in splits.items():
        real = batch.real_mask[positions] & (positions >= 0)
        local = [inputs[each][positions] for each in ("x", "g", "beta")]
        leaves = [
            each.to(setup.device, setup.dtype).requires_grad_()
            for each in (*local, inputs["weight"], inputs["bias"])
        ]
        x, g, beta, weight, bias = leaves
        plan = delta_rule.plan(batch, positions)
        heads = heads_of(plan.convolve(x, weight, bias, silu=True), shape)
        out = plan.recur(*heads, g, beta, normalize=True)
        out = out * real[:, None, None].to(out)  # NaN on padding stays NaN
        found = [out, *torch.autograd.grad(out, leaves, inputs["upstream"][positions].to(out))]
        found = [each.contiguous() for each in found]
        for shared in found[4:] if setup.cp_size > 1 else ():
            dist.all_reduce(shared, group=setup.cp_group)
        wanted = [(each[positions].movedim(0, -1) * real).movedim(-1, 0) for each in expected[:4]]
        gaps = [
            (given.detach().cpu() - want).norm() / (whole.norm() + 1e-2)
            for given, want, whole in zip(found, wanted + expected[4:], expected, strict=True)
        ]
        errors[name] = torch.stack(gaps).max().item()
    return errors


_HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}
_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}
_VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 32,
    "num_position_embeddings": 16,
    "patch_size": 2,
}


def hybrid_config(kind, **changes):
    if kind in ("qwen3_5", "qwen3_5_moe"):
        text = hybrid_config(f"{kind}_text", **changes).to_dict()
        return AutoConfig.for_model(kind, text_config=text, vision_config=_VISION)
    experts = _EXPERTS if kind in ("qwen3_next", "qwen3_5_moe_text") else {}
    return tiny_config(kind, **_HYBRID | experts | changes)


def hybrid_model(kind, **changes):
    """A random model. Its states fade slowly, as a trained model's do, so that a leak shows."""
    torch.manual_seed(0)
    config = hybrid_config(kind, **changes)
    auto = AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM
    model = auto.from_config(config, attn_implementation="eager")
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data.uniform_(-5, -1)
    return model


def save_hybrid(folder, kind, **changes):
    hybrid_model(kind, **changes).save_pretrained(folder)
    return str(folder)
