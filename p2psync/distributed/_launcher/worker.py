"""A rank's process: `python -m p2psync.distributed._launcher.worker [--allow-drift] [-m] SCRIPT ARGUMENTS`."""

from __future__ import annotations

import builtins
import contextlib
import dataclasses
import itertools
import os
import pkgutil
import runpy
import signal
import socket
import sys
import threading
import time
import types
from collections.abc import Callable
from importlib.machinery import SourceFileLoader, SourcelessFileLoader
from typing import cast

import torch

from p2psync._collectives.job import messages
from p2psync._collectives.job.key_value import OnReply
from p2psync._collectives.job.messages import Query, Reply
from p2psync._collectives.job.operation import Submission, Verdict
from p2psync._command_line import hide_tickets
from p2psync._staging import Stager
from p2psync.distributed import _backend
from p2psync.distributed._launcher import arena
from p2psync.distributed._launcher.pipe import ADDRESS_VARIABLE, Await, Done, Fail, Pipe, Submit
from p2psync.distributed._seat import Seat

_TRIM_S = 10.0


class LaunchedSeat(Seat):
    def __init__(self) -> None:
        self.rank, self.world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self.stager = Stager()
        sock = socket.socket(socket.AF_UNIX)
        sock.connect("\0" + os.environ.pop(ADDRESS_VARIABLE))
        socket.send_fds(sock, [b"\0"], [descriptor := arena.create()])
        mapping = arena.attach(descriptor)
        self._memory, self._arena, self._pipe = memoryview(mapping), arena.Arena(mapping), Pipe(sock)
        self._offsets: dict[int, int] = {}  # by the id of the view
        self._ids = itertools.count()
        self._calls: dict[int, Callable[[Verdict], object]] = {}
        self._queries: dict[int, OnReply] = {}
        for work in (self._listen, self._keep_house):
            threading.Thread(target=work, name="p2psync launcher", daemon=True).start()

    def allocate(self, size: int, device: torch.device) -> memoryview:
        offset = self._arena.allocate(size)
        self._offsets[id(memory := self._memory[offset : offset + size])] = offset
        return memory

    def submit(self, submission: Submission, memory: memoryview) -> None:
        number, call, _, timeout, on_done = submission
        self._calls[number] = on_done
        self._pipe.send(Submit(number, messages.encode(call), self._offsets[id(memory)], timeout))

    def note_blocked(self, number: int) -> None:
        self._pipe.send(Await(number))

    def release(self, memory: memoryview, *, is_sound: bool) -> None:
        self._arena.release(self._offsets.pop(id(memory)), len(memory), is_sound=is_sound)

    def ask(self, query: Query, on_reply: OnReply) -> None:
        self._queries[number := next(self._ids)] = on_reply
        self._pipe.send(dataclasses.replace(query, id=number))

    def fail(self, reason: str) -> None:
        self._pipe.send(Fail(reason))

    def _listen(self) -> None:
        with contextlib.suppress(OSError, EOFError):
            while True:
                match message := self._pipe.receive():
                    case Done(number, error, source):
                        self._calls.pop(number)(Verdict(error, source))
                    case Reply():
                        self._queries.pop(message.id)(message)
        os.killpg(0, signal.SIGKILL)  # the launcher was killed, and could not end this rank's own process group

    def _keep_house(self) -> None:
        while True:
            time.sleep(_TRIM_S)
            self._arena.trim()


def _run_as_main(target: str, *, is_module: bool) -> None:
    """As `python` itself would. `runpy`'s public functions take `__main__` back after the script's last line.

    Pickle and multiprocessing look the script's classes up there, also in threads and `atexit` hooks that outlast it.
    """
    sys.modules["__main__"] = module = types.ModuleType("__main__")
    vars(module).update(__builtins__=builtins, __annotations__={})
    path = os.path.join(os.getcwd(), target)
    # The launcher starts Python with -P, so that a file in the current folder cannot stand in for one of torch's.
    if is_module:
        sys.path.insert(0, os.getcwd())
        runpy._run_module_as_main(target)  # type: ignore[attr-defined]
    elif pkgutil.get_importer(path) is not None:  # a folder or a zip file
        sys.path.insert(0, path)
        runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
    else:
        sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
        loader = (SourcelessFileLoader if path.endswith(".pyc") else SourceFileLoader)("__main__", path)
        vars(module).update(__file__=path, __cached__=None, __loader__=loader)
        # A source loader's own `get_code` would use a cache, which goes by the file's size and second.
        code = loader.get_code("__main__") if path.endswith(".pyc") else _compile(loader.get_data(path), path)
        exec(cast(types.CodeType, code), vars(module))


def _compile(source: bytes, path: str) -> types.CodeType:
    return compile(source, path, "exec", dont_inherit=True)


def main() -> None:
    hide_tickets()
    allow_drift = sys.argv[1] == "--allow-drift"
    is_module = sys.argv[1 + allow_drift] == "-m"
    del sys.argv[: 1 + allow_drift + is_module]
    _backend.intercept(LaunchedSeat(), allow_drift=allow_drift)
    _run_as_main(sys.argv[0], is_module=is_module)


if __name__ == "__main__":
    main()
