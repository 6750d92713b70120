"""How much memory, processor time and how many threads this process may use.

A container or a Slurm job is a control group (cgroup), and is held to the limits of that group and of every
group above it. Each function here gives the tightest of those and the machine's own.
"""

from __future__ import annotations

import contextlib
import math
import os
import re
import resource
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_PROC = Path("/proc")
_UNLIMITED = 1 << 62


def memory_limit() -> int:
    """The most memory that this process could ever hold."""
    limits = (_number(group, "memory.max", "memory.limit_in_bytes") for group in _groups("memory"))
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *limits])


def memory_available() -> int:
    """How much more it can fill now without being killed. The file cache and free swap count as available."""
    machine = _table(_PROC / "meminfo")
    memory, swap = machine.get("MemAvailable:", _UNLIMITED) << 10, machine.get("SwapFree:", 0) << 10
    both = _UNLIMITED
    for group in _groups("memory"):
        stat = _table(group / "memory.stat")
        cache = sum(stat.get(f"total_{kind}", stat.get(kind, 0)) for kind in ("active_file", "inactive_file"))
        cache += stat.get("slab_reclaimable", 0)
        memory = min(
            memory,
            _room(group, "memory.max", "memory.current") + cache,
            _room(group, "memory.limit_in_bytes", "memory.usage_in_bytes") + cache,
        )
        swap = min(swap, _room(group, "memory.swap.max", "memory.swap.current"))
        both = min(both, _room(group, "memory.memsw.limit_in_bytes", "memory.memsw.usage_in_bytes") + cache)
    return max(0, min(memory + swap, both))


def cpu_count() -> int:
    """The cores that it can keep busy: those it may run on, or its quota of processor time, rounded up."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _groups("cpu"):
        quota = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(quota) == 2 and quota[0].isdigit():
            cores = min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return max(1, cores)


def threads_available() -> int:
    """How many more threads it may start, at most. The user's other processes count against `ulimit -u` too."""
    room = [_room(group, "pids.max", "pids.current") for group in _groups("pids")]
    if (limit := resource.getrlimit(resource.RLIMIT_NPROC)[0]) != resource.RLIM_INFINITY:
        room.append(limit - _table(_PROC / "self/status").get("Threads:", 1))
    return max(0, min(room, default=_UNLIMITED))


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of its ancestors, in version 1 and version 2 alike."""
    member_of = {}
    for line in _lines(_PROC / "self/cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            member_of["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _lines(_PROC / "self/mountinfo"):
        mount, _, file_system = (part.split(" ") for part in line.partition(" - "))
        kind = file_system[0]
        if kind in member_of and (kind == "cgroup2" or controller in file_system[2].split(",")):
            # A container mounts only its own part of the tree.
            root, folder = (re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), text) for text in mount[3:5])
            if member_of[kind].is_relative_to(root):
                inner = member_of[kind].relative_to(root)
                yield from (Path(folder, group) for group in (inner, *inner.parents))


def _lines(path: Path) -> list[str]:
    with contextlib.suppress(OSError):
        return os.fsdecode(path.read_bytes()).splitlines()
    return []


def _words(path: Path) -> list[str]:
    return " ".join(_lines(path)).split()


def _number(group: Path, *names: str) -> int:
    """From the first of these files that holds one. A limit that is not set reads "max"."""
    return next((int(word) for name in names for word in _words(group / name) if word.isdigit()), _UNLIMITED)


def _room(group: Path, limit: str, usage: str) -> int:
    most = _number(group, limit)
    return most if most >= _UNLIMITED else most - int(*_words(group / usage))


def _table(path: Path) -> dict[str, int]:
    rows = (line.split() for line in _lines(path))
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}
