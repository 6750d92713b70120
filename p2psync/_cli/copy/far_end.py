"""The half of a copy that ssh has started. It lives no longer than its session."""

from __future__ import annotations

import contextlib

from p2psync._cli.copy.roles import Party
from p2psync._cli.copy.words import WORDS, Order, Word
from p2psync._errors import SyncError
from p2psync._net.ssh.far import FarEnd, take_standard_streams


def run(rate: int | None) -> None:
    session = FarEnd(*take_standard_streams())
    with Party(rate) as party, contextlib.suppress(SyncError):  # nobody is left to tell

        async def send(word: Word) -> None:
            session.send(WORDS.encode(word))

        party.core.spawn(session.run)
        if isinstance(order := WORDS.decode(party.core.run(session.receive)), Order):
            party.play(order, session, lambda word: party.core.run(lambda: send(word)))
            party.core.run(session.receive)
