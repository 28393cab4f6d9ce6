"""How a build grows: the corpus once, and ten times over, each as one file.

    python benchmarks/scale.py corpus/*.jsonl --folder /somewhere/with/room

The files are JSON lines with a `text` field. The folder needs about 35 times their size. Total
length over pack size bounds any plan from below, and so bounds what the partitions cost.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from whole_process import measure

import thdpack


def build(files: list[str], times: int, folder: Path, arguments: argparse.Namespace) -> float:
    source, out = folder / "corpus.jsonl", folder / f"packed-{times}"
    with open(source, "wb") as joined:
        for name in files * times:
            with open(name, "rb") as part:
                shutil.copyfileobj(part, joined)
    flags = f"--pack-size {arguments.pack_size} --backend magi --workers {arguments.workers}"
    command = [sys.executable, "-m", "thdpack", "build", str(source), *flags.split()]
    seconds, peak, _ = measure([*command, "--tokenizer", arguments.tokenizer, "--out", str(out)])
    dataset = thdpack.open(out)
    fewest = -(-dataset.manifest.totals.real // arguments.pack_size)
    print(
        f"{source.stat().st_size / 1e6:9,.0f}{dataset.manifest.totals.real:16,}{seconds:9.1f}"
        f"{peak / 1e6:9.0f}{dataset.manifest.planning.partitions:12}{len(dataset):10,}"
        f"{fewest:15,}"
    )
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("files", nargs="+")
    parser.add_argument("--folder", help="default: the temporary folder")
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--pack-size", type=int, default=8192)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--times", type=int, default=10)
    arguments = parser.parse_args()
    print("       MB          tokens  seconds  peak MB  partitions     packs   total / size")
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        once, many = (
            build(arguments.files, n, Path(folder), arguments) for n in (1, arguments.times)
        )
    print(f"{arguments.times} times the input takes {many / once:.1f} times as long")


if __name__ == "__main__":
    main()
