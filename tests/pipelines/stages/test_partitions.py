"""Builds past one partition, and numbers past 32 bits."""

import math

import built
import numpy as np
import pytest
from built import build, texts

from thdpack.packing.format.ledger import Count
from thdpack.packing.layout import Layout
from thdpack.packing.storage import Location
from thdpack.pipelines.corpus import assembly, spill_set
from thdpack.pipelines.corpus.selection import Selection, SourceRule
from thdpack.pipelines.corpus.spill import DOCUMENT, Spill
from thdpack.pipelines.stages import encode, read, shuffle
from thdpack.pipelines.stages.plan import PlanTask


def test_partitions_cost_at_most_a_pack_each_and_mix_sorted_input(tmp_path, monkeypatch):
    source = built.write_texts(tmp_path / "a.jsonl", sorted(texts(8000), key=len))
    whole = build(source, tmp_path / "whole", pack_size=1024)
    cut = build(source, tmp_path / "cut", pack_size=1024, partition_documents=1000)
    assert cut.manifest.planning.partitions == 9
    assert len(cut) <= len(whole) + 9
    assert built.documents(tmp_path / "cut") == built.documents(tmp_path / "whole")
    rows = np.array([row for _, row, *_ in built.slots(tmp_path / "cut")])
    for part in np.array_split(rows, 9):
        assert np.histogram(part, bins=4, range=(0, 8000))[0].min() > 0.2 * len(part)

    monkeypatch.setattr(read, "MIN_TASK_BYTES", 1 << 15)
    monkeypatch.setattr(encode, "SPILL_SIZE", Count(10, 1 << 28))
    monkeypatch.setattr(spill_set, "CHUNK_TOKENS", 5000)
    build(source, tmp_path / "recut", pack_size=1024, partition_documents=1000)
    assert built.shard_bytes(tmp_path / "recut") == built.shard_bytes(tmp_path / "cut")


@pytest.mark.parametrize("partition_documents", [45, 70])
def test_a_shuffle_in_two_rounds_gives_the_same_bytes(tmp_path, monkeypatch, partition_documents):
    options = dict(partition_documents=partition_documents, pack_size=256)
    once = build(iter(texts(400)), tmp_path / "once", **options)
    assert once.manifest.planning.partitions in (8, 12)
    monkeypatch.setattr(shuffle, "MAX_SECTIONS", 4)
    build(iter(texts(400)), tmp_path / "twice", **options)
    build(once, tmp_path / "repacked", **options)
    for name in ("twice", "repacked"):
        assert built.shard_bytes(tmp_path / name) == built.shard_bytes(tmp_path / "once")


def test_a_shard_that_is_gathered_in_several_runs_has_the_same_packs(tmp_path, monkeypatch):
    rows = [{"prompt": text, "completion": text[:20]} for text in texts(100)]
    source = built.write_rows(tmp_path / "a.jsonl", rows)
    assert len(build(source, tmp_path / "whole")) > 24
    monkeypatch.setattr(assembly, "BLOCK_TOKENS", 3 * 128)
    build(source, tmp_path / "runs")
    assert built.packs(tmp_path / "runs") == built.packs(tmp_path / "whole")


def test_counts_and_offsets_past_32_bits(tmp_path):
    """A sparse spill of five documents of 2**30 tokens, then a short one with real content."""
    table = np.zeros(6, dtype=DOCUMENT)
    table["row"], table["length"] = range(6), [2**30] * 5 + [3]
    table["offset"], table["targets"] = np.arange(6) * 2**30, table["length"] - 1
    tokens = 5 * 2**30 + 3
    with open(tmp_path / "spill", "wb") as file:
        file.seek(2 * (tokens - 3))
        file.write(np.array([7, 8, 9], dtype="<u2").tobytes() + table.tobytes())
    spill = Spill(
        name="spill", token_bytes=2, size=Count(6, tokens), held_out=Count(), first_row=2**32
    )
    source = spill_set.SpillSet(scratch=Location(tmp_path), spills=[spill])
    rule = SourceRule(name="sparse", overlong="split", copies=2)
    planned = PlanTask(
        scratch=source.scratch,
        name="big",
        spill_set=source,
        selection=Selection(rules=[rule], pack_size=2**20, seed=0),
        layout=Layout(backend="magi", pack_size=2**20),
        seed=0,
    ).run()
    assert (planned.totals.real, planned.totals.packs) == (
        2 * tokens,
        math.ceil(2 * tokens / 2**20),
    )
    assert planned.ledgers[0].read == planned.ledgers[0].repeated == Count(6, tokens)
    pieces, _ = planned.read(source.scratch, 0, planned.totals.packs)
    short = pieces[pieces["row"] == 2**32 + 5]
    with source.reader(short) as reader:
        assert reader.end_to_end(short).tolist() == [7, 8, 9] * 2
