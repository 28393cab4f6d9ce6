"""The loader's rate from local shards, and its time to start anywhere in ten million packs.

    python benchmarks/loader.py DATASET...

The large dataset is synthetic: its manifest names the first shard of the given one again and again,
with an index to match. The loader maps and checks each entry as a shard of its own.
"""

import argparse
import dataclasses
import statistics
import tempfile
import time
from pathlib import Path

import torch

from thdpack.packing.dataset import Dataset, index_header
from thdpack.packing.format.checksums import checksummed
from thdpack.packing.format.manifest import MANIFEST
from thdpack.packing.storage import Location
from thdpack.train.data.loader import Loader

GLOBAL_BATCH = 32


def enlarge(path: Path, folder: Path, packs: int, settings: dict[str, int] | None = None) -> None:
    """Write a dataset of so many packs. Other `settings` give it another fingerprint."""
    dataset = Dataset(path)
    shard = dataset.manifest.shards[0]
    copies = -(-packs // shard.packs)
    (folder / "shards").mkdir()
    (folder / shard.file).symlink_to(path.absolute() / shard.file)
    with checksummed(Location(folder / "index")) as file:
        file.write(index_header(copies * shard.packs))
        for _ in range(copies):
            file.write(dataset.index[: shard.packs].tobytes())
    index = file.stored_as("index", ".npy")
    (folder / "index").rename(folder / index.file)
    manifest = dataclasses.replace(dataset.manifest, shards=[shard] * copies, index=index)
    manifest.settings.update(settings or {})
    (folder / MANIFEST).write_bytes(manifest.to_json())


def seconds_to_step(folder: Path, step: int) -> float:
    """From nothing open to the step in hand, every checksum included."""
    start = time.perf_counter()
    with Loader(folder, global_batch=GLOBAL_BATCH) as loader:
        loader.load_state_dict(loader.state_dict() | {"step": step})
        next(loader)
        return time.perf_counter() - start


def tokens_a_second(folder: Path, tokens: int, window: int) -> tuple[float, float]:
    """By the clock and by CPU time, start-up and every checksum included."""
    start, cpu_start, seen = time.perf_counter(), time.process_time(), 0
    with Loader(folder, global_batch=GLOBAL_BATCH, balance_window=window) as loader:
        while seen < tokens:
            seen += next(loader).real_tokens
    return seen / (time.perf_counter() - start), seen / (time.process_time() - cpu_start)


def report(folder: Path, tokens: int, repeats: int) -> None:
    dataset = Dataset(folder)
    size = dataset.layout.pack_size
    print(f"{len(dataset):,} packs of {size:,} in {len(dataset.manifest.shards):,} shards")
    for window in (1, 32):
        clock, cpu = tokens_a_second(folder, tokens, window)
        print(
            f"  window {window:>2}: {clock / 1e6:6.1f} million real tokens a second "
            f"({cpu / 1e6:.1f} a CPU second)"
        )
    epoch = len(dataset) // GLOBAL_BATCH
    steps = (0, epoch // 2, epoch * 9 // 10, epoch * 201 // 2)
    runs = [[seconds_to_step(folder, step) for step in steps] for _ in range(repeats)]
    medians = [statistics.median(times) for times in zip(*runs, strict=True)]
    for step, seconds in zip(steps, medians, strict=True):
        print(
            f"  first batch after {step * GLOBAL_BATCH * size:>21,} rows: {seconds:.3f} s, "
            f"{seconds / medians[0]:.2f} times a fresh start"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("datasets", nargs="+", type=Path, help="folders that thdpack build wrote")
    parser.add_argument("--packs", type=int, default=10**7, help="in the synthetic index")
    parser.add_argument("--tokens", type=int, default=4 * 10**8, help="to read for a rate")
    parser.add_argument("--repeats", type=int, default=5, help="of each start; the median counts")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for path in arguments.datasets:
        with tempfile.TemporaryDirectory() as folder:
            enlarge(path, Path(folder), arguments.packs)
            report(Path(folder), arguments.tokens, arguments.repeats)


if __name__ == "__main__":
    main()
