"""One network namespace, and how to run things in it."""

from __future__ import annotations

import contextlib
import ctypes
import socket
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

NETNS = Path("/run/netns")
_CLONE_NEWNET = 0x40000000


class LabError(RuntimeError):
    """A command failed, or the lab cannot be built as asked."""


def run(*argv: str, stdin: str = "", timeout: float = 60) -> str:
    done = subprocess.run(argv, input=stdin, capture_output=True, text=True, timeout=timeout, check=False)
    if done.returncode:
        raise LabError(f"{' '.join(argv)}: exit {done.returncode}\n{done.stdout}{done.stderr}")
    return done.stdout


def _setns(fd: int) -> None:
    if ctypes.CDLL(None, use_errno=True).setns(fd, _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "setns failed")


@dataclass
class Namespace:
    """One network namespace."""

    ns: str
    processes: list[subprocess.Popen[Any]] = field(repr=False)  # the lab's, for it to reap

    def argv(self, *command: str) -> list[str]:
        return ["ip", "netns", "exec", self.ns, *command]

    def run(self, *command: str, stdin: str = "", timeout: float = 60) -> str:
        """Run a command to its end and return its output."""
        return run(*self.argv(*command), stdin=stdin, timeout=timeout)

    def spawn(self, *command: str, **popen: Any) -> subprocess.Popen[Any]:
        """Start a command. It and its children end with the lab at the latest."""
        self.processes.append(subprocess.Popen(self.argv(*command), **popen))
        return self.processes[-1]

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Move this thread here. Sockets made meanwhile stay here. Do not await inside."""
        with open("/proc/thread-self/ns/net") as back, open(NETNS / self.ns) as here:
            _setns(here.fileno())
            try:
                yield
            finally:
                _setns(back.fileno())

    def socket(self, *args: Any) -> socket.socket:
        with self.entered():
            return socket.socket(*args)

    def sysctl(self, name: str, value: object) -> None:
        """Set a per-namespace net.* value."""
        if not name.startswith("net."):
            raise LabError(f"{name} is not a per-namespace setting")
        with self.entered():
            Path("/proc/sys", name.replace(".", "/")).write_text(str(value))

    def iproute(self, *lines: str) -> None:
        run("ip", "-n", self.ns, "-batch", "-", stdin="\n".join(lines) + "\n")

    def nft(self, script: str) -> None:
        self.run("nft", "-f", "-", stdin=script)
