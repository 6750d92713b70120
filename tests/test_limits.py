"""Budgets under cgroups, as containers and Slurm lay them out."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from p2psync import _limits
from p2psync._staging import Stager

MB = 1 << 20
V2 = "1 0 0:1 {root} {mount} rw shared:1 - cgroup2 cgroup2 rw"
V1 = "1 0 0:1 {root} {mount}/{0} rw - cgroup cgroup rw,{0}"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def make(member_of, mounts, files, root="/", swap=0):
        mount = tmp_path / "cgroup fs"
        where = {"root": root, "mount": str(mount).replace(" ", "\\040")}
        files = {
            **{mount / name: text for name, text in files.items()},
            tmp_path / "self/cgroup": member_of,
            tmp_path / "self/mountinfo": "\n".join((V1 if kind else V2).format(kind, **where) for kind in mounts),
            tmp_path / "meminfo": f"MemAvailable: {10**9} kB\nSwapFree: {swap >> 10} kB",
        }
        for path, text in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{text}\n")

    monkeypatch.setattr(_limits, "_PROC", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    return make


def test_a_slurm_job_is_held_to_the_limits_of_an_ancestor(machine):
    files = {"job/memory.max": 800 * MB, "job/memory.current": 500 * MB, "job/memory.swap.max": 0}
    files |= {"job/memory.stat": f"anon 1\nactive_file {50 * MB}\ninactive_file {50 * MB}"}
    files |= {"job/cpu.max": "250000 100000", "job/pids.max": 100, "job/pids.current": 60}
    files |= {"job/task/memory.max": "max", "job/task/cpu.max": "max 100000", "job/task/pids.max": "max"}
    machine("0::/job/task", [""], files, swap=999 * MB)
    assert (_limits.memory_limit(), _limits.memory_available()) == (800 * MB, 400 * MB)
    assert (_limits.cpu_count(), _limits.threads_available()) == (3, 40)
    assert Stager()._pinned_limit == 200 * MB


def test_a_container_sees_only_its_part_of_version_1(machine):
    files = {"memory/memory.limit_in_bytes": 600 * MB, "memory/memory.usage_in_bytes": 300 * MB}
    files |= {"memory/memory.memsw.limit_in_bytes": 700 * MB, "memory/memory.memsw.usage_in_bytes": 300 * MB}
    files |= {"memory/memory.stat": f"inactive_file 1\ntotal_inactive_file {100 * MB}"}
    files |= {"cpu,cpuacct/cpu.cfs_quota_us": 200000, "cpu,cpuacct/cpu.cfs_period_us": 100000}
    member_of = "4:memory:/docker/a\n3:cpu,cpuacct:/docker/a\n0::/docker/a"
    machine(member_of, ["memory", "cpu,cpuacct"], files, root="/docker/a", swap=999 * MB)
    assert (_limits.memory_limit(), _limits.memory_available(), _limits.cpu_count()) == (600 * MB, 500 * MB, 2)


def test_with_no_limits_the_machine_counts(machine):
    machine("3:cpu:/", ["cpu"], {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000})
    assert (_limits.memory_available(), _limits.cpu_count()) == (10**9 << 10, 64)


def test_a_donor_in_a_real_cgroup_refuses_where_it_would_be_killed():
    # Whatever started the tests manages the group they run in, so only a group that was set aside for them is used.
    if not (parent := os.environ.get("P2PSYNC_TEST_CGROUP")):
        pytest.skip("set P2PSYNC_TEST_CGROUP to a memory cgroup of version 1, in which the test may make a group")
    script = """
import os, pathlib, sys, torch, p2psync
node = p2psync.Node(listen="127.0.0.1:0")
pathlib.Path(sys.argv[1], "cgroup.procs").write_text(str(os.getpid()))
try:
    node.publish(torch.ones(1).expand(100_000_000))
except p2psync.LimitExceededError as error:
    print(error)
node.publish(torch.ones(1).expand(10_000_000))
"""
    (group := Path(parent, f"p2psync-test-{os.getpid()}")).mkdir()
    try:
        (group / "memory.limit_in_bytes").write_text("200000000")
        (group / "memory.memsw.limit_in_bytes").write_text("200000000")
        done = subprocess.run([sys.executable, "-c", script, group], capture_output=True, text=True)
    finally:
        group.rmdir()
    assert done.returncode == 0 and "400.0 MB" in done.stdout and "of the 200.0 MB" in done.stdout
