"""A request: the sources and keywords of a command or a call, checked and sorted into options."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from thdpack.packing.errors import ThdpackError
from thdpack.packing.options import take_options
from thdpack.packing.storage import Location
from thdpack.pipelines.config.recipe import is_recipe, read_recipe, take_recipe
from thdpack.pipelines.config.source import SourceConfig, name_of_rows, path_as_text
from thdpack.pipelines.options import DatasetOptions, RunOptions, SourceOptions
from thdpack.pipelines.sources import is_bare_list


@dataclass(frozen=True, kw_only=True)
class Request:
    sources: list[SourceConfig]
    from_recipe: bool
    options: DatasetOptions
    run: RunOptions


def make_request(sources: Any, keywords: Mapping[str, Any], *, is_config: bool = False) -> Request:
    """The request for a path, a recipe, an iterable of rows, or a list of paths and datasets.

    A keyword that is None has its default. One that is given overrides the recipe's value.
    With `is_config`, the one source is a --config file that lists a mixture.
    """
    given = {key: path_as_text(value) for key, value in keywords.items() if value is not None}
    defaults = SourceOptions(**take_options(SourceOptions, given))
    options, run = take_options(DatasetOptions, given), take_options(RunOptions, given)
    if given:
        raise TypeError(f"unknown option {', '.join(given)}")
    listed = _as_list(sources, defaults.named_fields)
    recipes = [source for source in listed if is_config or is_recipe(source)]
    if recipes and len(listed) > 1:
        which = Location(recipes[0]) if isinstance(recipes[0], str) else "A dict with `sources`"
        raise ThdpackError(f"{which} is a recipe. List the other sources in it.")
    recipe_options: dict[str, Any] = {}
    if recipes and isinstance(recipes[0], str):
        configs, recipe_options = read_recipe(Location(recipes[0]), defaults, is_config=is_config)
    elif recipes:
        configs, recipe_options = take_recipe(recipes[0], defaults)
    else:
        configs = [_source_config(source, index, defaults) for index, source in enumerate(listed)]
    return Request(
        sources=configs,
        from_recipe=bool(recipes),
        options=DatasetOptions(**recipe_options | options),
        run=RunOptions(**run),
    )


def _as_list(sources: Any, named_fields: tuple[str, ...]) -> list[Any]:
    """A list of dicts or of conversations is one source. Any other list is several sources."""
    if not isinstance(sources, list | tuple):
        return [path_as_text(sources)]
    if sources and (isinstance(sources[0], Mapping) or is_bare_list(sources[0], named_fields)):
        return [[sources] if is_bare_list(sources, named_fields) else sources]
    if not sources:
        raise ThdpackError("There is no source. Give a file, a folder, a glob or a recipe.")
    return [path_as_text(source) for source in sources]


def _source_config(source: Any, index: int, options: SourceOptions) -> SourceConfig:
    if isinstance(source, str):
        return SourceConfig(name=str(Location(source)), index=index, path=source, options=options)
    name = name_of_rows(source, index)
    return SourceConfig(name=name, index=index, path=None, rows=source, options=options)
