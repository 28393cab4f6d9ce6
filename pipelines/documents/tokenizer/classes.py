"""What transformers' tokenizer classes do to a tokenizer.json, without importing transformers.

Since version 5, a class such as `GPT2Tokenizer` keeps only the file's vocabulary, merges and
post-processor, and supplies the rest itself. The classes of the common causal models are restated
here as edits to the file. Any other class or model type is left to transformers.
"""

from fnmatch import fnmatch
from typing import Any

Json = dict[str, Any]

AS_WRITTEN = "TokenizersBackend"

_END = "<|endoftext|>"
DEFAULT_TOKENS: dict[str, dict[str, str | None]] = {
    AS_WRITTEN: {},
    "GPT2Tokenizer": {"bos_token": _END, "eos_token": _END, "unk_token": _END, "pad_token": None},
    "GPTNeoXTokenizer": {
        "bos_token": _END,
        "eos_token": _END,
        "unk_token": _END,
        "pad_token": "<|padding|>",
    },
    "Qwen2Tokenizer": {"eos_token": _END, "unk_token": _END, "pad_token": _END},
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "GemmaTokenizer": {
        f"{name}_token": f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")
    },
}

# The class that each model type is registered with. None leaves the choice to the files.
MODEL_TYPES: dict[str | None, str | None] = {
    **dict.fromkeys((None, "llama", "smollm3", "gpt_oss", "deepseek_v3")),
    **dict.fromkeys(("gpt2", "gpt_neo", "gptj", "opt", "phi", "starcoder2"), "GPT2Tokenizer"),
    **dict.fromkeys(("gpt_neox", "olmo", "olmoe"), "GPTNeoXTokenizer"),
    **dict.fromkeys(("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "qwen3_next"), "Qwen2Tokenizer"),
    **dict.fromkeys(("gemma", "gemma2", "gemma3", "gemma3_text"), "GemmaTokenizer"),
    **dict.fromkeys(("glm4", "glm4_moe", "granite", "olmo2", "olmo3", "phi3"), AS_WRITTEN),
}
_SPECIAL_CASES = (
    "deepseek-ai/deepseek-r1-distill-llama-*",
    "deepseek-ai/deepseek-coder-*",
    "allenai/dolma2-*",
)

_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def choose_class(name: str, definition: Json, settings: Json, model: Json) -> str | None:
    """The class that AutoTokenizer would pick, or None if only transformers can tell."""
    model_type = model.get("model_type")
    if (
        model_type not in MODEL_TYPES
        or "model_name" in model
        or any(key in settings for key in ("auto_map", "fix_mistral_regex", "fast_tokenizer_files"))
        or any(fnmatch(name.lower(), pattern) for pattern in _SPECIAL_CASES)
    ):
        return None
    registered = MODEL_TYPES[model_type]
    declared = settings.get("tokenizer_class") or model.get("tokenizer_class")
    if declared is None or registered == AS_WRITTEN or model_type == "qwen2":
        chosen = registered or AS_WRITTEN
    else:
        chosen = str(declared).removesuffix("Fast").replace("PreTrainedTokenizer", AS_WRITTEN)
    if chosen == AS_WRITTEN:
        return chosen
    byte_level = "ByteLevel" in str((definition.get("pre_tokenizer"), definition.get("decoder")))
    if chosen == "LlamaTokenizer" and byte_level:
        return None
    return chosen if chosen in DEFAULT_TOKENS and "merges" in definition["model"] else None


def rebuild(definition: Json, chosen: str, settings: Json, unk_token: str | None) -> Json:
    """The tokenizer.json that the class builds around the file's vocabulary."""
    if chosen == AS_WRITTEN:
        return definition
    model = {"type": "BPE", **{key: definition["model"][key] for key in ("vocab", "merges")}}
    if chosen in ("LlamaTokenizer", "GemmaTokenizer"):
        model |= {"fuse_unk": True, "byte_fallback": True}
    if chosen == "GemmaTokenizer":
        model["unk_token"] = unk_token
    normalizer, pre_tokenizer = _text_steps(chosen, settings)
    return definition | {
        "model": model,
        "normalizer": normalizer,
        "pre_tokenizer": pre_tokenizer,
        "post_processor": None
        if chosen == "GPTNeoXTokenizer"
        else definition.get("post_processor"),
    }


def _text_steps(chosen: str, settings: Json) -> tuple[Json | None, Json]:
    """The class's normalizer and pre-tokenizer."""
    prefix_space = settings.get("add_prefix_space")
    byte_level = {
        "type": "ByteLevel",
        "add_prefix_space": bool(prefix_space),
        "trim_offsets": True,
        "use_regex": chosen != "Qwen2Tokenizer",
    }
    if chosen == "GPT2Tokenizer":
        return None, byte_level
    if chosen == "GPTNeoXTokenizer":
        return {"type": "NFC"}, byte_level
    if chosen == "Qwen2Tokenizer":
        words = _split({"Regex": _QWEN2_WORDS}, "Isolated")
        return {"type": "NFC"}, {"type": "Sequence", "pretokenizers": [words, byte_level]}
    if chosen == "GemmaTokenizer":
        spaces = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
        return spaces, _split({"String": " "}, "MergedWithPrevious")
    scheme = "never" if prefix_space is False else "always" if settings.get("legacy") else "first"
    return None, {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}


def _split(pattern: Json, behavior: str) -> Json:
    return {"type": "Split", "pattern": pattern, "behavior": behavior, "invert": False}
