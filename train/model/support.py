"""The trainer's `--model`: read it without its weights, and check that it suits the data.

Whether it runs exactly on packs is for `bind` to say.
"""

import copy
import inspect
import sys
from pathlib import Path
from typing import Any

import torch
import xxhash
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
)
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

from thdpack.packing.dataset import Dataset
from thdpack.packing.errors import ThdpackError
from thdpack.train.data.length_limit import length_beyond
from thdpack.train.model.attention import refusal
from thdpack.train.model.moe import Router, watch_experts
from thdpack.train.model.overrides import Overrides, apply_overrides
from thdpack.train.model.positions import intended_positions


def read_config(model: str, overrides: Overrides | None = None) -> Any:
    """The configuration in a folder, a JSON file or a Hub repository, with `--model-config`."""
    path = Path(model)
    if path.is_dir() and not (path / "config.json").exists():
        raise ThdpackError(f"--model {model} has no config.json. Give a transformers model.")
    if not path.exists() and (model.startswith((".", "/")) or model.endswith(".json")):
        raise ThdpackError(f"--model {model} does not exist. Give a folder or a Hub name.")
    try:
        config = AutoConfig.from_pretrained(model, trust_remote_code=False)
    except Exception as error:  # transformers raises many kinds for a bad configuration
        raise ThdpackError(
            f"--model {model} is not a folder, a config.json or a Hub name that transformers "
            f"can read: {error}"
        ) from error
    if not overrides:
        return config
    return apply_overrides(config, config.get_config_dict(model)[0], overrides)


def model_class(config: Any) -> Any:
    """The class that holds all of a checkpoint with this configuration, a vision tower included."""
    mappings = [MODEL_FOR_CAUSAL_LM_MAPPING]
    if config.is_encoder_decoder:
        mappings.clear()
    elif _is_multimodal(config):
        mappings.insert(0, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)
    for mapping in mappings:
        if type(config) in mapping:
            return mapping[type(config)]
    raise ThdpackError(f"--model is a {config.model_type}; give a causal language model.")


def dequantizer(config: Any) -> Any:
    """For quantized weights, the setting with which `from_pretrained` expands them. Else None."""
    if not (stored := getattr(config, "quantization_config", None)):
        return None
    kind = AUTO_QUANTIZATION_CONFIG_MAPPING.get(stored.get("quant_method"))
    if kind is None or "dequantize" not in inspect.signature(kind).parameters:
        raise ThdpackError(
            f"--model has weights that are quantized with {stored.get('quant_method')}, which "
            "transformers cannot expand as it loads them. Give a copy of it in bfloat16."
        )
    return kind.from_dict(stored | {"dequantize": True})


def empty_model(config: Any) -> Any:
    """The model in float32 on the meta device. Of a multimodal one, only the text parts train."""
    kind = model_class(config)
    if dequantizer(config):
        config = copy.deepcopy(config)
        del config.quantization_config
    try:
        with torch.device("meta"):
            model = kind._from_config(config, dtype=torch.float32, attn_implementation="eager")
    except Exception as error:
        raise ThdpackError(f"--model: config.json does not make a model: {error!r}") from error
    decoder, head = model.get_decoder(), model.get_output_embeddings()
    if head is None or head in body_of(model).modules() or not layers_of(decoder):
        raise refusal(model, "its decoder cannot be run apart from its head")
    if _is_multimodal(config):
        trained = {*decoder.parameters(), *head.parameters()}
        for parameter in set(model.parameters()) - trained:
            parameter.requires_grad_(False)
    return model


def body_of(model: Any) -> Any:
    """The module that turns ids into the hidden states which the head takes."""
    return model.base_model if _is_multimodal(model.config) else model.get_decoder()


def _is_multimodal(config: Any) -> bool:
    return config.get_text_config() is not config


def layers_of(model: Any) -> list[torch.nn.Module]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def architecture_hash(model: Any) -> str:
    """A hash of the parameters' names and shapes, which a resumed run must match."""
    shapes = [(name, tuple(parameter.shape)) for name, parameter in model.named_parameters()]
    return xxhash.xxh3_64_hexdigest(repr(shapes).encode())


def find_router(model: Any, loss_coefficient: float | None) -> Router | None:
    """The model's top-k router, if it has one.

    As in transformers, its loss counts by default only if the config sets `output_router_logits`.
    """
    config = model.config.get_text_config()
    if not hasattr(sys.modules[type(model.get_decoder()).__module__], "load_balancing_loss_func"):
        if loss_coefficient:
            raise ThdpackError(
                f"--router-loss-coef is {loss_coefficient}, but {type(model).__name__} has no "
                "router with a load-balancing loss. Leave the flag out."
            )
        return None
    if loss_coefficient is None:
        asked = getattr(config, "output_router_logits", False)
        loss_coefficient = config.router_aux_loss_coef if asked else 0.0
    return Router(
        top_k=getattr(model, "num_experts_per_tok", None) or config.num_experts_per_tok,
        loss_coefficient=loss_coefficient,
        choices=watch_experts(model.get_decoder()),
    )


def check_fits(config: Any, dataset: Dataset) -> str | None:
    """Refuse data with ids that the model does not have.

    Returns a warning for positions that the model can compute, but was not made for.
    """
    manifest, config = dataset.manifest, config.get_text_config()
    if manifest.vocab_size > config.vocab_size:
        raise ThdpackError(
            f"--model has a vocabulary of {config.vocab_size}, and {dataset.location} needs "
            f"{manifest.vocab_size}. Build the data with the model's tokenizer, or raise "
            "vocab_size in a configuration that is trained from scratch."
        )
    limit = intended_positions(config)
    if limit is None or (length := length_beyond(dataset, limit)) is None:
        return None
    return (
        f"--model was made for {limit} positions (max_position_embeddings), and "
        f"{dataset.location} has a document of {length} tokens or more. To extend the context, "
        "set max_position_embeddings and rope_parameters with --model-config. Otherwise build the "
        f"data with --pack-size {limit}."
    )
