"""A job: the scratch folder, executor and progress display that the stages of a build share."""

import contextlib
import datetime
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from thdpack.packing.storage import Location
from thdpack.pipelines.build.settings import Resources
from thdpack.pipelines.executors import Executor, open_executor
from thdpack.pipelines.progress import Progress
from thdpack.pipelines.stages.task import STARTED, R, Task


@dataclass(frozen=True, kw_only=True)
class Job:
    """`today` and `first_workers` are the first attempt's, so that a resumed one has its tasks."""

    scratch: Location
    executor: Executor
    progress: Progress
    today: datetime.date
    first_workers: int

    def results(self, title: str, tasks: Sequence[Task[R]], unit: str) -> Iterator[tuple[int, R]]:
        """Each task's place and result, as they end."""
        if tasks:
            with self.progress.stage(title, sum(task.weight for task in tasks), unit) as advance:
                for place, result in self.executor.finish(tasks):
                    advance(tasks[place].weight)
                    yield place, result

    def run(self, title: str, tasks: Sequence[Task[R]], unit: str = "tokens") -> list[R]:
        """The results, in the tasks' order."""
        results = dict(self.results(title, tasks, unit))
        return [results[place] for place in range(len(tasks))]

    def prune(self, folder: str, wanted: Iterable[str]) -> None:
        """Free the space of an earlier attempt's tasks, other than those of these names."""
        keys = {name.removeprefix(f"{folder}/") for name in wanted}
        stale = [n for n in (self.scratch / folder).names() if n.partition(".")[0] not in keys]
        # Markers go first, so that none outlives its files if this is killed.
        for name in sorted(stale, key=lambda name: not name.endswith(".done")):
            (self.scratch / folder / name).remove()


@contextlib.contextmanager
def open_job(scratch: Location, resources: Resources) -> Iterator[Job]:
    with open_executor(resources.executor, resources.workers, resources.ray_address) as executor:
        try:
            today, workers = json.loads((scratch / STARTED).read())
        except (FileNotFoundError, ValueError):
            scratch.remove()  # what is left of a build that was killed while it cleaned up
            today, workers = datetime.date.today().isoformat(), executor.workers
            (scratch / STARTED).write(json.dumps([today, workers]).encode())
        yield Job(
            scratch=scratch,
            executor=executor,
            progress=Progress(quiet=resources.quiet),
            today=datetime.date.fromisoformat(today),
            first_workers=workers,
        )
