"""Progress on stderr: a bar on a terminal, and plain lines anywhere else."""

import contextlib
import datetime
import sys
import time
from collections.abc import Callable, Iterator

from thdpack.packing.printable import printable

Advance = Callable[[int], None]
_SECONDS_BETWEEN_LINES = 10


class Progress:
    def __init__(self, *, quiet: bool) -> None:
        self._quiet = quiet

    def say(self, text: str) -> None:
        if not self._quiet:
            print(printable(text), file=sys.stderr, flush=True)

    def warn(self, text: str) -> None:
        print(f"Warning: {printable(text)}", file=sys.stderr, flush=True)

    @contextlib.contextmanager
    def stage(self, title: str, total: int, unit: str) -> Iterator[Advance]:
        """Yields the function that reports more of `total` as done."""
        began, done = time.monotonic(), 0
        on_terminal = not self._quiet and sys.stderr.isatty()
        with _bar(title, total) if on_terminal else self._lines(title, total) as show:

            def advance(amount: int) -> None:
                nonlocal done
                done += amount
                rate = done / max(time.monotonic() - began, 1e-6)
                left = datetime.timedelta(seconds=round((total - done) / rate) if rate else 0)
                show(done, f"{_short(rate)}{unit}/s, {left} left")

            yield advance

    @contextlib.contextmanager
    def _lines(self, title: str, total: int) -> Iterator[Callable[[int, str], None]]:
        last = time.monotonic()

        def show(done: int, detail: str) -> None:
            nonlocal last
            if done >= total or time.monotonic() - last >= _SECONDS_BETWEEN_LINES:
                self.say(f"{title}: {done / max(total, 1):.0%}, {detail}")
                last = time.monotonic()

        yield show


@contextlib.contextmanager
def _bar(title: str, total: int) -> Iterator[Callable[[int, str], None]]:
    from rich import console, progress

    columns = (f"{title:<12}", progress.BarColumn(), progress.TaskProgressColumn())
    with progress.Progress(
        *columns, "{task.description}", console=console.Console(stderr=True)
    ) as bar:
        task = bar.add_task("", total=total)
        yield lambda done, detail: bar.update(task, completed=done, description=detail)


def _short(number: float) -> str:
    for size, prefix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if number >= size:
            return f"{number / size:.1f} {prefix}"
    return f"{number:.1f} "
