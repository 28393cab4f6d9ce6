"""A task: work that may run anywhere, any number of times, and always writes the same bytes."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import xxhash

from thdpack import __version__
from thdpack.packing.errors import ThdpackError
from thdpack.packing.records import from_json
from thdpack.packing.storage import Location

R = TypeVar("R")

STARTED = "started.json"  # in the scratch folder for as long as its build is unfinished


@dataclass(frozen=True, kw_only=True)
class Task(Generic[R]):
    """`name` is a path in `scratch` that holds a key of everything that the result depends on.

    A task's files begin with its name. Its result is a small dataclass, kept as a marker.
    """

    result_type: ClassVar[Any]

    scratch: Location
    name: str
    weight: int = 1  # its share of the stage's progress

    def run(self) -> R:
        raise NotImplementedError

    def finish(self) -> R:
        """The result of an earlier run if there is one, and otherwise of a run now."""
        if self.scratch.is_local and not (self.scratch / STARTED).exists():
            raise ThdpackError(
                f"A worker cannot see {self.scratch}. On a cluster, the sources, --scratch and "
                "--out must be on a file system that every node mounts, or in an object store."
            )
        result: R = remembered(self.scratch / f"{self.name}.done", self.result_type, self.run)
        return result


def remembered(marker: Location, result_type: type[R], work: Callable[[], R]) -> R:
    try:
        return from_json(result_type, json.loads(marker.read()))
    except (FileNotFoundError, ValueError):
        pass
    result = work()
    marker.write(json.dumps(result, default=vars).encode())
    return result


def key_of(*facts: object) -> str:
    """A name for these facts under this release. Their `repr` must be stable and whole."""
    return xxhash.xxh3_128_hexdigest(ascii((__version__, facts)).encode())[:24]
