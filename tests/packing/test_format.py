"""The format, checked by reading it with pyarrow and numpy alone."""

import json
import pickle

import numpy as np
import pyarrow as pa
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from thdpack.packing.dataset import Dataset
from thdpack.packing.errors import ThdpackError
from thdpack.packing.layout import Layout
from thdpack.packing.pack import te_rows


@given(
    lengths=st.lists(st.integers(1, 21), min_size=1, max_size=20),
    cp_size=st.sampled_from([1, 2, 3]),
    highest=st.sampled_from([255, 256, 65535, 65536]),
)
def test_documents_round_trip(make_dataset, lengths, cp_size, highest):
    rng = np.random.default_rng(sum(lengths))
    documents = [[highest, *rng.integers(0, highest, n - 1).tolist()] for n in lengths]
    masks = [[False, *(rng.random(n - 1) < 0.7).tolist()] for n in lengths]
    size = 21 if cp_size == 1 else 36
    folder = make_dataset(
        documents, masks=masks, pack_size=size, backend="te", cp_size=cp_size, shard_packs=3
    )
    tables = [pa.ipc.open_file(path).read_all() for path in sorted(folder.glob("shards/*"))]
    rows = pa.concat_tables(tables).to_pylist()
    width = tables[0].schema.field("input_ids").type.value_type.bit_width
    assert width == {255: 8, 256: 16, 65535: 16, 65536: 32}[highest]

    found, index = [], np.load(next(folder.glob("index-*.npy")))
    for row, pack, entry in zip(rows, Dataset(folder), index, strict=True):
        real, offsets = np.diff(row["cu_seqlens"]), row["cu_seqlens_padded"]
        assert offsets[-1] == size
        assert cp_size == 1 or all(offset % (2 * cp_size) == 0 for offset in offsets)
        for start, length in zip(offsets, real, strict=False):
            span = slice(start, start + length)
            found.append((row["input_ids"][span], row["loss_mask"][span]))
        for name in ("input_ids", "loss_mask", "cu_seqlens", "cu_seqlens_padded"):
            assert getattr(pack, name).tolist() == row[name]
        checksum = xxhash.xxh3_64_intdigest(np.array(row["input_ids"], f"<u{width // 8}")) % 2**32
        counts = (sum(real), sum(row["loss_mask"]), len(real))
        assert entry.tolist() == (*counts, checksum, sum(real**2))
    assert found == list(zip(documents, masks, strict=True))


def test_no_label_crosses_documents(make_dataset):
    pack = Dataset(make_dataset([[1, 2, 3], [4, 5]], pack_size=6))[0]
    assert pack.labels().tolist() == [2, 3, -100, 5, -100, -100]


def test_real_lengths_are_not_offsets(make_dataset):
    pack = Dataset(make_dataset([[1] * 3, [2] * 5], pack_size=12, backend="te", cp_size=2))[0]
    assert pack.cu_seqlens.tolist() == [0, 3, 8]
    assert pack.cu_seqlens_padded.tolist() == [0, 4, 12]
    assert pack.real_mask().tolist() == [1, 1, 1, 0, 1, 1, 1, 1, 1, 0, 0, 0]
    assert pack.max_seqlen == 8


def test_padding_starts_no_segment(make_dataset):
    pack = Dataset(make_dataset([[1, 2], [3, 4]], pack_size=104))[0]
    assert pack.position_ids().tolist() == [0, 1, *range(102)]


def test_te_partition_example():
    assert te_rows([0, 8, 12], 2, 0).tolist() == [0, 1, 6, 7, 8, 11]
    assert te_rows([0, 8, 12], 2, 1).tolist() == [2, 3, 4, 5, 9, 10]
    with pytest.raises(ThdpackError, match="slot of 6 tokens"):
        te_rows([0, 6, 12], 2, 0)


@given(pieces=st.lists(st.integers(0, 5), min_size=1, max_size=8), cp_size=st.integers(2, 5))
def test_te_partition_takes_mirrored_pieces(pieces, cp_size):
    offsets = np.cumsum([0, *pieces]) * 2 * cp_size
    slots = np.split(np.arange(offsets[-1]), offsets[1:-1])
    for rank in range(cp_size):
        expected = [np.split(slot, 2 * cp_size)[k] for slot in slots for k in (rank, -1 - rank)]
        assert te_rows(offsets, cp_size, rank).tolist() == np.concatenate(expected).tolist()


@pytest.mark.parametrize(
    ("backend", "cp_size", "align", "alignment"),
    [("te", 1, 1, 1), ("te", 8, 1, 16), ("te", 3, 4, 12), ("magi", 8, 1, 1), ("torch", 4, 8, 8)],
)
def test_alignment(backend, cp_size, align, alignment):
    layout = Layout(backend=backend, cp_size=cp_size, align=align, pack_size=48)
    assert layout.alignment == alignment


def test_pack_size_that_the_alignment_does_not_divide():
    with pytest.raises(ThdpackError, match="--pack-size 8192 or 8196"):
        Layout(backend="te", cp_size=2, pack_size=8193)


def test_readers_are_served_or_refused(make_dataset):
    dataset = Dataset(make_dataset([[1, 2, 3]], pack_size=12, backend="te", cp_size=2))
    assert [size for size in range(1, 9) if dataset.serves("te", size)] == [1, 2]
    assert dataset.serves("magi", 7)
    with pytest.raises(ThdpackError, match=r"thdpack build .* --pack-size 16 .* --cp-size 4"):
        dataset.require("te", 4)
    crowded = Dataset(make_dataset([[1]] * 12288, pack_size=12288, backend="magi"))
    with pytest.raises(ThdpackError, match="at most 12287"):
        crowded.require("te", 1)


def test_an_open_dataset_can_go_to_a_worker(make_dataset):
    dataset = Dataset(make_dataset([[1, 2, 3]], pack_size=4))
    assert dataset[-1].input_ids.tolist() == [1, 2, 3, 0]
    assert pickle.loads(pickle.dumps(dataset))[0].input_ids.tolist() == [1, 2, 3, 0]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: m.update(format_version=3), "format version 3.*Upgrade thdpack"),
        (lambda m: m["shards"][0].update(file="../secret.arrow"), "outside the dataset's folder"),
        (lambda m: m["shards"][0].update(file="/etc/hosts"), "outside the dataset's folder"),
        (lambda m: m["index"].update(file="s3://other/index.npy"), "outside the dataset's folder"),
        (
            lambda m: m["layout"].update(pack_size="4"),
            "Expected `int`, got `str`.*layout.pack_size",
        ),
        (lambda m: m["layout"].update(align=2), "edited or damaged"),
        (lambda m: m.pop("shards"), "missing required field `shards`"),
    ],
)
def test_bad_manifests_are_refused(make_dataset, edit, message):
    path = make_dataset([[1, 2, 3]], pack_size=4) / "manifest.json"
    content = json.loads(path.read_text())
    edit(content)
    path.write_text(json.dumps(content))
    with pytest.raises(ThdpackError, match=message):
        Dataset(path.parent)


def test_a_manifest_keeps_its_numbers_and_unknown_keys_are_ignored(make_dataset):
    path = make_dataset([[1, 2, 3]], pack_size=4) / "manifest.json"
    content = json.loads(path.read_text())
    content["sources"][0].update(name="\udc80.jsonl", share=1, repeats=2)
    content["totals"]["from_a_later_release"] = [1]

    def fingerprinted(value):
        if isinstance(value, dict):
            left_out = ("fingerprint", "build_key", "name", "description", "engines", "files")
            return {key: fingerprinted(value[key]) for key in value if key not in left_out}
        return list(map(fingerprinted, value)) if isinstance(value, list) else value

    def as_file():
        text = json.dumps(fingerprinted(content), sort_keys=True, separators=(",", ":"))
        content["fingerprint"] = xxhash.xxh3_128_hexdigest(text.encode())
        return json.dumps(content, indent=1).encode() + b"\n"

    path.write_bytes(as_file())
    del content["totals"]["from_a_later_release"]
    assert Dataset(path.parent).manifest.to_json() == as_file()
