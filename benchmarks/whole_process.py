"""Times a command from start to exit, for the benchmarks that compare whole builds."""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True, kw_only=True)
class Run:
    """`peak_bytes` is the highest resident memory of any one process."""

    seconds: float
    peak_bytes: int
    tokens: int
    packs: int


def measure(command: list[str]) -> tuple[float, int, str]:
    """Seconds, peak bytes and standard output."""
    peaks = [0]
    done = threading.Event()

    def watch(pid: int) -> None:  # the kernel's figure misses workers that nobody waits for
        while not done.wait(0.25):
            with suppress(psutil.Error):
                peaks.extend(p.memory_info().rss for p in psutil.Process(pid).children(True))

    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=output, stderr=errors)
        threading.Thread(target=watch, args=(process.pid,), daemon=True).start()
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        done.set()
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            sys.exit(f"{' '.join(command)} failed:\n{errors.read()[-3000:]}")
        unit = 1 if sys.platform == "darwin" else 1024
        return seconds, max(*peaks, usage.ru_maxrss * unit), output.read()


def run_thdpack(files: list[str], tokenizer: str, pack_size: int, workers: int) -> Run:
    thdpack = [sys.executable, "-m", "thdpack"]
    with tempfile.TemporaryDirectory() as folder:
        out = str(Path(folder) / "packed")
        options = f"--pack-size {pack_size} --backend magi --workers {workers}".split()
        seconds, peak, _ = measure(
            [*thdpack, "build", *files, "--tokenizer", tokenizer, *options, "--out", out]
        )
        report = json.loads(measure([*thdpack, "inspect", out, "--json"])[2])
    return Run(
        seconds=seconds, peak_bytes=peak, tokens=report["tokens"]["real"], packs=report["packs"]
    )


def run_peer(script: str, *more: str) -> tuple[Run, float]:
    """Run the script again with `--peer CACHE`. Also gives its seconds after its imports."""
    with tempfile.TemporaryDirectory() as cache:
        seconds, peak, output = measure(
            [sys.executable, script, *sys.argv[1:], *more, "--peer", cache]
        )
    result = json.loads(output.splitlines()[-1])
    run = Run(seconds=seconds, peak_bytes=peak, tokens=result["tokens"], packs=result["packs"])
    return run, result["seconds"]


def report_as_peer(packed, started: float) -> None:
    """What `run_peer` reads. `packed` is a datasets.Dataset."""
    seconds = time.perf_counter() - started
    tokens = sum(map(sum, packed.with_format("arrow")["seq_lengths"][:].to_pylist()))
    print(json.dumps({"seconds": seconds, "tokens": tokens, "packs": len(packed)}))


def print_comparison(peer_name: str, peer: Run, peer_working: float, ours: list[Run]) -> None:
    """Compares the peer with the median of our runs."""
    median = sorted(ours, key=lambda run: run.seconds)[len(ours) // 2]
    peak = max(run.peak_bytes for run in ours)
    print(f"{'':24}{'seconds':>9}{'tokens':>14}{'M tokens/s':>12}{'packs':>9}{'peak MB':>9}")
    for name, run, memory in ((peer_name, peer, peer.peak_bytes), ("thdpack build", median, peak)):
        print(
            f"{name:24}{run.seconds:9.2f}{run.tokens:14,}{run.tokens / run.seconds / 1e6:12.2f}"
            f"{run.packs:9,}{memory / 1e6:9.0f}"
        )
    print(
        f"thdpack is {peer.seconds / median.seconds:.1f} times as fast "
        f"({peer_working / median.seconds:.1f} if the peer's imports are not counted)"
    )
