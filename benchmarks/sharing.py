"""What `--share-prefixes` saves in packs, and what it costs in build time, each as a whole process.

    python benchmarks/sharing.py --trajectories tau_bench_airline.jsonl.gz \\
        --solutions gsm8k_model_solutions.jsonl.gz

`--trajectories` holds conversations, which are built with TRL's qwen2_5 template, and again with
its qwen3 template and `--targets each`. `--solutions` holds GSM8K's example model solutions: a
`question`, and an object with a `solution` for each model. Random token ids stand for data with
nothing in common. They need no tokenizing, so the search for prefixes is as large a part of their
build as it can be.
"""

import argparse
import json
import statistics
import sys
import tempfile
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from whole_process import download_tokenizer, measure

import thdpack


def trl_template(name: str) -> Path:
    if not (trl := find_spec("trl")):
        sys.exit("The chat templates are TRL's. Run: pip install trl")
    return Path(trl.origin).parent / "chat_templates" / f"{name}.jinja"


def write_solutions(source: str, target: Path) -> Path:
    """A text for each solution: its question, and then the solution."""
    with fsspec.open(source, "rt", compression="infer") as lines, target.open("w") as file:
        for row in map(json.loads, lines):
            for model in (value for value in row.values() if isinstance(value, dict)):
                print(json.dumps({"text": f"{row['question']}\n{model['solution']}"}), file=file)
    return target


def write_unrelated(documents: int, target: Path) -> Path:
    """Random ids, in documents of long-tailed lengths with a median of 200."""
    rng, schema = np.random.default_rng(0), pa.schema({"input_ids": pa.list_(pa.int32())})
    with pq.ParquetWriter(target, schema) as writer:
        for first in range(0, documents, 10_000):
            lengths = 2 + rng.lognormal(np.log(200), 1, min(10_000, documents - first)).astype(int)
            ids = rng.integers(0, 50_000, lengths.sum(), dtype=np.int32)
            rows = pa.ListArray.from_arrays(np.append(0, np.cumsum(lengths)), ids)
            writer.write_table(pa.table([rows], schema=schema))
    return target


def cases(arguments: argparse.Namespace, folder: Path) -> Iterator[tuple[str, int, list]]:
    """Each one's name, pack size, and source with its flags."""
    tokenizer = ["--tokenizer", arguments.tokenizer]
    if arguments.trajectories or arguments.solutions:
        download_tokenizer(arguments.tokenizer)
    if arguments.trajectories:
        chat = [arguments.trajectories, *tokenizer, "--chat-template"]
        yield "Trajectories", 32_768, [*chat, trl_template("qwen2_5")]
        yield "The same, --targets each", 32_768, [*chat, trl_template("qwen3"), "--targets=each"]
    if arguments.solutions:
        texts = write_solutions(arguments.solutions, folder / "solutions.jsonl")
        yield "Solutions", 8192, [texts, *tokenizer]
    if arguments.unrelated:
        yield (
            "Nothing in common",
            8192,
            [write_unrelated(arguments.unrelated, folder / "a.parquet")],
        )


def build(flags: list) -> tuple[float, int, int]:
    """Seconds, packs and real tokens."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "thdpack", "build", *flags, "--backend", "magi"]
        seconds, _, _ = measure([*map(str, command), "--out", f"{folder}/packed"])
        totals = thdpack.open(f"{folder}/packed").manifest.totals
    return seconds, totals.packs, totals.real


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--trajectories", metavar="FILE")
    parser.add_argument("--solutions", metavar="FILE")
    parser.add_argument("--unrelated", type=int, default=500_000, metavar="N", help="documents")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--runs", type=int, default=3, help="of each build; the median counts")
    arguments = parser.parse_args()

    print(f"{'':35}{'packs':^16}{'times fewer':^19}{'seconds':^16}{'times':>8}")
    print(
        f"{'':25}{'pack size':>10}{'whole':>8}{'shared':>8}{'packs':>8}{'positions':>11}"
        f"{'whole':>8}{'shared':>8}{'slower':>8}"
    )
    with tempfile.TemporaryDirectory() as folder:
        for name, pack_size, flags in cases(arguments, Path(folder)):
            flags += ["--pack-size", pack_size, "--workers", arguments.workers]
            turns = [
                (build(flags), build([*flags, "--share-prefixes"])) for _ in range(arguments.runs)
            ]
            whole, shared = (statistics.median_low(runs) for runs in zip(*turns, strict=True))
            print(
                f"{name:25}{pack_size:10,}{whole[1]:8,}{shared[1]:8,}{whole[1] / shared[1]:8.2f}"
                f"{whole[2] / shared[2]:11.2f}{whole[0]:8.1f}{shared[0]:8.1f}"
                f"{shared[0] / whole[0]:8.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
