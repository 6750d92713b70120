import contextlib
import dataclasses
import os
import pty
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

from p2psync import Progress, _display
from p2psync._display import describe, show_progress

HALF = Progress(
    phase="downloading",
    done_bytes=750_000_000,
    total_bytes=1_500_000_000,
    rate=12e6,
    eta=62.5,
    peers=("3fa9c2",),
)


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(_display, "time", clock)
    return clock


@pytest.mark.parametrize(
    ("changes", "line"),
    [
        ({}, "downloading: 750.0 MB of 1.5 GB (50%), 12.0 MB/s, ETA 1:03, from 3fa9c2"),
        ({"eta": 7384, "peers": ()}, "downloading: 750.0 MB of 1.5 GB (50%), ETA 2:03:04"),
        (
            {"eta": None, "peers": tuple("abc")},
            "downloading: 750.0 MB of 1.5 GB (50%), 12.0 MB/s, from 3 peers",
        ),
        ({"phase": "connecting", "done_bytes": 0, "total_bytes": 0}, "connecting"),
    ],
)
def test_a_line_gives_what_is_known(changes, line):
    assert describe(dataclasses.replace(HALF, **changes)) == line


def test_a_log_gets_a_line_every_few_seconds_and_the_last_one(capsys, clock):
    with show_progress() as update:
        for tick in range(101):
            clock.now = tick / 10
            update(dataclasses.replace(HALF, done_bytes=tick, total_bytes=100))
    out, err = capsys.readouterr()
    assert out == ""
    assert [line.split()[2] for line in err.splitlines()] == ["0", "30", "60", "90", "100"]


def test_a_log_gives_the_size_as_soon_as_it_is_known(capsys, clock):
    with show_progress() as update:
        update(dataclasses.replace(HALF, total_bytes=0))
        update(HALF)
        assert "of 1.5 GB" in capsys.readouterr().err


def test_a_log_stays_plain_when_colour_is_forced(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    with show_progress() as update:
        update(HALF)
    assert capsys.readouterr().err == f"p2psync: {describe(HALF)}\n"


def test_threads_share_one_interval(capsys, clock):
    with show_progress() as update, ThreadPoolExecutor(8) as pool:
        list(pool.map(update, [HALF] * 1000))
    assert capsys.readouterr().err == f"p2psync: {describe(HALF)}\n"


DRAW = """
from p2psync import Progress
from p2psync._display import show_progress
with show_progress() as update:
    peers = ("[/red]\\x1b[2J",)
    update(Progress(phase="downloading", done_bytes=5, total_bytes=10, rate=1, eta=5, peers=peers))
    print("the program's own output")
"""


def test_a_terminal_gets_a_bar_in_which_a_peers_name_stays_text():
    ours, theirs = pty.openpty()
    env = os.environ | {"TERM": "xterm", "COLUMNS": "100", "PYTHONUTF8": "1"}
    done = subprocess.run([sys.executable, "-c", DRAW], stdout=subprocess.PIPE, stderr=theirs, env=env, check=True)
    os.close(theirs)
    screen = b""
    with contextlib.suppress(OSError):  # how a terminal says that it has no more
        while data := os.read(ours, 65536):
            screen += data
    os.close(ours)
    assert "━" * 50 in screen.decode()
    assert rb"5 B of 10 B (50%), 1 B/s, ETA 0:05, from [/red]\x1b[2J" in screen
    assert b"\x1b[2J" not in screen
    assert done.stdout == b"the program's own output\n"


def test_a_closed_log_does_not_fail_the_program():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([sys.executable, "-c", DRAW], stdout=subprocess.PIPE, stderr=writer, check=False)
    os.close(writer)
    assert done.stdout == b"the program's own output\n"
