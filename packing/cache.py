"""The shard cache: local copies of a remote dataset's files, in a folder of bounded size.

All ranks on a node share the folder. A copy is named for its checksum and checked each time it is
opened, so a stale or damaged copy is simply downloaded again. When the folder is full, the least
recently used copies are removed; a process that has one memory-mapped can still read it.

Processes coordinate with `flock`, which the kernel releases when its holder dies. One lock lets a
single process download a file, and another guards the folder's size.
"""

import contextlib
import fcntl
import logging
import os
import re
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import xxhash
from numpy.typing import NDArray

from thdpack.packing.dataset import Dataset
from thdpack.packing.errors import ThdpackError, check_number
from thdpack.packing.format.checksums import StoredFile, read_checked
from thdpack.packing.format.shard import Shard
from thdpack.packing.storage import Location

DEFAULT_CACHE_BYTES = 8 << 30
RETRY_SECONDS = (0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 30.0)
GIVE_UP_SECONDS = 120.0  # a single attempt on a silent store takes minutes

_COPY = re.compile(r"[0-9a-f]{32}\.thdpack")  # nothing else in the folder is ever removed
_log = logging.getLogger(__name__)

Opened = TypeVar("Opened")


class CachedDataset(Dataset):
    """A dataset whose shards and index are read through the cache, unless it is local already."""

    def __init__(
        self,
        path: str | os.PathLike[str] | Location,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
    ) -> None:
        super().__init__(path)
        self._arguments = (self.location.absolute(), cache_dir, cache_bytes)
        self.cache = None if self.location.is_local else Cache(cache_dir, cache_bytes)

    def __reduce__(self) -> tuple[Any, Any]:
        return CachedDataset, self._arguments

    def open_shard(self, number: int, copy: Location | None = None) -> Shard:
        read = super().open_shard
        if copy or self.cache is None:
            return read(number, copy)
        self.cache.touch(self.manifest.index)  # it stays mapped, so removing it frees nothing
        return self.cache.open(
            self.location, self.manifest.shards[number], lambda at: read(number, at)
        )

    def open_index(self, copy: Location | None = None) -> NDArray[np.void]:
        if copy or self.cache is None:
            return super().open_index(copy)
        return self.cache.open(self.location, self.manifest.index, super().open_index)

    def fetch_index(self) -> None:
        """Open `index` now. Unlike that property in Python 3.11, this holds no global lock."""
        if "index" not in vars(self):
            self.index = self.open_index()


class Cache:
    """A folder that never holds more than `limit` bytes of copies."""

    def __init__(self, folder: str | os.PathLike[str] | None, limit: int) -> None:
        self.limit = check_number("cache_bytes", limit, 1)
        self.folder = Path(folder).expanduser().absolute() if folder else default_cache_folder()
        self._cancelled = threading.Event()

    def open(
        self, dataset: Location, stored: StoredFile, read: Callable[[Location], Opened]
    ) -> Opened:
        """Call `read` on a local copy of a dataset's file, downloading the file first if need be.

        `read` must check the checksum and raise if it is wrong: that is how a bad copy is found.
        """
        self.require(stored.bytes, f"{dataset / stored.file}")
        path = self._path(stored)
        self.touch(stored)
        with contextlib.suppress(ThdpackError, OSError):
            return read(Location(path))
        try:
            with self._locked(path.name[:2]):
                with contextlib.suppress(ThdpackError, OSError):
                    return read(Location(path))  # another process may have just fetched it
                data = self._download(dataset / stored.file, stored)
                with self._locked("folder"):
                    self._store(path, data)
                    return read(Location(path))
        except OSError as error:
            raise ThdpackError(
                f"Cannot write to the cache in {self.folder}: {error}. Give a cache_dir on a "
                f"local disk with {self.limit} bytes free, or lower cache_bytes."
            ) from None

    def require(self, size: int, what: str) -> None:
        """Refuse a cache that is too small to hold `size` bytes."""
        if size > self.limit:
            raise ThdpackError(
                f"cache_bytes is {self.limit}, too small for {what}. Raise it to {size} or more."
            )

    def touch(self, stored: StoredFile) -> None:
        """Mark this file's copy, if there is one, as just used."""
        with contextlib.suppress(OSError):
            os.utime(self._path(stored))

    def cancel(self) -> None:
        """Stop retrying, in every thread of this process."""
        self._cancelled.set()

    def _path(self, stored: StoredFile) -> Path:
        # Hashed again, so that no text from a manifest becomes a path.
        return self.folder / f"{xxhash.xxh3_128_hexdigest(ascii(stored.checksum).encode())}.thdpack"

    def _download(self, source: Location, stored: StoredFile) -> Any:
        """Download a file. Errors are retried for about a minute, and a wrong checksum once."""
        pauses, seen_wrong = list(RETRY_SECONDS), False
        deadline = time.monotonic() + GIVE_UP_SECONDS
        while True:
            try:
                return read_checked(source, stored)
            except ThdpackError:
                if seen_wrong:
                    raise
                seen_wrong = True
            except PermissionError as error:
                raise ThdpackError(f"Cannot read {error}. Check the store's credentials.") from None
            except OSError as error:
                if time.monotonic() > deadline:
                    pauses.clear()
                if pauses:
                    _log.warning("Cannot read %s. Trying again in %g s.", error, pauses[0])
                if not pauses or self._cancelled.wait(pauses.pop(0)):
                    raise ThdpackError(
                        f"Gave up reading {error}. Check the store and the network, then resume."
                    ) from None

    def _store(self, path: Path, data: Any) -> None:
        """Make room for a copy and write it. The caller holds the folder's lock."""
        partial = self.folder / "partial.thdpack"
        for leftover in (partial, path):
            leftover.unlink(missing_ok=True)
        copies = [(p.stat(), p) for p in self.folder.iterdir() if _COPY.fullmatch(p.name)]
        excess = sum(status.st_size for status, _ in copies) + len(data) - self.limit
        for status, oldest in sorted(copies, key=lambda copy: copy[0].st_mtime_ns):
            if excess <= 0:
                break
            oldest.unlink(missing_ok=True)
            excess -= status.st_size
        try:
            partial.write_bytes(data)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    @contextlib.contextmanager
    def _locked(self, name: str) -> Iterator[None]:
        locks = self.folder / ".thdpack-locks"
        locks.mkdir(parents=True, exist_ok=True)
        with open(locks / name, "ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # closing would not, if a forked child shares it


def default_cache_folder() -> Path:
    """The default cache folder. It must be this user's, since a checksum does not stop forgery."""
    folder = Path(tempfile.gettempdir()) / f"thdpack-cache-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise ThdpackError(f"The cache folder {folder} is another user's. Give a cache_dir.")
    return folder
