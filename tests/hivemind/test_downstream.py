"""The subclasses that projects write, and the versions of hivemind that they run."""

import importlib
import os
import subprocess
import sys
import warnings

import hivemind
import pytest
import torch

import p2psync.hivemind
from p2psync import StateMismatchError
from p2psync.hivemind import _compatibility
from tests.hivemind.homes import PAIR
from tests.hivemind.peer import OURS, STOCK, digest, random_tensors


class Unscheduled(OURS["state"]):
    def _update_scheduler(self):
        pass


def step_into_a_round(peer):
    """The round finds no group, so it lasts."""
    peer.batch(averaging_round=True, delay_averaging=True, averaging_opts={"timeout": 100})


def test_a_subclass_without_a_scheduler_serves_its_true_epoch_during_a_round(peers, run):
    donor, joiner, _ = peers
    donor.build((Unscheduled, "state"), run)
    donor.run(step_into_a_round)
    joiner.build((Unscheduled, "state"), run, seed=1)
    joiner.await_donors(1)
    joiner.load(timeout=20)
    assert joiner.state() == donor.state() and joiner.state()["epoch"] == 1


class Flaky(STOCK["state"]):
    failures = 2

    def load_state_from_peers(self, **options):
        if self.failures:
            self.failures -= 1
            raise TimeoutError
        return super().load_state_from_peers(**options)


Flaky.__name__ = "TrainingStateAverager"  # hivemind names its RPCs after the class


class BuildsItsOwn(OURS["optimizer"]):
    def __init__(self, *, kind, **options):
        self.kind = kind
        super().__init__(**options)

    def _make_state_averager(self, **options):
        offloading = dict.fromkeys(["offload_optimizer", "custom_gradients"], self.offload_optimizer)
        return self.kind(dht=self.dht, prefix=f"{self.run_id}_state_averager", start=True, **offloading, **options)


def build_its_own(peer, run, averager, **options):
    peer.build((lambda **given: BuildsItsOwn(kind=averager, **given), "optimizer"), run, **options)


def test_an_optimizer_with_a_stock_state_averager_is_told_and_keeps_stocks_retries(peers, run):
    donor, joiner, _ = peers
    donor.build("optimizer", run)
    donor.step(2)
    joiner.run(build_its_own, run, Flaky, seed=1)
    assert "BuildsItsOwn builds a state averager of stock hivemind, so p2psync does not" in joiner.log("WARNING")
    joiner.await_donors(1)
    joiner.load()
    assert joiner.state() == donor.state() and joiner.log().count("retrying ...") == 2


def test_one_that_builds_ours_passes_its_options_on(peers, run):
    peers[0].run(build_its_own, run, Unscheduled, node_options={"listen": None})
    assert peers[0].listening() == [] and not peers[0].log("WARNING")


def build_installed(peer, name, run, seed, shape=(64, 32)):
    p2psync.hivemind.install()
    module, _, kind = name.rpartition(".")
    kind = getattr(importlib.import_module(module), kind)
    peer.parameters = [torch.nn.Parameter(*random_tensors([shape], seed))]
    peer.parameters[0].grad = torch.full(shape, float(seed))
    options = {"dht": peer.dht, "prefix": run, "start": True, **PAIR}
    if kind.__name__ == "TrainingAverager":
        averager = kind(
            torch.optim.SGD(peer.parameters, 0), average_parameters=True, average_gradients=False, **options
        )
    else:
        averager = kind(peer.parameters, **options | ({"averager_rank": 2} if "Power" in name else {}))
        averager.accumulate_grads_(1)
    peer.built.append(averager)
    peer.subject = peer.averager = averager


def average(peer):
    peer.averager.step(timeout=60)
    return peer.averager.last_round


def parameters(peer):
    return list(map(digest, peer.parameters))


def test_install_covers_the_other_averagers(make_peer, run):
    pair = [first := make_peer(), make_peer(first.addresses())]
    for name in [
        "hivemind.optim.grad_averager.GradientAverager",
        "hivemind.optim.power_sgd_averager.PowerSGDGradientAverager",
        "hivemind.TrainingAverager",
    ]:
        for seed, peer in enumerate(pair):
            peer.run(build_installed, name, f"{run}{len(name)}", seed)
        for report in [call.result() for call in [peer.begin(average) for peer in pair]]:
            assert report.averaged_share == 1 and report.members[0].path == "direct"
    for seed, peer in enumerate(pair):
        peer.run(build_installed, name, f"{run}load", seed)
    pair[1].await_donors(1)
    pair[1].load()
    assert pair[1].run(parameters) == first.run(parameters) and pair[1].report().sources[0].path == "direct"
    for peer, shape in zip(pair, [(1, 32), (64, 32)], strict=True):
        peer.run(build_installed, name, f"{run}misfit", 0, shape)
    pair[1].await_donors(1)
    with pytest.raises(StateMismatchError, match=r"\[1, 32\] at the peer"):
        pair[1].load()


@pytest.mark.parametrize("version", ["1.1.10.post2", "1.1.11", "1.1.12", "1.2.0.dev0"])
def test_the_versions_in_use_get_no_warning(monkeypatch, version):
    monkeypatch.setattr(hivemind, "__version__", version)
    with warnings.catch_warnings(action="error"):
        _compatibility.check_hivemind()


def test_a_module_that_hivemind_lacks_is_named_with_a_remedy():
    message = "has no hivemind.gone.*pip install hivemind=="
    with pytest.raises(ImportError, match=message) as caught, _compatibility.checked_hivemind():
        importlib.import_module("hivemind.gone")
    assert type(caught.value) is ImportError


def test_so_is_a_package_that_hivemind_needs(tmp_path):
    (tmp_path / "hivemind.py").write_text("import multiaddr_is_absent")
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    done = subprocess.run([sys.executable, "-c", "import p2psync.hivemind"], env=env, capture_output=True, text=True)
    assert done.stderr.splitlines()[-1].startswith("ImportError: hivemind is installed, but cannot be imported")
