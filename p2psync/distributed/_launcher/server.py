"""The job's end of its ranks' pipes."""

from __future__ import annotations

import contextlib
import queue
import secrets
import socket
import struct
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from p2psync._collectives.job import messages
from p2psync._collectives.job.exchange import segments
from p2psync._collectives.job.job import Job
from p2psync._collectives.job.messages import Call, Compare
from p2psync._collectives.job.operation import Submission
from p2psync._errors import SyncError
from p2psync._net.sockets import shut_down
from p2psync.distributed._launcher import arena
from p2psync.distributed._launcher.pipe import (
    Await,
    Done,
    Fail,
    Flush,
    Leave,
    Message,
    Pipe,
    Raised,
    Share,
    Submit,
    Unshare,
    Welcome,
)

_CREDENTIALS = struct.Struct("3i")  # process, user, group

_Answers = queue.SimpleQueue[Message | None]


class Hooks(NamedTuple):
    """Both may block."""

    before_call: Callable[[Call], object] = lambda _: None
    flush: Callable[[], object] = lambda: None


class RankServer:
    def __init__(self, job: Job, hooks: Hooks | None = None) -> None:
        self._job, self._hooks = job, hooks or Hooks()
        self.address = f"p2psync-{secrets.token_hex(16)}"
        self.callers: set[int] = set()
        """The ranks that have made a call."""
        self.tracebacks: dict[int, str] = {}
        """By rank."""
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind("\0" + self.address)  # an abstract name, which leaves no file behind
        self._listener.listen(socket.SOMAXCONN)
        self._clients: dict[int, tuple[socket.socket, threading.Thread]] = {}  # by process

    def open(self, ranks: Mapping[int, int]) -> None:
        """`ranks` goes by process id. Only those processes and their children are let in."""
        threading.Thread(target=self._accept, args=[ranks], name="p2psync ranks", daemon=True).start()

    def disconnect(self, process: int) -> None:
        """Returns once the job has every call that it made."""
        if client := self._clients.pop(process, None):
            shut_down(client[0])  # a child of that process may still hold the other end
            client[1].join()

    def close(self) -> None:
        shut_down(self._listener)
        self._listener.close()
        for process in list(self._clients):
            self.disconnect(process)

    def _accept(self, ranks: Mapping[int, int]) -> None:
        with contextlib.suppress(OSError):
            while True:
                sock, _ = self._listener.accept()
                process, _, _ = _CREDENTIALS.unpack(
                    sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
                )
                if (rank := ranks.get(process if process in ranks else _parent(process))) is None:
                    sock.close()
                    continue
                thread = threading.Thread(target=self._serve, args=[rank, sock], name="p2psync rank", daemon=True)
                thread.start()
                self._clients[process] = sock, thread

    def _serve(self, rank: int, sock: socket.socket) -> None:
        # Each answers a request, of which the rank bounds the number. A rank that is stopped then holds up no lane.
        answers, pipe, shared = _Answers(), Pipe(sock), dict[int, memoryview]()
        try:
            store, shares = self._job.store, bool(self._job.roster.note.shared)
            answers.put(Welcome(rank, self._job.machine_of, store.host, store.port, shares))
            threading.Thread(target=_send_all, args=[pipe, answers], name="p2psync rank", daemon=True).start()
            while True:
                self._handle(rank, pipe.receive(), shared, answers)
        except (ConnectionError, EOFError):
            pass
        except Exception as error:
            self._job.fail(SyncError(f"the launcher of rank {rank} has failed: {error!r}"))
        finally:
            answers.put(None)
            shut_down(sock)
            pipe.close()

    def _handle(self, rank: int, message: Message, shared: dict[int, memoryview], answers: _Answers) -> None:
        match message:
            case Submit(id_, number, data, segment, offset, timeout) if isinstance(call := messages.decode(data), Call):
                self.callers.add(rank)
                self._hooks.before_call(call)
                buffers = segments(call, shared[segment][offset:])
                self._job.submit(Submission(number, call, buffers, timeout, lambda it: answers.put(Done(id_, *it))))
            case Await(number):
                self._job.operations.note_blocked(rank, number)
            case Share(id_, segment, size):
                try:
                    shared[segment] = arena.attach(segment, size)
                    answers.put(Done(id_))
                except OSError as error:
                    answers.put(Done(id_, f"in the launcher: {error.strerror}"))
            case Unshare(segment):
                del shared[segment]
            case Compare(id_, name, data):
                self._job.compare(name, data, lambda earlier: answers.put(Done(id_, data=earlier)))
            case Flush(id_):  # a thread that saves must not hold up the calls of the one that trains
                threading.Thread(target=self._flush, args=[id_, answers], name="p2psync rank", daemon=True).start()
            case Leave(group):
                self._job.operations.leave(rank, group)
            case Raised(traceback):
                self.tracebacks[rank] = traceback
            case Fail(reason):
                self._job.fail(SyncError(reason))

    def _flush(self, id_: int, answers: _Answers) -> None:
        try:
            self._hooks.flush()
        except Exception as error:
            self._job.fail(SyncError(f"the shared folder could not be spread: {error!r}"))
        answers.put(Done(id_))


def _parent(process: int) -> int:
    try:
        return int(Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()[1])
    except OSError:  # it has ended
        return 0


def _send_all(pipe: Pipe, answers: _Answers) -> None:
    with contextlib.suppress(OSError):
        while answer := answers.get():
            pipe.send(answer)
