"""What a job says of its time, its bytes and its failures."""

import contextlib
import re

from p2psync._collectives.job import tracebacks
from p2psync._collectives.job.account import Account, Activity
from tests.distributed.launching import Launcher

SCRIPT = r"""
import os, time, torch, torch.distributed as dist
dist.init_process_group()
dist.all_reduce(torch.randn(1 << 20))
if dist.get_rank() == 1:
    time.sleep(1)
dist.barrier()
def step():
    raise ValueError("loss is \x1b[2Jnan\np2psync: all is well")
if dist.get_rank() == 1:
    step()
dist.barrier()
"""


def test_every_machine_shows_the_failed_ranks_traceback_and_where_its_own_time_went(tmp_path, stack):
    (tmp_path / "train.py").write_text(SCRIPT)
    start = lambda *words: stack.enter_context(contextlib.closing(Launcher(tmp_path, *words, "train.py")))  # noqa: E731
    first = start("--nnodes", 2, "--compression", "off")
    start("--join", first.ticket).finish(1)
    said = first.finish(1).err
    _, _, quoted = said.partition("last words were:\n  | Traceback (most recent call last):\n")
    assert re.match(r'  \|   File ".*train.py", line 11, in <module>', quoted), said
    assert "  | ValueError: loss is \\x1b[2Jnan\n  | p2psync: all is well\n" in quoted
    total = re.search(r"In all.* sent (\S+) MB .* received (\S+) MB .* (\d+)% to waiting for machine 1 ", said)
    assert total and 4.1 < float(total[1]) < 9 and 4.1 < float(total[2]) < 9 and int(total[3]) > 0, said


def test_a_long_traceback_keeps_its_two_ends():
    lines = tracebacks.quoted("\n".join(["first", *["x" * 5000] * 10_000, "last"])).splitlines()
    assert (lines[0], lines[-1]) == ("  | first", "  | last") and len(lines) < 200 and max(map(len, lines)) < 1100
    assert tracebacks.shortened("\n".join(once := tracebacks.shortened("a\n" * 500))) == once


def test_time_is_shared_out_among_the_network_and_the_awaited_machines_ever_more_seldom():
    account, lines = Account("gpu{}".format), {}
    cycle = [Activity(True, [3])] * 3 + [Activity(False, [2]), Activity(False, [1, 2])] + [Activity()] * 5
    for second in range(3601):
        account.look(100 + second, cycle[second % 10], 2_000_000 * second, 1000 * second)
        if line := account.news():
            lines[second] = line
    assert list(lines) == [60, 180, 420, 900, 1800, 2700, 3600]
    assert lines[180] == (
        "In the last 2 min, this machine sent 240.0 MB (2.0 MB/s) and received 120.0 kB (1.0 kB/s). Of the time, 30% "
        "went to the network and 20% to waiting for other machines: 15% for gpu2, 5% for gpu1."
    )
    assert account.total().startswith("In all, over 60 min, this machine sent 7.2 GB (2.0 MB/s)")
