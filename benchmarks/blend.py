"""A blend of 200 datasets against one dataset of the same ten million packs.

    python benchmarks/blend.py DATASET

It measures the time to the first batch, fresh and resumed, the loader's rate, and what it holds
open. The datasets are synthetic, as in loader.py: every shard is the given dataset's first, which
the loader maps and checks each time as a shard of its own.
"""

import argparse
import itertools
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import torch
from loader import enlarge

from thdpack.train.data.loader import Loader


def seconds_to_step(source: Any, step: int, options: dict[str, int]) -> tuple[float, float, float]:
    """Time a start in a new process, which has no earlier loader's garbage to collect."""
    with Loader(source, **options) as loader:
        state = loader.state_dict() | {"step": step}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(time_start, source, state, options).result()


def time_start(source: Any, state: Any, options: dict[str, int]) -> tuple[float, float, float]:
    """From nothing open to the step in hand, by the clock and by CPU time, and to ten steps."""
    torch.set_num_threads(1)
    start, cpu_start = time.perf_counter(), time.process_time()
    with Loader(source, **options) as loader:
        loader.load_state_dict(state)
        next(loader)
        first = time.perf_counter() - start, time.process_time() - cpu_start
        list(itertools.islice(loader, 9))
        return *first, time.perf_counter() - start


def steady_use(source: Any, steps: int, options: dict[str, int]) -> str:
    """The rate once the shards are open, and the files, threads and maps that the loader adds."""
    process = psutil.Process()

    def held() -> list[int]:
        maps = [
            m for m in process.memory_maps(grouped=False) if m.path.endswith((".arrow", ".npy"))
        ]
        return [process.num_fds(), process.num_threads(), len(maps)]

    before = held()
    with Loader(source, **options) as loader:
        for _ in itertools.islice(loader, steps):
            pass
        start = time.perf_counter()
        packs = sum(len(step.batches) for step in itertools.islice(loader, steps))
        rate = packs / (time.perf_counter() - start)
        files, threads, maps = (now - then for now, then in zip(held(), before, strict=True))
    return f"{rate:,.0f} packs a second, with {files} files, {threads} threads and {maps} maps"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("dataset", type=Path, help="a folder that thdpack build wrote")
    parser.add_argument("--datasets", type=int, default=200)
    parser.add_argument("--packs", type=int, default=10**7, help="in all datasets together")
    parser.add_argument("--global-batch", type=int, default=32)
    parser.add_argument("--dp-size", type=int, default=1, help="of which the first rank is timed")
    parser.add_argument("--steps", type=int, default=300, help="to read for a rate")
    parser.add_argument("--repeats", type=int, default=5, help="of each start; the median counts")
    arguments = parser.parse_args()
    options = {"global_batch": arguments.global_batch, "dp_size": arguments.dp_size}
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as work:
        one, *parts = (Path(work, str(number)) for number in range(arguments.datasets + 1))
        for number, folder in enumerate([one, *parts]):
            folder.mkdir()
            packs = arguments.packs // len(parts) if number else arguments.packs
            enlarge(arguments.dataset, folder, packs, {"part": number})
        sources = {
            "one dataset": one,
            "equal weights": {"stages": [{"datasets": dict.fromkeys(parts, 1)}]},
            "weights of 1/n": {
                "stages": [{"datasets": {p: 1 / n for n, p in enumerate(parts, 1)}}]
            },
        }
        for step in (0, arguments.packs // arguments.global_batch * 9 // 10):
            runs = [
                [seconds_to_step(source, step, options) for source in sources.values()]
                for _ in range(arguments.repeats)
            ]
            medians = [
                [statistics.median(times) for times in zip(*own, strict=True)]
                for own in zip(*runs, strict=True)
            ]
            print(f"First batch of step {step:,}")
            for name, (clock, cpu, ten) in zip(sources, medians, strict=True):
                print(
                    f"  {name:15} {clock:.3f} s, {clock / medians[0][0]:.2f} times; "
                    f"CPU {cpu:.3f} s, {cpu / medians[0][1]:.2f} times; ten steps {ten:.2f} s"
                )
        print("Reading on")
        for name, source in sources.items():
            print(f"  {name:15} {steady_use(source, arguments.steps, options)}")


if __name__ == "__main__":
    main()
