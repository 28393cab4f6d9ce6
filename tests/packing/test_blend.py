import dataclasses
import shutil
from fractions import Fraction

import numpy as np
import pytest

import thdpack
from thdpack.packing.blend import Blend, Stage
from thdpack.packing.dataset import Dataset
from thdpack.packing.errors import ThdpackError
from thdpack.packing.format.manifest import TokenizerRecord
from thdpack.packing.single_pack import read_single_pack
from thdpack.packing.storage import Location

YAML = """\
stages:
  - steps: 1000
    datasets: {web: 3, 010: 1}
  - global_batch: 8  # no end
    datasets: {./web/: 0.1, long: 20%, 010: 0}
"""
TOML = """\
[[stages]]
steps = 1_000
datasets = {web = 3, 010 = 1}
[[stages]]
global-batch = 8
datasets = {"./web/" = 0.1, long = 0.2}
"""
MERGED = """\
stages:
  - {steps: 1e3, datasets: &first {web: 3, 010: 1}}
  - {global_batch: 8, datasets: {<<: *first, web: 1/3, long: 2/3, 010: 0}}
"""
STAGES = [
    Stage(steps=1000, global_batch=None, weights={0: Fraction(3, 4), 1: Fraction(1, 4)}),
    Stage(steps=None, global_batch=8, weights={0: Fraction(1, 3), 2: Fraction(2, 3)}),
]


@pytest.fixture(scope="module")
def folder(make_dataset, tmp_path_factory):
    folder = tmp_path_factory.mktemp("blend")
    for number, (name, backend) in enumerate({"web": "te", "010": "magi", "long": "magi"}.items()):
        dataset = make_dataset([[number + 1] * 3] * 9, pack_size=8, backend=backend, cp_size=2)
        shutil.move(dataset, folder / name)
    return folder


@pytest.mark.parametrize(("name", "text"), [("a.yaml", YAML), ("b.TOML", TOML), ("c.yml", MERGED)])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_read_as_written_with_paths_from_its_folder(folder, name, text, encoding):
    (folder / name).write_text(text, encoding, newline="\r\n")
    blend = Blend(folder / name)
    assert (blend.stages, blend.names) == (STAGES, ["web", "010", "long"])
    assert [int(dataset[0].input_ids[0]) for dataset in blend.datasets] == [1, 2, 3]


def test_a_dict_takes_paths_open_datasets_and_numpys_numbers(folder):
    datasets = {folder / "web": np.float32(0.75), Dataset(folder / "010"): Fraction(1, 4)}
    assert Blend({"stages": [{"steps": np.int64(1000), "datasets": datasets}]}).stages == STAGES[:1]


def test_a_remote_file_names_datasets_beside_it(folder, tmp_path):
    store = Location(f"memory://{tmp_path.name}")
    store.fs.put(f"{folder}/", f"{store.path}/data", recursive=True)
    (store / "blends/a.yaml").write(b"stages: [datasets: {../data/web: 1, ./../data/long/: 1}]")
    blend = Blend(store / "blends/a.yaml", tmp_path)
    assert [str(d.location) for d in blend.datasets] == [f"{store}/data/web", f"{store}/data/long"]
    store.remove()


def test_what_takes_no_blend_says_where_it_goes(folder, tmp_path):
    (folder / "a.yaml").write_text(YAML)
    with pytest.raises(ThdpackError, match=r"was given a blend.*thdpack.load"):
        thdpack.open(folder / "a.yaml")
    with pytest.raises(ThdpackError, match=r"This is a blend.*thdpack train"):
        thdpack.build(folder / "a.yaml", out=tmp_path, pack_size=8, backend="torch")


def test_a_dataset_may_be_named_like_a_blend(folder, tmp_path):
    assert Blend(shutil.copytree(folder / "web", tmp_path / "web.yaml")).is_dataset


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("steps", "step", "line 2, stage 1: The key `step` is unknown here. Did you mean `steps`"),
        ("stages:", "steps: 5\nstages:", "line 1: The key `steps` .* Put it inside a stage"),
        ("010: 1", "web: 1", "line 3: `web` is also on line 3"),
        ("010: 1", "./web: 1", "line 3, stage 1: web and ./web are the same dataset"),
        ("010: 1", "gone: 1", "line 3, stage 1: .*gone does not exist"),
        ("010: 1", "bad.yaml: 1", "bad.yaml is no packed dataset"),
        ("web: 3", "web: -3", "line 3, stage 1: The weight of `web` is `-3`"),
        ("web: 3", "web: .inf", "The weight of `web` is `.inf`"),
        ("web: 3", "web: true", "The weight of `web` is `true`"),
        ("web: 3", "web: 0,5", "The weight of `5` is missing. .* no comma"),
        ("web: 3", "web:3", "Put a space after the colon"),
        ("3, 010: 1", "0", "Every weight is 0"),
        ("{web: 3, 010: 1}", "[web]", "line 3, stage 1: A stage needs `datasets`"),
        ("1000", "0", "`steps` is `0`"),
        ("1000", "1.000", "`steps` is `1.000`"),
        ("1000", "", "stage 1: Give this stage `steps`"),
        ("8 ", "2.5 ", "line 4, stage 2: `global_batch` is `2.5`"),
        ("stages", "sources", "This is a recipe"),
        ("  - steps", "\t- steps", "line 2: This is not valid YAML"),
        ("web: 3", "web:\N{NO-BREAK SPACE}3", "line 3 has a no-break space"),
        (YAML, "", "A blend needs `stages`"),
        (YAML, "stages: &a [*a]", "cannot be parsed"),
    ],
)
def test_a_mistake_is_named_with_its_place(folder, old, new, said):
    (folder / "bad.yaml").write_text(YAML.replace(old, new, 1))
    with pytest.raises(ThdpackError, match=said) as error:
        Blend(folder / "bad.yaml")
    assert str(error.value).startswith(str(folder / "bad.yaml"))


def test_other_tokenizers_and_other_layouts_are_refused_by_name(folder, tmp_path):
    for name in ("web", "long"):
        manifest = Dataset(shutil.copytree(folder / name, tmp_path / name)).manifest
        record = TokenizerRecord(name=f"{name}-bpe", hash=name, eos_id=0, engines=[], stored=None)
        manifest = dataclasses.replace(manifest, tokenizer=record)
        (tmp_path / name / "manifest.json").write_bytes(manifest.to_json())
    with pytest.raises(ThdpackError, match=r"web was built with web-bpe .*long with long-bpe"):
        Blend({"stages": [{"datasets": {tmp_path / "web": 1, tmp_path / "long": 1}}]})
    blend = Blend({"stages": [{"datasets": {folder / n: 1 for n in ("web", "010", "long")}}]})
    blend.require("magi", 2)
    with pytest.raises(ThdpackError, match=r"(?s)010 cannot be read by te.*long cannot be read"):
        blend.require("te", 2)


def test_validation_splits_are_found_by_their_datasets_number(folder, tmp_path):
    rows = [{"input_ids": [n + 1] * 4} for n in range(40)]
    built = thdpack.build(
        rows, out=tmp_path / "split", pack_size=8, backend="torch", validation=0.25, workers=1
    )
    ((number, split),) = (
        Blend({"stages": [{"datasets": {folder / "web": 1, built: 1}}]}).validation().items()
    )
    assert (number, split.manifest.fingerprint) == (1, built.manifest.validation)


@pytest.mark.parametrize("masks", [None, [[0, 0, 1], [0, 1], [0, 0, 0, 1, 1, 0, 1, 1]]])
def test_a_single_pack_is_whole_or_is_not_given(make_dataset, masks):
    documents = [[1, 2, 3], [4, 5], [6] * 8]
    path = make_dataset(documents, masks=masks, pack_size=8, backend="te", cp_size=2)
    dataset, (file,) = Dataset(path), path.glob("shards/*")
    good, refused = file.read_bytes(), 0

    def values(pack):
        arrays = pack.input_ids, pack.loss_mask, pack.cu_seqlens, pack.cu_seqlens_padded
        return [array.tolist() for array in (*arrays, pack.origins["source"])]

    expected = values(Dataset(path)[0])
    assert values(read_single_pack(dataset, 0)) == expected
    for at in range(0, len(good), 3):
        file.write_bytes(good[:at] + bytes([good[at] ^ 1 << at % 8]) + good[at + 1 :])
        pack = read_single_pack(dataset, 0)
        assert pack is None or values(pack) == expected
        refused += pack is None
    assert refused
