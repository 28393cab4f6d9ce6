import dataclasses
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from thdpack.train.backends import load_backend
from thdpack.train.backends.releases import parse_version, te_problem
from thdpack.train.backends.torch import TorchBackend
from thdpack.train.distributed.mesh import join_ranks, make_mesh
from thdpack.train.doctor.comparison import batch_of, compare
from thdpack.train.doctor.inventory import Machine, examine_cudnn, examine_magi
from thdpack.train.doctor.self_test import trial_setup
from thdpack.train.doctor.trial_ranks import sharing_environment

LIBRARIES = ("magi_attention", "transformer_engine", "transformer_engine.pytorch")


@pytest.fixture(autouse=True)
def install(tmp_path, monkeypatch):
    """A machine without a GPU, TE or Magi, until `install` writes a package."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.syspath_prepend(tmp_path)
    for name in LIBRARIES:
        monkeypatch.setitem(sys.modules, name, None)

    def write(name, source):
        folder = tmp_path.joinpath(*name.split("."))
        folder.mkdir()
        (folder / "__init__.py").write_text(source)
        del sys.modules[name]

    return write


def test_absent_libraries_are_no_problem(cli):
    result = cli("doctor")
    assert result.exit_code == 0
    assert torch.__version__ in result.stdout
    assert result.stdout.count("not installed") == 2
    assert "Self-test" not in result.stdout


def test_the_empty_magi_package_is_recognized(cli, install):
    install("magi_attention", '__version__ = "0.0.1"')
    result = cli("doctor")
    assert result.exit_code == 1
    assert "empty placeholder" in result.stdout
    assert "SandAI-org/MagiAttention" in result.stdout


def test_a_library_that_does_not_load(cli, install):
    install("transformer_engine", "raise OSError('libcudnn.so.9: cannot open\\x1b[2J')")
    del sys.modules["transformer_engine.pytorch"]
    result = cli("doctor")
    assert result.exit_code == 1
    assert "OSError: libcudnn.so.9" in result.stdout
    assert "\x1b" not in result.stdout


def test_te_is_judged_by_the_cudnn_that_it_loaded(cli, install):
    install("transformer_engine", '__version__ = "2.17.1+abc"')
    install("transformer_engine.pytorch", "get_cudnn_version = lambda: (9, 19, 0)")
    result = cli("doctor")
    assert result.exit_code == 1
    assert "needs 9.22 or later" in result.stdout
    assert "upgrade Transformer Engine to 2.20.2" in result.stdout


@pytest.mark.parametrize(
    ("te", "cudnn", "good"),
    [
        ("2.21.0", "9.19.0", True),
        ("2.20.2", "9.18.0", True),
        ("2.17.1", "9.22.0", True),
        ("2.21.0.dev0", "9.14.0", False),
        ("2.19.0", "9.21.1", False),
        ("2.9.0", "9.24.0", False),
    ],
)
def test_known_combinations(te, cudnn, good):
    assert (te_problem(parse_version(te), parse_version(cudnn)) is None) == good


def test_a_cudnn_that_torch_rejects():
    with mock.patch("torch.backends.cudnn.version", side_effect=RuntimeError("incompatibility")):
        assert "LD_LIBRARY_PATH" in examine_cudnn(torch).problem


def test_magis_kernel_needs_hopper(install):
    install("magi_attention", '__version__ = "1.1.1"; functional = None')
    assert examine_magi(Machine(gpus=("H100",), capability=(9, 0))).problem is None
    assert "has 8.0" in examine_magi(Machine(gpus=("A100",), capability=(8, 0))).problem


def test_the_self_test_runs_on_real_ranks(cli):
    result = cli("doctor", "--cp-size", 2)
    assert result.exit_code == 0
    assert "Self-test of torch at CP size 2" in result.stdout
    assert result.stdout.count("\n  ok ") == 3
    assert result.stdout.endswith("not tested: te, magi\n")


def test_trees_are_tested_when_asked_for(cli):
    result = cli("doctor", "--trees")
    assert result.exit_code == 0
    assert "\n  ok      shared prefixes out " in result.stdout


def test_a_named_backend_that_cannot_run_fails(cli):
    result = cli("doctor", "--backend", "te")
    assert result.exit_code == 1
    assert "FAILED  The te backend needs an NVIDIA GPU" in result.stdout


def test_a_crash_fails_one_test_and_the_next_still_runs(cli):
    with mock.patch("thdpack.train.backends.te.create", side_effect=RuntimeError("cuDNN Error")):
        result = cli("doctor", "--backend", "te", "--backend", "torch")
    assert result.exit_code == 1
    assert "RuntimeError: cuDNN Error" in result.stdout
    assert result.stdout.count("\n  ok ") == 3


def test_an_option_needs_its_backend(cli):
    assert "Name it with --backend" in cli("doctor", "--backend-option", "mode=exact").stderr


def test_a_wrong_backend_fails_the_self_test(cli):
    plan = TorchBackend.plan

    def as_one_document(self, batch):
        return plan(self, dataclasses.replace(batch, cu_seqlens=batch.cu_seqlens[[0, -1]]))

    with mock.patch.object(TorchBackend, "plan", as_one_document):
        result = cli("doctor", "--self-test")
    assert result.exit_code == 1
    assert "ok      tail padding" in result.stdout
    assert "FAILED  many documents" in result.stdout


def test_the_comparison_sees_nan_and_lost_tokens():
    with join_ranks("cpu") as device:
        setup = trial_setup(make_mesh(device), {}, heads=2, kv_heads=1)
    backend, batch = load_backend("torch", setup), batch_of([5, 9], pack_size=16)
    short = backend.plan(batch_of([5, 8], pack_size=16))
    assert "exactly once" in compare(backend, setup, batch, short).faults[0]
    attend = backend.attend
    backend.attend = lambda *arguments: attend(*arguments) * torch.nan
    assert len(compare(backend, setup, batch).faults) == 5


def test_ranks_share_gpus_only_when_there_are_too_few():
    assert sharing_environment(3, 4, 4) == sharing_environment(3, 4, 0) == {}
    shared = [sharing_environment(rank, 4, 2) for rank in range(4)]
    assert [each["LOCAL_RANK"] for each in shared] == ["0", "1", "0", "1"]
    assert len({each["NCCL_HOSTID"] for each in shared}) == 4


def test_under_the_gpu_command_a_skip_is_a_failure():
    script = Path(__file__).parents[3] / "scripts" / "test-gpu"
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    result = subprocess.run(
        [script, "-k", "test_doctor_finds", "-p", "no:cacheprovider"],
        env=os.environ | {"PATH": path},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1
    assert "may not be skipped here. Skipped: needs a CUDA GPU" in result.stdout
