"""A group is chosen, sampled, cut and routed as one. Its documents here are preference pairs."""

from collections import defaultdict

import built
import numpy as np
import pytest
from built import build, ids_of, ledger, texts, write_rows

from thdpack import ThdpackError
from thdpack.packing.format.verify import verify
from thdpack.packing.pack import row_and_document


def pair(prompt, chosen, rejected, **more):
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected, **more}


def sides(row):
    return [ids_of(row["prompt"] + row[side]) for side in ("chosen", "rejected")]


def groups(folder):
    """The members' ids by (source, row, copy). Each group must be whole, in one pack."""
    assert not verify(folder).faults
    found = {}
    for pack in built.packs(folder):
        own = defaultdict(dict)
        columns = pack["source"], pack["row"], pack["copy"], pack["cu_seqlens_padded"]
        for source, stored, copy, start, length in zip(
            *columns, np.diff(pack["cu_seqlens"]), strict=False
        ):
            row, member = row_and_document(stored)
            own[source, row, copy][member] = pack["input_ids"][start : start + length]
        assert all(members.keys() == {0, 1} for members in own.values())
        found |= {key: [members[0], members[1]] for key, members in own.items()}
    return found


def test_a_mixture_in_many_partitions_and_its_repack_keep_groups_whole(tmp_path):
    columns = (texts(150, seed=n, median=8, tag="pcr"[n]) for n in range(3))
    rows = [pair(*row) for row in zip(*columns, strict=True)]
    recipe = {"sources": [{"path": write_rows(tmp_path / "a.jsonl", rows), "repeat": 2.4}]}
    options = dict(backend="te", cp_size=4, pack_size=96, partition_documents=47, validation=0.2)
    dataset = build(recipe, tmp_path / "out", **options)
    trained, held_out = groups(tmp_path / "out"), groups(tmp_path / "out/validation")
    assert all(ids == sides(rows[row]) for (_, row, _), ids in (trained | held_out).items())
    fit = {n for n, row in enumerate(rows) if sum(-(-len(ids) // 8) for ids in sides(row)) <= 12}
    unaligned = sum(sum(map(len, sides(row))) <= 96 for row in rows)
    assert sorted(row for _, row, copy in [*trained, *held_out] if copy == 0) == sorted(fit)
    assert len(fit) < unaligned and {copy for *_, copy in trained} == {0, 1, 2}

    build(dataset, tmp_path / "again", **options)
    assert groups(tmp_path / "again") == trained
    half = {"sources": [{"path": dataset, "repeat": 0.5}]}
    build(half, tmp_path / "half", **options | {"validation": 0.4, "partition_documents": 33})
    sampled, more = groups(tmp_path / "half"), groups(tmp_path / "half/validation")
    assert sampled.items() < trained.items() and held_out.items() < more.items()
    assert not {row for _, row, _ in sampled} & {row for _, row, _ in more}


LONG = [pair("p", "a", "b"), pair("p", "a" * 5, "b" * 20)]  # 7 and 22 tokens, in slots of 8 and 24
TE = dict(backend="te", cp_size=4)


@pytest.mark.parametrize(("policy", "reason"), [(None, "overlong"), ("split", "overlong_group")])
def test_a_group_that_does_not_fit_is_dropped_whole(tmp_path, policy, reason):
    packed = build(LONG, tmp_path / "packed")  # for rows, `split` is refused
    build(packed, tmp_path / "out", pack_size=24, overlong=policy, **TE)
    assert groups(tmp_path / "out") == {(0, 0, 0): sides(LONG[0])}
    assert ledger(tmp_path / "out")["dropped"] == {reason: built.count(2, 29)}


def test_errors_name_the_row(tmp_path):
    with pytest.raises(ThdpackError, match=r"row 2: its 2 documents .* need 32 positions"):
        build(LONG, tmp_path / "a", pack_size=24, overlong="error", **TE)
    with pytest.raises(ThdpackError, match=r"row 1: its 2 documents .* --max-documents is 1"):
        build(LONG, tmp_path / "b", max_documents=1)
    with pytest.raises(ThdpackError, match=r"2 overlong_group.*cannot be split"):
        build(build(LONG[1:], tmp_path / "c"), tmp_path / "d", pack_size=24, overlong="split")


def test_truncation_cuts_the_longest_members_to_one_length(tmp_path):
    rows = [*LONG, pair("p", "a" * 30, "b" * 20), pair("p" * 12, "a", "b" * 9)]
    dataset = build(rows, tmp_path / "out", pack_size=24, overlong="truncate", **TE)
    lengths = [(3, 3), (7, 16), (8, 8)]  # the last row would keep no reply
    assert groups(tmp_path / "out") == {
        (0, row, 0): [ids[:n] for ids, n in zip(sides(rows[row]), own, strict=True)]
        for row, own in enumerate(lengths)
    }
    assert dataset.manifest.totals.targets == sum(n - 1 for own in lengths for n in own)
    assert ledger(tmp_path / "out")["truncated"] == built.count(3, 6 + 24 + 14)
    assert ledger(tmp_path / "out")["dropped"] == {"no_targets": built.count(2, 14 + 22)}


def test_a_band_goes_by_the_longest_member(tmp_path):
    build(LONG, tmp_path / "long", min_length=10)
    build(LONG, tmp_path / "short", max_length=9)
    assert [list(groups(tmp_path / name)) for name in ("long", "short")] == [
        [(0, 1, 0)],
        [(0, 0, 0)],
    ]


def test_a_group_is_a_duplicate_only_as_a_whole(tmp_path):
    rows = [pair("p", *replies) for replies in ("ab", "ac", "ba", "ab", "ac", "cb", "ba")]
    build(rows, tmp_path / "out", deduplicate=True, partition_documents=3)
    assert groups(tmp_path / "out") == {(0, row, 0): sides(rows[row]) for row in (0, 1, 2, 5)}
    assert ledger(tmp_path / "out")["dropped"] == {"duplicate": built.count(6, 18)}
