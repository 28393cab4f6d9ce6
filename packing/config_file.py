"""A configuration file: YAML in which each key stands for a flag of a command."""

import difflib
import glob
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import click

from thdpack.packing.errors import ThdpackError
from thdpack.packing.storage import Location

BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NULL = "tag:yaml.org,2002:null"


@dataclass(frozen=True, kw_only=True)
class Setting:
    """One key of a file, and the words that stand for it on a command line."""

    file: Location
    line: int
    key: str
    parameter: click.Parameter
    words: list[str]
    is_recipe: bool = False  # it is a list of sources with amounts, and its word is the file


def beside(file: Location, path: str, *, pattern: bool = False) -> str:
    """The path, counted from the file's folder if it is relative. A Hub name is left alone."""
    if path.startswith("hf:"):
        is_folder = path.startswith(("hf:./", "hf:../"))
        return f"hf:{beside(file, path[3:])}" if is_folder else path
    if not Location(path).is_local or os.path.isabs(Location(path).url):
        return path
    folder = os.path.dirname(file.url)
    joined = (Location(folder) / path).url if folder else path
    if pattern and file.is_local and glob.has_magic(path) and not os.path.exists(joined):
        return os.path.join(glob.escape(folder), path)
    return joined


def read_settings(
    file: Location,
    by_key: dict[str, click.Parameter],
    ctx: click.Context,
    *,
    skip_others: bool = False,
) -> list[Setting]:
    """The file's settings, for a command that has these options under these keys.

    With `skip_others`, the file is another command's, and its other keys are passed over.
    """
    settings, lines = [], dict[click.Parameter, int]()
    for line, key, value in _entries(file):
        if skip_others and _name(key) not in by_key:
            continue
        try:
            parameter = _parameter(key, by_key, ctx)
            if parameter in lines:
                raise ValueError(f"is also given on line {lines[parameter]}. Keep one of them.")
            lines[parameter] = line
            if value is None:
                continue
            is_recipe = parameter.nargs == -1 and dict in map(type, _items(value))
            words = [file.url] if is_recipe else _words(parameter, value, file, ctx)
        except ValueError as error:
            raise ThdpackError(f"{file}, line {line}: `{key}` {error}") from None
        settings.append(
            Setting(
                file=file, line=line, key=key, parameter=parameter, words=words, is_recipe=is_recipe
            )
        )
    return settings


def _entries(file: Location) -> list[tuple[int, str, object]]:
    """The line, key and value of each entry. Values stay text, as typed, in lists and mappings."""
    import yaml

    try:
        root = yaml.compose(file.read(), yaml.SafeLoader)
        if isinstance(root, yaml.MappingNode):
            plain = yaml.constructor.BaseConstructor().construct_document
            return [
                (
                    key.start_mark.line + 1,
                    str(plain(key))[:60],
                    None if node.tag == _NULL else plain(node),
                )
                for key, node in root.value
            ]
    except OSError as error:
        cause = error.strerror or error
        raise ThdpackError(f"--config {file} cannot be read: {cause}. Check the path.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ThdpackError(
            f"{file}{line}: This is not valid YAML: {error.problem}. Indent with spaces, and put "
            "quotes around a value that starts with a symbol."
        ) from None
    except (yaml.YAMLError, RecursionError):
        raise ThdpackError(f"{file} is not YAML text. Save it as UTF-8.") from None
    if root is None or root.tag == _NULL:
        return []
    raise ThdpackError(
        f"{file}, line {root.start_mark.line + 1}: This is not a YAML mapping. "
        "Write each option as `name: value`, with a space after the colon."
    )


def _name(key: str) -> str:
    return key.lstrip("-").replace("-", "_")


def _parameter(key: str, by_key: dict[str, click.Parameter], ctx: click.Context) -> click.Parameter:
    name = _name(key)
    if name in by_key:
        return by_key[name]
    if near := difflib.get_close_matches(name.lower(), by_key, n=1):
        hint = f"Did you mean `{near[0]}`?"
    else:
        hint = f"The keys are the flags that `thdpack {ctx.command.name} --help` lists."
    raise ValueError(f"is no option of {ctx.command.name}. {hint}")


def _words(
    parameter: click.Parameter, value: object, file: Location, ctx: click.Context
) -> list[str]:
    """The command line for one value. It is checked here, where its line is known."""
    if isinstance(parameter, click.Option) and parameter.is_bool_flag:
        if (text := _text(value)).lower() not in BOOLEANS:
            raise ValueError(f"is {text[:40]!r}. Give true or false.")
        return (parameter.opts if BOOLEANS[text.lower()] else parameter.secondary_opts)[:1]
    several = parameter.multiple or parameter.nargs == -1
    if parameter.multiple and isinstance(value, dict):
        texts = list(_pairs(value))
    else:
        texts = [_text(item) for item in (_items(value) if several else [value])]
    texts = [_argument(parameter, text, file) for text in texts]
    try:
        parameter.process_value(ctx, texts if several else texts[0])
    except (click.BadParameter, ThdpackError) as error:
        raise ValueError(f"is not valid: {str(error) or 'Give a value.'}") from None
    if isinstance(parameter, click.Argument):
        return texts
    return [word for text in texts for word in (parameter.opts[0], text)]


def _pairs(mapping: dict[str, Any], prefix: str = "") -> Iterator[str]:
    """KEY=VALUE for each value. Nested keys are joined by dots, and a list is in brackets."""
    for key, item in mapping.items():
        if isinstance(item, dict):
            yield from _pairs(item, f"{prefix}{key}.")
        elif isinstance(item, list):
            yield f"{prefix}{key}=[{', '.join(map(_text, item))}]"
        else:
            yield f"{prefix}{key}={_text(item)}"


def _items(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _text(value: object) -> str:
    if not isinstance(value, str):
        kind = "list" if isinstance(value, list) else "mapping"
        raise ValueError(f"has a {kind} where one word, number or path is needed.")
    return value


def _argument(parameter: click.Parameter, text: str, file: Location) -> str:
    """The value as a flag takes it: a percentage is a fraction, and a path starts at the file."""
    if parameter.type is click.FLOAT and re.fullmatch(r"\d*\.?\d+ ?%", text):
        return str(float(text[:-1]) / 100)
    if parameter.metavar == "NAME_OR_PATH":
        is_path = text.startswith(("./", "../", "~", "$")) or os.path.exists(beside(file, text))
    else:
        named_path = (parameter.metavar or "").startswith("DIR") or parameter.metavar == "FILE"
        is_path = isinstance(parameter.type, click.Path) or named_path
    if not is_path:
        return text
    if not text:
        raise ValueError("is empty. Give a path, or leave the key out.")
    path = os.path.expanduser(beside(file, text, pattern=parameter.nargs == -1))
    if re.search(r"(^|/)\$[{A-Z]", text) and Location(path).is_local and not os.path.exists(path):
        raise ValueError(
            f"is {text!r}, and variables are not expanded. Write the path out, or give it on the "
            "command line."
        )
    return path
