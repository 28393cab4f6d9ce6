"""A recipe: several sources and their amounts, in a YAML or TOML file or a dict."""

import difflib
import re
import tomllib
from collections.abc import Mapping
from dataclasses import asdict, fields
from typing import Any, TypeGuard

from thdpack.packing.config_file import BOOLEANS, beside
from thdpack.packing.errors import ThdpackError
from thdpack.packing.layout import Layout
from thdpack.packing.storage import Location
from thdpack.pipelines.config.source import SourceConfig, name_of_rows, path_as_text
from thdpack.pipelines.options import (
    FIELD_LISTS,
    DatasetOptions,
    RunOptions,
    SourceOptions,
    parse_token_count,
)
from thdpack.pipelines.sources import has_splits, is_iterable, read_text

_TOP_KEYS = ("sources", "tokens", "validation")
_OWN_KEYS = ("path", "name", "weight", "repeat", "source")
_OPTIONS = {field.name: field for field in fields(SourceOptions)}
_FORMAT_KEYS = {"format", "text_field", "messages_field", "prompt_field", "completion_field"}
_BUILD_KEYS = {
    *("out", "overwrite", *_OPTIONS),
    *(field.name for kind in (Layout, DatasetOptions, RunOptions) for field in fields(kind)),
}
_MOST_REPEATS = 1_000_000


class _SourceError(ValueError):
    """A fault in the entry of the source at `index`."""

    def __init__(self, index: int, fault: Exception) -> None:
        super().__init__(str(fault))
        self.index = index


def is_recipe(source: object) -> bool:
    """Whether it is a recipe's path, or a dict with `sources`, even if that is misspelled."""
    if isinstance(source, str):
        return Location(source).name.lower().endswith((".yaml", ".yml", ".toml"))
    return _is_mapping(source) and any(str(key).lower().startswith("source") for key in source)


def read_recipe(
    location: Location, defaults: SourceOptions, *, is_config: bool = False
) -> tuple[list[SourceConfig], dict[str, Any]]:
    """The sources of a recipe's file, and its options for the whole dataset.

    With `is_config` it is a --config file, whose other keys the command has read already.
    """
    text = read_text(location, "recipe")
    is_toml = location.name.lower().endswith(".toml")
    try:
        content = _parse(text, is_toml)
        if isinstance(content, dict) and is_config:
            content = {"sources": content.get("sources")}
        return _recipe(content, location, defaults)
    except (ValueError, RecursionError) as error:
        line = ""
        if isinstance(error, _SourceError) and not is_toml:
            line = f", line {_line(text, error)}"
        raise ThdpackError(f"{location}{line}: {error}{_hint_at_spaces(text)}") from None


def take_recipe(
    recipe: Mapping[str, Any], defaults: SourceOptions
) -> tuple[list[SourceConfig], dict[str, Any]]:
    """The same for a recipe from Python. A source may also be rows, in place of a path."""
    try:
        return _recipe(recipe, None, defaults)
    except ValueError as error:
        entry = f", sources[{error.index}]" if isinstance(error, _SourceError) else ""
        raise ThdpackError(f"In the recipe{entry}: {error}") from None


def _recipe(
    content: object, file: Location | None, defaults: SourceOptions
) -> tuple[list[SourceConfig], dict[str, Any]]:
    options = _top_level(content, file)
    entries = options.pop("sources", None)
    if not isinstance(entries, list | tuple) or not entries:
        raise ValueError("It needs `sources`, a list in which each entry has a `path`.")
    sources = []
    for index, entry in enumerate(entries):
        try:
            sources.append(_source(entry, index, file, defaults))
        except (ValueError, RecursionError) as error:
            raise _SourceError(index, error) from None
    _check_amounts(sources)
    if "tokens" in options:
        options["tokens"] = parse_token_count(options["tokens"])
    if "validation" in options:
        options["validation"] = _number(options["validation"], "validation")
    return sources, options


def _hint_at_spaces(text: str) -> str:
    """Text that was copied from a web page has no-break spaces, which look like any other."""
    before, found, _ = text.partition("\N{NO-BREAK SPACE}")
    line = before.count("\n") + 1
    return f" Line {line} has a no-break space: type an ordinary one there." if found else ""


def _parse(text: str, is_toml: bool) -> object:
    if is_toml:
        return tomllib.loads(text, parse_float=str)
    from thdpack.pipelines.config.plain_yaml import load_yaml

    return load_yaml(text)


def _line(text: str, error: _SourceError) -> int:
    """The line of the source, or of its key that the error names first."""
    from thdpack.pipelines.config.plain_yaml import find_line

    return find_line(text, "sources", error.index, *re.findall(r"`(.*?)`", str(error))[:1])


def _top_level(content: object, file: Location | None) -> dict[str, Any]:
    remedy = "Give it as a keyword."
    if file is not None:
        remedy = "Give it as a flag, or run `thdpack build --config FILE` with a YAML file."
    for key in content if _is_mapping(content) else ():
        if key == "stages":
            raise ValueError(
                "This is a blend, since it has `stages`, and not a recipe. It needs no build: "
                "give it to `thdpack train` or thdpack.load."
            )
        if key not in _TOP_KEYS and str(key).replace("-", "_") in _BUILD_KEYS:
            raise ValueError(
                f"`{key}` is an option, and a recipe has only {', '.join(_TOP_KEYS)}. {remedy}"
            )
    return _mapping(content, _TOP_KEYS, "The recipe")


def _is_mapping(value: object) -> TypeGuard[Mapping[Any, Any]]:
    return isinstance(value, Mapping) and not has_splits(value)


def _mapping(value: object, keys: tuple[str, ...], what: str) -> dict[str, Any]:
    if not _is_mapping(value):
        raise ValueError(f"{what} must be a mapping, with keys from: {', '.join(keys)}.")
    content = {str(key).replace("-", "_"): item for key, item in value.items()}
    for key in sorted(content.keys() - set(keys)):
        near = difflib.get_close_matches(key.lower(), keys, n=1)
        hint = f"Did you mean `{near[0]}`?" if near else f"Use: {', '.join(keys)}."
        hint = "Write numbers with no comma, as in 1.5 or 1500." if key[:1].isdigit() else hint
        raise ValueError(f"{what} has the unknown key `{key}`. {hint}")
    return {key: item for key, item in content.items() if item is not None}


def _option_value(key: str, value: Any) -> str | int:
    if _OPTIONS[key].type is bool:
        if str(value).lower() not in BOOLEANS:
            raise ValueError(f"`{key}` is {str(value)[:40]!r}. Give true or false.")
        return BOOLEANS[str(value).lower()]
    if _OPTIONS[key].type == int | None:
        if not re.fullmatch(r"-?\d+(_\d+)*", str(value).strip()):
            raise ValueError(f"`{key}` is {str(value)[:40]!r}. Give a whole number such as 4096.")
        return int(value)
    if key in FIELD_LISTS and isinstance(value, list | tuple):
        return ",".join(str(_option_value(key, name)) for name in value)
    if not isinstance(value, str) and type(value) is not int:
        raise ValueError(f"`{key}` is {str(value)[:40]!r}. Give one word, name or path.")
    return str(value)


def _number(value: Any, key: str) -> float:
    """A number, which may be written as a percentage."""
    text = str(value).strip()
    try:
        return float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        raise ValueError(f"`{key}` is {text[:40]!r}. Give a number such as 0.25 or 25%.") from None


def _source(entry: Any, index: int, file: Location | None, defaults: SourceOptions) -> SourceConfig:
    entry = path_as_text(entry)
    is_rows = file is None and is_iterable(entry) and not _is_mapping(entry)
    if isinstance(entry, str) or is_rows:
        entry = {"path": entry}
    own_keys = (*_OWN_KEYS, "rows") if file is None else _OWN_KEYS
    content = _mapping(entry, (*own_keys, *_OPTIONS), f"Source {index + 1}")
    own = {key: path_as_text(content.pop(key)) for key in own_keys if key in content}
    content = {key: _option_value(key, path_as_text(value)) for key, value in content.items()}
    path, rows = _path_or_rows(own, index, takes_rows=file is None)
    name = name_of_rows(rows, index) if path is None else Location(path)
    if file is not None and path is not None:
        path = beside(file, path, pattern=True)
        if "chat_template" in content:
            content["chat_template"] = beside(file, content["chat_template"])
    inherited = asdict(defaults)
    if content.keys() & _FORMAT_KEYS:  # the source's choice replaces that of the flags
        inherited = {key: value for key, value in inherited.items() if key not in _FORMAT_KEYS}
    return SourceConfig(
        name=str(own.get("name") or own.get("source") or name),
        index=index,
        path=path,
        rows=rows,
        options=SourceOptions(**inherited | content),
        packed_source=str(own["source"]) if "source" in own else None,
        weight=_number(own["weight"], "weight") if "weight" in own else None,
        repeat=_number(own["repeat"], "repeat") if "repeat" in own else None,
    )


def _path_or_rows(own: dict[str, Any], index: int, *, takes_rows: bool) -> tuple[str | None, Any]:
    path = own.get("path")
    if "rows" in own:
        if path is not None:
            raise ValueError(f"Source {index + 1} has a `path` and `rows`. Give one.")
        if isinstance(own["rows"], str):
            raise ValueError(f"Source {index + 1} has a path as its `rows`. Give it as `path`.")
        return None, own["rows"]
    if isinstance(path, str):
        return path, ()
    is_paths = isinstance(path, list | tuple) and all(
        isinstance(path_as_text(p), str) for p in path
    )
    if takes_rows and is_iterable(path) and not is_paths:  # it can only mean rows
        return None, path
    needs = f"Source {index + 1} needs a `path`: a file, folder, glob, URL or hf:NAME."
    raise ValueError(f"{needs} Give rows or texts from Python as `rows`." if takes_rows else needs)


def _check_amounts(sources: list[SourceConfig]) -> None:
    for source in sources:
        if (source.repeat or 1) > _MOST_REPEATS:
            raise ValueError(
                f"{source.name} has a repeat of {source.repeat:g}. Give {_MOST_REPEATS:,} "
                "at most; for an amount in tokens, use `weight` and `tokens`."
            )
    if any(source.weight for source in sources):
        for source in sources:
            if source.weight is None and source.repeat is None:
                raise ValueError(
                    f"Other sources have a weight, and {source.name} has none. "
                    "Give it a `weight`, or `repeat: 1` to take it once."
                )
