"""One try at a copy: its halves are put in touch, and all that they say comes out as one stream."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Generator, Sequence

import trio

from p2psync._cli.console import tell
from p2psync._cli.copy.roles import Party
from p2psync._cli.copy.words import WORDS, Done, Failed, Notice, Order, Word
from p2psync._errors import SyncError
from p2psync._net.ssh.bridge import bridge
from p2psync._net.ssh.client import Client, Process
from p2psync._net.ssh.near import NearEnd
from p2psync._text import printable

Logins = Sequence[tuple[Client, Process] | None]
"""To the source and to the destination. None for this machine."""


class Attempt:
    def __init__(self, order: Order, logins: Logins, rate: int | None) -> None:
        self._orders = dataclasses.replace(order, sends=True), order
        self._ends = [login and NearEnd(*login, functools.partial(_pass_on, login[0].host)) for login in logins]
        self._rate = rate
        self._said, self._unread = trio.open_memory_channel[Word | SyncError](0)

    @property
    def has_connected(self) -> bool:
        return all(end.has_answered for end in self._ends if end)

    def words(self) -> Generator[Word, None, None]:
        """Until the copy is done. Raises a `SyncError`, which is `transient` if the network is to blame."""
        with contextlib.ExitStack() as stack:
            party = self._start(stack)
            while not isinstance(word := party.core.run(self._unread.receive), Done):
                if isinstance(word, SyncError):
                    raise word
                if isinstance(word, Failed):
                    lost = [end.error for end in self._ends if end and end.error]
                    raise lost[0] if lost and word.may_pass else SyncError(_shown(word.text), transient=word.may_pass)
                yield word

    def _start(self, stack: contextlib.ExitStack) -> Party:
        source, destination = self._ends
        listen = None if source and destination else ":0" if source or destination else "127.0.0.1:0"
        party = stack.enter_context(Party(self._rate, listen))

        def say(word: Word) -> None:
            party.core.run(lambda: self._said.send(word))

        for end, order in zip(self._ends, self._orders, strict=True):
            if end is not None:
                party.core.spawn(functools.partial(self._attend, end, order))
        if source and destination:
            party.core.spawn(lambda: bridge(source, destination))
        elif other := source or destination:
            party.play(self._orders[other is source], other, say)
        else:
            receiver = stack.enter_context(Party(None, None))
            party.play(self._orders[0], receiver.ticket, say)
            receiver.play(self._orders[1], party.ticket, say)
        return party

    async def _attend(self, end: NearEnd, order: Order) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(end.run)
            try:
                end.send(WORDS.encode(order))
                while True:
                    word = WORDS.decode(await end.receive())
                    if isinstance(word, Failed | Notice):
                        word = dataclasses.replace(word, text=f"{end.name}: {word.text}")
                    await self._said.send(word)
            except SyncError as error:
                await self._said.send(error)


def _shown(text: str) -> str:
    return "\n".join(printable(line, 2000) for line in text.splitlines()[:40])


def _pass_on(host: str, line: str) -> None:
    tell(f"{host}: {line.removeprefix('p2psync: ')}")
