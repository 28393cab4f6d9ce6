"""Peak memory of a build with --deduplicate, at one size and at ten times that size.

    python benchmarks/deduplicate.py --folder /somewhere/with/room

Memory goes by the number of documents, so these are short and synthetic. The second half of each
input repeats its first. The smaller input's distinct documents nearly fill a partition, and the
larger has ten times as many. With the defaults, the folder needs about 15 GB.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from whole_process import measure

import thdpack


def build(distinct: int, arguments: argparse.Namespace) -> int:
    """Build twice `distinct` rows, print a line of the table, and return the peak bytes."""
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        source, out = Path(folder) / "corpus.jsonl", Path(folder) / "packed"
        with open(source, "w") as file:
            for _ in range(2):
                file.writelines(f'{{"text": "document {n}"}}\n' for n in range(distinct))
        flags = (
            f"--tokenizer bytes --pack-size 8192 --backend magi --workers {arguments.workers} "
            f"--partition-documents {arguments.partition_documents} --deduplicate"
        )
        command = [sys.executable, "-m", "thdpack", "build", str(source), "--out", str(out)]
        seconds, peak, _ = measure([*command, *flags.split()])
        manifest = thdpack.open(out).manifest
    duplicates = manifest.sources[0].ledger.dropped["duplicate"].documents
    if duplicates != distinct:
        sys.exit(f"It dropped {duplicates:,} duplicates of {distinct:,}")
    partitions = manifest.planning.partitions
    print(f"{2 * distinct:12,}{duplicates:12,}{partitions:12}{seconds:9.1f}{peak / 1e6:9.0f}")
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--folder", help="default: the temporary folder")
    parser.add_argument("--partition-documents", type=int, default=1 << 21)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--times", type=int, default=10)
    arguments = parser.parse_args()
    distinct = arguments.partition_documents * 99 // 100
    print("        rows  duplicates  partitions  seconds  peak MB")
    once, many = (build(n * distinct, arguments) for n in (1, arguments.times))
    print(f"{arguments.times} times the input takes {many / once:.2f} times the memory")


if __name__ == "__main__":
    main()
