"""A load that is interrupted or refused leaves one whole state: the donor's, or the joiner's own."""

import contextlib
import copy
import errno
import functools
import os
import signal
import sys

import pytest
import torch

from p2psync import StateMismatchError
from p2psync._delivery import objects, plan
from p2psync._errors import shortage
from p2psync.hivemind._state import extra, takeover
from p2psync.hivemind._state.schemas import TrainingState

SCHEDULER = functools.partial(torch.optim.lr_scheduler.StepLR, step_size=1, gamma=0.5)
DONORS = pytest.mark.parametrize("stock", [False, True], ids=["our donor", "stock donor"])


class Preempted(Exception):
    pass


def meet(peers, run, stock=False):
    donor, joiner, _ = peers
    donor.build("state", run, stock=stock, scheduler=SCHEDULER)
    donor.step(3)
    joiner.build("state", run, seed=1, scheduler=SCHEDULER, offload_optimizer=True)
    joiner.await_donors(1)
    return donor, joiner


def load_until_preempted(peer):
    def preempt(*_):
        raise Preempted

    handler = signal.signal(signal.SIGTERM, preempt)
    peer.averager.optimizer.register_load_state_dict_pre_hook(lambda *_: os.kill(os.getpid(), signal.SIGTERM))
    try:
        peer.load()
    finally:
        signal.signal(signal.SIGTERM, handler)


def locks_are_free(peer):
    return not peer.averager._loading.locked() and not peer.averager.lock_optimizer._is_owned()


@DONORS
def test_a_raising_signal_handler_runs_once_the_state_is_whole(peers, run, stock):
    donor, joiner = meet(peers, run, stock)
    with pytest.raises(Preempted):
        joiner.run(load_until_preempted)
    assert joiner.state() == donor.state() and joiner.run(locks_are_free)


def break_every_line(peer, fault):
    """Load once for each line of the commit, with a fault there. Returns which states that left."""
    averager, head = peer.averager, peer.averager._extra.objects["extra_state"]
    tensors = [*TrainingState(averager).tensors, *peer.parameters, *head.parameters()]
    saved = [tensor.detach().clone() for tensor in tensors], dict(averager.optimizer.param_groups[0])
    watched = [module.__file__ for module in (takeover, extra, plan, objects)]

    def load(visit):
        def line(frame, event, _):
            if event == "line":
                visit((frame.f_code, frame.f_lineno))
            return line

        for tensor, old in zip(tensors, saved[0], strict=True):
            tensor.detach().copy_(old)
        averager.optimizer.param_groups[0].update(saved[1])
        averager.local_epoch = 0
        sys.settrace(lambda frame, *_: line if frame.f_code.co_filename in watched else None)
        try:
            with contextlib.suppress(Preempted, StateMismatchError):
                peer.load()
        finally:
            sys.settrace(None)
        return repr((peer.state(), head.weight.tolist()))

    def preempt(*_):
        raise Preempted

    old, lines = repr((peer.state(), head.weight.tolist())), []
    new = load(lines.append)
    if fault == "exception":  # it may come until the copy, after which nothing is left to raise one
        lines = lines[: max(n for n, (code, _) in enumerate(lines) if code.co_name == "load_undoably") + 1]
    handler, outcomes = signal.signal(signal.SIGTERM, preempt), set()
    for place in dict.fromkeys(lines):

        def visit(here, pending=[place]):  # noqa: B006
            if here in pending:
                pending.clear()
                preempt() if fault == "exception" else signal.raise_signal(signal.SIGTERM)

        outcomes.add({old: "old", new: "new"}.get(load(visit), f"torn at {place}"))
    signal.signal(signal.SIGTERM, handler)
    return outcomes


@pytest.mark.parametrize(("fault", "outcomes"), [("signal", {"old", "new"}), ("exception", {"old"})])
def test_no_step_of_a_load_can_tear_the_state(peers, run, fault, outcomes):
    donor, joiner, _ = peers
    donor.build("optimizer", run, extra_state=torch.nn.Linear(2, 2))
    donor.step(1)
    adam = functools.partial(torch.optim.Adam, lr=0.5)
    joiner.build("optimizer", run, seed=1, optimizer=adam, extra_state=torch.nn.Linear(2, 2))
    joiner.await_donors(1)
    joiner.run(load_without_the_optimizer)
    assert joiner.run(break_every_line, fault) == outcomes


def load_without_the_optimizer(peer):
    peer.subject = peer.averager


def refuse_other_rates(peer):
    own = peer.averager.optimizer.param_groups[0]["lr"]

    def check(_, state):
        if state["param_groups"][0]["lr"] != own:
            raise ValueError("not that rate")

    peer.averager.optimizer.register_load_state_dict_pre_hook(check)


def everything(peer):
    return peer.state(), peer.tensors(), peer.averager.scheduler.state_dict()


@DONORS
def test_an_optimizer_that_refuses_the_state_changes_nothing(peers, run, stock):
    _, joiner = meet(peers, run, stock)
    joiner.run(refuse_other_rates)
    before = joiner.run(everything)
    with pytest.raises(StateMismatchError, match="the optimizer refused the peer's state .*not that rate"):
        joiner.load()
    assert joiner.run(everything) == before


class Copying(torch.optim.Adam):
    """It keeps copies of what it is given, and may fail when it is given anything a second time."""

    loads = 0

    def load_state_dict(self, state):
        self.loads += 1
        assert self.loads == 1
        super().load_state_dict(copy.deepcopy(state))


class Deriving(torch.optim.Adam):
    """Writing into its state_dict does nothing."""

    def state_dict(self):
        return copy.deepcopy(super().state_dict())


@DONORS
@pytest.mark.parametrize("optimizer", [Copying, Deriving])
def test_an_optimizer_with_its_own_way_of_saving_gets_the_whole_state_in_one_call(peers, run, stock, optimizer):
    donor, joiner, _ = peers
    donor.build("state", run, stock=stock, optimizer=optimizer)
    donor.step(3)
    joiner.build("state", run, seed=1, optimizer=optimizer)
    joiner.await_donors(1)
    joiner.load()
    assert joiner.state() == donor.state()


def run_out_of_disk(peer):
    def prepare(request):
        raise shortage(OSError(errno.ENOSPC, ""))

    peer.averager._endpoint.core.prepare = prepare


def test_what_this_machine_lacks_is_not_put_on_one_donor_after_another(peers, run):
    *donors, joiner = peers
    for priority, donor in enumerate(donors):
        donor.build("plain", run)
        donor.set(state_sharing_priority=priority)
    joiner.build("plain", run)
    joiner.await_donors(2)
    joiner.await_donors(1, priority=1)
    joiner.run(run_out_of_disk)
    assert joiner.load() is None and "for now: this machine's disk is full" in joiner.log("ERROR")
    assert joiner.log().count("Downloading parameters") == 1 and "No donor" not in joiner.log()


def spoil_the_rate(peer):
    peer.averager.optimizer.param_groups[0]["lr"] = "fast"


def test_a_setting_that_is_no_number_is_refused(peers, run):
    donor, joiner = meet(peers, run)
    donor.run(spoil_the_rate)
    before = joiner.run(everything)
    with pytest.raises(StateMismatchError, match="param_groups.0.lr is .*fast"):
        joiner.load()
    assert joiner.run(everything) == before


def note_allocations(peer):
    stager, peer.allocations = peer.averager._endpoint.core.stager, []
    allocate = stager.allocate

    def noting(size, **options):
        peer.allocations.append((size, peer.averager.lock_optimizer._is_owned()))
        return allocate(size, **options)

    stager.allocate = noting


def allocations(peer):
    return peer.allocations


def test_the_donors_buffer_is_made_before_its_training_is_paused(peers, run):
    donor, joiner = meet(peers, run)
    donor.run(note_allocations)
    joiner.load()
    (warmed, paused_then), (used, paused_later) = donor.run(allocations)
    assert warmed == used and paused_later and not paused_then
