"""A task: work that may run anywhere and any number of times, and the marker that it leaves.

A marker holds the task's result, and the checksum of each file that the task wrote through
`checksummed`. It is trusted only if it is intact, its files are intact, and it was made after the
same runs of the earlier tasks. So a task whose work is damaged runs again, and then so does every
later stage, whose work may rest on the damaged bytes or point into them.
"""

import json
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import msgspec
import xxhash

from thdpack import __version__
from thdpack.packing.errors import ThdpackError
from thdpack.packing.format.checksums import WrittenFile, recording_writes
from thdpack.packing.storage import Location

R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)

STARTED = "started.json"  # in the scratch folder for as long as its build is unfinished
MARKER = ".done"  # the suffix of the file that holds a finished task's result
_WORK_FORMAT = 2  # of spills and plans; work in another is done again


class Work(Protocol[R_co]):
    """What an executor runs."""

    def finish(self) -> R_co: ...


@dataclass(frozen=True, kw_only=True)
class Finished(Generic[R]):
    """A task's result, and the files that go with it."""

    result: R
    files: list[WrittenFile]
    run_id: str  # new each time that the task really runs
    damaged: Location | None = None  # the file of an earlier run that made it run again


@dataclass(frozen=True, kw_only=True)
class Task(Generic[R]):
    """One piece of a stage's work. Its result is a small dataclass, which is kept as a marker file.

    `name` is a path in `scratch`, with which all of the task's files begin. It holds a hash of
    everything that the result depends on, so a build that runs again finds what it has finished.
    """

    result_type: ClassVar[Any]
    # Whether it reads only input that its name identifies, and no earlier task's spills or plans.
    independent: ClassVar[bool] = False

    scratch: Location
    name: str
    weight: int = 1  # its share of the stage's progress
    after: str = ""  # a hash of the earlier tasks' run ids, which the job fills in

    @property
    def folders(self) -> list[Location]:
        """The folders in which it writes."""
        return [self.scratch]

    def run(self) -> R:
        raise NotImplementedError

    def finish(self) -> Finished[R]:
        """The result of an earlier run if that can be trusted, and otherwise of a run now."""
        if self.scratch.is_local and not (self.scratch / STARTED).exists():
            raise ThdpackError(
                f"A worker cannot see {self.scratch}. On a cluster, the sources, --scratch and "
                "--out must be on a file system that every node mounts, or in an object store."
            )
        after = "" if self.independent else self.after
        return run_once(self.folders, self.name, self.result_type, self.run, after)


def run_once(
    folders: Sequence[Location],
    name: str,
    result_type: type[R],
    work: Callable[[], R],
    after: str = "",
) -> Finished[R]:
    """The result in the marker `name`, if it can be trusted. If not, do the work and mark it.

    The work writes in `folders`, and the marker is in the first of them.
    """
    marker, damaged = folders[0] / f"{name}{MARKER}", None
    try:
        stored = _unseal(marker.read())
        if stored["after"] == after and stored.get("format") == _WORK_FORMAT:
            files = [
                WrittenFile(folders[folder] / path, *rest)
                for folder, path, *rest in stored["files"]
            ]
            damaged = next((file.location for file in files if not file.is_intact()), None)
            if damaged is None:
                result = msgspec.convert(stored["result"], result_type)
                return Finished(result=result, files=files, run_id=stored["run_id"])
    except FileNotFoundError:
        pass
    except ValueError:
        damaged = marker
    with recording_writes() as files:
        result = work()
    run_id = uuid.uuid4().hex
    listed = [[*_path_in(folders, f.location), f.size, f.checksum, f.version] for f in files]
    with marker.writing(durable=False) as file:  # a power cut costs no more than doing it again
        content = {"after": after, "run_id": run_id, "files": listed, "result": result}
        file.write(_seal({"format": _WORK_FORMAT, **content}))
    return Finished(result=result, files=files, run_id=run_id, damaged=damaged)


def _path_in(folders: Sequence[Location], file: Location) -> tuple[int, str]:
    """The number of the folder that holds a file, and its path there. A URL may hold a password."""
    for number, folder in enumerate(folders):
        if str(file).startswith(prefix := f"{str(folder).rstrip('/')}/"):
            return number, str(file).removeprefix(prefix)
    raise AssertionError(f"{file} is outside the task's folders")


def _seal(content: object) -> bytes:
    """A marker's bytes: a checksum on the first line, and then the JSON that it covers."""
    body = json.dumps(content, default=vars).encode()
    return xxhash.xxh3_128_hexdigest(body).encode() + b"\n" + body


def _unseal(data: bytes) -> Any:
    checksum, _, body = data.partition(b"\n")
    if xxhash.xxh3_128_hexdigest(body).encode() != checksum:
        raise ValueError("the marker is damaged")
    return json.loads(body)


def cache_key(*values: object) -> str:
    """A hash of these values and this release. Their `repr` must be stable and complete."""
    return xxhash.xxh3_128_hexdigest(ascii((__version__, values)).encode())[:24]
