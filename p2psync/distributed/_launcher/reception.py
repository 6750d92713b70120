"""The launcher's end of its ranks' pipes."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import queue
import secrets
import socket
import struct
import threading
from collections.abc import Mapping

from p2psync._collectives.job import messages
from p2psync._collectives.job.exchange import segments
from p2psync._collectives.job.job import Job
from p2psync._collectives.job.messages import Call, Query, Reply
from p2psync._collectives.job.operation import Submission, Verdict
from p2psync._errors import SyncError
from p2psync._net.sockets import shut_down
from p2psync.distributed._launcher import arena
from p2psync.distributed._launcher.pipe import Await, Done, Fail, Message, Pipe, Submit

_CREDENTIALS = struct.Struct("3i")  # process, user, group


class Reception:
    def __init__(self, job: Job) -> None:
        self._job = job
        self.address = f"p2psync-{secrets.token_hex(16)}"
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind("\0" + self.address)  # an abstract name, which leaves no file behind
        self._listener.listen(socket.SOMAXCONN)
        self._guests: dict[int, tuple[socket.socket, threading.Thread]] = {}

    def open(self, ranks: Mapping[int, int]) -> None:
        """`ranks` goes by process id. No other process is let in."""
        threading.Thread(target=self._accept, args=[dict(ranks)], name="p2psync reception", daemon=True).start()

    def see_off(self, rank: int) -> None:
        """Its process has ended. Returns once the job has every call that it made."""
        if rank in self._guests:
            sock, thread = self._guests[rank]
            shut_down(sock)  # a child of that process may still hold the other end
            thread.join()

    def close(self) -> None:
        shut_down(self._listener)
        self._listener.close()
        for rank in list(self._guests):
            self.see_off(rank)

    def _accept(self, ranks: dict[int, int]) -> None:
        with contextlib.suppress(OSError):
            while ranks:
                sock, _ = self._listener.accept()
                process, _, _ = _CREDENTIALS.unpack(
                    sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
                )
                if (rank := ranks.pop(process, None)) is None:
                    sock.close()
                    continue
                thread = threading.Thread(target=self._serve, args=[rank, sock], name="p2psync rank", daemon=True)
                thread.start()
                self._guests[rank] = sock, thread

    def _serve(self, rank: int, sock: socket.socket) -> None:
        # Each answers a request, of which the rank bounds the number. A rank that is stopped then holds up no lane.
        answers: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        try:
            if not (descriptors := socket.recv_fds(sock, 1, 1)[1]):
                return
            memory, pipe = memoryview(arena.attach(descriptors[0])), Pipe(sock)
            threading.Thread(target=_send_all, args=[pipe, answers], name="p2psync rank", daemon=True).start()
            while True:
                self._handle(rank, pipe.receive(), memory, answers)
        except (ConnectionError, EOFError):
            pass
        except Exception as error:
            self._job.fail(SyncError(f"the launcher of rank {rank} has failed: {error!r}"))
        finally:
            answers.put(None)

    def _handle(
        self, rank: int, message: Message, memory: memoryview, answers: queue.SimpleQueue[Message | None]
    ) -> None:
        match message:
            case Submit(number, data, offset, timeout) if isinstance(call := messages.decode(data), Call):
                on_done = functools.partial(_done, answers, number)
                self._job.submit(Submission(number, call, segments(call, memory[offset:]), timeout, on_done))
            case Await(number):
                self._job.operations.note_blocked(rank, number)
            case Query():
                self._job.questions.ask(message, functools.partial(_reply, answers, message.id))
            case Fail(reason):
                self._job.fail(SyncError(reason))


def _done(answers: queue.SimpleQueue[Message | None], number: int, verdict: Verdict) -> None:
    answers.put(Done(number, *verdict))


def _reply(answers: queue.SimpleQueue[Message | None], number: int, reply: Reply) -> None:
    answers.put(dataclasses.replace(reply, id=number))


def _send_all(pipe: Pipe, answers: queue.SimpleQueue[Message | None]) -> None:
    with contextlib.suppress(OSError):
        while answer := answers.get():
            pipe.send(answer)
