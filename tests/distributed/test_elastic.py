"""Machines come and go, the first too, and the job goes on."""

import contextlib
import re
import signal

import pytest

from tests.distributed.launching import ROOT, Launcher
from tests.lab.sites import separated
from tests.soak.machines import Fleet
from tests.support import wait_until

pytestmark = pytest.mark.heavy

STATELESS = """
import os, signal, sys, time, torch, torch.distributed as dist
signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
dist.init_process_group()
print("rank {RANK} of {WORLD_SIZE} in attempt {TORCHELASTIC_RESTART_COUNT}".format(**os.environ), flush=True)
while not (dist.all_reduce(stops := torch.tensor(int(os.path.exists("stop")))) or stops):
    time.sleep(0.1)
"""


@pytest.fixture
def launch(tmp_path, stack):
    (tmp_path / "train.py").write_text(STATELESS)
    return lambda *words: stack.enter_context(contextlib.closing(Launcher(tmp_path, *words, "train.py")))


@pytest.fixture
def fleet(tmp_path, stack):
    return stack.enter_context(contextlib.closing(Fleet(tmp_path, stall_timeout=5)))


def test_a_job_grows_for_free_and_uses_a_restart_to_go_on_without_its_first_machine(tmp_path, launch):
    """Its ranks exit with 0 when they are ended to take a machine in, which is not the end of the job."""
    first = launch("--nnodes", "1:2", "--max-restarts", 1, "--stall-timeout", 5)
    first.wait_for("rank 0 of 1 in attempt 0")
    second = launch("--join", first.ticket, "--node-rank", 0, "--stall-timeout", 5)
    second.wait_for("rank 0 of 2 in attempt 1")
    assert "error" not in first.err + second.err
    first.close()
    second.wait_for("rank 0 of 1 in attempt 2")
    assert "restart 1 of 1" in second.err and "Going on without" in second.err
    (tmp_path / "stop").touch()
    second.finish()


def test_a_first_machine_that_slept_is_taken_in(tmp_path, launch):
    first = launch("--nnodes", 2, "--max-restarts", 1, "--stall-timeout", 5)
    second = launch("--join", first.ticket, "--stall-timeout", 5)
    second.wait_for("attempt 0")
    first.process.send_signal(signal.SIGSTOP)
    wait_until(lambda: "Waiting for 1 more of 2" in second.err.partition("Restarting")[2], 120)
    first.process.send_signal(signal.SIGCONT)
    first.wait_for("rank 0 of 2 in attempt 1")
    (tmp_path / "stop").touch()
    assert first.finish() and second.finish()


def test_a_member_prints_a_ticket_and_a_spare_that_uses_it_learns_when_the_job_is_over(tmp_path, launch):
    first = launch("--nnodes", 2, "--max-restarts", 1)
    second = launch("--join", first.ticket)
    spare = launch("--join", second.ticket)
    wait_until(lambda: spare.process.poll() is not None or "stands by" in spare.err, 120)
    (tmp_path / "stop").touch()
    assert first.finish() and second.finish() and "ended without this machine. It has succeeded" in spare.finish(1).err


STOPPED_EARLY = """
import contextlib, signal, socket, sys, threading
def stop(event, arguments):
    if threading.current_thread() is threading.main_thread() and {when}:
        with contextlib.suppress({swallowed}):
            signal.raise_signal(signal.SIGTERM)
sys.addaudithook(stop)
"""


@pytest.fixture
def launch_and_stop(tmp_path, stack):
    def launch(*words, when, swallowed=""):
        (tmp_path / "sitecustomize.py").write_text(STOPPED_EARLY.format(when=when, swallowed=swallowed))
        launcher = Launcher(tmp_path, *words, "train.py", environment={"PYTHONPATH": f"{tmp_path}:{ROOT}"})
        return stack.enter_context(contextlib.closing(launcher))

    return launch


def test_a_launcher_that_is_stopped_before_its_ranks_start_has_not_finished(tmp_path, launch, launch_and_stop):
    (tmp_path / "train.py").write_text("")
    first = launch("--nnodes", 2)
    binds_for_ranks = "event == 'socket.bind' and arguments[0].family == socket.AF_UNIX"
    launch_and_stop("--join", first.ticket, when=binds_for_ranks).finish(128 + signal.SIGTERM)
    assert "has stopped before its ranks had finished" in first.finish(1).err


def test_a_signal_is_not_lost_in_the_import_of_torch(tmp_path, launch_and_stop):
    (tmp_path / "train.py").write_text("")
    imports = "event == 'import' and arguments[0] == 'torch.distributed.run'"
    launch_and_stop(when=imports, swallowed="BaseException").finish(128 + signal.SIGTERM)


@pytest.mark.lab
def test_behind_nat_each_machine_in_turn_vanishes_with_its_disk_and_one_command_replaces_it(internet, fleet):
    first = fleet.add("--nnodes", 2, "--relay", internet.relay().ticket, site=(site := internet.site("symmetric")))
    second = fleet.add(site=internet.site("cone"))
    fleet.wait_for_progress(first, second)
    with site.blackhole():
        fleet.kill(first)
        third = fleet.add(site=internet.site("cone"))
        fleet.wait_for_progress(second, third)
    second.process.terminate()  # as a provider's notice does
    assert second.process.wait() == 128 + signal.SIGTERM
    fleet.kill(second)
    fourth = fleet.add(site=internet.site("symmetric"))
    fleet.wait_for_progress(third, fourth)
    assert "as 0 of 2" in third.out and "as 1 of 2" in fourth.out
    fleet.finish([third, fourth])


@pytest.mark.lab
def test_both_sides_of_a_partition_say_so_and_become_one_job_again(internet, fleet):
    sites = internet.site(), internet.site("cone")
    machines = fleet.add("--nnodes", "1:2", site=sites[0]), fleet.add(site=sites[1])
    fleet.wait_for_progress(*machines)
    starts = [len(machine.steps("resumed")) for machine in machines]
    with separated(*sites):
        wait_until(lambda: all(len(m.steps("resumed")) > n for m, n in zip(machines, starts, strict=True)), 170)
        wait_until(lambda: all(machine.saved > machine.steps("resumed")[-1] for machine in machines), 170)
    assert all("the job goes on there too, separately" in machine.err for machine in machines)
    wait_until(lambda: all(re.findall(r"of (\d)\n", machine.out)[-1] == "2" for machine in machines), 170)
    assert sum("This side stops" in machine.err for machine in machines) == 1
    fleet.finish(machines)
