import multiprocessing
import os
import pickle
import signal
import time
import uuid
from pathlib import Path

import pytest

from thdpack.packing import cache
from thdpack.packing.cache import CachedDataset
from thdpack.packing.errors import ThdpackError
from thdpack.packing.storage import Location

FORK = multiprocessing.get_context("fork")  # so that children see the store in memory
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


@pytest.fixture(scope="module")
def local(make_dataset):
    return make_dataset([[n + 1] * 8 for n in range(20)], pack_size=8, shard_packs=2)


@pytest.fixture
def url(local, monkeypatch):
    monkeypatch.setattr(cache, "RETRY_SECONDS", (0, 0, 0))
    store = Location(f"memory://{uuid.uuid4().hex}")
    store.fs.put(f"{local}/", store.path, recursive=True)
    yield store.url
    store.remove()


@pytest.fixture
def on_read(monkeypatch):
    """Pass each remote shard's bytes through a function."""

    def install(change):
        def read(self, *args):
            data = original(self, *args)
            return change(data) if self.name.endswith(".arrow") else data

        monkeypatch.setattr(Location, "read", read)

    original = Location.read
    return install


def copies(folder):
    return sorted(Path(folder).glob("*.thdpack"))


def first_ids(dataset):
    return [int(pack.input_ids[0]) for pack in dataset]


def test_the_folder_stays_bounded_and_keeps_what_is_not_a_copy(url, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    size = CachedDataset(url, tmp_path).manifest.shards[0].bytes
    dataset = CachedDataset(url, tmp_path, 3 * size + 1)
    shards = []
    for number in range(10):
        shards.append(dataset.open_shard(number))
        assert len(copies(tmp_path)) == min(number + 1, 3)
    assert [token for shard in shards for token in first_ids(shard)] == list(range(1, 21))
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_the_copy_used_longest_ago_goes_first(url, tmp_path, on_read):
    fetched = []
    on_read(lambda data: fetched.append(number) or data)
    size = CachedDataset(url, tmp_path).manifest.shards[0].bytes
    dataset = CachedDataset(url, tmp_path, 2 * size)
    for number in (0, 1, 0, 2, 0, 1):
        dataset.open_shard(number)
        time.sleep(0.02)  # longer than a tick of the file system's clock
    assert fetched == [0, 1, 2, 1]


def test_a_nodes_processes_download_each_shard_once(url, tmp_path, on_read):
    downloads, start = FORK.Value("i", 0), FORK.Barrier(4)

    def counted(data):
        with downloads.get_lock():
            downloads.value += 1
        time.sleep(0.02)  # so that the others arrive meanwhile
        return data

    def rank():
        start.wait()
        assert first_ids(CachedDataset(url, tmp_path)) == list(range(1, 21))

    on_read(counted)
    ranks = [FORK.Process(target=rank) for _ in range(4)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    assert [process.exitcode for process in ranks] == [0] * 4
    assert downloads.value == 10


def test_a_process_killed_while_writing_blocks_no_other(url, tmp_path):
    def rank():
        Path.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        CachedDataset(url, tmp_path).open_shard(0)

    (process := FORK.Process(target=rank)).start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert first_ids(CachedDataset(url, tmp_path).open_shard(0)) == [1, 2]
    assert len(copies(tmp_path)) == 1


def test_a_damaged_copy_is_fetched_again(url, tmp_path):
    CachedDataset(url, tmp_path).open_shard(3)
    (copy,) = copies(tmp_path)
    copy.write_bytes(copy.read_bytes().replace(bytes([7] * 8), bytes([9] * 8)))
    assert first_ids(CachedDataset(url, tmp_path).open_shard(3)) == [7, 8]


def test_passing_errors_and_bytes_damaged_on_the_way_are_retried(url, tmp_path, on_read, caplog):
    faults = [OSError("503"), None, TimeoutError("slow")]

    def flaky(data):
        if not faults:
            return data
        if fault := faults.pop():
            raise fault
        return data[::-1]

    on_read(flaky)
    assert first_ids(CachedDataset(url, tmp_path).open_shard(0)) == [1, 2]
    assert caplog.text.count("Trying again") == 2


@pytest.mark.parametrize(
    ("fault", "message", "tries"),
    [
        (OSError("503"), "Gave up reading 503", 4),
        (PermissionError("403"), "credentials", 1),
        (None, "is damaged", 2),
    ],
)
def test_a_lasting_fault_ends_in_a_message(url, tmp_path, on_read, fault, message, tries):
    calls = []

    def broken(data):
        calls.append(1)
        if fault:
            raise fault
        return data[::-1]

    on_read(broken)
    with pytest.raises(ThdpackError, match=message):
        CachedDataset(url, tmp_path).open_shard(0)
    assert (len(calls), copies(tmp_path)) == (tries, [])


def test_an_unusable_cache_is_refused(url, tmp_path):
    with pytest.raises(ThdpackError, match="cache_bytes is 10, too small"):
        CachedDataset(url, tmp_path, 10).open_shard(0)
    (tmp_path / "file").touch()
    with pytest.raises(ThdpackError, match="Give a cache_dir"):
        CachedDataset(url, tmp_path / "file").open_shard(0)


def test_the_default_folder_is_private_and_local_data_is_not_copied(
    url, local, tmp_path, monkeypatch
):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    CachedDataset(local).open_shard(0)
    assert list(tmp_path.iterdir()) == []
    assert len(pickle.loads(pickle.dumps(CachedDataset(url))).index) == 20
    (folder,) = tmp_path.iterdir()
    assert (folder.stat().st_mode & 0o777, len(copies(folder))) == (0o700, 1)
