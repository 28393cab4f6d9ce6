"""A blend as the user wrote it, in a YAML or TOML file or as a dict: its stages, checked."""

import difflib
import json
import os
import posixpath
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from thdpack.packing.config_file import beside
from thdpack.packing.dataset import Dataset
from thdpack.packing.errors import ThdpackError, printable
from thdpack.packing.format.manifest import MANIFEST
from thdpack.packing.storage import Location, redact

SUFFIXES = (".yaml", ".yml", ".toml")
_STAGE_KEYS = ("datasets", "steps", "global_batch")
_EXAMPLE = "`stages`, a list such as [{steps: 1000, datasets: {web: 3, code: 1}}]"
_NUMBER = re.compile(r"\+?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d{1,2})?|\d+/0*[1-9]\d*")
_MOST = 10**12  # steps in a stage, or packs in a step


@dataclass(frozen=True, kw_only=True)
class Entry:
    """One dataset of one stage."""

    name: str  # as typed, without credentials
    location: Location
    weight: Fraction
    place: str  # where it was written, for errors


@dataclass(frozen=True, kw_only=True)
class WrittenStage:
    steps: int | None
    global_batch: int | None
    entries: list[Entry]


def is_blend(source: object) -> bool:
    """Whether this is a blend's dict or names a blend's file, and not a dataset."""
    if not isinstance(source, str | os.PathLike | Location):
        return isinstance(source, Mapping)
    location = Location(source)
    if not location.name.lower().endswith(SUFFIXES):
        return False
    if location.is_local:
        return not os.path.isdir(location.path)
    try:
        return not (location / MANIFEST).exists()
    except OSError:  # reading the file will say why
        return True


def read_stages(source: Mapping[str, Any] | Location) -> list[WrittenStage]:
    if isinstance(source, Location):
        return _Reader(source).stages(_load(source))
    return _Reader(None).stages(source)


class _Lined(dict[str, Any]):
    """A YAML mapping that knows the line of each key."""

    def __init__(self, line: int) -> None:
        self.line, self.lines = line, dict[str, int]()


def _load(file: Location) -> object:
    try:
        data = file.read()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        cause = error.strerror or error
        raise ThdpackError(f"The blend {file} cannot be read: {cause}. Check the path.") from None
    except UnicodeDecodeError:
        raise ThdpackError(f"{file} is not Unicode text. Save it as UTF-8.") from None
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    before, found, _ = text.partition("\N{NO-BREAK SPACE}")
    if found and "#" not in before.rpartition("\n")[2]:
        line = before.count("\n") + 1
        raise ThdpackError(f"{file}, line {line} has a no-break space. Type an ordinary one there.")
    try:
        if file.name.lower().endswith(".toml"):
            return tomllib.loads(text, parse_float=str)
        return _load_yaml(file, text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ThdpackError(
            f"{file} cannot be parsed: {error}. Give each key once, and put quotes around paths."
        ) from None


def _load_yaml(file: Location, text: str) -> object:
    """Mappings, lists, None and text as typed, so that `010` and `no` can be datasets."""
    import yaml

    def plain(node: yaml.Node) -> object:
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag.endswith(":null") else node.value
        if node not in made:  # an alias is converted once
            made[node] = (
                mapping(node) if isinstance(node, yaml.MappingNode) else [*map(plain, node.value)]
            )
        return made[node]

    def mapping(node: yaml.MappingNode) -> _Lined:
        content, merged = _Lined(node.start_mark.line + 1), dict[str, Any]()
        for key, item in node.value:
            value, line = plain(item), key.start_mark.line + 1
            name = key.value if isinstance(key, yaml.ScalarNode) else ""
            if name in content:
                raise ThdpackError(
                    f"{file}, line {line}: {_show(name)} is also on line {content.lines[name]}. "
                    "Keep one of them, or start a new stage with `- `."
                )
            parents = value if isinstance(value, list) else [value]
            if key.tag.endswith(":merge") and all(isinstance(p, dict) for p in parents):
                merged = {k: v for parent in reversed(parents) for k, v in parent.items()} | merged
            else:
                content[name], content.lines[name] = value, line
        content.update({name: value for name, value in merged.items() if name not in content})
        return content

    made: dict[yaml.Node, object] = {}
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ThdpackError(
            f"{file}{line}: This is not valid YAML: {error.problem}. Indent with spaces, and put "
            "quotes around a path that holds symbols."
        ) from None
    except yaml.YAMLError:
        raise ThdpackError(f"{file} is not YAML text. Save it as UTF-8.") from None
    return root and plain(root)


class _Reader:
    """Checks a blend's content. An error names the file, the stage and, in YAML, the line."""

    def __init__(self, file: Location | None) -> None:
        self._file, self._stage = file, ""

    def stages(self, content: object) -> list[WrittenStage]:
        if isinstance(content, Mapping) and "sources" in content:
            raise ThdpackError(
                f"{self._place(content, 'sources')}: This is a recipe, since it has `sources`, and "
                "not a blend. Pack it with `thdpack build`, and give the folder that it writes."
            )
        if not isinstance(content, Mapping) or "stages" not in content:
            raise ThdpackError(f"{self._place(content)}: A blend needs {_EXAMPLE}.")
        stages = self._known_keys(content, ("stages",))["stages"]
        if isinstance(stages, str) or not isinstance(stages, Sequence) or not stages:
            raise ThdpackError(f"{self._place(content, 'stages')}: A blend needs {_EXAMPLE}.")
        read = []
        for number, stage in enumerate(stages, 1):
            self._stage = f", stage {number}"
            read.append(self._read_stage(stage, is_last=number == len(stages)))
        return read

    def _read_stage(self, stage: object, *, is_last: bool) -> WrittenStage:
        content = self._known_keys(stage, _STAGE_KEYS) if isinstance(stage, Mapping) else {}
        datasets, place = content.get("datasets"), self._place(stage, "datasets")
        if not isinstance(datasets, Mapping) or not datasets:
            raise ThdpackError(
                f"{place}: A stage needs `datasets`, which maps each path to its weight, as in "
                "{web: 3, code: 1}."
            )
        steps, batch = (self._count(stage, key, content.get(key)) for key in _STAGE_KEYS[1:])
        if steps is None and not is_last:
            raise ThdpackError(
                f"{self._place(stage)}: Give this stage `steps`. Only the last may leave it out."
            )
        entries = [self._entry(datasets, path) for path in datasets]
        if not any(entry.weight for entry in entries):
            raise ThdpackError(f"{place}: Every weight is 0. Give a dataset a weight above 0.")
        return WrittenStage(steps=steps, global_batch=batch, entries=entries)

    def _known_keys(self, mapping: Mapping[Any, Any], keys: tuple[str, ...]) -> dict[str, Any]:
        content = {}
        for key, value in mapping.items():
            if (name := str(key).replace("-", "_")) in content:
                raise ThdpackError(f"{self._place(mapping, key)}: Give `{name}` only once.")
            if name not in keys:
                near = difflib.get_close_matches(name.lower(), keys, n=1)
                hint = f"Did you mean `{near[0]}`?" if near else f"Use: {', '.join(keys)}."
                hint = "Put it inside a stage." if name in _STAGE_KEYS else hint
                raise ThdpackError(
                    f"{self._place(mapping, key)}: The key {_show(key)} is unknown here. {hint}"
                )
            content[name] = value
        return content

    def _count(self, stage: object, key: str, value: object) -> int | None:
        if value is None:
            return None
        count = _number(value)
        # 1.000 is a thousand in some countries.
        if not count or count.denominator > 1 or count > _MOST or str(value).endswith(".000"):
            raise ThdpackError(
                f"{self._place(stage, key)}: `{key}` is {_show(value)}. Give a whole number of 1 "
                "or more, such as 1000."
            )
        return int(count)

    def _entry(self, datasets: Mapping[Any, Any], key: Any) -> Entry:
        place, value = self._place(datasets, key), datasets[key]
        path = key.location if isinstance(key, Dataset) else key
        if not isinstance(path, str | os.PathLike | Location) or not (typed := Location(path)).url:
            raise ThdpackError(f"{place}: {_show(key)} is no path. Give a dataset's folder or URL.")
        if (weight := _number(str(value).removesuffix("%").strip())) is None:
            if isinstance(value, Mapping) and self._file and "." not in typed.url:
                remedy = "In TOML, put quotes around a path that has a dot. Give one number"
            elif value is None:
                remedy = "Put a space after the colon, and no comma in a number. Give a number"
            else:
                remedy = "Give a number"
            raise ThdpackError(
                f"{place}: The weight of {_show(key)} is {_show(value)}. {remedy} of 0 or more, "
                "such as 3, 0.25 or 25%."
            )
        return Entry(
            name=printable(redact(path) if isinstance(path, str) else str(typed)),
            location=_beside(self._file, typed) if self._file else typed,
            weight=weight / 100 if str(value).endswith("%") else weight,
            place=place,
        )

    def _place(self, mapping: object, key: Any = None) -> str:
        line = f", line {mapping.lines.get(key, mapping.line)}" if type(mapping) is _Lined else ""
        return f"{self._file or 'The blend'}{line}{self._stage}"


def _beside(file: Location, path: Location) -> Location:
    """The path, counted from the file's folder. An object store does not know `.` and `..`."""
    if file.is_local or not path.is_local or os.path.isabs(path.url):
        return Location(beside(file, path.url))
    url, mark, query = file.url.partition("?")
    scheme, _, within = url.partition("://")
    joined = posixpath.normpath(posixpath.join(posixpath.dirname(within), path.url))
    return Location(f"{scheme}://{joined}{mark}{query}")


def _number(value: object) -> Fraction | None:
    """A number of 0 or more, exactly as it is written, so that 0.1 is a tenth."""
    text = str(value).strip()
    try:
        return Fraction(text) if _NUMBER.fullmatch(text) else None
    except ValueError:
        return None


def _show(value: object) -> str:
    if isinstance(value, Mapping | list):
        return "a list" if isinstance(value, list) else "a mapping"
    return "missing" if value is None else f"`{printable(redact(str(value))[:60])}`"
