"""A signal handler that raises in the middle of a copy."""

import contextlib
import functools
import gc
import itertools
import os
import sys

from tests.mirror.support import contents, make
from tests.support import wait_until


def open_under(top):
    found = []
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            found.append(os.readlink(f"/proc/self/fd/{number}"))
    return [path for path in found if path.startswith(str(top))]


@contextlib.contextmanager
def interrupting(top, opening):
    """As early as Python could run a handler, once that many things under `top` have been opened."""
    numbers, held = [], 0

    def watch(frame, event, _):
        nonlocal numbers, held, opening
        is_ours = frame.f_globals.get("__name__", "").startswith(("p2psync._mirror", "p2psync._store"))
        if event in ("call", "c_return") and is_ours and numbers != (numbers := os.listdir("/proc/self/fd")):
            before, held = held, len(open_under(top))
            opening -= held > before
            if not opening:
                raise KeyboardInterrupt

    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(None)


def is_let_go(top):
    if open_under(top):
        gc.collect()
    return not open_under(top)


def test_an_interrupt_just_after_any_opening_leaves_no_descriptor(copy, tmp_path):
    source = make(tmp_path / "source", {"same": b"same", "inner/other": b"new"})
    for opening in itertools.count(1):
        top = tmp_path / f"try {opening}"
        out = make(top / "out", {"same": b"same", "inner/other": b"old"})
        try:
            with interrupting(top, opening):
                copy(source, out)
            break
        except KeyboardInterrupt:
            pass
        wait_until(functools.partial(is_let_go, top))
    assert opening > 10 and contents(out) == contents(source)
