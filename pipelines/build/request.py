"""A request: the sources and flat options of a command or a call, sorted into settings."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from thdpack.packing.errors import ThdpackError
from thdpack.packing.storage import Location
from thdpack.pipelines.build.recipe import is_recipe, read_recipe
from thdpack.pipelines.build.settings import Ingredient, Resources, Settings, SourceSettings


@dataclass(frozen=True, kw_only=True)
class Request:
    ingredients: list[Ingredient]
    from_recipe: bool
    settings: Settings
    resources: Resources


def make_request(sources: Any, options: Mapping[str, Any]) -> Request:
    """`sources` is a path, a recipe, an iterable of rows, or a list of paths and datasets.

    An option that is None has its default.
    """
    given = {key: _plain(value) for key, value in options.items() if value is not None}
    per_source, shared, resources = (
        {f.name: given.pop(f.name) for f in fields(kind) if f.name in given}
        for kind in (SourceSettings, Settings, Resources)
    )
    if given:
        raise TypeError(f"unknown option {', '.join(given)}")
    defaults, listed = SourceSettings(**per_source), _listed(sources)
    recipes = [source for source in listed if isinstance(source, str) and is_recipe(source)]
    if recipes and len(listed) > 1:
        raise ThdpackError(f"{Location(recipes[0])} is a recipe. List the other sources in it.")
    if recipes:
        ingredients, from_recipe = read_recipe(Location(recipes[0]), defaults)
        shared = from_recipe | shared
    else:
        ingredients = [_ingredient(source, n, defaults) for n, source in enumerate(listed, 1)]
    return Request(
        ingredients=ingredients,
        from_recipe=bool(recipes),
        settings=Settings(**shared),
        resources=Resources(**resources),
    )


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    location = getattr(value, "location", None)  # an open dataset
    return location.url if isinstance(location, Location) else value


def _listed(sources: Any) -> list[Any]:
    if not isinstance(sources, list | tuple) or (sources and isinstance(sources[0], Mapping)):
        return [_plain(sources)]
    if not sources:
        raise ThdpackError("There is no source. Give a file, a folder, a glob or a recipe.")
    return [_plain(source) for source in sources]


def _ingredient(source: Any, number: int, settings: SourceSettings) -> Ingredient:
    if isinstance(source, str):
        return Ingredient(name=str(Location(source)), path=source, settings=settings)
    name = f"{type(source).__name__} {number}"
    return Ingredient(name=name, path=None, rows=source, settings=settings)
