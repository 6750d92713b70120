"""A rank that holds the GIL is busy, also where no launcher answers for it. One that is stopped is dead."""

import os
import signal
import subprocess
import sys

import pytest

from tests.distributed.launching import ROOT

JOINING = """
import ctypes, os, signal, sys, torch, torch.distributed as dist, p2psync, p2psync.distributed
rank, ports = map(int, sys.argv[1:])
node = p2psync.Node(listen="127.0.0.1:0" if rank < ports else None, stall_timeout=3)
if not rank:
    print(node.ticket, flush=True)
p2psync.distributed.init_process_group(node, world_size=3, rank=rank, join=input() if rank else None)
"""
# A call through PyDLL keeps the GIL.
BUSY_THEN_STOPPED = """
for busy in (2, 0):
    if rank == busy:
        ctypes.PyDLL(None).sleep(5)
    dist.all_reduce(total := torch.ones(1))
    print(int(total), flush=True)
try:
    dist.barrier()  # rank 2 may stop before its word of this one has left
    if rank == 2:
        os.kill(os.getpid(), signal.SIGSTOP)
    dist.barrier()
    dist.barrier()  # torch 2.6 raises at the next call
except RuntimeError as error:
    print(error)
"""
BUSY_WITHOUT_THE_FIRST = """
pair = dist.new_group([1, 2])
dist.barrier()
if rank:
    try:
        dist.distributed_c10d._get_default_store().get("never")
    except RuntimeError:  # rank 0 has left
        if rank == 2:
            ctypes.PyDLL(None).sleep(5)
        dist.all_reduce(total := torch.ones(1), group=pair)
        print(int(total))
node.close()
"""

pytestmark = pytest.mark.heavy


def start(stack, script, ports):
    ranks, pipes = [], {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    for rank in range(3):
        process = subprocess.Popen(
            [sys.executable, "-c", JOINING + script, str(rank), str(ports)],
            env=os.environ | {"PYTHONPATH": str(ROOT)},
            **pipes,
        )
        ranks.append(stack.enter_context(process))
        stack.callback(process.send_signal, signal.SIGKILL)
    ticket = ranks[0].stdout.readline()
    for process in ranks[1:]:
        print(ticket, file=process.stdin, flush=True)
    return ranks


def test_a_rank_that_holds_the_gil_is_waited_for_after_the_first_machine_has_left(stack):
    assert [process.stdout.read() for process in start(stack, BUSY_WITHOUT_THE_FIRST, ports=3)] == ["", "2\n", "2\n"]


def test_a_rank_that_holds_the_gil_is_waited_for_and_one_that_is_stopped_is_not(stack):
    for process in start(stack, BUSY_THEN_STOPPED, ports=1)[:2]:  # ranks 1 and 2 talk through rank 0
        out = process.stdout.read()
        assert out.startswith("3\n3\n") and "has not answered for 3 s" in out
