"""A rank's end of its pipe to the process that has the job."""

from __future__ import annotations

import contextlib
import socket
import sys
import threading
from collections.abc import Callable

import torch

from p2psync._collectives.job import messages
from p2psync._collectives.job.messages import Compare
from p2psync._collectives.job.operation import Submission, Verdict
from p2psync._requests import Requests
from p2psync._staging import Stager
from p2psync.distributed._client import JobClient
from p2psync.distributed._launcher.arena import IDLE_S, Arena, Block
from p2psync.distributed._launcher.pipe import (
    Await,
    Done,
    Fail,
    Flush,
    Leave,
    Pipe,
    Raised,
    Share,
    Submit,
    Unshare,
    Welcome,
)


class RemoteClient(JobClient):
    def __init__(self, address: str, on_lost: Callable[[], object]) -> None:
        """`on_lost` must end the process."""
        (sock := socket.socket(socket.AF_UNIX)).connect("\0" + address)
        self._pipe, self._on_lost = Pipe(sock), on_lost
        welcome = self._pipe.receive()
        assert isinstance(welcome, Welcome)
        self.rank, self.machine_of, self.shares = welcome.rank, welcome.machine_of, welcome.shares
        self.stager = Stager()
        self._arena = Arena(self.stager, self._share, lambda segment: self._pipe.send(Unshare(segment)))
        self._blocks: dict[int, Block] = {}  # by the id of the view
        self._requests = Requests(lambda reason: Done(0, reason), limit=sys.maxsize)  # the rank bounds its calls
        self.has_called, self._is_lost = False, threading.Event()
        for work in (self._listen, self._trim):
            threading.Thread(target=work, name="p2psync launcher", daemon=True).start()
        self._take_store(welcome.store_host, welcome.store_port)

    def allocate(self, size: int, device: torch.device) -> memoryview:
        block = self._arena.allocate(size, device)
        self._blocks[id(memory := block.segment.memory[block.offset : block.offset + size])] = block
        return memory

    def submit(self, submission: Submission, memory: memoryview) -> None:
        number, call, _, timeout, on_done = submission
        block, self.has_called = self._blocks[id(memory)], True
        fields = number, messages.encode(call), block.segment.id, block.offset, timeout
        self._requests.start(
            lambda id_: self._pipe.send(Submit(id_, *fields)), lambda done: on_done(Verdict(done.error, done.source))
        )

    def note_blocked(self, number: int) -> None:
        self._pipe.send(Await(number))

    def flush(self) -> None:
        self._requests.call(lambda id_: self._pipe.send(Flush(id_)))

    def release(self, memory: memoryview, *, is_sound: bool) -> None:
        self._arena.release(self._blocks.pop(id(memory)), is_sound=is_sound)

    def earlier_sample(self, name: str, data: bytes) -> bytes:
        return self._requests.call(lambda id_: self._pipe.send(Compare(id_, name, data))).data

    def leave_group(self, group: bytes) -> None:
        self._pipe.send(Leave(group))

    def fail(self, reason: str) -> None:
        self._pipe.send(Fail(reason))

    def note_traceback(self, text: str) -> None:
        with contextlib.suppress(OSError):
            self._pipe.send(Raised(text))

    def _share(self, segment: int, size: int) -> None:
        if error := self._requests.call(lambda id_: self._pipe.send(Share(id_, segment, size))).error:
            raise OSError(error)

    def _listen(self) -> None:
        with contextlib.suppress(OSError, EOFError):
            while isinstance(done := self._pipe.receive(), Done):
                self._requests.answer(done.id, done)
        self._is_lost.set()
        self._pipe.close()
        self._on_lost()

    def _trim(self) -> None:
        while not self._is_lost.wait(IDLE_S / 3):
            self._arena.trim(IDLE_S)
