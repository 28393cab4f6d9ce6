"""The tokens that a tokenizer's settings name or add, beyond those of its tokenizer.json."""

from typing import Any

from thdpack.pipelines.documents.tokenizer.classes import AS_WRITTEN, DEFAULT_TOKENS, Json

_STANDARD = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]


def named_tokens(chosen: str, settings: Json, definition: Json) -> dict[str, Json]:
    """`eos_token` and its like, in the order in which transformers adds them."""
    values: Json = dict.fromkeys(_STANDARD) | DEFAULT_TOKENS[chosen]
    if definition.get("padding") and "pad_token" not in DEFAULT_TOKENS[chosen]:
        values["pad_token"] = definition["padding"].get("pad_token")
    values |= {key: value for key, value in settings.items() if key.endswith("_token")}
    for key in ("extra_special_tokens", "model_specific_special_tokens"):
        if isinstance(settings.get(key), dict):
            values |= settings[key]
    return {
        name: _entry(value, special=True)
        for name, value in values.items()
        if value and isinstance(value, str | dict)
    }


def added_tokens(
    chosen: str, settings: Json, definition: Json, named: dict[str, Json], listed: dict[str, int]
) -> list[Json]:
    """The final `added_tokens` of the tokenizer.json. `listed` is added_tokens.json."""
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
    special = [*named.values()]
    special += [_entry(token, special=True) for token in extra] if isinstance(extra, list) else []
    names = {token["content"] for token in special}

    in_file = {token["id"]: _entry(token) for token in definition.get("added_tokens") or []}
    if "added_tokens_decoder" in settings:
        declared = {
            int(id_): _entry(token) for id_, token in settings["added_tokens_decoder"].items()
        }
    else:
        declared = {id_: _entry(token, special=token in names) for token, id_ in listed.items()}
        declared |= in_file

    tokens = {token["content"]: token for token in in_file.values()} if chosen == AS_WRITTEN else {}
    named_contents = {token["content"] for token in named.values()}
    for _, token in sorted(declared.items()):
        promoted = token["content"] in named_contents and tokens.get(token["content"]) != token
        tokens[token["content"]] = token | {"special": token["special"] or promoted}
    for token in special:
        if chosen == "Qwen2Tokenizer":
            tokens[token["content"]] = _entry(token["content"], special=True)
        tokens.setdefault(token["content"], token)
    return _numbered(list(tokens.values()), vocabulary(definition))


def vocabulary(definition: Json) -> dict[str, int]:
    """The model's own tokens, without the added ones."""
    vocab = definition["model"]["vocab"]
    return (
        vocab if isinstance(vocab, dict) else {piece: id_ for id_, (piece, _) in enumerate(vocab)}
    )


def _entry(token: Any, special: bool = False) -> Json:
    given: Json = {"content": token} if isinstance(token, str) else token
    special = special or given.get("special", False)
    return {
        "content": given["content"],
        **{flag: given.get(flag, False) for flag in ("single_word", "lstrip", "rstrip")},
        "normalized": given.get("normalized", not special),
        "special": special,
    }


def _numbered(tokens: list[Json], vocab: dict[str, int]) -> list[Json]:
    """Ids as `tokenizers` gives them, whatever the files say: the model's, else the next free."""
    numbered = []
    free = len(vocab)
    for token in tokens:
        id_ = vocab.get(token["content"], free)
        free = max(free, id_ + 1)
        numbered.append({"id": id_, **token})
    return numbered
