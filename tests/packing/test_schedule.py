import itertools
import json
import shutil
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from thdpack.packing.blend import Blend
from thdpack.packing.errors import ThdpackError
from thdpack.packing.sampler import Order, Sampler
from thdpack.packing.saved_state import check_state, make_state
from thdpack.packing.schedule import Schedule

SIZES = {"web": 43, "code": 17, "long": 6, "tiny": 1}


@pytest.fixture(scope="module")
def folder(make_dataset, tmp_path_factory):
    folder = tmp_path_factory.mktemp("blend")
    for number, (name, packs) in enumerate(SIZES.items()):
        documents = [[number + 1] * (5 + n * 3 % 4) for n in range(packs)]
        shutil.move(make_dataset(documents, pack_size=8, shard_packs=3), folder / name)
    return folder


@pytest.fixture(scope="module", autouse=True)
def in_folder(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        yield


def stage(steps=None, global_batch=None, **datasets):
    return {"steps": steps, "global_batch": global_batch, "datasets": datasets}


def schedule(stages, global_batch=4, **order):
    source = stages if isinstance(stages, str) else {"stages": stages}
    return Schedule(Blend(source), Order(global_batch=global_batch, **order))


def named(schedule, step):
    datasets, packs = schedule.packs(step)
    return [(schedule.blend.names[d], int(p)) for d, p in zip(datasets, packs, strict=True)]


def steps(schedule, count):
    return [named(schedule, step) for step in range(count)]


def saved(schedule, step):
    return json.loads(json.dumps(make_state(schedule, step)))


WEIGHTS = st.dictionaries(st.sampled_from(list(SIZES)), st.integers(1, 9), min_size=1)
STAGE = st.fixed_dictionaries(
    {
        "steps": st.integers(1, 25),
        "global_batch": st.none() | st.integers(1, 9),
        "datasets": WEIGHTS,
    }
)
STAGES = st.lists(STAGE, min_size=1, max_size=4)


@given(STAGES, st.integers(0, 9), st.integers(1, 4), st.booleans())
def test_no_pack_repeats_before_its_dataset_is_exhausted(stages, seed, window, opening):
    stages = [stage(seed + 1, web=1), *stages] if opening else stages
    options = {"seed": seed, "balance_window": window if opening else 1}
    whole = schedule(stages, **options)
    taken = steps(whole, whole.steps)
    for name, size in SIZES.items():
        stream = [pack for step in taken for dataset, pack in step if dataset == name]
        for start in range(0, len(stream), size):
            epoch = stream[start : start + size]
            assert len(set(epoch)) == len(epoch) and set(epoch) <= set(range(size))
    counts = Counter(name for step in taken for name, _ in step)
    assert whole.taken(whole.steps).tolist() == [counts[name] for name in whole.blend.names]
    direct = schedule(stages, **options)
    assert [named(direct, step) for step in reversed(range(whole.steps))] == taken[::-1]


@given(STAGES, STAGES, st.data())
def test_a_state_resumes_exactly_the_blends_that_agree_on_its_steps(first, later, data):
    """The run is cut at any step. A stage added there is accepted, and changes no earlier step."""
    old = schedule(first)
    step = data.draw(st.integers(1, old.steps))
    current = old.stage(step - 1)
    cut = first[current] | {"steps": step - old.starts[current]}
    kept = [*first[:current], cut]
    relisted = [
        s | {"datasets": {k: 2 * v for k, v in reversed(s["datasets"].items())}} for s in kept
    ]
    for stages in ([*relisted, *later], [*kept[:-1], cut | {"steps": None}]):
        new = schedule(stages)
        check_state(new, saved(old, step))
        assert steps(new, step) == steps(old, step)
    other = schedule([*later[:-1], later[-1] | {"steps": None}])
    if steps(other, step) != steps(old, step):
        with pytest.raises(ThdpackError, match="differs from it"):
            check_state(other, saved(old, step))


@pytest.mark.parametrize("window", [1, 3])
@pytest.mark.parametrize("step", [4, 10, 11, 13])  # an epoch's short last step is number 10
def test_a_run_on_one_dataset_goes_on_with_a_blend(step, window):
    alone = schedule("web", seed=3, balance_window=window)
    dataset = alone.blend.datasets[0]
    today = Sampler(dataset.shard_starts, dataset.index, alone.order)
    blend = schedule([stage(step, web=1), stage(web=1, code=1)], seed=3, balance_window=window)
    check_state(blend, saved(alone, step))
    assert [[p for _, p in s] for s in steps(blend, step)] == [
        today.packs(n).tolist() for n in range(step)
    ]
    assert [name for name, _ in named(blend, step)].count("code") == 2
    check_state(alone, saved(blend, step))  # and back, while the second stage has not begun


def test_each_step_has_its_stages_batch_and_weights():
    blend = schedule([stage(2, web=3, code=1), stage(3, 6, web=1, long=2), stage(long=1)])
    counts = [Counter(name for name, _ in step) for step in steps(blend, 8)]
    assert counts == [{"web": 3, "code": 1}] * 2 + [{"web": 2, "long": 4}] * 3 + [{"long": 4}] * 3
    assert [blend.stage(step) for step in range(8)] == [0, 0, 1, 1, 1, 2, 2, 2]
    assert [blend.epoch(step) for step in range(8)] == [0, 0, 0, 0, 0, 2, 2, 3]


def test_short_stages_do_not_starve_a_rare_dataset():
    stages = [stage(1, web=50 + n, code=40, long=3) for n in range(50)]
    share = sum(4 * 3 / (93 + n) for n in range(50))
    assert abs(schedule(stages).taken(50)[2] - share) < 1


def test_each_epoch_has_a_new_order_unless_shuffling_is_off():
    def code(**order):
        packs = itertools.chain(*steps(schedule([stage(web=1, code=1)], **order), 17))
        return [pack for name, pack in packs if name == "code"]

    assert code()[:17] != code()[17:] and code() != code(seed=1)
    assert code(shuffle=False) == [*range(17)] * 2


def test_the_length_of_a_blend():
    ended, endless = (
        schedule([stage(5, web=1, code=1)]),
        schedule([stage(5, web=1), stage(web=1, code=3)]),
    )
    assert (ended.stop(None), ended.stop(1), ended.steps_per_epoch) == (5, 5, 5)
    assert (endless.stop(None), endless.steps_per_epoch, endless.stop(2)) == (None, 20, 35)
    with pytest.raises(ThdpackError, match="epochs is 2, but the blend ends after 5 steps"):
        ended.stop(2)
    with pytest.raises(ThdpackError, match="balance_window is 2"):
        schedule([stage(web=1, code=1)], balance_window=2)


@pytest.mark.parametrize(
    ("first", "second", "said"),
    [
        (stage(5, web=1, code=1), stage(long=1), "after 0 .* web was 75% and is 50%"),
        (stage(5, web=3, tiny=1), stage(long=1), "code is missing; tiny is new"),
        (stage(5, web=3, code=1), stage(None, 2, long=1), "stage 2: global_batch was 4 and is 2"),
        (stage(4, web=3, code=1), stage(long=1), "after 4 .* Give stage 1 `steps: 5`."),
        (stage(6, web=3, code=1), stage(long=1), "after 5 .* Give stage 1 `steps: 5`, and"),
        (stage(5, web=3, code=1), stage(2, long=1), "ends after 7. Give its last stage `steps: 3`"),
    ],
)
def test_a_refusal_says_what_differs(first, second, said):
    state = saved(schedule([stage(5, web=3, code=1), stage(long=1)]), 8)
    with pytest.raises(ThdpackError, match=said):
        check_state(schedule([first, second]), state)


def test_a_state_follows_moved_data_and_names_rebuilt_data(folder, tmp_path, monkeypatch):
    old = schedule([stage(web=3, code=1)])
    state, expected = saved(old, 3), old.packs(3)[1].tolist()
    for name, copy in (("web", "z"), ("code", "a"), ("long", "code")):
        shutil.copytree(folder / name, tmp_path / copy)
    monkeypatch.chdir(tmp_path)
    moved = schedule([stage(a="25%", z="75%")])
    check_state(moved, state)
    assert moved.packs(3)[1].tolist() == expected
    with pytest.raises(ThdpackError, match="code holds other data"):
        check_state(schedule([stage(z=3, code=1)]), state)
    with pytest.raises(ThdpackError, match="seed is 0"):
        check_state(schedule([stage(z=3, a=1)], seed=1), state)
    with pytest.raises(ThdpackError, match="stages are missing or damaged"):
        check_state(moved, state | {"stages": [{"start": 0}]})
