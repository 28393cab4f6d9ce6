"""The folder that `--out` names: the final model at its top, and `checkpoints/step-N`.

A checkpoint is written under a temporary name and renamed when it is complete. It is also renamed
before it is deleted. So each `step-N` is complete, whenever the run dies. Its progress.json holds
the run's state, the checksums of the other files, and its own. This module does not import torch.
"""

import itertools
import json
import os
import re
import shutil
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import xxhash

from thdpack.packing.errors import ThdpackError
from thdpack.packing.format.checksums import WrittenFile
from thdpack.packing.storage import Location
from thdpack.train.model.companions import Companions

_STATE = "progress.json"
_CONFIG = "config.json"
_PARTIAL = ".partial"
_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


@dataclass(frozen=True, kw_only=True)
class RunState:
    """What a checkpoint holds besides tensors. None of it depends on the number of ranks."""

    step: int
    global_batch: int
    loader: dict[str, Any]
    architecture: str  # a hash of the parameters' names and shapes
    overrides: dict[str, Any] = field(default_factory=dict)  # --model-config, of all resumes
    # Earlier releases did not save these two.
    config: str | None = None  # the model's whole configuration with those, as JSON
    steps: int | None = None  # of the whole run, as it was then asked for


class RunFolder:
    """The paths under `--out`, and the renames that make a checkpoint or a model visible."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.staged_checkpoint = path / "checkpoints" / f"next{_PARTIAL}"
        self.staged_model = path / f"model{_PARTIAL}"

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step:08d}"

    def steps(self) -> list[int]:
        """The steps of the complete checkpoints, oldest first."""
        names = (path.name for path in self.path.glob("checkpoints/step-*"))
        return sorted(int(name[5:]) for name in names if re.fullmatch(r"step-\d{8,}", name))

    def check(self, *, resume: bool) -> None:
        """Refuse a folder that cannot be written, or that holds another run or a model."""
        existing = next(p for p in (self.path, *self.path.absolute().parents) if p.exists())
        if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
            raise ThdpackError(
                f"--out {self.path}: {existing} is not a folder that can be written."
            )
        steps = self.steps()
        if steps and not resume:
            raise ThdpackError(
                f"--out {self.path} holds a run, at step {steps[-1]}. "
                "Pass --resume to continue it, or choose another folder."
            )
        files = [self.path / _CONFIG, *self._weights(), *Companions(self.path).files]
        if not steps and (taken := [f.relative_to(self.path) for f in files if f.exists()]):
            raise ThdpackError(
                f"--out {self.path} holds a model's {taken[0]}, which this run could overwrite, "
                "and no checkpoint. Choose another folder."
            )

    def read(self, step: int) -> tuple[RunState, list[WrittenFile]]:
        """A checkpoint's state, and its other files as they were written.

        Raises ValueError if progress.json is damaged. A checkpoint from before checksums were
        kept lists no files.
        """
        folder = self.checkpoint(step)
        try:
            content = json.loads((folder / _STATE).read_bytes())
            has_checksums = "files" in content or "checksum" in content
            if has_checksums and content.pop("checksum") != _checksum(content):
                raise ValueError("its checksum does not match")
            files = content.pop("files", {})
            state = RunState(**content)
            if state.step != step:
                raise ValueError(f"it is of step {state.step}")
        except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            raise ValueError(f"{_STATE} is missing or damaged: {error}") from None
        return state, [WrittenFile(Location(folder / name), **file) for name, file in files.items()]

    def set_aside(self, step: int) -> Path:
        """Rename a damaged checkpoint, so that it is never kept in place of a good one."""
        checkpoint = self.checkpoint(step)
        names = (checkpoint.with_suffix(f".damaged-{number}") for number in itertools.count(1))
        return checkpoint.rename(next(name for name in names if not name.exists()))

    def clear_partial(self) -> None:
        """Delete whatever was only partly written or partly deleted."""
        for path in (self.staged_model, *self.path.glob(f"checkpoints/*{_PARTIAL}")):
            if path.exists():
                shutil.rmtree(path)

    def commit_checkpoint(self, state: RunState, files: list[WrittenFile], keep: int) -> None:
        """Give the staged checkpoint its final name, then delete all but the newest `keep`."""
        listed = {f.location.name: {"size": f.size, "checksum": f.checksum} for f in files}
        content = asdict(state) | {"files": listed}
        content["checksum"] = _checksum(content)
        Location(self.staged_checkpoint / _STATE).write(json.dumps(content).encode())
        self.staged_checkpoint.rename(self.checkpoint(state.step))
        _sync(self.staged_checkpoint.parent)
        for old in map(self.checkpoint, self.steps()[:-keep]):
            old.rename(old.with_suffix(_PARTIAL))
        self.clear_partial()

    def commit_model(self) -> None:
        """Move the staged model to the top. config.json goes last, so no partial model opens."""
        staged = filter(Path.is_file, self.staged_model.rglob("*"))
        files = sorted(staged, key=lambda file: file.name == _CONFIG)
        for file in files:
            _sync(file)
        for old in (self.path / _CONFIG, *self._weights()):
            old.unlink(missing_ok=True)
        for file in files:
            target = self.path / file.relative_to(self.staged_model)
            target.parent.mkdir(exist_ok=True)
            file.replace(target)
        shutil.rmtree(self.staged_model)
        _sync(self.path)

    def _weights(self) -> list[Path]:
        """The files of a model's weights, and no others with a similar name."""
        return sorted(file for file in self.path.glob("model*") if _WEIGHTS.fullmatch(file.name))


def _checksum(content: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True).encode())


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
