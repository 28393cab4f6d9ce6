"""What a build may and may not do to its output folder."""

import errno
import os
import shutil

import built
import pytest
from built import all_files, build, ids_of, texts, write_rows, write_texts

import thdpack
from thdpack import ThdpackError
from thdpack.packing.storage import Location
from thdpack.pipelines.driver.lock import exclusive
from thdpack.pipelines.stages.encode import TokenizeTask


def visible(folder):
    return {name: data for name, data in all_files(folder).items() if name[0] != "."}


@pytest.mark.parametrize("name", ["notes.txt", "manifest.json", "shards/mine.arrow"])
def test_a_folder_that_is_no_dataset_is_left_alone(tmp_path, name):
    write_rows(tmp_path / "out" / name, [{"mine": True}])
    before = all_files(tmp_path / "out")
    with pytest.raises(ThdpackError, match="is not a dataset"):
        build([{"text": "a"}], tmp_path / "out", overwrite=True)
    assert all_files(tmp_path / "out") == before


def test_a_dataset_is_replaced_only_when_asked(tmp_path, cli):
    source, out = write_texts(tmp_path / "a.jsonl", texts(100)), tmp_path / "out"
    build(source, out, validation=0.2, shard_tokens=1024)
    (out / "notes.txt").write_text("mine")
    before = all_files(out)
    build(source, out, validation=0.2, shard_tokens=1024)  # up to date
    with pytest.raises(ThdpackError, match="--overwrite"):
        build(source, out)
    assert all_files(out) == before
    build(source, out, overwrite=True)
    build(source, tmp_path / "fresh")
    assert all_files(out) == all_files(tmp_path / "fresh") | {"notes.txt": b"mine"}
    assert not (out / "validation").exists()


def test_overwrite_mends_a_damaged_dataset(tmp_path):
    source, out = write_texts(tmp_path / "a.jsonl", texts(50)), tmp_path / "out"
    build(source, out)
    before = all_files(out)
    next(out.glob("shards/*")).write_bytes(b"damaged")
    (out / "manifest.json").write_text("{")
    build(source, out, overwrite=True)
    assert all_files(out) == before


def test_bad_input_does_not_harm_the_dataset_there(tmp_path):
    build(write_texts(tmp_path / "a.jsonl", texts(50)), out := tmp_path / "out")
    before = all_files(out)
    with pytest.raises(ThdpackError, match="line 2"):
        build(write_rows(tmp_path / "b.jsonl", [{"text": "a"}, {"text": 1}]), out, overwrite=True)
    assert all_files(out) == before


def test_a_full_disk_at_any_write_leaves_one_whole_dataset(tmp_path, monkeypatch, cli):
    old, new = (write_texts(tmp_path / f"{n}.jsonl", texts(60, seed=n)) for n in (0, 1))
    options = dict(validation=0.2, shard_tokens=2048, overwrite=True)
    build(new, tmp_path / "expected", **options)
    real_replace, targets, outcomes = os.replace, None, set()

    def replace(source, target):
        if targets is not None:
            targets.setdefault(target, len(targets) + 1)
            if targets[target] == failing:
                raise OSError(errno.ENOSPC, "No space left on device")
        real_replace(source, target)

    monkeypatch.setattr(os, "replace", replace)
    for failing in range(1, 100):
        build(old, out := tmp_path / f"out{failing}", **options)
        before, targets = visible(out), {}
        try:
            build(new, out, **options)
            break
        except ThdpackError as error:
            assert "No space is left" in str(error)
        targets = None
        outcomes.add("old" if visible(out) == before else "new")
        assert visible(out) == before or built.manifest(out) == built.manifest(
            tmp_path / "expected"
        )
        build(new, out, **options)
        assert all_files(out) == all_files(tmp_path / "expected")
    assert failing > 15 and outcomes == {"old", "new"}


def test_two_builds_cannot_share_a_folder(tmp_path):
    with exclusive(Location(tmp_path), print), pytest.raises(ThdpackError, match="Another build"):
        build([{"text": "a"}], tmp_path)
    assert os.listdir(tmp_path) == []


def test_mended_input_is_read_again_and_the_rest_is_kept(tmp_path, monkeypatch):
    good, bad = write_texts(tmp_path / "a.jsonl", ["old"]), tmp_path / "b.jsonl"
    other = write_texts(tmp_path / "c.jsonl", ["kept"])
    write_rows(bad, [{"text": "b"}, {"text": None}])
    with pytest.raises(ThdpackError):
        build([good, other, bad], tmp_path / "out")
    with pytest.raises(ThdpackError, match="unfinished build"):
        thdpack.open(tmp_path / "out")
    times = good.stat()
    write_texts(good, ["new"])  # the same size and modification time
    os.utime(good, ns=(times.st_atime_ns, times.st_mtime_ns))
    write_texts(bad, ["b"])
    ran, run = [], TokenizeTask.run
    monkeypatch.setattr(
        TokenizeTask,
        "run",
        lambda task: ran.extend(each.label for each in task.portion) or run(task),
    )
    build([good, other, bad], tmp_path / "out")
    assert ran == [str(good), str(bad)]
    assert list(built.documents(tmp_path / "out").values()) == list(
        map(ids_of, ["new", "kept", "b"])
    )


def test_an_edited_template_is_noticed(tmp_path):
    messages = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
    source, template = (
        write_rows(tmp_path / "a.jsonl", [{"messages": messages}]),
        tmp_path / "t.jinja",
    )
    body = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    body += "{% if add_generation_prompt %}assistant: {% endif %}"
    template.write_text(body)
    build(source, tmp_path / "out", chat_template=template)
    template.write_text(body.replace(": ", "> "))
    with pytest.raises(ThdpackError, match="--overwrite"):
        build(source, tmp_path / "out", chat_template=template)
    build(source, tmp_path / "out", chat_template=template, overwrite=True)
    assert built.documents(tmp_path / "out")[0, 0, 0] == ids_of("user> q") + ids_of("assistant> a")


def test_a_resumed_build_keeps_its_date(tmp_path):
    messages = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
    source, template = (
        write_rows(tmp_path / "a.jsonl", [{"messages": messages}]),
        tmp_path / "t.jinja",
    )
    template.write_text(
        "{{ strftime_now('%Y') }}{% for m in messages %}{{ m.role }}: {{ m.content }}"
        "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
    )
    write_rows(tmp_path / "out/.thdpack-work/started.json", [{"date": "1999-12-31", "workers": 1}])
    build(source, tmp_path / "out", chat_template=template)
    assert bytes(built.documents(tmp_path / "out")[0, 0, 0][:4]) == b"1999"


def test_a_file_that_changes_during_the_build_is_refused(tmp_path, monkeypatch):
    source, run = write_texts(tmp_path / "a.jsonl", ["one"]), TokenizeTask.run
    monkeypatch.setattr(TokenizeTask, "run", lambda t: write_texts(source, ["1", "2"]) and run(t))
    with pytest.raises(ThdpackError, match="changed while it was being read"):
        build(source, tmp_path / "out")


def test_scratch_elsewhere_is_cleared_and_nothing_else_in_it(tmp_path):
    write_rows(tmp_path / "scratch/mine.jsonl", [{}])
    build([{"text": "a"}], tmp_path / "out", scratch=tmp_path / "scratch")
    assert os.listdir(tmp_path / "scratch") == ["mine.jsonl"]
    assert built.documents(tmp_path / "out") == {(0, 0, 0): ids_of("a")}


def test_a_dataset_that_was_built_into_the_validation_folder_is_left_alone(tmp_path):
    source, out = write_texts(tmp_path / "a.jsonl", texts(50)), tmp_path / "out"
    build(source, out)
    build([{"text": "mine"}], out / "validation")
    before = all_files(out / "validation")
    build(source, out, seed=1, overwrite=True)
    with pytest.raises(ThdpackError, match="a dataset of its own"):
        build(source, out, validation=0.5, overwrite=True)
    assert all_files(out / "validation") == before


@pytest.mark.parametrize("name", ["shards", "validation"])
def test_nothing_is_deleted_through_a_link(tmp_path, name):
    source, out = write_texts(tmp_path / "a.jsonl", texts(50)), tmp_path / "out"
    build(source, tmp_path / "other", validation=0.5)
    build(source, out, validation=0.2)
    before = all_files(tmp_path / "other")
    shutil.rmtree(out / name)
    (out / name).symlink_to(tmp_path / "other" / name)
    with pytest.raises(ThdpackError, match="is a link"):
        build(source, out, validation=0.3, overwrite=True)
    if name == "validation":
        build(source, out, overwrite=True)
    assert all_files(tmp_path / "other") == before


def stop_before_commit(monkeypatch, source, out, **options):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("thdpack.pipelines.driver.build.commit", lambda *_: 1 / 0)
        build(source, out, **options)


def test_a_build_resumes_after_an_attempt_without_its_scratch_folder(tmp_path, monkeypatch):
    source, out = write_texts(tmp_path / "a.jsonl", ["a"]), tmp_path / "out"
    stop_before_commit(monkeypatch, source, out, scratch=tmp_path / "scratch")
    stop_before_commit(monkeypatch, source, out)
    build(source, out, scratch=tmp_path / "scratch")
    assert built.documents(out) == {(0, 0, 0): ids_of("a")}


def test_purged_work_is_done_again(tmp_path, monkeypatch):
    source, out = write_texts(tmp_path / "a.jsonl", ["a"]), tmp_path / "out"
    stop_before_commit(monkeypatch, source, out, scratch=tmp_path / "scratch")
    next(tmp_path.glob("scratch/*/layout/*.index")).unlink()
    build(source, out, scratch=tmp_path / "scratch")
    assert built.documents(out) == {(0, 0, 0): ids_of("a")}
