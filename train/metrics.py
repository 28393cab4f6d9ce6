"""Where each step's results go: a line on stderr, a file of JSON lines, and TensorBoard."""

import contextlib
import json
import sys
from pathlib import Path
from typing import Any

from thdpack.packing.errors import ThdpackError, require
from thdpack.packing.printable import printable
from thdpack.packing.storage import Location, redact
from thdpack.train.options import TrainOptions

Record = dict[str, Any]


class Reporter:
    """Speaks for the run on the first rank, and does nothing on the others."""

    def __init__(self, options: TrainOptions, rank: int) -> None:
        self._options = options
        self._speaks = rank == 0
        self._open = contextlib.ExitStack()
        self._lines: Any = None
        self._board: Any = None

    def note(self, text: str) -> None:
        if self._speaks and not self._options.quiet:
            _print(text)

    def warn(self, text: str) -> None:
        if self._speaks:
            _print(f"Warning: {text}")

    def open(self, done: int) -> None:
        """Keep what was written up to step `done`. Later steps are about to be taken again."""
        options = self._options
        if self._speaks and options.tensorboard is not None:
            board = require("torch.utils.tensorboard", "pip install tensorboard")
            writer = board.SummaryWriter(str(options.tensorboard), purge_step=done + 1)
            self._board = self._open.enter_context(writer)
        if self._speaks and options.metrics is not None:
            try:
                _keep_steps(options.metrics, done)
                mode = "a" if done else "w"
                self._lines = self._open.enter_context(options.metrics.open(mode, buffering=1))
            except OSError as error:
                raise ThdpackError(f"--metrics cannot be written: {error}") from error

    def record(self, record: Record, steps: int) -> None:
        self.note(_summary(record, steps))
        if self._lines is not None:
            self._lines.write(json.dumps(record) + "\n")
        if self._board is not None:
            for name, value in record.items():
                if name != "step" and not isinstance(value, list):
                    self._board.add_scalar(name, value, record["step"])

    def close(self) -> None:
        self._open.close()


def _print(text: str) -> None:
    print(printable(redact(text), keep="\n"), file=sys.stderr, flush=True)


def _summary(record: Record, steps: int) -> str:
    left = round((steps - record["step"]) * record["step_seconds"])
    text = (
        f"step {record['step']:>{len(str(steps))}}/{steps}  loss {record['loss']:.4f}  "
        f"grad norm {record['grad_norm']:.3f}  lr {record['lr']:.2e}  "
        f"{record['real_tokens_per_second']:,.0f} real tokens/s  "
        f"{left // 3600}:{left // 60 % 60:02d}:{left % 60:02d} left"
    )
    return f"{text}  eval loss {record['eval_loss']:.4f}" if "eval_loss" in record else text


def _keep_steps(path: Path, done: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if not done or not path.is_file():
        return
    kept = []
    for line in path.read_bytes().splitlines():
        with contextlib.suppress(ValueError, KeyError, TypeError):  # a crash may cut a line
            if json.loads(line)["step"] <= done:
                kept.append(line + b"\n")
    Location(path.resolve()).write(b"".join(kept))
