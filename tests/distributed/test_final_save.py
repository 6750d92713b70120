"""Under `p2psync run`, a rank that is still saving outlives the machines that have finished."""

import contextlib

import pytest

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
        launcher = Launcher(tmp_path, "--stall-timeout", 5, "--max-restarts", 1, *arguments, "train.py", saver)
        return stack.enter_context(contextlib.closing(launcher))

    (tmp_path / "train.py").write_text(SCRIPT)
    first = launch("--nnodes", 2)
    launchers = [first, launch("--join", first.ticket)]
    saving, finished = launchers[saver], launchers[1 - saver]
    finished.wait_for("trained")
    wait_until(lambda: "Waiting for the other machines' ranks" in finished.err, 60)
    finished.close()
    wait_until(lambda: "Going on without" in saving.err or "error" in saving.err, 60)
    (tmp_path / "go on").touch()
    assert "error" not in saving.err and saving.finish() and (tmp_path / "final.bin").read_text() == "whole"
