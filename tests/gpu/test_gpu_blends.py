"""A compiled run whose second stage has longer packs, and whose context is extended by YaRN."""

import json

import pytest
from training_runs import options_for, run_all, write_inputs

import thdpack

pytestmark = pytest.mark.gpu

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}


def test_the_pack_size_may_change_between_stages(tmp_path):
    for library in ("transformer_engine", "magi_attention"):
        pytest.importorskip(library)
    write_inputs(tmp_path)
    stages = []
    for size in (512, 2048):
        layout = {"pack_size": size, "backend": "te", "out": tmp_path / f"packs-{size}"}
        thdpack.build(tmp_path / "text.jsonl", tokenizer="bytes", workers=1, **layout)
        stages.append({"steps": 3, "datasets": {f"packs-{size}": 1}})
    (blend := tmp_path / "blend.yaml").write_text(json.dumps({"stages": stages}))
    longer = {"rope_parameters": YARN, "max_position_embeddings": 2048}
    common = {"dataset": str(blend), "steps": 6, "model_config": longer}
    runs = [options_for(tmp_path, name, backend=name, **common) for name in ("te", "magi")]
    plain = {"backend": "torch", "dtype": "float32", "compile": False}
    *compiled, wanted = run_all([*runs, options_for(tmp_path, "float32", **plain, **common)], 1)
    print(compiled, wanted)
    assert len(wanted) == 6
    for losses in compiled:
        assert losses == pytest.approx(wanted, rel=5e-3)
