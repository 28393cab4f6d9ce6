import json
import os
import re
import shutil
import threading
from collections import Counter
from itertools import islice

import pytest
from torchdata.stateful_dataloader import StatefulDataLoader

from thdpack.packing.dataset import Dataset
from thdpack.packing.errors import ThdpackError
from thdpack.packing.storage import Location
from thdpack.train.adapters.automodel import PackedDataset
from thdpack.train.adapters.pytorch import StepDataset
from thdpack.train.data import open_shards
from thdpack.train.data.loader import Loader


def marked(make_dataset, dataset, packs, pack_size=8):
    """Each pack's first two ids are its dataset and its own number."""
    documents = [[dataset, n] + [1] * (pack_size - 2 - n % 3) for n in range(packs)]
    return make_dataset(documents, pack_size=pack_size, shard_packs=4)


@pytest.fixture(scope="module")
def stages(make_dataset):
    web, code, long = (marked(make_dataset, *d) for d in ((0, 23), (1, 9), (2, 7, 16)))
    return [
        {"steps": 7, "datasets": {web: 1}},
        {"steps": 5, "datasets": {web: 0.7, code: 0.3}},
        {"steps": 6, "global_batch": 5, "datasets": {web: 1, long: 2}},
    ]


@pytest.fixture(scope="module")
def many(make_dataset):
    return [marked(make_dataset, dataset, 24) for dataset in range(20)]


def packs_of(step):
    return [tuple(batch.input_ids[:2].tolist()) for batch in step.batches if batch.real_mask.any()]


def take(source, steps=None, *, ranks=1, state=None, **options):
    """Each step's packs over all ranks, told from their tokens, and the state after them."""
    shares = []
    for rank in range(ranks):
        with Loader(source, global_batch=4, dp_rank=rank, dp_size=ranks, **options) as loader:
            if state:
                loader.load_state_dict(state)
            shares.append(list(islice(loader, steps)))
            after = json.loads(json.dumps(loader.state_dict()))
    taken = []
    for step in zip(*shares, strict=True):
        taken.append(sorted(pack for share in step for pack in packs_of(share)))
        assert len({len(share.batches) for share in step}) == 1
    return taken, after


def test_a_step_describes_itself(stages):
    with Loader({"stages": stages}, global_batch=4) as loader:
        steps = list(loader)
        with pytest.raises(ThdpackError, match=r"loader.blend.datasets"):
            loader.dataset.require("te")
    assert [step.stage for step in steps] == [0] * 7 + [1] * 5 + [2] * 6
    assert [len(step.packs) for step in steps] == [4] * 5 + [3] + [4] * 6 + [5] * 6
    for step in steps:
        assert packs_of(step) == step.packs == [(b.dataset, b.pack) for b in step.batches]
        assert step.rows == sum(len(batch.input_ids) for batch in step.batches)
        assert step.target_tokens == sum(int((b.labels != -100).sum()) for b in step.batches)


def test_an_open_dataset_stands_for_its_folder(stages):
    (web,) = stages[0]["datasets"]
    assert take(Dataset(web), 7) == take(web, 7)
    with pytest.raises(ThdpackError, match=r"given as list\. Give a dataset"):
        take([web, web])


@pytest.mark.parametrize("window", [1, 4])
def test_stages_added_at_resumes_equal_those_given_from_the_start(stages, window):
    whole, _ = take({"stages": stages}, balance_window=window)
    (web,) = stages[0]["datasets"]
    endless = {"stages": [stages[0], {"datasets": stages[1]["datasets"]}]}
    first, state = take(web, 7, ranks=2, balance_window=window)
    second, state = take(endless, 5, ranks=3, state=state, balance_window=window)
    third, _ = take({"stages": stages}, ranks=6, state=state, balance_window=window)
    assert first + second + third == whole


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stateful_dataloader_resumes_with_a_stage_added(stages, workers):
    def loader(stages):
        steps = StepDataset({"stages": stages}, global_batch=4)
        return StatefulDataLoader(steps, batch_size=None, num_workers=workers)

    first = loader([stages[0], stages[1] | {"steps": 99}])
    taken = list(islice(first, 12))
    state, second = first.state_dict(), loader(stages)
    second.load_state_dict(state)
    assert [sorted(packs_of(step)) for step in (*taken, *second)] == take({"stages": stages})[0]
    if not workers:
        shorter = loader([stages[0], stages[1] | {"steps": 4}, stages[2]])
        shorter.load_state_dict(state)
        with pytest.raises(ThdpackError, match="Give stage 2 `steps: 5` or more"):
            list(shorter)


def test_a_trainer_with_its_own_sampler_gets_the_steps_packs_in_order(stages, caplog):
    with Loader({"stages": stages}, global_batch=4) as loader:
        expected = [pack for step in loader for pack in packs_of(step)]
    packs = PackedDataset({"stages": stages}, global_batch=4)
    assert [tuple(item["input_ids"][:2]) for item in packs] == expected
    assert not caplog.text and packs[0] and "out of order" in caplog.text
    with pytest.raises(ThdpackError, match="Pass global_batch"):
        PackedDataset({"stages": stages})
    endless = PackedDataset({"stages": [{"datasets": stages[1]["datasets"]}]})
    assert Counter(item["input_ids"][0] for item in endless) == {0: 22, 1: 10}


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="reads /proc")
def test_each_shard_is_opened_once_and_few_stay_open(many, monkeypatch):
    def held():
        with open("/proc/self/maps") as maps:
            mapped = sum(any(f"{path}/shards" in line for path in many) for line in maps)
        return mapped, len(os.listdir("/proc/self/fd")), threading.active_count()

    opened, open_shard = [], Dataset.open_shard
    monkeypatch.setattr(
        Dataset,
        "open_shard",
        lambda d, n, at: opened.append((d.location, n)) or open_shard(d, n, at),
    )
    before = held()
    with Loader(
        {"stages": [{"datasets": dict.fromkeys(many, 1)}]}, global_batch=8, epochs=1
    ) as loader:
        most = map(max, zip(*(held() for step in loader if step.number % 6 == 0), strict=True))
    maps, files, threads = (now - then for now, then in zip(most, before, strict=True))
    assert maps <= 2 * len(many) + 8 and files <= 5 and threads <= 5
    assert len(opened) == len(set(opened)) == 6 * len(many)
    assert held()[0] == 0


def test_remote_datasets_share_the_least_cache_allowed(many, tmp_path, monkeypatch):
    store = Location(f"memory://{tmp_path.name}")
    for number, path in enumerate(many[:6]):
        store.fs.put(f"{path}/", f"{store.path}/{number}", recursive=True)
    remote = {"stages": [{"datasets": {f"{store}/{n}": n + 1 for n in range(6)}}]}
    local = {"stages": [{"datasets": {many[n]: n + 1 for n in range(6)}}]}
    with pytest.raises(ThdpackError, match="cache_bytes is 1000") as refusal:
        take(remote, cache_dir=tmp_path, cache_bytes=1000)
    least = int(re.search(r"Raise it to (\d+)", str(refusal.value))[1])
    assert (
        least < sum(file.stat().st_size for path in many[:6] for file in path.glob("shards/*")) / 2
    )
    expected, fetched, read = take(local, 16)[0], [], Location.read
    monkeypatch.setattr(Location, "read", lambda self: fetched.append(self.url) or read(self))
    assert take(remote, 16, cache_dir=tmp_path, cache_bytes=least)[0] == expected
    assert sum(file.stat().st_size for file in tmp_path.glob("*.thdpack")) <= least
    assert len(fetched) == len(set(fetched))
    store.remove()


def test_a_first_step_that_does_not_wait_for_its_shards_delivers_no_damage(
    many, tmp_path, monkeypatch
):
    copy = shutil.copytree(many[7], tmp_path / "copy")
    blend = {"stages": [{"datasets": {copy: 1, many[8]: 3}}]}
    expected, _ = take(blend, 1, shuffle=False)
    monkeypatch.setattr(open_shards, "FIRST_STEP_BYTES", 0)
    shard = min(copy.glob("shards/*"))
    good = shard.read_bytes()
    for pack in (3, 0):
        shard.write_bytes(good.replace(bytes([7, pack, 1, 1]), bytes([7, pack, 1, 2])))
        with Loader(blend, global_batch=4, shuffle=False, prefetch=0) as loader:
            if pack:
                assert sorted(packs_of(next(loader))) == expected[0]
            with pytest.raises(ThdpackError, match=f"{shard.name} is damaged"):
                next(loader)


def test_the_second_step_checks_the_shards_that_the_first_did_not_wait_for(
    many, tmp_path, monkeypatch
):
    copies = [shutil.copytree(many[n], tmp_path / str(n)) for n in (7, 8)]
    blend = {"stages": [{"datasets": dict.fromkeys(copies, 1)}]}
    monkeypatch.setattr(open_shards, "FIRST_STEP_BYTES", 0)
    with Loader(blend, global_batch=1, shuffle=False, prefetch=0) as loader:
        (first, _), (second, _) = (packs_of(next(loader))[0] for _ in range(2))
    assert first != second
    shard = min(tmp_path.glob(f"{first}/shards/*"))
    shard.write_bytes(shard.read_bytes().replace(bytes([first, 3, 1, 1]), bytes([first, 3, 1, 2])))
    with Loader(blend, global_batch=1, shuffle=False, prefetch=0) as loader:
        assert packs_of(next(loader)) == [(first, 0)]
        for _ in range(2):
            with pytest.raises(ThdpackError, match=f"{shard.name} is damaged"):
                next(loader)


def test_a_first_step_that_is_also_the_last_waits_for_its_shards(make_dataset, many, monkeypatch):
    chat, shifted = (
        make_dataset([[30, 0, 1, 1]], masks=[mask], pack_size=8)
        for mask in ([0, 0, 1, 1], [0, 1, 1, 0])
    )
    (shard,), (other,) = chat.glob("shards/*"), shifted.glob("shards/*")
    shutil.copyfile(other, shard)  # the index cannot tell: the ids and the counts are the same
    monkeypatch.setattr(open_shards, "FIRST_STEP_BYTES", 0)
    with pytest.raises(ThdpackError, match=f"{shard.name} is damaged"):
        take({"stages": [{"steps": 1, "datasets": {chat: 1, many[0]: 1}}]})
