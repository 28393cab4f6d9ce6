"""Every test here needs a GPU. Under scripts/test-gpu (THDPACK_GPU_REQUIRED=1) a skip fails."""

import os

import pytest


@pytest.fixture(autouse=True, scope="session")
def _gpu():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU, and torch sees none")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("THDPACK_GPU_REQUIRED") == "1":
        report.outcome = "failed"
        report.longrepr = f"A GPU test may not be skipped here. {report.longrepr[2]}"
    return report
