"""Ctrl-C anywhere in a block reaches the caller, and leaves a run that still trains and serves."""

import contextlib
import gc
import itertools
import sys

import pytest
import torch

import p2psync
from tests.support import assert_same
from tests.training.runs import Run


def interrupting(number):
    """Python runs signal handlers as a function begins and as a built-in returns. Raise at one such moment."""
    moments, fired = itertools.count(), []

    def watch(frame, event, _):
        if event in ("call", "c_return") and next(moments) == number:
            fired.append(frame.f_code.co_qualname)
            raise KeyboardInterrupt

    return watch, fired


def test_ctrl_c_at_any_moment_of_a_block_is_raised_and_holds_nothing(threads, donor, joiner, stack):
    gc.disable()  # Python swallows what is raised in a finalizer or a callback of the collector
    stack.callback(gc.enable)
    model = torch.nn.BatchNorm1d(2)
    sync = p2psync.TrainingSync(donor, model=model, optimizer=torch.optim.SGD(model.parameters()))
    kept = []  # as a debugger or a notebook keeps the last traceback, and with it every frame

    def update():
        with sync.updating():
            pass

    update()  # the first does more than the others
    for number in itertools.count():
        watch, fired = interrupting(number)
        try:
            sys.setprofile(watch)
            update()
            sys.setprofile(None)
        except KeyboardInterrupt as interrupt:
            kept.append(interrupt)
        if not fired:
            break
        assert len(kept) == number + 1, f"swallowed in {fired}"
        assert torch.is_grad_enabled()
        before = sync.step
        threads.submit(update).result(30) if number % 2 else update()
        assert sync.step == before + 1
        if number % 10 < 2 or "Block" in fired[0] or "LiveRun" in fired[0]:
            assert joiner.fetch(donor.ticket, step=sync.step, timeout=30).step == before + 1, fired
    assert number > 50


def test_blocks_nest_and_serve_as_decorators(donor, joiner):
    old, new = Run(donor, 0), Run(joiner, 1)
    update = old.sync.updating()(old.update)
    for last in (False, True):
        old.backward()
        with contextlib.ExitStack() as stack:
            stack.enter_context(old.sync.paused())
            update()
            if last:
                with pytest.raises(p2psync.StalledError):
                    joiner.fetch(donor.ticket, timeout=0.3)
    assert new.sync.load(donor.ticket).step == 2
    assert_same(new.state(), old.state())
