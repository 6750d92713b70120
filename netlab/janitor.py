"""Removes a lab once its owner is done or dead. It runs as a script, in a session of its own."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

NETNS = Path("/run/netns")


def _pids(namespace: str) -> set[str]:
    return set(subprocess.check_output(["ip", "netns", "pids", namespace], text=True).split())


def clean_up(prefix: str, directory: str, owner: str) -> None:
    if not re.fullmatch(r"lab[0-9a-f]{8}-", prefix) or not Path(directory).name.startswith(prefix):
        raise SystemExit(f"{prefix!r} and {directory!r} are not a lab's")
    sys.stdin.readline()  # a line from the owner, or the end of input when it dies
    for path in NETNS.glob(prefix + "*"):
        for _ in range(50):  # repeat, because a process may fork while it is being killed
            pids = _pids(path.name) - {owner}
            if not pids:
                break
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)
            time.sleep(0.01)
        subprocess.run(["ip", "netns", "del", path.name], check=False)
    shutil.rmtree(directory, ignore_errors=True)


if __name__ == "__main__":
    clean_up(*sys.argv[1:])
