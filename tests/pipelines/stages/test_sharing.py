"""Builds with --share-prefixes and with groups, and what `plan` says of them."""

import json
from collections import Counter

import built
import pytest
from built import build, ids_of, texts, write_rows, write_texts

import thdpack
from thdpack.pipelines.stages.write import WriteTask

SHARE = dict(share_prefixes=True, pack_size=512)


def replies(questions=60, tag=""):
    """Four replies to each question, after one system prompt."""
    asked, answers = texts(questions, seed=1, median=10), texts(4 * questions, seed=2, median=12)
    prompts = [f"{tag}You answer briefly. {question[:60]:.<40}" for question in asked]
    return [prompts[n // 4] + answer[:80] for n, answer in enumerate(answers)]


def flattened(dataset):
    """Each document's ids and mask, by its origin."""
    return {
        document.origin.item(): (document.input_ids.tolist(), document.loss_mask.tolist())
        for pack in dataset
        for document in pack.documents()
    }


def test_trees_hold_the_documents_of_a_mixture_in_fewer_packs(tmp_path, cli):
    pairs = [{"prompt": text[:60], "completion": text[60:]} for text in replies(tag="A")]
    write_rows(tmp_path / "a.jsonl", pairs)
    write_texts(tmp_path / "b.jsonl", [*replies(), "long " * 300, "long " * 250, *texts(30)])
    recipe = tmp_path / "mix.yaml"
    recipe.write_text("sources: [{path: a.jsonl, repeat: 2.5}, {path: b.jsonl}]\nvalidation: 0.2")
    options = dict(pack_size=512, align=8, max_documents=4)
    whole = build(recipe, tmp_path / "whole", **options)
    trees = build(recipe, tmp_path / "trees", share_prefixes=True, **options)
    assert len(trees) < 0.6 * len(whole) and cli("verify", tmp_path / "trees").exit_code == 0
    assert flattened(trees) == flattened(whole)
    held_out = [thdpack.open(tmp_path / name / "validation") for name in ("trees", "whole")]
    assert flattened(held_out[0]) == flattened(held_out[1]) and len(held_out[0]) < len(held_out[1])
    for pack in trees:  # a repeat is seen another time, and is not a weight
        assert len({(d.positions[0], d.origin["copy"]) for d in pack.documents()}) == len(
            pack.cu_seqlens[1:]
        )
    assert flattened(build(tmp_path / "trees", tmp_path / "flat", pack_size=512)) == flattened(
        whole
    )


@pytest.mark.parametrize("by_chance", [[], ["Subscribe to our newsletter"] * 2])
def test_data_with_nothing_in_common_gives_the_same_shards(tmp_path, cli, by_chance):
    source = write_texts(tmp_path / "a.jsonl", texts(300, tag="The same ") + by_chance)
    build(source, tmp_path / "whole", pack_size=512)
    assert build(source, tmp_path / "trees", **SHARE).manifest.format_version == 1
    assert built.shard_bytes(tmp_path / "trees") == built.shard_bytes(tmp_path / "whole")
    assert "--share-prefixes" not in cli("inspect", tmp_path / "whole").stdout


@pytest.mark.parametrize("repeated_in", ["train", "validation"])
def test_both_splits_have_the_same_columns(tmp_path, cli, repeated_in):
    import datasets

    documents = [f"{n:03} is the number of this text" for n in range(100)]
    whole = build(iter(documents), tmp_path / "whole", validation=0.2)
    side = whole if repeated_in == "train" else whole.validation()
    documents += [documents[side[0].origins["row"][0]]] * 5
    dataset = build(iter(documents), tmp_path / "out", validation=0.2, **SHARE)
    assert dataset.manifest.extras.trees == (repeated_in == "train")
    assert dataset.validation().manifest.extras == dataset.manifest.extras
    assert cli("verify", tmp_path / "out").exit_code == 0
    loaded = datasets.load_dataset(str(tmp_path / "out"), cache_dir=tmp_path / "cache")
    assert sum(len(pack["row"]) for split in loaded.values() for pack in split) == 105


def test_the_lower_bound_allows_for_the_limit_on_tokens(tmp_path):
    dataset = build(iter(["a" * 31] * 600), tmp_path, share_prefixes=True, pack_size=32)
    assert len(dataset) == dataset.manifest.planning.lower_bound == 3  # of 256 documents each


def test_bytes_do_not_depend_on_workers_stores_or_a_crash(tmp_path, s3, monkeypatch):
    source = write_texts(tmp_path / "a.jsonl", documents := replies(300))
    options = dict(SHARE, partition_documents=1024, shard_tokens=8192)
    expected = build(source, tmp_path / "one", **options)
    assert expected.manifest.planning.partitions > 1
    assert sorted(ids for ids, _ in flattened(expected).values()) == sorted(map(ids_of, documents))
    assert len(expected) <= 1.1 * len(build(source, tmp_path / "together", **SHARE))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("thdpack.pipelines.stages.read.MIN_TASK_BYTES", 1 << 12)
        patch.setattr(WriteTask, "run", lambda _: 1 / 0)
        build(source, tmp_path / "resumed", **options)
    resumed = build(source, tmp_path / "resumed", **options, workers=2)
    remote = build(source, f"{s3}/out", **options)
    assert resumed.manifest.shards == remote.manifest.shards == expected.manifest.shards


@pytest.mark.parametrize(
    "options", [dict(backend="te", cp_size=2, max_documents=5), dict(share_prefixes=True)]
)
def test_a_pair_stays_in_one_pack(tmp_path, options):
    answers = [f" {n % 7}{text[:30]}" for n, text in enumerate(texts(200, median=10))]
    rows = [
        {"prompt": f"Q{n % 20}?", "chosen": answers[2 * n], "rejected": answers[2 * n + 1]}
        for n in range(100)
    ]
    dataset = build(write_rows(tmp_path / "a.jsonl", rows), tmp_path / "out", **options)
    seen = Counter()
    for pack in dataset:
        assert len(pack.cu_seqlens) - 1 <= options.get("max_documents", 128)
        members = {divmod(int(d.origin["row"]), 1 << 40): d for d in pack.documents()}
        for (member, row), document in members.items():
            other, reply = members[1 - member, row], rows[row][("chosen", "rejected")[member]]
            assert document.input_ids.tolist() == ids_of(rows[row]["prompt"] + reply)
            assert document.group == other.group
            assert (document.positions[2] == other.positions[2]) == ("share_prefixes" in options)
            seen[row] += 1
    assert seen == dict.fromkeys(range(100), 2)


def test_plan_gives_the_saving_and_a_plain_build_mentions_it(tmp_path, cli):
    source = write_texts(tmp_path / "a.jsonl", replies())
    flags = [source, "--tokenizer", "bytes", "--pack-size", 512, "--workers", 1]
    plain = cli("build", *flags, "--backend", "magi", "--out", tmp_path / "whole").stdout
    whole, trees = thdpack.open(tmp_path / "whole"), build(source, tmp_path / "trees", **SHARE)
    totals = trees.manifest.totals
    assert "--share-prefixes would save" in plain
    assert "--share-prefixes would save" in cli("plan", *flags).stdout
    saving = totals.shared / whole.manifest.totals.real
    assert whole.manifest.description.shareable == pytest.approx(saving, abs=0.03)

    te, magi = json.loads(cli("plan", *flags, "--share-prefixes", "--json").stdout)["layouts"]
    assert (te["packs"], te["share_prefixes"]) == (len(whole), False)
    assert (magi["packs"], magi["packs_unshared"]) == (len(trees), len(whole))
    assert (magi["tokens"]["real"], magi["shared_tokens"]) == (totals.real, totals.shared)
    table = cli("plan", *flags, "--share-prefixes").stdout
    assert [str(len(whole)), str(len(trees))] == table.splitlines()[-3].split()[3:5]
    assert "magi or torch" in cli("plan", *flags, "--share-prefixes", "--backend", "te").stderr
    (tmp_path / "n.txt").write_text("5\n")
    refused = cli("plan", "--lengths", tmp_path / "n.txt", "--pack-size", 8, "--share-prefixes")
    assert "need sources" in refused.stderr
