"""torchft needs an older protobuf than hivemind, so its tests run in a process that has its own path."""

import importlib
import os
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from bench.torchft_env import torchft_path

ROOT = Path(__file__).parents[2]


@pytest.fixture
def environment():
    if (path := torchft_path()) is None:
        stop = pytest.fail if os.environ.get("P2PSYNC_REQUIRE_LAB") == "1" else pytest.skip
        stop("torchft is not installed: run `make setup`")
    return os.environ | {"PYTHONPATH": os.pathsep.join([*path, str(ROOT)])}


def run_cases(environment, marks):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", marks, "tests/torchft/transport_cases.py"]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.heavy
def test_the_transport(environment):
    run_cases(environment, "not gpu")


@pytest.mark.gpu
def test_the_transport_with_cuda_tensors(real_gpu, environment):
    run_cases(environment, "gpu")


@pytest.mark.heavy
@pytest.mark.lab
def test_a_killed_replica_heals(lab, environment):
    """torchft's own servers listen on every interface, so this runs in a host of the lab."""
    command = [*lab.host("cluster").argv(), sys.executable, "examples/torchft_recovery.py"]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr[-5000:]
    assert "replica 1 was killed" in result.stdout and "the replicas are bit-identical" in result.stdout
    assert "replica 1 healed to step" in result.stdout.partition("was killed")[2]


@pytest.mark.parametrize("broken", ["raise ModuleNotFoundError('none')", "raise ImportError('a later opentelemetry')"])
def test_the_remedy_for_a_missing_or_broken_torchft_installs_the_tested_extra(tmp_path, monkeypatch, broken):
    (tmp_path / "torchft.py").write_text(broken)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ImportError) as caught:
        importlib.import_module("p2psync.torchft")
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    missing = [name for name in extras["torchft"] if name not in extras["torch"]]
    assert shlex.split(str(caught.value).partition("Run: ")[2]) == ["pip", "install", *missing]
