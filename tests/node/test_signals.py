"""Signal handlers never tear a section, and are left as they were found."""

import contextlib
import ctypes
import faulthandler
import itertools
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import trio

import p2psync
from p2psync._delivery.received import Received
from p2psync._signals import uninterrupted

SIGNALS = [signal.SIGINT, signal.SIGTERM, signal.SIGALRM, signal.SIGUSR1]


class Preempted(BaseException):
    pass


def preempt(*_):
    raise Preempted


@contextlib.contextmanager
def handling(number, handler):
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


@contextlib.contextmanager
def signal_at_line(count, number):
    """Runs the signal's handler before the line of p2psync that this thread reaches as number `count`."""
    lines, fired = itertools.count(), []

    def trace(frame, event, _):
        if "/p2psync/" not in frame.f_code.co_filename:
            return None
        if event == "line" and next(lines) == count:
            fired.append(True)
            signal.raise_signal(number)
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield fired
    finally:
        sys.settrace(before)


@pytest.mark.parametrize("number", SIGNALS)
def test_a_raising_handler_runs_after_the_outermost_section(number):
    done = []
    with handling(number, preempt):
        with pytest.raises(Preempted) as caught, uninterrupted():
            with uninterrupted("the inner part"):
                signal.raise_signal(number)
                done.append("inner")
            done.append("outer")
        assert signal.getsignal(number) is preempt
    assert done == ["inner", "outer"]
    assert caught.value.__notes__ == ["The interrupt came during the final copy, which was finished first."]


def test_a_handler_that_saves_a_checkpoint_runs_although_another_raises_and_sees_the_whole():
    state, saved = [], []
    save = handling(signal.SIGUSR1, lambda *_: saved.append(list(state)))
    with handling(signal.SIGTERM, preempt), save, pytest.raises(Preempted), uninterrupted():
        state.append("weights")
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGUSR1)
        state.append("optimizer")
    assert saved == [["weights", "optimizer"]]


def test_what_the_kernel_knows_of_a_handler_is_left_as_it_was(tmp_path):
    def action():
        buffer = ctypes.create_string_buffer(512)
        ctypes.CDLL(None).sigaction(signal.SIGUSR1, None, buffer)
        return buffer.raw[:16], buffer.raw[136:140]  # the function, the mask and the flags

    with handling(signal.SIGUSR1, preempt), (tmp_path / "stacks").open("w") as file:
        faulthandler.register(signal.SIGUSR1, file, chain=True)
        try:
            before = action()
            with uninterrupted():
                pass
            assert action() == before
        finally:
            faulthandler.unregister(signal.SIGUSR1)


def test_sections_that_overlap_hold_signals_until_the_last_has_ended():
    first, second = uninterrupted(), uninterrupted()
    with handling(signal.SIGTERM, preempt):
        first.__enter__()
        second.__enter__()
        signal.raise_signal(signal.SIGTERM)
        first.__exit__(None, None, None)
        with pytest.raises(Preempted):
            second.__exit__(None, None, None)
        assert signal.getsignal(signal.SIGTERM) is preempt


def test_a_trio_program_gets_a_signal_only_when_the_write_is_whole(donor, monkeypatch):
    donor.publish({"w": torch.ones(8)})
    into, seen, write, sent = {"w": torch.zeros(8)}, [], Received.write, threading.Event()

    def signal_first(received, targets, *rest):
        if targets := list(targets):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
            trio.from_thread.run_sync(sent.set)  # so the main thread has had its chance to run the handler
        write(received, targets, *rest)

    async def main():
        async with p2psync.open_node(listen=None) as node:
            await node.fetch(donor.ticket, into=into)

    monkeypatch.setattr(Received, "write", signal_first)
    with handling(signal.SIGTERM, lambda *_: seen.append(into["w"].sum().item())):
        trio.run(main)
    assert sent.is_set() and seen == [8]


def test_a_handler_that_the_section_sets_stays():
    with handling(signal.SIGUSR1, print):
        with uninterrupted():
            signal.signal(signal.SIGUSR1, preempt)
        assert signal.getsignal(signal.SIGUSR1) is preempt


def test_a_section_on_another_thread_touches_no_handler():
    def look():
        with uninterrupted():
            return signal.getsignal(signal.SIGUSR1)

    with handling(signal.SIGUSR1, preempt), ThreadPoolExecutor(1) as pool:
        assert pool.submit(look).result() is preempt


def test_an_interrupt_at_any_line_of_publish_is_raised_and_leaves_no_lock_held(donor, joiner):
    state = {"w": torch.zeros(8)}
    donor.publish(state)
    with handling(signal.SIGTERM, preempt):
        handlers = [signal.getsignal(number) for number in SIGNALS]
        for line in itertools.count():
            raised = False
            with signal_at_line(line, signal.SIGTERM) as fired:
                try:
                    donor.publish(state, step=line)
                except Preempted:
                    raised = True
            assert raised == bool(fired), line
            assert [signal.getsignal(number) for number in SIGNALS] == handlers, line
            if not fired:
                break
            other = threading.Thread(target=donor.publish, args=(state,), kwargs={"step": -1}, daemon=True)
            other.start()
            other.join(30)
            assert not other.is_alive(), line
    assert line > 100 and joiner.fetch(donor.ticket).step == line
