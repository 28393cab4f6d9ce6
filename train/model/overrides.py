"""`--model-config`: values that take the place of those in the model's config.json.

Overrides are kept flat, by dotted keys such as "rope_parameters.factor", so a mapping changes only
the keys that it names. This module imports transformers only to apply them.
"""

import copy
import difflib
import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from thdpack.packing.errors import ThdpackError

Overrides = dict[str, Any]

_ROPE = "rope_parameters"
_EXPONENT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+")  # PyYAML takes 1e6 for a word
_OLDER_NAMES = {
    r"^(\w+\.)?rope_scaling\b": rf"\1{_ROPE}",
    r"^(\w+_config\.)?rope_theta$": rf"\1{_ROPE}.rope_theta",
    rf"({_ROPE}\.(\w+\.)?)type$": r"\1rope_type",
}
# These belong to one type of RoPE, and go when the type changes.
_SCALING = {
    *("factor", "original_max_position_embeddings", "attention_factor", "beta_fast", "beta_slow"),
    *("short_factor", "long_factor", "low_freq_factor", "high_freq_factor", "mscale"),
    *("mscale_all_dim", "truncate"),
}
_NOT_SETTINGS = {  # the trainer sets these, or they name the model
    *("model_type", "architectures", "dtype", "quantization_config"),
    *("transformers_version", "_name_or_path"),
}


def parse_value(text: str) -> Any:
    """A value as it is typed, in JSON or YAML. Raises ValueError if it is neither."""
    import yaml

    def numbers(value: Any) -> Any:
        if isinstance(value, dict):
            return {str(key): numbers(item) for key, item in value.items()}
        if isinstance(value, list):
            return [numbers(item) for item in value]
        return float(value) if isinstance(value, str) and _EXPONENT.fullmatch(value) else value

    try:
        return json.loads(json.dumps(numbers(yaml.safe_load(text)), allow_nan=False))
    except (yaml.YAMLError, TypeError, ValueError, RecursionError):
        raise ValueError(f"{text!r} is no number, word, list or mapping in JSON or YAML") from None


def flat_overrides(given: Mapping[str, Any]) -> Overrides:
    """Nested or dotted keys as dotted ones, with RoPE's under the names that transformers 5 has."""
    flat = {}
    for key, value in _leaves(given):
        for older, name in _OLDER_NAMES.items():
            key = re.sub(older, name, key)
        if key.rpartition(".")[2] == _ROPE and value is None:  # `rope_scaling: null`
            key, value = f"{key}.rope_type", "default"
        flat[key] = value
    return flat


def carried_over(saved: Overrides, given: Overrides) -> Overrides:
    """A checkpoint's overrides that still hold, beside those that a resume gives."""
    retyped = {
        key.rpartition(".")[0]
        for key, value in given.items()
        if key.endswith(".rope_type") and saved.get(key, value) != value
    }
    return {
        key: value
        for key, value in saved.items()
        if key not in given and not (key.rpartition(".")[0] in retyped and _name(key) in _SCALING)
    }


def apply_overrides(config: Any, stored: dict[str, Any], overrides: Overrides) -> Any:
    """The configuration that transformers makes of config.json, `stored`, with these changes.

    A key that the text decoder of a multimodal model has is the decoder's.
    """
    known = config.to_dict()
    text = config.get_text_config()
    section = next((name for name in config.sub_configs if getattr(config, name) is text), None)
    # From the file, so that what it leaves to be derived, such as a head's size, is derived anew.
    content = copy.deepcopy(known if section else stored)
    paths = {key: _path(key, config, known, section) for key in overrides}
    for key in sorted(paths, key=lambda key: _name(key) != "rope_type"):
        _set(content, known, paths[key], overrides[key])
    try:
        changed = type(config).from_dict(content)
    except Exception as error:  # each validator raises its own kind
        cause = " ".join(str(error).split())
        raise ThdpackError(f"transformers refuses {describe(overrides)}: {cause}") from error
    result = json.loads(changed.to_json_string(use_diff=False))
    for key, path in paths.items():
        _check_effect(key, overrides[key], _get(result, path[:-1]), path)
    return changed


def describe(overrides: Overrides) -> str:
    return " ".join(f"--model-config {key}={_text(value)}" for key, value in overrides.items())


def differences(before: str, after: str) -> list[str]:
    """Each setting that differs between two configurations in JSON, in words."""
    old, new = (dict(_leaves(json.loads(text))) for text in (before, after))
    return [
        f"{key} from {_text(old.get(key))} to {_text(new.get(key))}"
        for key in sorted(old.keys() | new.keys())
        if old.get(key) != new.get(key) and _NOT_SETTINGS.isdisjoint(key.split("."))
    ]


def _path(key: str, config: Any, known: dict[str, Any], section: str | None) -> list[str]:
    """Where a key lies in the configuration. One that lies nowhere is refused."""
    from transformers.modeling_rope_utils import RopeParameters

    first, *rest = key.split(".")
    first = config.get_text_config().attribute_map.get(first, first)
    if first in _NOT_SETTINGS:
        raise ThdpackError(f"--model-config cannot change {first}. Leave that key out.")
    path = [section, first, *rest] if section and first in known[section] else [first, *rest]
    level: Any = known
    for depth, name in enumerate(path):
        if level is None:  # an optional mapping that the model leaves out
            break
        names = {*level} if isinstance(level, dict) else set()
        if "rope_type" in names:
            names |= {*RopeParameters.__annotations__}
        if name not in names:
            names |= {*known[section]} if section and not depth else set()
            raise ThdpackError(
                f"--model-config {key}: {'.'.join(path[:depth]) or type(config).__name__} has no "
                f"setting {name!r}. {_suggestion(name, names - _NOT_SETTINGS)}".rstrip()
            )
        level = level.get(name)
    return path


def _suggestion(name: str, names: Collection[str]) -> str:
    if near := difflib.get_close_matches(name, names, n=1):
        return f"Did you mean {near[0]}?"
    return f"It has: {', '.join(sorted(names))}." if names else ""


def _set(content: dict[str, Any], known: dict[str, Any], path: list[str], value: Any) -> None:
    *parents, name = path
    level = content
    for depth, parent in enumerate(parents, 1):
        # Older files keep RoPE's settings under other keys, which would win over the new ones.
        is_older = parent == _ROPE and level.pop("rope_scaling", None) is not None
        if is_older or not isinstance(level.get(parent), dict):
            level[parent] = copy.deepcopy(_get(known, path[:depth]) or {})
        level = level[parent]
    if name == "rope_type" and value != _get(known, path):
        for stale in (*_SCALING, "type"):
            level.pop(stale, None)
    is_float = isinstance(_get(known, path), float) or (_ROPE in path and name.endswith("factor"))
    level[name] = float(value) if is_float and type(value) is int else value


def _check_effect(key: str, value: Any, level: Any, path: list[str]) -> None:
    """Refuse a value that transformers accepts and then does not use."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    types, name = ("default", *ROPE_INIT_FUNCTIONS), path[-1]
    level = level if isinstance(level, dict) else {}
    if name == "rope_type" and value not in types:
        fault = f"there is no such type. Use one of {', '.join(types)}."
    elif name in _SCALING and level.get("rope_type") == "default":
        fault = f"default RoPE is not scaled. Set {key.removesuffix(name)}rope_type too."
    elif level.get(name, value) != value:
        fault = (
            f"transformers makes that {_text(level[name])}, because of the model's other "
            "settings. Change those too."
        )
    else:
        return
    raise ThdpackError(f"{describe({key: value})}: {fault}")


def _leaves(mapping: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in mapping.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", list(value) if isinstance(value, tuple) else value


def _get(content: Any, path: list[str]) -> Any:
    for name in path:
        content = content.get(name) if isinstance(content, dict) else None
    return content


def _name(key: str) -> str:
    return key.rpartition(".")[2]


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
