"""Each way in which stock hivemind's load is known to fail, and what happens here."""

import functools
import os
import re
import signal
import threading
import time

import hivemind
import pytest
import torch
from hivemind.optim.grad_averager import GradientAverager

from tests.support import wait_until

IMPATIENT = {"stall_timeout": 2}
LARGE = [(1000, 1000)] * 4  # 16 MB, or 48 MB with Adam's state


@pytest.mark.parametrize("stock", [False, True], ids=["our donor", "stock donor"])
def test_a_donor_whose_python_is_frozen_does_not_hang_the_load(peers, run, stock):
    donor, joiner, _ = peers
    donor.build("plain", run, stock=stock)
    joiner.build("plain", run, node_options={"stall_timeout": 1})
    joiner.await_donors(1)
    name = donor.id()
    donor.signal(signal.SIGSTOP, tree=False)
    try:
        assert joiner.load(timeout=None) is None
        assert re.search(f"peer {name} .*may be frozen", joiner.log("ERROR"))
        with pytest.raises(TimeoutError, match=f"nothing arrived for 0.5 s.*{name}"):
            joiner.load(timeout=0.5)
    finally:
        donor.signal(signal.SIGCONT)


def test_when_every_donor_is_frozen_the_optimizer_says_why_for_each_and_backs_off(peers, make_peer, run):
    joiner = peers[0]
    donors = [make_peer(joiner.addresses()) for _ in range(2)]
    for call in [d.begin("build", "optimizer", run, stock=d is donors[0]) for d in donors]:
        call.result()
    joiner.build("optimizer", run, seed=1, node_options={"stall_timeout": 1})
    joiner.await_donors(2)
    names, before = [donor.id() for donor in donors], joiner.state()
    for donor in donors:
        donor.signal(signal.SIGSTOP)
    joiner.load()
    assert joiner.state() == before and joiner.report() is None
    for name in names:
        assert re.search(f"- peer {name} did not answer for 1 s", joiner.log("ERROR"))
    assert "Retrying in 1 s" in joiner.log("WARNING")


def test_load_state_timeout_leaves_a_moving_transfer_alone_and_progress_is_logged(peers, run):
    donor, joiner, _ = peers
    donor.build("optimizer", run, shapes=LARGE, node_options={"upload_limit": 10e6, "compression": "off"})
    donor.step()
    joiner.build("optimizer", run, shapes=LARGE, seed=1, load_state_timeout=0.5)
    joiner.await_donors(1)
    joiner.load()
    report = joiner.report()
    assert joiner.state() == donor.state()
    assert report.seconds > 4 and report.wire_bytes < 1.2 * report.total_bytes
    assert joiner.log().count("Downloading parameters") == 1
    progress = rf"downloading: [\d.]+ MB of 48.0 MB \(\d+%\), [\d.]+ MB/s, ETA 0:\d\d, from {donor.id()}"
    assert re.search(progress, joiner.log("INFO"))


def test_an_averagers_timeout_leaves_a_moving_transfer_alone(peers, run):
    donor, joiner, _ = peers
    donor.build("plain", run, shapes=LARGE, node_options={"upload_limit": 4e6, "compression": "off"})
    joiner.build("plain", run)
    joiner.await_donors(1)
    assert joiner.load(timeout=2)[1] == donor.tensors()
    assert joiner.report().seconds > 3


def process_group(_):
    return os.getpgrp()


@pytest.mark.parametrize(
    ("fate", "tied"),
    [(signal.SIGKILL, False), (signal.SIGSTOP, False), (signal.SIGKILL, True)],
    ids=["killed", "frozen", "killed beside an equal"],
)
def test_a_lost_donor_is_replaced_and_verified_chunks_are_kept(peers, make_peer, run, fate, tied):
    stand_in, joiner, _ = peers
    victim = make_peer(joiner.addresses())
    for donor in (victim, stand_in):
        donor.build("plain", run, shapes=LARGE, node_options={"upload_limit": 8e6, "compression": "off"})
        donor.set(state_sharing_priority=int(tied or donor is victim))
    joiner.build("plain", run, node_options=IMPATIENT)
    joiner.await_donors(2)
    joiner.await_donors(1 + tied, priority=1)
    joiner.when_loaded(8e6, os.killpg, victim.run(process_group), fate)
    assert joiner.load()[1] == stand_in.tensors()
    assert stand_in.id() in [source.peer for source in joiner.report().sources]
    if tied:  # one fetch goes on from both
        assert joiner.log().count("Downloading parameters") == 1
    else:
        assert joiner.report().reused_bytes >= 8e6


class DiesAt(hivemind.compression.NoCompression):
    """Kills the averager's process between two tensors, once those before have left."""

    def __init__(self, count):
        self.count = count

    def compress(self, *args, **kwargs):
        self.count -= 1
        if self.count < 0:
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGKILL)
        return super().compress(*args, **kwargs)


@pytest.mark.parametrize(
    ("kind", "own_shape"), [("state", (10,)), ("plain", (10,)), ("plain", (1,))], ids=["state", "plain", "unlike ours"]
)
def test_a_stock_donor_killed_between_tensors_delivers_nothing(peers, run, kind, own_shape):
    donor, joiner, _ = peers
    donor.build(kind, run, stock=True, shapes=[(10,)] * 20, state_compression=DiesAt(7))
    joiner.build(kind, run, seed=1, shapes=[own_shape] * 20)
    joiner.await_donors(1)
    before = joiner.tensors()
    assert joiner.load() is None
    assert joiner.tensors() == before and joiner.report() is None
    assert "was cut off after 7 tensors" in joiner.log("ERROR")


class Counting(torch.optim.Optimizer):
    """Counts its steps in each parameter and in its state, slowly, so that a careless snapshot is sure to be torn."""

    def __init__(self, params):
        super().__init__(params, {})
        for parameter in self.param_groups[0]["params"]:
            parameter.detach().zero_()
            self.state[parameter]["step"] = torch.zeros(())

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.detach().add_(1)
            time.sleep(0.005)
            self.state[parameter]["step"] += 1


def counts_and_epoch(peer):
    counters = [state["step"] for state in peer.averager.optimizer.state.values()]
    return {int(tensor.detach()) for tensor in (*peer.parameters, *counters)}, peer.averager.local_epoch


# A refresh can lose the sample that would have ended an epoch, which then has two local updates.
UNREFRESHED = dict.fromkeys(["min_refresh_period", "max_refresh_period", "default_refresh_period"], 600)
DELAYED = {"delay_optimizer_step": True, "wait_for_trigger": functools.partial(time.sleep, 0.05)}


@pytest.mark.parametrize(
    ("kind", "options", "step_options"),
    [
        pytest.param("state", {}, {}, id="plain"),
        pytest.param("state", {"reuse_tensors": True}, {}, id="reused tensors"),
        pytest.param("state", {"offload_optimizer": True}, {}, id="offloaded"),
        pytest.param(
            "state", {"offload_optimizer": True}, {**DELAYED, "wait_for_delayed_updates": True}, id="awaiting a trigger"
        ),
        pytest.param("optimizer", {"delay_optimizer_step": True, "delay_grad_averaging": True}, {}, id="delayed"),
        pytest.param("optimizer", {"use_local_updates": True, "tracker_opts": UNREFRESHED}, {}, id="local updates"),
    ],
)
def test_a_donor_that_keeps_stepping_serves_whole_steps_with_their_true_epoch(peers, run, kind, options, step_options):
    donor, *joiners = peers
    common = {"shapes": [(1,)] * 6, "optimizer": Counting}
    donor.build(kind, run, **common, **options)
    for joiner, stock in zip(joiners, (False, True), strict=True):
        prefix = run if kind == "state" else f"{run}_state_averager"
        joiner.build("state", prefix, stock=stock, allow_state_sharing=False, **common)
        joiner.await_donors(1)
    donor.keep_stepping(**step_options)
    for joiner in joiners:
        epochs, deadline = set(), time.monotonic() + 30
        while len(epochs) < 4:
            assert time.monotonic() < deadline
            joiner.load()
            counted, epoch = joiner.run(counts_and_epoch)
            assert len(counted) == 1
            # A local update comes before the epoch that it completes.
            assert counted <= ({epoch, epoch + 1} if options.get("use_local_updates") else {epoch})
            epochs.add(epoch)


def hold_averaging_lock(peer, seconds):
    peer.averager.lock_averaged_tensors.acquire()
    timer = threading.Timer(seconds, peer.averager.lock_averaged_tensors.release)
    timer.daemon = True
    timer.start()


def test_a_donor_inside_a_long_averaging_round_says_so_and_is_waited_for(peers, run):
    donor, joiner, _ = peers
    donor.build("state", run, offload_optimizer=True)
    joiner.build("state", run, seed=1, node_options={"stall_timeout": 1.5})
    joiner.await_donors(1)
    donor.run(hold_averaging_lock, 4.5)
    joiner.load()
    assert joiner.state() == donor.state()
    assert "which is waiting for an averaging round to end" in joiner.log("INFO")


def test_a_donor_whose_round_never_ends_is_given_up(peers, run):
    stuck, healthy, joiner = peers
    for seed, peer in enumerate(peers):
        peer.build("plain", run, seed=seed, node_options={"stall_timeout": 1})
    stuck.set(state_sharing_priority=1)
    joiner.await_donors(2)
    joiner.await_donors(1, priority=1)
    stuck.run(hold_averaging_lock, 3600)
    with pytest.raises(TimeoutError):
        joiner.load(timeout=1.5)
    assert joiner.load()[1] == healthy.tensors()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_narrow_dtypes_travel_as_they_are(peers, run, dtype):
    donor, joiner, _ = peers
    donor.build("plain", run, shapes=[(1000, 1000)], dtype=dtype)
    joiner.build("plain", run)
    joiner.await_donors(1)
    assert joiner.load()[1] == donor.tensors()
    assert joiner.report().wire_bytes < 1.05e6 * dtype.itemsize


@pytest.mark.parametrize(("stock_donor", "stock_joiner"), [(True, False), (False, True)])
def test_unused_gradient_buffers_stay_where_they_are(peers, run, stock_donor, stock_joiner):
    donor, joiner, _ = peers
    donor.build("optimizer", run, stock=stock_donor)
    joiner.build("optimizer", run, stock=stock_joiner, seed=1)
    joiner.await_donors(1)
    joiner.await_donors(int(stock_donor), prefix=f"{run}_grad_averager")
    joiner.run(count_gradient_loads)
    joiner.load()
    assert joiner.state() == donor.state()
    assert joiner.run(gradient_loads) == ([None] if stock_joiner else [])


class NotesItsStart(GradientAverager):
    def start(self):
        self.began_as_a_donor = self.allow_state_sharing
        super().start()


def began_as_a_donor(peer):
    return peer.subject.grad_averager.began_as_a_donor


def test_unused_gradient_buffers_are_never_offered(peers, run):
    """hivemind can miss the withdrawal of an offer, which then stands for half a minute."""
    peers[0].build("optimizer", run, grad_averager_factory=NotesItsStart)
    assert not peers[0].run(began_as_a_donor)


def count_gradient_loads(peer):
    averager, peer.gradient_loads = peer.subject.grad_averager, []
    load = averager.load_state_from_peers
    averager.load_state_from_peers = lambda **options: peer.gradient_loads.append(load(**options))


def gradient_loads(peer):
    return peer.gradient_loads


def test_being_the_first_peer_is_normal(peers, run):
    peers[0].build("optimizer", run)
    peers[0].load()
    assert peers[0].report() is None and not peers[0].log("WARNING", "ERROR")


def thaw_after_two_attempts(peer, pid):
    def thaw():
        wait_until(lambda: peer.log("WARNING").count("Retrying in") >= 2, 60)
        os.kill(pid, signal.SIGCONT)

    threading.Thread(target=thaw, daemon=True).start()


def test_a_peer_that_is_behind_retries_with_growing_pauses_until_a_donor_serves(peers, run):
    donor, joiner, _ = peers
    donor.build("optimizer", run, target_batch_size=2)
    donor.step(4)
    donor.announce_epoch()
    joiner.build("optimizer", run, seed=1, node_options={"stall_timeout": 1})
    joiner.await_donors(1)
    wait_until(lambda: joiner.run(global_epoch) == 4)
    donor.signal(signal.SIGSTOP, tree=False)
    try:
        joiner.run(thaw_after_two_attempts, donor._process.pid)
        joiner.batch()
    finally:
        donor.signal(signal.SIGCONT)
    assert joiner.state() == donor.state()
    assert re.findall(r"Retrying in (\d+) s", joiner.log("WARNING"))[:2] == ["1", "2"]


def test_a_newcomer_whose_donors_fail_does_not_pass_for_one_epoch_behind(peers, run):
    donor, joiner, _ = peers
    donor.build("optimizer", run, target_batch_size=2)
    donor.step(1)
    donor.announce_epoch()
    joiner.build("optimizer", run, seed=1, node_options={"stall_timeout": 1})
    joiner.await_donors(1)
    wait_until(lambda: joiner.run(global_epoch) == 1)
    donor.signal(signal.SIGSTOP, tree=False)
    try:
        joiner.load(timeout=0)
    finally:
        donor.signal(signal.SIGCONT)
    assert joiner.state()["epoch"] == 0
    joiner.batch()
    assert joiner.state() == donor.state()


def global_epoch(peer):
    return peer.subject.tracker.global_epoch
