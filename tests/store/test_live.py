"""The catalog as the one owner of a live source's snapshots."""

import contextlib
import itertools
import signal
import sys
import threading
import time

import pytest
import torch

import p2psync
from p2psync._node import api
from p2psync._staging import Streams, pool
from p2psync._store import on_demand, versions
from p2psync._store.live import Patience, Position, Still, Torn
from p2psync._store.reuse import PAUSED_SHARE, PauseBudget
from p2psync._threads import Stopped
from p2psync._wire import messages
from tests.support import MIB, assert_same, noise, wait_until


class Source:
    def __init__(self, state, changes=None):
        self.state, self.position, self.holds, self.tears = state, Position(0, changes), 0, 0
        self.on_hold = lambda: None

    def preview(self):
        return self.state

    @contextlib.contextmanager
    def hold_still(self, step, patience):
        if step not in (None, self.position.step):
            yield None
            return
        self.holds += 1
        self.on_hold()
        yield Still(self.position, self.state, Streams.capture())
        if self.tears:
            self.tears -= 1
            self.state = self.state + 1
            raise Torn


@pytest.fixture
def serve(donor):
    def serve(state, changes=None, **options):
        api.of(donor).serve_live("default", source := Source(state, changes), **options)
        return source

    return serve


@pytest.fixture
def checkout(donor):
    return lambda peer, patience=None: api.of(donor).catalog.checkout("default", None, peer, patience or Patience())


def test_a_source_is_copied_once_while_it_says_that_nothing_changed(serve, checkout):
    source = serve(torch.ones(3), changes=0)
    first = checkout(b"one")
    assert checkout(b"other") is first and source.holds == 1
    source.position = Position(0, 0, jumps=1)
    assert checkout(b"one") is not first


def test_a_source_that_cannot_tell_is_copied_anew_unless_that_evicts_a_transfer(serve, checkout):
    serve(torch.ones(3))
    first, second, third = (checkout(peer) for peer in (b"1", b"2", b"3"))
    assert first is not second and third is second


def test_a_peer_resumes_its_snapshot_only_within_the_lag(serve, checkout):
    source = serve(torch.ones(3), max_lag=1)
    first = checkout(b"peer")
    source.position = Position(1)
    assert checkout(b"peer") is first
    source.position = Position(2)
    assert checkout(b"peer").step == 2


def test_a_torn_copy_is_never_served(serve, donor, joiner):
    serve(torch.zeros(3)).tears = 2
    assert joiner.fetch(donor.ticket).state.tolist() == [2, 2, 2]
    assert len(api.of(donor).catalog.snapshots("default")) == 1


def test_the_buffer_is_mapped_before_the_source_is_held(serve, checkout, monkeypatch):
    source, events, real = serve(noise(2)), [], pool._map
    monkeypatch.setattr(pool, "_map", lambda size: (events.append("map"), real(size))[1])
    source.on_hold = lambda: events.append("hold")
    checkout(b"peer")
    assert events == ["map", "hold"]


def test_unpublishing_during_the_copy_leaves_nothing(serve, donor, joiner):
    serve(torch.ones(3)).on_hold = donor.unpublish
    with pytest.raises(p2psync.NoStateError, match="nothing is published"):
        joiner.fetch(donor.ticket)
    assert api.of(donor).catalog.names() == []


@pytest.mark.parametrize("pause", [0.01, 0.5, 40])
def test_pauses_take_a_bounded_share_of_the_time(pause):
    budget, now, paused = PauseBudget(), 0.0, 0.0
    while now < 1000 * pause:
        if budget.allows(now):
            budget.spend(now, now + pause / 2, now + pause)
            paused += pause
        now += pause
    assert PAUSED_SHARE * now <= paused <= PAUSED_SHARE * now + max(1, pause) + pause * 1.01


@pytest.fixture
def copies_take(donor, monkeypatch):
    """Each copy takes the next of these seconds, on a clock that otherwise stands still. Returns that clock."""

    def copies_take(seconds):
        clock, left, gather = [time.monotonic()], iter(seconds), api.of(donor).stager.gather
        fake = type("Clock", (), {"monotonic": lambda: clock[0], "sleep": lambda _: 0})
        monkeypatch.setattr(on_demand, "time", fake)
        monkeypatch.setattr(
            api.of(donor).stager, "gather", lambda *a, **k: (clock.append(clock.pop() + next(left)), gather(*a, **k))
        )
        return clock

    return copies_take


def test_asking_again_under_new_identities_does_not_pause_the_source_at_will(serve, checkout, copies_take):
    class GaveUp(Stopped):
        pass

    def give_up_if_put_off():
        if "letting its training run" in patience.phase:
            raise GaveUp

    source, clock = serve(torch.ones(3)), copies_take(itertools.repeat(5))
    for number in range(20):
        source.position = Position(number)
        with contextlib.suppress(GaveUp):
            checkout(bytes([number]), patience := Patience(give_up_if_put_off))
    assert source.holds == 2
    clock[0] += 50
    assert checkout(b"later").step == 19


@pytest.mark.parametrize("seconds", [[8, 0, 0, 0], [3600, 0, 0, 0], [3600, 3600, 0, 0]])
def test_a_slow_first_copy_or_a_suspension_puts_no_later_peer_off(serve, checkout, copies_take, seconds):
    def never_put_off():
        assert "letting its training run" not in patience.phase

    source = serve(torch.ones(3), changes=0)
    copies_take(seconds)
    for step in range(len(seconds)):
        source.position = Position(step, step, jumps=step)
        assert checkout(b"peer", patience := Patience(never_put_off)).step == step


def test_a_long_copy_that_keeps_advancing_counts_in_full():
    budget = PauseBudget()
    budget.spend(*range(0, 101, 2))
    budget.spend(*range(100, 201, 2))
    assert not budget.allows(990)
    assert budget.allows(1010)


def test_a_copy_that_outlasts_every_timeout_reports_progress_and_is_served(serve, donor, joiner, monkeypatch):
    monkeypatch.setattr(on_demand, "_UNUSED_S", 0)
    monkeypatch.setattr(versions, "FIRST_WINDOW_BYTES", MIB)
    monkeypatch.setattr(versions, "_WINDOW_S", 0)
    core, heard, counts = api.of(donor), threading.Event(), set()
    gather, decode = core.stager.gather, messages.decode_head

    def listen(data):
        if (done := getattr((message := decode(data))[0], "done", 0)) and done not in counts:
            counts.add(done)
            heard.set()
        return message

    def slowly(*arguments, **options):
        assert heard.wait(30)
        heard.clear()
        core.catalog.sweep()
        gather(*arguments, **options)

    source = serve(noise(4))
    monkeypatch.setattr(messages, "decode_head", listen)
    monkeypatch.setattr(core.stager, "gather", slowly)
    assert_same(joiner.fetch(donor.ticket).state, source.state)
    assert source.holds == 1 and len(counts) >= 4


def test_a_donor_short_of_memory_refuses_without_pausing_or_losing_anything(serve, donor, joiner, monkeypatch):
    donor.publish("kept", name="plain")
    donor.publish("kept too", name="plain", step=1)
    source = serve(state := torch.zeros(1).expand(32 * MIB))
    monkeypatch.setattr("p2psync._limits.memory_available", lambda: 100 * MIB)
    with pytest.raises(p2psync.NoStateError, match="cannot allocate 134.2 MB of host memory"):
        joiner.fetch(donor.ticket)
    with pytest.raises(p2psync.LimitExceededError, match="that this process may use"):
        donor.publish(state, name="plain")
    assert source.holds == 0 and joiner.fetch(donor.ticket, name="plain", step=0).state == "kept"


class Injected(BaseException):
    pass


def _raise(*_):
    raise Injected


@pytest.mark.parametrize("how", ["a signal at any line", "an exception from any call"])
def test_publish_leaves_no_lock_held_wherever_it_is_interrupted(donor, joiner, stack, how):
    stack.callback(signal.signal, signal.SIGUSR1, signal.signal(signal.SIGUSR1, _raise))
    by_signal, state = "signal" in how, {"w": torch.ones(4)}

    def trace(frame, event, _):
        nonlocal countdown
        if "/_store/" not in frame.f_code.co_filename:
            return None
        if event == ("line" if by_signal else "call") and frame.f_code.co_name != "<genexpr>":
            countdown -= 1
            if countdown == 0:
                signal.raise_signal(signal.SIGUSR1) if by_signal else _raise()
        return trace

    point = countdown = 0
    while countdown <= 0:
        donor.publish(state)
        point = countdown = point + 1
        sys.settrace(trace)
        try:
            donor.publish(state)
            raised = False
        except Injected:
            raised = True
        finally:
            sys.settrace(None)
        assert raised == (countdown <= 0)
        kept = api.of(donor).catalog._versions["default"]
        locks = [kept._lock, kept._publishing, *(snapshot._lock for snapshot in kept.snapshots)]
        assert not any(lock.locked() for lock in locks)
        assert all(snapshot.is_readable for snapshot in kept.snapshots)
    assert point > 10
    assert_same(joiner.fetch(donor.ticket).state, state)


def test_no_python_code_runs_where_a_buffer_is_freed():
    """An interrupt that is raised in a finalizer is lost."""
    buffers, called = pool.Pool(), []
    lent = buffers.lend(MIB)
    sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code.co_name))
    del lent
    sys.setprofile(None)
    assert (called, buffers.idle_bytes) == ([], MIB)


def test_an_old_snapshot_is_not_shared_for_the_sake_of_a_peer_that_has_left(serve, donor, joiner, make_node):
    source = serve(torch.ones(3), changes=0)
    api.of(make_node(listen=None)).reserve(api.Request(peers=[donor.ticket], step=0))
    wait_until(lambda: api.of(donor).is_idle)
    source.position = Position(9, 9)
    assert joiner.fetch(donor.ticket).step == 9
