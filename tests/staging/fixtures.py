"""Fixtures for tests of CUDA tensors, here or elsewhere: import the ones you need into a conftest.py."""

import gc
import os

import pytest
import torch

from p2psync._staging import cuda as staging_cuda
from p2psync._staging import nvrtc
from tests.staging.fake_cuda.driver import FakeDriver
from tests.staging.fake_cuda.torch_shim import TorchShim


def simulate(monkeypatch=None):
    """Put two fake GPUs behind torch and the extension. Without a `monkeypatch`, for the rest of the process."""
    monkeypatch = monkeypatch or pytest.MonkeyPatch()
    driver = FakeDriver()
    driver.torch = TorchShim(driver)
    driver.torch.install(monkeypatch)
    monkeypatch.setattr(staging_cuda, "DRIVER_LIBRARY", driver.path)
    monkeypatch.setattr(nvrtc, "compile_kernel", lambda architecture: b"the fake has the kernel built in")
    return driver


@pytest.fixture
def fake_driver(monkeypatch):
    """Fails a test that misuses the fake GPUs."""
    driver = simulate(monkeypatch)
    yield driver
    assert driver.complaints == []
    assert driver.unfinished == 0


@pytest.fixture
def real_gpu():
    """A real CUDA device. A test that uses it also needs the `gpu` mark."""
    if not torch.cuda.is_available():
        reason = "needs a CUDA device and a CUDA build of torch"
        (pytest.fail if os.environ.get("P2PSYNC_REQUIRE_GPU") else pytest.skip)(reason)
    yield torch.device("cuda", 0)
    gc.collect()  # so that no pinned memory is freed during a later test's races


@pytest.fixture(params=["fake", pytest.param("real", marks=pytest.mark.gpu)])
def cuda(request):
    """A CUDA device: the test runs once on the fake driver, and once on a real GPU."""
    request.getfixturevalue({"fake": "fake_driver", "real": "real_gpu"}[request.param])
    return torch.device("cuda", 0)


def last_gpu():
    """Not device 0, unless there is no other."""
    return torch.device("cuda", torch.cuda.device_count() - 1)


def fall_behind():
    """Keep the current stream busy for tens of milliseconds, so that work queued next races with the host."""
    torch.cuda._sleep(100_000_000)
