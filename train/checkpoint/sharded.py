"""Sharded checkpoints of the weights and the optimizer, which load on any number of ranks.

Each rank hashes the files that it writes, and reads them back before older checkpoints are
deleted. On a resume the ranks share out the files, and check them all before any is loaded.
"""

import contextlib
import os
from collections.abc import Callable, Generator
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystem, FileSystemReader, FileSystemWriter

from thdpack.packing.errors import ThdpackError
from thdpack.packing.format.checksums import ChecksumWriter, WrittenFile
from thdpack.packing.storage import Location
from thdpack.train.checkpoint.run_folder import RunFolder, RunState
from thdpack.train.distributed.mesh import barrier
from thdpack.train.optimizer import AdamW

T = TypeVar("T")


def save_checkpoint(
    folder: RunFolder,
    model: torch.nn.Module,
    optimizer: AdamW,
    state: RunState,
    device: torch.device,
    keep: int,
) -> None:
    """Write a checkpoint, and delete all but the newest `keep`. Every rank must call this."""
    if dist.get_rank() == 0:
        folder.clear_partial()
    barrier(device)
    writer = FileSystemWriter(folder.staged_checkpoint)
    writer.fs = file_system = _ChecksummingFileSystem()
    try:
        dcp.save(_tensors(model, optimizer), storage_writer=writer)  # type: ignore[attr-defined]
    except CheckpointException as error:
        fault: str | None = _cause(error)
    else:
        fault = _find_damage(list(file_system.written.values()))
    if fault:
        raise ThdpackError(
            f"The checkpoint of step {state.step} could not be written in {folder.path} "
            f"({fault}). Earlier ones are intact: fix that, then pass --resume."
        )
    files = _from_all_ranks(list(file_system.written.values()))
    if dist.get_rank() == 0:
        folder.commit_checkpoint(state, files, keep)
    barrier(device)


def find_checkpoint(folder: RunFolder, warn: Callable[[str], None]) -> RunState | None:
    """The state of the newest intact checkpoint, if the run has any. Every rank must call this.

    Newer, damaged ones are set aside with a warning. If all are damaged, nothing is changed.
    """
    rank, faults = dist.get_rank(), {}
    for step in reversed(_from_all_ranks([] if rank else folder.steps())):
        try:
            state, files = folder.read(step)
        except ValueError as error:
            fault = _find_damage([], str(error))
        else:
            fault = _find_damage(files[rank :: dist.get_world_size()])
        if fault:
            faults[step] = f"The checkpoint {folder.checkpoint(step)} cannot be read ({fault})."
            continue
        for damaged in faults if rank == 0 else ():
            moved = folder.set_aside(damaged)
            warn(f"{faults[damaged]} It is now {moved.name}. Resuming after step {step} instead.")
        return state
    if faults:
        raise ThdpackError(
            f"{' '.join(faults.values())} No intact checkpoint is left. Restore one from a copy, "
            "or start again with another --out."
        )
    return None


def load_checkpoint(path: Path, model: torch.nn.Module, optimizer: AdamW) -> None:
    """Load the weights and the optimizer's moments in place. Its settings stay this run's."""
    try:
        FileSystemReader(path).read_metadata()  # `dcp.load` would log a traceback for this
    except Exception as error:  # a damaged pickle raises any kind
        raise _unreadable(path, error) from None
    try:
        dcp.load(_tensors(model, optimizer), checkpoint_id=path)  # type: ignore[attr-defined]
    except CheckpointException as error:
        raise _unreadable(path, _cause(error)) from None


class _ChecksummingStream(ChecksumWriter):
    """A `ChecksumWriter` that has the other methods of its file too."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)


class _ChecksummingFileSystem(FileSystem):
    """torch's access to a checkpoint's files, with a record of those that this rank writes."""

    def __init__(self) -> None:
        self.written: dict[Path, WrittenFile] = {}

    @contextlib.contextmanager
    def create_stream(self, path: str | os.PathLike[str], mode: str) -> Generator[Any, None, None]:
        with super().create_stream(path, mode) as file:
            yield (stream := _ChecksummingStream(file))  # type: ignore[arg-type]
        self.written[Path(path)] = WrittenFile(Location(path), stream.size, stream.checksum)

    def rename(self, path: str | os.PathLike[str], new_path: str | os.PathLike[str]) -> None:
        super().rename(path, new_path)
        file = self.written.pop(Path(path))
        self.written[Path(new_path)] = replace(file, location=Location(new_path))


def _find_damage(own_files: list[WrittenFile], own_fault: str | None = None) -> str | None:
    """Check this rank's share of the files, and return the first fault that any rank has found."""
    faults = [own_fault] if own_fault else []
    for file in own_files:
        try:
            if not file.is_intact():
                fault = "does not match its checksum" if file.location.exists() else "is missing"
                faults.append(f"{file.location.name} {fault}")
        except OSError as error:
            faults.append(f"{file.location.name}: {error}")
    return next(iter(_from_all_ranks(faults)), None)


def _from_all_ranks(own: list[T]) -> list[T]:
    """Every rank's items, in the order of the ranks."""
    lists: list[list[T]] = [[] for _ in range(dist.get_world_size())]
    dist.all_gather_object(lists, own)
    return [item for items in lists for item in items]


def _unreadable(checkpoint: Path, cause: object) -> ThdpackError:
    return ThdpackError(
        f"The checkpoint {checkpoint} cannot be read ({cause}). "
        "Move it away to resume from the one before it."
    )


def _tensors(model: torch.nn.Module, optimizer: AdamW) -> dict[str, Any]:
    """The model's and the optimizer's own tensors, by the names that a checkpoint gives them."""
    moments = {n: optimizer.moments(p) for n, p in model.named_parameters() if p.requires_grad}
    return {"model": model.state_dict(), "optimizer": moments}


def _cause(error: CheckpointException) -> str:
    """The first rank that failed, and why."""
    rank, (cause, _) = next(iter(error.failures.items()))
    if isinstance(cause, KeyboardInterrupt):
        raise cause
    while isinstance(cause.__context__, OSError):  # a full disk hides behind torch's own error
        cause = cause.__context__
    return f"rank {rank}: {cause}"
