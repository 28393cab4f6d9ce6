"""The attention function that a bound transformers model calls. It hands over to a `LocalBatch`."""

from collections.abc import Mapping
from typing import Any

import torch
from transformers import AttentionInterface

from thdpack.packing.errors import ThdpackError
from thdpack.train.context_parallel import LocalBatch, outside_graphs

IMPLEMENTATION = "thdpack"
WINDOW = "thdpack_window"  # the attribute in which `bind` leaves each attention module's window

_HONOURED = {"scaling", "sliding_window", "softcap", "s_aux", "is_causal"}
# Arguments that models pass along and that do not change what attention computes.
_HARMLESS = {
    *("position_ids", "cache_position", "position_embeddings", "use_cache", "deterministic"),
    *("logits_to_keep", "num_items_in_batch", "shared_kv_states"),
}


@outside_graphs
def packed_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    *,
    local_batch: LocalBatch | None = None,
    **arguments: Any,
) -> tuple[torch.Tensor, None]:
    """Takes [1, heads, T_local, D] and returns [1, T_local, heads, D_v], as models expect."""
    if local_batch is None or not hasattr(module, WINDOW):
        raise ThdpackError(
            f"{type(module).__name__} is set to thdpack's attention. Call thdpack.bind on its "
            "model, and then model(**local.model_inputs). To use the model without thdpack, as "
            "for generate, call model.set_attn_implementation('eager') or the like, and "
            "bind it again afterwards."
        )
    check_arguments(module, attention_mask, arguments)
    out = local_batch.attend(
        # In this order the gradients get the strides that a compiled graph expects, with no copy.
        *(x.transpose(1, 2).squeeze(0) for x in (query, key, value)),
        scale=arguments.get("scaling"),
        window=getattr(module, WINDOW),
        softcap=arguments.get("softcap"),
        sinks=arguments.get("s_aux"),
    )
    return out.unsqueeze(0), None


def check_arguments(
    module: torch.nn.Module, attention_mask: torch.Tensor | None, arguments: Mapping[str, Any]
) -> None:
    """Refuse a call of attention that asks for something which no backend does."""
    if dropout := arguments.get("dropout"):
        raise refusal(module, f"it has attention dropout ({dropout}; set it to 0 in config.json)")
    is_causal = arguments.get("is_causal")
    if not (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        raise refusal(module, "its attention is not causal")
    if attention_mask is not None:
        raise refusal(module, "it gives attention a mask or bias of its own (attention_mask)")
    for name, given in arguments.items():
        known = name in _HONOURED or name in _HARMLESS or name.startswith(("output_", "return_"))
        if not (known or name == "dropout" or given is None or given is False):
            raise refusal(module, f"it gives attention an argument that no backend takes ({name})")


def refusal(module: torch.nn.Module, reason: str) -> ThdpackError:
    return ThdpackError(
        f"{type(module).__name__} cannot run exactly on packs, with any backend: {reason}. "
        "docs/models.md lists models that can, such as Llama, Qwen3 and Gemma 3."
    )


AttentionInterface.register(IMPLEMENTATION, packed_attention)
