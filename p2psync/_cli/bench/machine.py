"""The kernel's counts of processor time and of TCP segments."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path


def cpu_ticks() -> tuple[int, int]:
    """Those in which the cores that this process may use were idle, and all. Both are 0 if the system does not tell."""
    with contextlib.suppress(OSError, ValueError, IndexError):
        lines = Path("/proc/stat").read_text().splitlines()
        ours = {f"cpu{core}" for core in os.sched_getaffinity(0)}
        rows = [[int(word) for word in line.split()[1:9]] for line in lines if line.partition(" ")[0] in ours]
        return sum(row[3] + row[4] for row in rows), sum(map(sum, rows))
    return 0, 0


def tcp_segments() -> tuple[int, int]:
    """Those sent, and those sent again. Both are 0 if the system does not tell."""
    with contextlib.suppress(OSError, ValueError, KeyError):
        lines = Path("/proc/thread-self/net/snmp").read_text().splitlines()
        counts = dict(zip(*(line.split() for line in lines if line.startswith("Tcp:")), strict=True))
        return int(counts["OutSegs"]), int(counts["RetransSegs"])
    return 0, 0
