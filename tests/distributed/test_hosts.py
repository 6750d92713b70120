"""`p2psync run --host`, against real SSH servers. Nothing but SSH gets from one machine to another."""

import contextlib
import os
import re
import shlex
import shutil
import signal
import subprocess

import psutil
import pytest

from netlab import SshServer
from tests.distributed.launching import ROOT, Launcher
from tests.lab.sites import require
from tests.lab.ssh import BARE_PATH, command_lines, install, processes
from tests.support import wait_until

pytestmark = [pytest.mark.lab, pytest.mark.heavy]

# Each step waits for a file, so that the test decides what happens in between.
SCRIPT = """
import os, sys, time, torch, torch.distributed as dist
dist.init_process_group()
rank, gate = dist.get_rank(), sys.argv[1]
print("files", rank, *sorted(name for name in os.listdir() if "p2psync" not in name))
for step in range(int(sys.argv[2])):
    dist.all_reduce(total := torch.full([100_000], rank + 1.0))
    print(f"step {step} of rank {rank}: {total.mean():g}")
    while not os.path.exists(f"{gate}/{step}"):
        time.sleep(0.05)
"""


class Rented:
    """Containers behind NAT whose one port is SSH, and a home behind NAT."""

    def __init__(self, internet, folder, stack, count):
        require("ssh", "git")
        self.home, self.project, self.gate = internet.site("symmetric"), folder / "project", folder / "gate"
        self._logs, self._stack = folder, stack
        self.project.mkdir()
        self.gate.mkdir()
        (self.project / "train.py").write_text(SCRIPT)
        variables = {"PATH": f"{install(folder)}:{BARE_PATH}", "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
        self.sites = [internet.site("symmetric", ports={41022: 22}) for _ in range(count)]
        self.servers = [SshServer(site, port=41022, environment=variables) for site in self.sites]
        self.names = [server.name for server in self.servers]

    def run(self, *words):
        words = "-e", shlex.join(self.servers[0].ssh), *words
        launcher = Launcher(self._logs, *words, site=self.home, cwd=self.project)
        return self._stack.enter_context(contextlib.closing(launcher))

    def allow(self, *steps):
        for step in steps:
            (self.gate / str(step)).touch()

    def processes(self):
        """The command lines of all but the SSH servers, by process."""
        found = command_lines(set().union(*map(processes, self.sites)))
        return {pid: command for pid, words in found.items() if "sshd" not in (command := " ".join(words))}


def children_of(job):
    return command_lines(child.pid for child in psutil.Process(job.process.pid).children())


@pytest.fixture
def rent(internet, tmp_path, stack):
    return lambda count: Rented(internet, tmp_path, stack, count)


def write(folder, files):
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)


def test_one_command_runs_a_job_on_three_machines_and_outlasts_its_ssh_connections(rent):
    rented = rent(2)
    one, two = rented.names
    token = "hf_" + "aB" * 17
    write(rented.project, {".gitignore": "data/", "data/x": "", ".env": "", "notes.txt": token, "lib/a.py": ""})
    write(rented.project, {"hosts": f"localhost slots=1\n{one} slots=1 # rented\n"})
    subprocess.run(["git", "init", "-q", rented.project], check=True)
    job = rented.run("--hostfile", "hosts", "--host", two, rented.project / "train.py", rented.gate, 3)
    job.wait_for("step 0", 3)
    assert f"[{one}] files 1 hosts lib train.py\n" in job.out and f"[{two}] files 2 hosts lib train.py\n" in job.out
    assert re.search(r"^step 0 of rank 0: 6$", job.out, re.MULTILINE) and "a token: notes.txt" in job.err
    commands = [*rented.processes().values(), *map(" ".join, children_of(job).values())]
    assert "p2ps1" not in " ".join([*commands, job.out, job.err])

    rented.home.reset_connections()
    rented.allow(0)
    job.wait_for("step 1", 3)
    for ssh in psutil.Process(job.process.pid).children():
        with contextlib.suppress(psutil.NoSuchProcess):
            if ssh.name() == "ssh":
                ssh.kill()
    rented.allow(1, 2)
    lines = job.finish().out.splitlines()
    assert all(lines.count(f"[{two}] step {step} of rank 2: 6") == 1 for step in range(3)), job.out
    assert "Logging in again" in job.err and "warning: cannot" not in job.err and "vanished" not in job.err
    wait_until(lambda: not rented.processes())


def test_a_folder_that_the_user_names_loses_nothing_and_a_failure_there_is_told_here(rent):
    rented = rent(1)
    there, host = rented.servers[0].home / "work", f"{rented.names[0]}:work"
    failing = "import os, torch.distributed as d; d.init_process_group(); 1 / (d.get_rank() - 1); d.barrier()"
    write(rented.project, {"train.py": failing, "old.py": "", "edited.py": "", "lib/a.py": "", "b.py": "1"})
    write(there, {"train.py": "theirs", "results.csv": "theirs", "elsewhere/a.py": "theirs"})
    (there / "lib").symlink_to("elsewhere")
    said = rented.run("--host", host, "train.py").finish(1).err
    assert "  | ZeroDivisionError" in said and "p2psync: error: rank 1 on machine 1" in said, said

    (there / "edited.py").write_text("theirs")
    for name in ("old.py", "edited.py"):
        (rented.project / name).unlink()
    write(rented.project, {"b.py": "22", "../outside.py": ""})
    said = rented.run("--host", host, "../outside.py").finish(1).err
    assert f"{rented.names[0]}: error: there is no file ../outside.py" in said and "could not start" in said, said
    (kept,) = (there / "p2psync-kept").iterdir()
    theirs = [kept / "train.py", there / "results.csv", there / "elsewhere/a.py", there / "edited.py"]
    assert [path.read_text() for path in theirs] == ["theirs"] * 4 and (kept / "lib").is_symlink()
    assert (there / "b.py").read_text() == "22" and not (there / "old.py").exists()

    (there / ".output.share.p2psync").touch()  # which its launcher meets only as it joins
    said = rented.run("--host", host, "--share", "output", "train.py").finish(1).err
    assert "has ended before the job began" in said, said
    wait_until(lambda: not rented.processes())
    assert not (there / "p2psync-output.log").exists()


RESUMING = """
import os, sys, time, pathlib, torch.distributed as dist
dist.init_process_group()
os.makedirs("output", exist_ok=True)
pathlib.Path(f"output/rank{dist.get_rank()}.txt").write_text("here")
if dist.get_rank() == 0:
    with open("output/starts.txt", "a") as starts:
        starts.write(".")
dist.barrier()
print("ranks:", dist.get_world_size(), *sorted(name for name in os.listdir("output") if name[0] != "."))
while True:
    dist.barrier()
    time.sleep(0.2)
"""


def test_with_a_shared_folder_hosts_may_be_down_or_vanish_and_so_may_home_and_ctrl_c_ends_them_all(rent):
    rented = rent(2)
    write(rented.project, {"train.py": RESUMING})
    rented.servers[1].process.terminate()
    hosts = [word for name in rented.names for word in ("--host", name)]
    job = rented.run(*hosts, "--nnodes", "2:3", "--share", "output", "train.py")
    job.wait_for("ranks: 2 rank0.txt rank1.txt", 2)
    assert f"starting without {rented.names[1]}" in job.err
    (launcher,) = (pid for pid, command in rented.processes().items() if "run-end" in command)
    os.kill(launcher, signal.SIGKILL)
    job.wait_for("ranks: 2 rank0.txt rank1.txt", 4)
    assert "had vanished" in job.err

    job.close()  # home dies with its disk, while the host's launcher waits for it
    shutil.rmtree(rented.project / "output")
    (there,) = rented.servers[0].home.glob("p2psync-jobs/project-*")
    job = rented.run(*hosts[:2], "--share", "output", "train.py")
    job.wait_for("ranks: 2 rank0.txt rank1.txt", 2)
    assert (rented.project / "output/starts.txt").read_text() == "..."
    assert "a later run needs its folder" in (there / "p2psync-output.log").read_text()
    job.process.send_signal(signal.SIGINT)
    assert "cannot tell" not in job.finish(130).err
    wait_until(lambda: not rented.processes())


def test_no_launcher_is_left_when_home_vanishes_although_the_job_could_restart(rent):
    rented = rent(1)
    job = rented.run("--host", *rented.names, "--max-restarts", 3, "--stall-timeout", 3, "train.py", rented.gate, 1)
    job.wait_for("step 0", 2)
    assert rented.processes()
    job.process.kill()
    wait_until(lambda: not rented.processes(), 170)
    (log,) = rented.servers[0].home.glob("p2psync-jobs/project-*/p2psync-output.log")
    assert "has been gone for 30 s" in log.read_text()
