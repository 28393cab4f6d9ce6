"""Length bands and deduplication, against plain Python over the same documents."""

import json

import built
import numpy as np
import pytest
from built import build, count, ids_of, ledger, texts, write_rows, write_texts

import thdpack
from thdpack import ThdpackError
from thdpack.packing.format.ledger import Count
from thdpack.pipelines.corpus import spill_set
from thdpack.pipelines.stages import choose, deduplicate, encode, plan, read


def size(documents):
    return count(len(documents), sum(len(ids_of(text)) for text in documents))


def stored(folder):
    """Texts by (source, row, copy)."""
    return {key: bytes(ids[:-1]).decode() for key, ids in built.documents(folder).items()}


def both_sides(folder):
    return stored(folder) | stored(folder / "validation")


def firsts(*sources):
    """The first of each text, by (source, row, 0)."""
    first = {}
    for source, documents in enumerate(sources):
        for row, text in enumerate(documents):
            first.setdefault(text, (source, row, 0))
    return {key: text for text, key in first.items()}


def drawn(number, seed):
    """Texts from a pool of 200, so that many come twice. Some are longer than a pack."""
    pool = texts(200)
    return [pool[at] for at in np.random.default_rng(seed).integers(len(pool), size=number)]


@pytest.fixture
def overlapping(tmp_path):
    parts = drawn(300, seed=1), drawn(200, seed=2)
    return parts, [write_texts(tmp_path / f"{n}.jsonl", part) for n, part in enumerate(parts)]


@pytest.mark.parametrize("packed", [False, True])
def test_a_band_takes_whole_documents_and_includes_its_ends(tmp_path, cli, packed):
    documents = ["x" * length for length in range(1, 60)]
    source, flags = write_texts(tmp_path / "a.jsonl", documents), ["--tokenizer", "bytes"]
    if packed:
        source, flags = build(source, tmp_path / "packed", pack_size=8).location, []
    flags += ["--min-length", 20, "--max-length", 40, "--pack-size", 16, "--backend", "magi"]
    result = cli("build", source, *flags, "--workers", 1, "--out", tmp_path / "out")
    assert list(stored(tmp_path / "out").values()) == documents[18:39]
    assert ledger(tmp_path / "out")["dropped"] == {
        "below_min_length": size(documents[:18]),
        "above_max_length": size(documents[39:]),
    }
    assert "18 documents" in result.output and "min_length" in result.output.replace("-", "_")
    settings = built.manifest(tmp_path / "out")["sources"][0]["settings"]
    assert (settings["min_length"], settings["max_length"]) == (20, 40)
    assert cli("verify", tmp_path / "out").exit_code == 0


@pytest.mark.parametrize("packed", [False, True])
def test_weights_count_only_what_is_in_the_band(tmp_path, packed):
    documents = texts(600)
    source = write_texts(tmp_path / "a.jsonl", documents)
    if packed:
        source = build(source, tmp_path / "packed").location
    recipe = f"""
        tokens: 40k
        sources:
          - {{path: {source}, max_length: 199, weight: 1}}
          - {{path: {source}, min_length: 200, weight: 3}}
    """
    (tmp_path / "mix.yaml").write_text(recipe)
    dataset = build(tmp_path / "mix.yaml", tmp_path / "out", partition_documents=500)
    tokens = [0, 0]
    for (number, *_), ids in built.documents(tmp_path / "out").items():
        assert number == (len(ids) >= 200)
        tokens[number] += len(ids)
    assert 0 <= 10_000 - tokens[0] < 200 and 0 <= 30_000 - tokens[1] <= max(map(len, documents))
    assert dataset.manifest.planning.partitions <= 2  # the long documents alone are repeated
    names = [each.name.rpartition("a.jsonl ")[2] for each in dataset.manifest.sources]
    assert names == ["(1 to 199 tokens)", "(200 tokens or more)"]


def test_a_band_that_takes_nothing_is_named(tmp_path):
    with pytest.raises(ThdpackError, match=r"of the 2 read \(2 below_min_length\).*--min-length"):
        build(iter(["a", "b"]), tmp_path / "out", min_length=3)
    with pytest.raises(ThdpackError, match=r"\(2 above_max_length\).*--max-length"):
        build(iter(["aa", "bb"]), tmp_path / "out", max_length=2)
    recipe = {"sources": [{"rows": ["a"], "weight": 1, "min_length": 9}]}
    with pytest.raises(ThdpackError, match=r"\(1 below_min_length\).*\(9 tokens or more\)"):
        build(recipe, tmp_path / "out")


def test_a_document_outside_the_band_is_no_overlong_error(tmp_path):
    build(iter(["a", "b" * 500]), tmp_path / "out", overlong="error", max_length=128)
    assert stored(tmp_path / "out") == {(0, 0, 0): "a"}
    with pytest.raises(ThdpackError, match="2: the document has 501 tokens"):
        build(iter(["a", "b" * 500]), tmp_path / "wide", overlong="error", max_length=600)


@pytest.mark.parametrize("option", [{"min_length": 30}, {"deduplicate": True}])
def test_a_change_of_either_is_not_up_to_date(tmp_path, overlapping, option):
    _, files = overlapping
    build(files, tmp_path / "out")
    with pytest.raises(ThdpackError, match=f"changed: --{next(iter(option)).replace('_', '-')}"):
        build(files, tmp_path / "out", **option)


def test_the_first_of_equal_documents_is_kept_however_the_work_is_cut(
    tmp_path, overlapping, monkeypatch
):
    parts, files = overlapping
    options = dict(deduplicate=True, partition_documents=60, validation=0.2)
    build(files, tmp_path / "out", **options)
    expected = firsts(*parts)
    assert both_sides(tmp_path / "out") == expected
    for number, part in enumerate(parts):
        lost = [text for row, text in enumerate(part) if (number, row, 0) not in expected]
        own = ledger(tmp_path / "out", number)
        assert (own["read"], own["dropped"]["duplicate"]) == (size(part), size(lost))
        assert own["dropped"]["held_out"] == ledger(tmp_path / "out/validation", number)["kept"]

    build(files, tmp_path / "workers", workers=2, **options)
    monkeypatch.setattr(read, "MIN_TASK_BYTES", 1 << 12)
    monkeypatch.setattr(encode, "SPILL_SIZE", Count(10, 1 << 28))
    monkeypatch.setattr(spill_set, "CHUNK_TOKENS", 500)
    build(files, tmp_path / "recut", **options)
    for name in ("workers", "recut"):
        assert built.all_files(tmp_path / name) == built.all_files(tmp_path / "out")


def test_no_task_holds_more_than_about_a_partition(tmp_path, monkeypatch):
    """Half of the rows are one document, which hashes to one section."""
    held, reduce = [], deduplicate._first_in_each_source
    monkeypatch.setattr(
        deduplicate, "_first_in_each_source", lambda own: held.append(len(own)) or reduce(own)
    )
    rows = (text for number in range(2000) for text in (str(number), "again"))
    build(rows, tmp_path / "out", deduplicate=True, partition_documents=200)
    assert len(stored(tmp_path / "out")) == 2001 and max(held) <= 200


def test_masks_tell_documents_apart_and_formats_do_not(tmp_path):
    ids = ids_of("abc")
    masks = [[1, 1, 1, 1], [0, 1, 1, 1], [0, 0, 1, 1], [1, 0, 1, 1]]
    rows = [{"input_ids": ids, "loss_mask": mask} for mask in masks]
    packed = build(iter(["abc", "d"]), tmp_path / "packed")
    build([iter(["abc"]), iter(rows), packed], tmp_path / "out", deduplicate=True)
    assert list(built.documents(tmp_path / "out")) == [(0, 0, 0), (1, 2, 0), (2, 1, 0)]


def test_a_mixture_repeats_and_budgets_the_distinct_documents(tmp_path, overlapping):
    parts, files = overlapping
    recipe = {"sources": [{"path": files[0], "repeat": 2}, {"path": files[1], "weight": 1}]}
    dataset = build(recipe, tmp_path / "out", deduplicate=True, tokens=40_000)
    found, expected = stored(tmp_path / "out"), firsts(*parts)
    assert {key: text for key, text in found.items() if not key[2]} == expected
    assert sum(key[0] == 0 for key in found) == 2 * len(set(parts[0]))
    assert 0 <= 40_000 - dataset.manifest.totals.real <= max(map(len, parts[1]))


def test_a_repack_keeps_a_mixtures_repeats_and_compares_joined_pieces(tmp_path, overlapping, capfd):
    parts, files = overlapping
    recipe = {"sources": [{"path": file, "repeat": 1.5} for file in files]}
    mixed = build(recipe, tmp_path / "mixed", pack_size=32)
    options = dict(deduplicate=True, partition_documents=300)
    build(mixed, tmp_path / "out", quiet=False, **options)
    assert "which --deduplicate keeps" in capfd.readouterr().err
    expected = firsts(*parts)
    copies = {k: t for k, t in stored(tmp_path / "mixed").items() if (*k[:2], 0) in expected}
    assert stored(tmp_path / "out") == copies != expected
    build({"sources": [{"path": mixed, "repeat": 1}]}, tmp_path / "once", **options)
    assert stored(tmp_path / "once") == expected


def test_an_input_that_is_listed_with_two_bands_is_no_duplicate_of_itself(tmp_path, overlapping):
    (documents, others), (file, other) = overlapping
    sources = [{"path": file}, {"path": other}, {"path": file, "min_length": 60}, {"path": file}]
    options = dict(deduplicate=True, validation=0.2, partition_documents=100)
    dataset = build({"sources": sources}, tmp_path / "out", **options)
    trained, held_out = stored(tmp_path / "out"), stored(tmp_path / "out/validation")
    long = {(2, row, 0): t for (s, row, _), t in trained.items() if s == 0 and len(t) + 1 >= 60}
    assert trained | held_out == firsts(documents, others) | long and long
    assert not set(trained.values()) & set(held_out.values())
    build(dataset, tmp_path / "again", **options)
    assert stored(tmp_path / "again") == trained


def test_a_document_outside_its_band_does_not_displace_its_duplicate(tmp_path):
    sources = [{"rows": ["long text", "a"], "max_length": 3}, {"rows": ["a", "long text"]}]
    build({"sources": sources}, tmp_path / "out", deduplicate=True)
    assert stored(tmp_path / "out") == {(0, 1, 0): "a", (1, 1, 0): "long text"}


def test_a_weighted_source_of_only_duplicates_is_named(tmp_path):
    recipe = {"sources": [{"rows": ["a"], "weight": 1}, {"rows": ["a", "a"], "weight": 1}]}
    with pytest.raises(ThdpackError, match=r"list 2 has a weight .* \(2 duplicate\)"):
        build(recipe, tmp_path / "out", deduplicate=True)


def test_no_turn_of_a_conversation_is_on_both_sides(tmp_path):
    """A conversation goes where its first document goes, so equal later ones could be parted."""
    (tmp_path / "t.jinja").write_text(
        "{% for m in messages %}{{ m.role }}:"
        "{{ m.content if loop.last else m.content.split('|')[-1] }};{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    roles, turns = ["user", "assistant"] * 2, (["q", f"{n}|a", "bye", "ok"] for n in range(20))
    rows = [
        {
            "messages": [
                {"role": role, "content": text} for role, text in zip(roles, own, strict=True)
            ]
        }
        for own in turns
    ]
    options = dict(targets="each", chat_template=tmp_path / "t.jinja", validation=0.5)

    def on_both_sides(out, **more):
        build(write_rows(tmp_path / "a.jsonl", rows), out, **options, **more)
        return set(stored(out).values()) & set(stored(out / "validation").values())

    assert on_both_sides(tmp_path / "all")
    assert not on_both_sides(tmp_path / "distinct", deduplicate=True)


def test_a_resumed_build_hashes_again_only_what_was_damaged(tmp_path, overlapping, monkeypatch):
    parts, files = overlapping
    options, hashed, run = (
        dict(deduplicate=True, partition_documents=100),
        [],
        deduplicate.HashTask.run,
    )
    with monkeypatch.context() as patch:
        patch.setattr(choose.ChooseTask, "run", lambda task: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            build(files, tmp_path / "out", **options)
    (records,) = tmp_path.glob("out/.thdpack-work/choose/*.hash-1.records")
    records.write_bytes(records.read_bytes()[::-1])
    monkeypatch.setattr(deduplicate.HashTask, "run", lambda t: hashed.append(t.number) or run(t))
    build(files, tmp_path / "out", pack_size=64, **options)
    assert hashed == [1] and stored(tmp_path / "out") == firsts(*parts)


def test_an_object_store_as_scratch_gives_the_same_files(tmp_path, overlapping, s3):
    options = dict(deduplicate=True, min_length=10, partition_documents=200)
    build(overlapping[1], tmp_path / "disk", **options)
    build(overlapping[1], tmp_path / "remote", scratch=f"{s3}/scratch", **options)
    assert built.all_files(tmp_path / "remote") == built.all_files(tmp_path / "disk")


def test_plan_counts_what_the_build_does(tmp_path, overlapping, cli):
    options = dict(min_length=20, max_length=300, deduplicate=True, partition_documents=50)
    dataset = build(overlapping[1], tmp_path / "out", **options)
    common = dict(pack_sizes=[128], backends=["magi"], workers=1, quiet=True)
    (cost,) = thdpack.plan(overlapping[1], tokenizer="bytes", **common, **options)
    first, second = (source.ledger for source in dataset.manifest.sources)
    assert (cost.totals, cost.ledger) == (dataset.manifest.totals, first + second)

    (tmp_path / "lengths.json").write_text(json.dumps([0, 5, 20, 300, 301]))
    (cost,) = thdpack.plan(
        lengths=tmp_path / "lengths.json", min_length=20, max_length=300, **common
    )
    assert cost.ledger.kept == Count(2, 320) and cost.ledger.balances
    assert set(cost.ledger.dropped) == {"empty", "below_min_length", "above_max_length"}
    with pytest.raises(ThdpackError, match="need sources"):
        thdpack.plan(lengths=[5], deduplicate=True, **common)


def test_weights_and_kept_fields_tell_documents_apart_and_survive(tmp_path):
    plain = {"input_ids": [1, 2, 3]}
    rows = [
        plain | {"reward": reward, "weights": weights}
        for reward, weights in [
            (0.0, [1, 1, 1]),
            (-0.0, [0.5, 1, 1]),  # the same, since a first token is no target
            (2.0, [1, 1, 1]),
            (2.0, [1, 0.5, 1]),
            (2.0, [1, 0.5, 1]),
        ]
    ]
    weighted = [plain | {"weights": [1, 1, 0.5]}, plain | {"weights": [1, 1, 1]}]
    sources = [[plain], weighted, {"rows": rows, "keep_fields": ["reward"]}]
    dataset = build({"sources": sources}, tmp_path / "out", deduplicate=True)
    (pack,) = dataset
    found = {
        (int(origin["source"]), int(origin["row"])): (str(reward), weights[1:].tolist())
        for origin, reward, weights in zip(
            pack.origins, pack.document_fields["reward"], pack.weights.reshape(-1, 3), strict=True
        )
    }
    assert found == {
        (0, 0): ("nan", [1, 1]),
        (1, 0): ("nan", [1, 0.5]),
        (2, 0): ("0.0", [1, 1]),
        (2, 2): ("2.0", [1, 1]),
        (2, 3): ("2.0", [0.5, 1]),
    }
    twice = build([dataset, dataset], tmp_path / "twice", deduplicate=True)
    assert built.shard_bytes(twice.location.path) == built.shard_bytes(tmp_path / "out")


def test_sharing_is_refused_for_te_and_can_change_without_tokenizing_again(tmp_path, monkeypatch):
    source = write_texts(tmp_path / "a.jsonl", [f"{'alike ' * 15}{n}" for n in range(9)])
    with pytest.raises(ThdpackError, match="--backend magi or torch"):
        build(source, tmp_path / "out", share_prefixes=True, backend="te")
    with monkeypatch.context() as patch:
        patch.setattr(plan.PlanTask, "run", lambda task: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            build(source, tmp_path / "out")
    monkeypatch.setattr(encode.TokenizeTask, "run", lambda task: 1 / 0)
    trees = build(source, tmp_path / "out", share_prefixes=True)
    assert (len(trees), len(build(trees, tmp_path / "flat"))) == (1, 9)


def test_a_source_that_loses_everything_is_warned_of(tmp_path, capsys):
    sources = [{"rows": ["a", "long text"], "name": name} for name in ("old", "new")]
    build({"sources": sources}, tmp_path, deduplicate=True, max_length=5)
    (warning,) = capsys.readouterr().err.splitlines()
    assert warning.endswith("no document left (1 above_max_length, 1 duplicate).")
    assert "new" in warning
