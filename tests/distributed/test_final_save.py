"""A rank that is still saving outlives the machines that have finished, and its exit waits for its own threads."""

import contextlib
import signal
import subprocess
import sys

import pytest

from p2psync._wire.ticket import parse_ticket
from tests.distributed.launching import Launcher
from tests.support import wait_until

SCRIPT = """
import os, pathlib, sys, time
import torch.distributed as dist
dist.init_process_group()
dist.barrier()
print("trained", flush=True)
if os.environ["RANK"] == sys.argv[1]:
    while not os.path.exists("go on"): time.sleep(0.01)
    pathlib.Path("final.bin").write_text("whole")
"""


@pytest.mark.heavy
@pytest.mark.parametrize("saver", [0, 1], ids=["a joiner dies", "the first machine dies"])
def test_a_final_save_is_finished_though_a_restart_is_left(tmp_path, stack, saver):
    def launch(*arguments):
        words = "--stall-timeout", 5, "--max-restarts", 1, *arguments, "train.py", saver
        launcher = Launcher(tmp_path, *words, environment={"P2PSYNC_KEY": "ab" * 32})
        return stack.enter_context(contextlib.closing(launcher))

    (tmp_path / "train.py").write_text(SCRIPT)
    first = launch("--nnodes", 2)
    assert parse_ticket(first.ticket).key.hex() != "ab" * 32
    launchers = [first, launch("--join", first.ticket)]
    saving, finished = launchers[saver], launchers[1 - saver]
    finished.wait_for("trained")
    wait_until(lambda: "Waiting for the other machines' ranks" in finished.err, 60)
    finished.close()
    wait_until(lambda: "Going on without" in saving.err or "error" in saving.err, 60)
    (tmp_path / "go on").touch()
    assert "error" not in saving.err and saving.finish() and (tmp_path / "final.bin").read_text() == "whole"


PREEMPTED = """
import os, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
print("training", flush=True)
while not os.path.exists("go on"): time.sleep(0.01)
sys.exit(3)
"""


@pytest.mark.heavy
def test_a_stopped_launcher_whose_ranks_succeed_does_not_vouch_for_the_others(tmp_path, stack):
    def launch(*arguments):
        return stack.enter_context(contextlib.closing(Launcher(tmp_path, *arguments, "train.py")))

    (tmp_path / "train.py").write_text(PREEMPTED)
    saving = launch("--nnodes", 2)
    (stopped := launch("--join", saving.ticket)).wait_for("training")
    stopped.process.terminate()
    wait_until(lambda: stopped.process.poll() is not None or "Waiting for the other machines'" in stopped.err, 60)
    (tmp_path / "go on").touch()
    assert stopped.process.wait() in (3, 128 + signal.SIGTERM) and saving.finish(3)  # the second if 30 s have passed


ENDS_IN_A_CALLBACK = """
import threading, torch, torch.distributed as dist, p2psync, p2psync.distributed
p2psync.distributed.init_process_group(p2psync.Node(listen="127.0.0.1:0"), world_size=1)
begun = threading.Event()
def work(_):
    begun.set()
    if threading.current_thread() is not threading.main_thread():
        threading.main_thread().join()
        for _ in range(3000): torch.ones(10_000).sum()
        print("finished", flush=True)
    else:
        begun.clear()
while not begun.wait(0.05):
    dist.all_reduce(torch.ones(1 << 20), async_op=True).get_future().then(work)
"""


@pytest.mark.heavy
def test_a_script_that_ends_while_a_future_is_being_completed_is_not_aborted():
    result = subprocess.run([sys.executable, "-c", ENDS_IN_A_CALLBACK], capture_output=True, text=True)
    assert result.returncode == 0 and "finished" in result.stdout, result.stderr  # two callbacks may print at once
