"""A node on a machine that is short of threads or descriptors."""

import contextlib
import os
import resource
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import trio
from trio._core._thread_cache import ThreadCache

import p2psync
from p2psync import _threads
from p2psync._errors import Blame, out_of_threads
from tests.support import assert_same, noise, wait_until


@contextlib.contextmanager
def no_threads():
    """Counts the workers that were asked for in vain."""
    with mock.patch.object(ThreadCache, "start_thread_soon", side_effect=RuntimeError("can't start new thread")) as m:
        yield m


def test_all_hashings_share_a_bounded_number_of_helpers():
    busy, most, lock, callers = set(), [], threading.Lock(), 4
    together = threading.Barrier(callers)

    def work(_):
        with lock:
            busy.add(threading.get_ident())
            most.append(len(busy))
        threading.Event().wait(0.001)
        with lock:
            busy.remove(threading.get_ident())

    def hash_all(_):
        together.wait()
        _threads.for_each(range(500), work, _threads.Stop())

    with ThreadPoolExecutor(callers) as pool:
        list(pool.map(hash_all, range(callers)))
    assert len(most) == 500 * callers and callers < max(most) < _threads.WORKERS + callers


def test_hashing_needs_no_thread():
    seen = []
    with no_threads() as refused:
        _threads.for_each(range(100), seen.append, _threads.Stop())
    assert refused.called and seen == list(range(100))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_has_helpers_of_its_own():
    _threads.for_each(range(100), lambda _: None, _threads.Stop())
    if not (child := os.fork()):
        try:
            pair = threading.Barrier(2, timeout=30)
            _threads.for_each(range(100), lambda item: item < 2 and pair.wait(), _threads.Stop())
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def test_a_node_outlives_a_time_without_threads(make_node, monkeypatch):
    monkeypatch.setattr("p2psync._node.engine._HOUSEKEEPING_S", 0.01)
    donor, joiner = make_node(), make_node(listen=None, stall_timeout=5)
    donor.publish(state := noise(8))
    with no_threads() as refused:
        wait_until(lambda: refused.call_count > 4)
        with pytest.raises(p2psync.LimitExceededError, match=r"cannot start another thread.*ulimit -u") as caught:
            joiner.fetch(donor.ticket)
    assert caught.value.blame is Blame.LOCAL
    assert_same(joiner.fetch(donor.ticket).state, state)


def test_a_donor_that_lacks_a_thread_for_a_moment_does_not_deny_having_the_state(donor, joiner):
    donor.publish(state := noise(1))
    refusals = [out_of_threads()]

    async def refuse_once(work):
        if refusals:
            raise refusals.pop()
        return await _threads.stoppable(work)

    with mock.patch("p2psync._serve.offering.stoppable", refuse_once):
        assert_same(joiner.fetch(donor.ticket).state, state)
    assert not refusals


def test_a_node_closes_without_threads():
    async def main():
        with contextlib.ExitStack() as stack:
            async with p2psync.open_node(listen="127.0.0.1:0") as node:
                await node.publish(1)
                stack.enter_context(no_threads())
                with pytest.raises(p2psync.LimitExceededError, match="cannot start another thread"):
                    await node.publish(2)
        return node._engine.catalog.names()

    assert trio.run(main) == []


def test_a_node_that_cannot_start_its_thread_says_so_and_keeps_no_port():
    before = os.listdir("/proc/self/fd")
    refusing = mock.patch("threading.Thread.start", side_effect=RuntimeError("can't start new thread"))
    with refusing, pytest.raises(p2psync.LimitExceededError, match="cannot start another thread"):
        p2psync.Node(listen="127.0.0.1:0")
    assert len(os.listdir("/proc/self/fd")) <= len(before)


@pytest.mark.parametrize("spare", range(4))
def test_a_node_that_lacks_descriptors_says_so(make_node, spare):
    make_node().close()  # so that nothing is left to import
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/proc/self/fd"))) + 8, limits[1]))
    taken = []
    try:
        with contextlib.suppress(OSError):
            while True:
                taken.append(os.open(os.devnull, os.O_RDONLY))
        for _ in range(spare):
            os.close(taken.pop())
        with pytest.raises(p2psync.LimitExceededError, match=r"file descriptors.*ulimit -n"):
            make_node()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        for descriptor in taken:
            os.close(descriptor)
