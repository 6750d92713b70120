"""The doctor's checks of CUDA, and that each of them can fail."""

import importlib.util
import json
import subprocess
import sys

import pytest
import torch

from p2psync._cli import doctor_cuda
from p2psync._staging import Stager
from tests.staging.fake_cuda.driver import ROOT
from tests.staging.fake_cuda.torch_shim import Event
from tests.staging.fixtures import last_gpu

# hivemind forks, and changes the process that imports it.
IN_PROCESS = [name for name in doctor_cuda.CHECKS if name != "cuda hivemind"]


@pytest.fixture
def only(monkeypatch):
    return lambda *names: monkeypatch.setattr(doctor_cuda, "CHECKS", {name: doctor_cuda.CHECKS[name] for name in names})


def statuses(findings):
    return [(finding.check, finding.status) for finding in findings]


@pytest.mark.parametrize("name", IN_PROCESS)
def test_each_check_passes(cuda, name):
    with torch.cuda.device(device := last_gpu()):
        finding = doctor_cuda.attempt(name, device)
    assert finding.status == "yes", finding.detail


@pytest.mark.parametrize("name", ["cuda follow", "cuda reshard", "cuda backend"])
def test_a_write_that_never_reaches_the_device_is_found(fake_driver, monkeypatch, name):
    monkeypatch.setattr(Stager, "scatter", lambda *_: None)
    finding = doctor_cuda.attempt(name, last_gpu())
    assert finding.status == "no" and "wrong values" in finding.detail


@pytest.mark.parametrize("name", ["cuda follow", "cuda backend"])
def test_a_copy_that_overtakes_the_callers_stream_is_found(fake_driver, monkeypatch, name):
    monkeypatch.setattr("p2psync._staging.Streams.cuda_handle", lambda *_: 0)
    assert doctor_cuda.attempt(name, last_gpu()).status == "no"


def test_a_sample_that_is_read_before_it_has_arrived_is_found(fake_driver, monkeypatch):
    monkeypatch.setattr(Event, "synchronize", lambda event: event.stream.shim.finish(event.stream))
    assert doctor_cuda.attempt("cuda drift", last_gpu()).status == "no"


def test_a_fingerprint_that_misses_a_change_is_found(fake_driver, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "sum", lambda *_, **__: torch.zeros(()))
    assert "unnoticed" in doctor_cuda.attempt("cuda live run", last_gpu()).detail


def test_a_context_on_the_first_gpu_is_found(fake_driver, monkeypatch):
    monkeypatch.setattr(doctor_cuda, "CHECKS", {"careless": (lambda _: torch.cuda.set_device(0), "")})
    assert statuses(doctor_cuda.check_cuda())[-1] == ("cuda context", "no")
    assert statuses(doctor_cuda.check_cuda())[-1] == ("cuda context", "not checked")


def test_a_full_gpu_is_not_checked(fake_driver, only):
    only(*IN_PROCESS)
    fake_driver.torch.largest_allocation = 0
    *findings, _ = doctor_cuda.check_cuda()
    assert {(finding.status, "too full" in finding.detail) for finding in findings} == {("not checked", True)}


def test_without_the_driver_staging_fails_and_torchs_copies_pass(fake_driver, monkeypatch, only):
    only("cuda follow")
    monkeypatch.setattr("p2psync._staging.cuda.DRIVER_LIBRARY", "libmissing.so")
    findings = doctor_cuda.check_cuda()
    assert statuses(findings)[:3] == [("cuda", "no"), ("cuda", "no"), ("cuda follow", "yes")]
    assert "libmissing.so" in findings[0].detail


@pytest.mark.heavy
@pytest.mark.parametrize("kind", ["fake", pytest.param("real", marks=pytest.mark.gpu)])
def test_in_a_new_process_all_checks_pass_and_leave_the_first_gpu_alone(request, kind):
    if kind == "real":
        request.getfixturevalue("real_gpu")
    prelude = "from tests.staging.fixtures import simulate; simulate(); " if kind == "fake" else ""
    command = [sys.executable, "-c", prelude + "from p2psync._cli import main; main()", "doctor", "--json"]
    checks = json.loads(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout)["checks"]
    expected = dict.fromkeys(["cuda", *doctor_cuda.CHECKS, "cuda context"], "yes")
    if importlib.util.find_spec("hivemind") is None:
        expected["cuda hivemind"] = "not checked"
    if kind == "real" and torch.cuda.device_count() == 1:
        expected["cuda context"] = "not checked"
    assert {check["check"]: check["status"] for check in checks if "cuda" in check["check"]} == expected, checks
