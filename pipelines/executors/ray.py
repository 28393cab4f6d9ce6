"""Run tasks on Ray, which schedules them and retries those whose worker or node is lost."""

import contextlib
import logging
import os
import site
import tempfile
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from thdpack.packing.errors import ThdpackError, require
from thdpack.packing.storage import redact
from thdpack.pipelines.executors import ATTEMPTS, WORKER_ENVIRONMENT
from thdpack.pipelines.executors.task import R, Work

_INSTALL = "pip install 'thdpack[ray]'"
_IN_FLIGHT = 4096  # enough for an autoscaler to see the demand


class RayExecutor:
    def __init__(self, ray: Any, workers: int | None, environment: dict[str, str]) -> None:
        self._ray, self._environment = ray, environment
        self._remote = ray.remote(num_cpus=1, max_retries=ATTEMPTS)(_finish)
        self._in_flight = workers or _IN_FLIGHT
        self.workers: int = workers or max(1, int(ray.cluster_resources().get("CPU", 1)))

    def finish(self, tasks: Sequence[Work[R]]) -> Iterator[tuple[int, R]]:
        waiting, running = enumerate(tasks), dict[Any, int]()
        try:
            while True:
                for place, task in islice(waiting, self._in_flight - len(running)):
                    running[self._remote.remote(task, self._environment)] = place
                if not running:
                    return
                for done in self._ray.wait(list(running))[0]:
                    yield running.pop(done), self._result(done)
        finally:
            for unfinished in running:
                self._ray.cancel(unfinished, force=True)

    def _result(self, done: Any) -> Any:
        try:
            return self._ray.get(done)
        except self._ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None)
            if isinstance(cause, ThdpackError | OSError | MemoryError):
                raise cause from None
            raise ThdpackError(
                f"Ray could not finish a task: {redact(str(error))}\nCheck that every node has "
                "this release of thdpack, then run the same command again; finished tasks are kept."
            ) from None


def _finish(task: Work[R], environment: dict[str, str]) -> R:
    os.environ.update(environment)
    return task.finish()


@contextlib.contextmanager
def on_ray(workers: int | None, address: str | None) -> Iterator[RayExecutor]:
    """The caller's Ray session, or the cluster at `address`, or else an instance of our own."""
    address = address or os.environ.get("RAY_ADDRESS")
    # Read at import: keeps an instance of our own on loopback.
    with _environment({} if address else {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}):
        ray = require("ray", _INSTALL)
        if ray.is_initialized():
            yield RayExecutor(ray, workers, WORKER_ENVIRONMENT)
            return
        try:
            environment = _connect(ray, address) if address else start_private(ray, workers)
            yield RayExecutor(ray, workers if address else None, WORKER_ENVIRONMENT | environment)
        finally:
            ray.shutdown()


def _connect(ray: Any, address: str) -> dict[str, str]:
    try:
        ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:  # Ray reports a timeout as a bare Exception
        raise ThdpackError(
            f"No Ray cluster answers at {address}: {error}\nCheck --ray-address, or leave it out "
            "to start Ray on this machine."
        ) from None
    return {}


def start_private(ray: Any, cpus: int | None) -> dict[str, str]:
    """Start Ray so that it contacts nobody. Returns what its workers must put in their environment.

    Even with usage reporting off, Ray asks the clouds' metadata addresses where it runs, unless it
    finds a cluster configuration in the home folder. So it starts in a home that has an empty one.
    """
    real_home = os.path.expanduser("~")
    home = Path(tempfile.gettempdir(), f"thdpack-ray-home-{os.getuid()}")
    home.mkdir(mode=0o700, exist_ok=True)
    if home.lstat().st_uid != os.getuid():
        raise ThdpackError(f"{home} belongs to another user. Set TMPDIR to a folder of your own.")
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    private = {"HOME": str(home), "PYTHONUSERBASE": site.getuserbase()}
    with _environment(WORKER_ENVIRONMENT | private | {"RAY_USAGE_STATS_ENABLED": "0"}):
        try:
            ray.init(
                address="local",
                num_cpus=cpus,
                include_dashboard=False,
                object_store_memory=1 << 27,  # only tasks and their small results pass through it
                logging_level=logging.ERROR,
                log_to_driver=False,
            )
        except Exception as error:  # Ray reports a timeout as a bare Exception
            raise ThdpackError(
                f"Ray did not start on this machine: {error}\nIf the machine is busy, run the same "
                "command again. Or leave out --executor ray, which one machine does not need."
            ) from None
    return {"HOME": real_home}


@contextlib.contextmanager
def _environment(changes: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in changes if name in os.environ}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name in changes:
            del os.environ[name]
        os.environ.update(before)
