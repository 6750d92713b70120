"""A launcher that home has started over SSH."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import os
import secrets
import signal
import socket
import threading
import time
import traceback
from collections.abc import Iterator
from typing import NoReturn

import trio

from p2psync import _torch
from p2psync._checkpoints import CheckpointError
from p2psync._cli.console import Interrupted, UsageError, allow_open_files, describe_failure
from p2psync._cli.hosts import folder, handover, tenancy
from p2psync._cli.hosts.backlog import SAID
from p2psync._cli.hosts.capture import Capture
from p2psync._cli.hosts.words import WORDS, Ask, Go, News, Order, Stop
from p2psync._errors import SyncError
from p2psync._group import Group, Way
from p2psync._net.ssh.far import FarEnd, take_standard_streams
from p2psync._node import api
from p2psync._node.blocking import Node
from p2psync._options import NodeOptions
from p2psync._tasks import race
from p2psync._wire.keys import KEY_BYTES
from p2psync._wire.ticket import Ticket, parse_ticket, split_tickets

_POLL_S = 0.05
# In stall timeouts: how long a launcher with no ranks running waits for home to come back.
_WAITS_FOR_HOME = 10
# Once home has ended, the job fails or finishes here by itself. This is the time that ranks get to end, and some more.
WINDING_UP_S = 45.0
_UNSHOWN = "p2psync-output.log"


def run(name: str, options: NodeOptions) -> int:
    streams = take_standard_streams()
    if (listener := handover.claim(name, streams)) is None:
        return 0
    with contextlib.suppress(PermissionError):  # sshd has done it
        os.setsid()
    allow_open_files()
    options = {**options, "key": secrets.token_bytes(KEY_BYTES)}  # its own, whatever P2PSYNC_KEY says
    with listener, contextlib.ExitStack() as last, Node(**options) as node:
        return _FarLauncher(node, listener, streams).run(last)


class _FarLauncher:
    """Its async methods are for the trio thread, and the others for the main thread."""

    def __init__(self, node: Node, listener: socket.socket, streams: tuple[int, int]) -> None:
        self._node, self._core, self._id = node, api.of(node), secrets.token_bytes(8)
        self._output = Capture()
        self._home: Ticket | None = None
        self._order: Order | None = None
        self._ticket = ""
        self._group: Group | None = None
        self._is_ready = self._has_folder = False
        self._status: int | None = None
        self._is_connected = True
        self._stopped_at = math.inf
        self._stopped_in: object = None
        self._knocked_at = -math.inf
        self._collected = threading.Event()
        self._core.spawn(functools.partial(self._take_logins, listener, streams))
        self._core.spawn(self._end_when_needless)

    def run(self, last: contextlib.ExitStack) -> int:
        status = 1
        try:
            status = self._work(last)
        except Interrupted as interrupt:
            status = int(interrupt.code or 1)
        except (SyncError, CheckpointError, UsageError, OSError, MemoryError) as error:
            self._say(describe_failure(error))
        except Exception:
            traceback.print_exc()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        self._output.end()
        self._status = status
        patience = 0 if self._is_in_the_way else self._core.settings.stall_timeout
        if not self._collected.wait(patience) and self._has_folder:
            with contextlib.suppress(OSError), open(_UNSHOWN, "ab") as log:
                log.writelines(line[1:] + b"\n" for line in self._output.drain())
        return status

    def _work(self, last: contextlib.ExitStack) -> int:
        while (order := self._order) is None or (home := self._home) is None:
            time.sleep(_POLL_S)
        _torch.require("running a job")
        for path in order.shared:
            patience = self._core.settings.stall_timeout + WINDING_UP_S
            door = last.enter_context(tenancy.take((folder.place_of(order) / path).resolve(), patience, self._say))
            self._core.spawn(functools.partial(tenancy.listen, door, self._note_knock))
        os.chdir(folder.receive(self._node, home, order, self._say))
        self._has_folder, os.environ["PWD"] = True, os.getcwd()
        from p2psync._cli.run import take_part, terms_for

        terms = terms_for(order.command, None, order.processes, order.place, order.restarts, order.shared)
        self._is_ready = True
        while not self._ticket:
            time.sleep(_POLL_S)
        first, *others = map(parse_ticket, split_tickets(self._ticket))
        ways = [Way(dataclasses.replace(first, addresses=())), *map(Way, others)]
        terms = dataclasses.replace(terms, ways=ways)
        return take_part(
            self._node, last, terms, order.command, order.allow_drift, self._say, lambda *_: None, self._note_group
        )

    def _say(self, text: str) -> None:
        self._output.add(SAID, text.encode(errors="backslashreplace"))

    def _note_knock(self) -> None:
        self._knocked_at = time.monotonic()

    @property
    def _is_in_the_way(self) -> bool:
        """Whether home has gone, and the launcher of a later run waits for a folder that this one shares."""
        return not self._is_connected and time.monotonic() < self._knocked_at + 10 * tenancy.KNOCK_S

    async def _note_group(self, group: Group) -> NoReturn:
        self._group = group
        await trio.sleep_forever()

    async def _take_logins(self, listener: socket.socket, streams: tuple[int, int]) -> None:
        """A new login replaces the last, whose loss may not show here for a while."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._serve, scope := trio.CancelScope(), contextlib.nullcontext(), streams)
            while True:
                process, (source, sink) = await handover.next_login(listener)
                scope.cancel()
                nursery.start_soon(self._serve, scope := trio.CancelScope(), process, (source, sink))

    async def _serve(
        self, scope: trio.CancelScope, process: contextlib.AbstractContextManager[object], streams: tuple[int, int]
    ) -> None:
        with scope, process, contextlib.suppress(SyncError, OSError), self._connected(scope):
            session = FarEnd(*streams)
            await race(functools.partial(self._talk, session), session.run)

    @contextlib.contextmanager
    def _connected(self, scope: trio.CancelScope) -> Iterator[None]:
        self._is_connected = True
        try:
            yield
        finally:
            if not scope.cancel_called:
                self._is_connected = False

    async def _talk(self, session: FarEnd) -> None:
        self._home = await session.join(self._core.network, None)
        told: object = None
        async with trio.open_nursery() as nursery:
            asks, unanswered = trio.open_memory_channel[Ask](1)

            async def answer() -> None:
                nonlocal told
                async for ask in unanswered:
                    self._output.forget(ask.shown if ask.launcher == self._id else 0)
                    while not (news := self._news()).lines and (news.is_ready, news.status) == told:
                        if news.status is not None:
                            self._collected.set()
                        await trio.sleep(_POLL_S)
                    told = news.is_ready, news.status
                    session.send(WORDS.encode(news))

            nursery.start_soon(answer)
            while True:
                match WORDS.decode(await session.receive()):
                    case Order() as order:
                        self._order = self._order or order
                    case Go(ticket):
                        self._ticket = ticket
                    case Stop() if self._stopped_at == math.inf:
                        self._stopped_at, self._stopped_in = trio.current_time(), self._generation()
                    case Ask() as ask:
                        await asks.send(ask)

    def _news(self) -> News:
        status = self._status  # before the lines, all of which come before it
        first, lines, is_all = self._output.batch()
        return News(self._id, first, lines, self._is_ready, status if is_all else None)

    def _generation(self) -> object:
        return self._group and self._group.me.turn

    async def _end_when_needless(self) -> None:
        """Ranks that train go on without home, if the job allows it. Their launcher ends when they do."""
        alone, stall_timeout = 0.0, self._core.settings.stall_timeout
        while self._status is None:
            await trio.sleep(_POLL_S)
            group, home = self._group, self._home and self._home.public_key
            is_idle = group is None or not (group.me.is_working or group.me.has_left)
            has_home = self._is_connected or (group and any(one.public_key == home for one in group.present))
            alone = alone + _POLL_S if is_idle and not has_home else 0.0
            if alone > stall_timeout * (_WAITS_FOR_HOME if group else 1):
                self._say(f"error: the machine that started this launcher has been gone for {alone:.0f} s.")
                break
            if alone and self._is_in_the_way:
                self._say("error: the machine that started this launcher has gone, and a later run needs its folder.")
                break
            is_late = trio.current_time() > self._stopped_at + WINDING_UP_S
            if self._stopped_at < math.inf and (is_idle or is_late or self._generation() != self._stopped_in):
                break
        if self._status is None:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
