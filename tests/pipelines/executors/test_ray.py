"""Real Ray, on loopback, with usage reporting and metadata look-ups off (see `start_private`)."""

import json
import os
import subprocess
import sys
import types
from pathlib import Path

import built
import pytest
from built import build

from thdpack import ThdpackError

ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}


def run(*arguments):
    command = list(map(str, [sys.executable, *arguments]))
    return subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=600)


def test_an_instance_of_its_own_reports_a_bad_row(tmp_path):
    source = built.write_texts(tmp_path / "a.jsonl", ["one", 2])
    flags = ["--tokenizer", "bytes", "--pack-size", 8, "--backend", "magi", "--workers", 1]
    result = run(
        "-m", "thdpack", "build", source, *flags, "--executor=ray", "--out", tmp_path / "o"
    )
    assert result.returncode == 1 and "a.jsonl, line 2: " in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("address", [None, "auto"])
def test_a_start_that_times_out_is_explained(address, tmp_path, monkeypatch):
    def init(**_):
        raise Exception("The current node timed out during startup.")

    stalled = types.SimpleNamespace(init=init, is_initialized=lambda: False, shutdown=lambda: None)
    monkeypatch.setitem(sys.modules, "ray", stalled)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    remedy = "--ray-address" if address else "--executor ray"
    with pytest.raises(ThdpackError, match=f"timed out during startup.\n.*{remedy}"):
        build([{"text": "one"}], tmp_path, executor="ray", ray_address=address)


def test_two_nodes_give_the_local_bytes_though_one_is_lost(tmp_path):
    source = built.write_slow_rows(tmp_path / "a.jsonl")
    local = build(source, tmp_path / "local", pack_size=1024, partition_documents=9000, workers=2)
    assert local.manifest.planning.partitions > 2
    result = run(Path(__file__).with_name("two_ray_nodes.py"), source, tmp_path / "out")
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout.splitlines()[-1]) == {"status": 0, "lost_midway": True}
    assert built.shard_bytes(tmp_path / "out") == built.shard_bytes(tmp_path / "local")
