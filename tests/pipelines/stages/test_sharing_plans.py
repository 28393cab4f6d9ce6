"""Plans of trees and groups, checked against tries made of Python sets."""

from itertools import pairwise, takewhile

import numpy as np
import pytest

from thdpack.packing.folding import most_document_tokens
from thdpack.packing.layout import Layout
from thdpack.packing.pack import stored_rows
from thdpack.packing.storage import Location
from thdpack.pipelines.corpus.sharing import sorting
from thdpack.pipelines.corpus.sharing.estimate import estimate_saving
from thdpack.pipelines.corpus.sharing.families import plan_shared
from thdpack.pipelines.corpus.spill import DOCUMENT, NOT_TARGET, in_key_order, write_spill
from thdpack.pipelines.corpus.spill_set import SpillSet, TokenReader
from thdpack.pipelines.corpus.units import plan_whole


class Partition:
    """Rows in a spill. A row is a list of documents, and several are a group."""

    def __init__(self, folder, rows):
        self.ids = {(n, k): list(ids) for n, row in enumerate(rows) for k, ids in enumerate(row)}
        table = np.zeros(len(self.ids), dtype=DOCUMENT)
        table["row"] = stored_rows(*np.array(list(self.ids)).T)
        table["length"] = list(map(len, self.ids.values()))
        table["group_size"] = [len(rows[n]) * (len(rows[n]) > 1) for n, _ in self.ids]
        tokens = np.concatenate(list(self.ids.values())).astype(np.uint32)
        tokens[::3] |= NOT_TARGET  # masks must not matter
        with write_spill(Location(folder), "spill", 4) as writer:
            writer.add(tokens, table)
        self.spill_set = SpillSet(scratch=Location(folder), spills=[writer.spill])
        self.table = in_key_order(self.spill_set.table())
        self.keys = [divmod(row, 1 << 40)[::-1] for row in self.table["row"].tolist()]

    def packs(self, layout, share=True, seed=0):
        """Each pack as a list of slots, and each slot as a list of (row, member)."""
        if share:
            with self.spill_set.reader(self.table) as reader:
                plan, shared = plan_shared(reader, self.table, layout, seed)
        else:
            plan, shared = plan_whole(self.table, layout, seed), np.zeros(len(self.table))
        keys, packs = [self.keys[n] for n in plan.order], []
        assert sorted(keys) == sorted(self.ids)
        assert plan.lower_bound <= plan.packs
        for first, stop in pairwise(plan.offsets):
            assert first < stop and not shared[first]
            packs.append([])
            for n in range(first, stop):
                if shared[n]:
                    before, own = self.ids[keys[n - 1]], self.ids[keys[n]]
                    same = takewhile(lambda two: two[0] == two[1], zip(before, own, strict=False))
                    assert before <= own and shared[n] == len(list(same)) >= 2
                    packs[-1][-1].append(keys[n])
                else:
                    packs[-1].append([keys[n]])
        for pack in packs:
            self._check(pack, layout)
        return packs

    def positions(self, slot):
        """A position for each distinct prefix, and one for each branch after the first."""
        documents = {tuple(self.ids[key]) for key in slot}
        inner = {ids[:n] for ids in documents for n in range(1, len(ids))}
        return len(inner | documents) + len(documents - inner) - 1

    def _check(self, pack, layout):
        size, keys = layout.pack_size, {key for slot in pack for key in slot}
        assert sum(layout.slots(np.array([self.positions(slot) for slot in pack]))) <= size
        assert len(pack) <= (layout.document_limit or size)
        assert sum(len(self.ids[key]) for key in keys) <= most_document_tokens(size)
        assert all((row, k) in keys for row, _ in keys for k in range(3) if (row, k) in self.ids)


def noise(rng, length):
    return rng.integers(0, 70_000, length).tolist()


def related_rows(rng, count, longest, groups):
    """Documents that each go on from a part of an earlier one, or from all of it, or stop there."""
    documents, rows = [[7]], []
    for _ in range(count):
        row = []
        for _ in range(rng.choice([1, 2, 3]) if groups else 1):
            base = row[0] if row and rng.random() < 0.8 else documents[rng.integers(len(documents))]
            cut = rng.choice([0, 1, 3, len(base), len(base), rng.integers(len(base) + 1)])
            own = noise(rng, rng.choice([0, 2, rng.integers(longest)]))
            row.append((base[:cut] + own)[:longest] or [5])
        documents += row
        rows.append(row)
    return rows


@pytest.mark.parametrize("seed", range(40))
def test_random_sets_fit_and_take_no_more_packs_than_whole(tmp_path, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(sorting, "TOKENS_IN_MEMORY", int(rng.choice([64, 1000, 1 << 20])))
    groups, align, limit = seed % 2, int(rng.choice([1, 1, 8])), [None, 3, 5][seed % 3]
    layout = Layout(backend="magi", pack_size=144, align=align, max_documents=limit)
    longest = 48 if groups else int(rng.choice([40, 90, 144]))
    partition = Partition(tmp_path, related_rows(rng, rng.integers(1, 70), longest, groups))
    shared, whole = partition.packs(layout), partition.packs(layout, share=False)
    assert len(shared) <= len(whole)
    slot_of = {key: id(slot) for pack in shared for slot in pack for key in slot}
    for (row, member), ids in partition.ids.items():
        if member and ids[:2] == partition.ids[row, 0][:2] and len(ids) > 1:
            assert slot_of[row, member] == slot_of[row, 0]
    for keys in ([key for slot in pack for key in slot] for pack in whole):
        assert all(a == (row, member - 1) for a, (row, member) in pairwise(keys) if member)


def test_the_plan_does_not_depend_on_memory_and_stays_within_it(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    prompt = noise(rng, 40)
    rows = [[prompt + noise(rng, rng.integers(20))] for _ in range(300)] + [[prompt]] * 300
    partition, layout = Partition(tmp_path, rows), Layout(backend="magi", pack_size=512)
    expected, sizes, read = partition.packs(layout), [], TokenReader.end_to_end

    def counted(reader, table):
        sizes.append(table["length"].sum())
        return read(reader, table)

    monkeypatch.setattr(sorting, "TOKENS_IN_MEMORY", 600)
    monkeypatch.setattr(TokenReader, "end_to_end", counted)
    assert partition.packs(layout) == expected
    assert max(sizes) < 600 + 100


def test_trees_of_more_than_half_a_pack_come_apart_to_fill_it(tmp_path):
    rng = np.random.default_rng(0)
    prompts = [noise(rng, 40) for _ in range(20)]
    rows = [[prompt + noise(rng, 29)] for prompt in prompts for _ in range(19)]  # 609 positions
    assert len(Partition(tmp_path, rows).packs(Layout(backend="magi", pack_size=1000))) <= 14


def test_a_large_tree_is_cut_where_little_is_shared(tmp_path):
    rng = np.random.default_rng(0)
    system = noise(rng, 100)
    questions = [system + noise(rng, 200) for _ in range(12)]
    rows = [[question + noise(rng, 20)] for question in questions for _ in range(4)]
    packs = Partition(tmp_path, rows).packs(Layout(backend="magi", pack_size=1024))
    assert [len({row // 4 for slot in pack for row, _ in slot}) for pack in packs] == [3] * 4


def test_documents_that_share_only_a_system_prompt_meet_at_random(tmp_path):
    rng = np.random.default_rng(0)
    system = noise(rng, 30)
    rows = [[system + [n % 4] * 3 + noise(rng, 20)] for n in range(200)]
    partition, layout = Partition(tmp_path, rows), Layout(backend="magi", pack_size=270)
    packs = partition.packs(layout)
    assert len(packs) <= 20
    assert min(len({row % 4 for row, _ in pack[0]}) for pack in packs) > 1
    assert sorted(partition.packs(layout, seed=1)) != sorted(packs)


def test_duplicates_stop_at_what_a_loader_can_hold(tmp_path):
    partition = Partition(tmp_path, [[range(128)]] * 700)  # 256 of them a pack
    assert len(partition.packs(Layout(backend="magi", pack_size=128))) == 3


def test_a_few_groups_do_not_lower_the_document_limit_for_all(tmp_path):
    rows = [[[n, n]] for n in range(96)] + [[[1, 2], [3, 4]]] * 8
    layout = Layout(backend="te", pack_size=128, max_documents=8)
    assert len(Partition(tmp_path, rows).packs(layout, share=False)) == (96 + 16) // 8


@pytest.mark.parametrize(
    ("prompts", "low", "high"), [(1, 0.6, 0.67), (250, 0.4, 0.5), (1000, 0, 0)]
)
def test_the_estimate_is_near_the_saving(tmp_path, prompts, low, high):
    rng = np.random.default_rng(0)
    heads = [noise(rng, 60) for _ in range(prompts)]
    partition = Partition(
        tmp_path, [[heads[n * prompts // 1000] + noise(rng, 30)] for n in range(1000)]
    )
    assert low <= estimate_saving(partition.spill_set, partition.table, 4096) <= high
