"""Getting a connection back after it was lost."""

from __future__ import annotations

from collections.abc import Awaitable, Callable

import trio

from p2psync._backoff import Backoff
from p2psync._errors import SyncError
from p2psync._net.connection import C

_FIRST_PAUSE_S = 0.25
# The pauses grow no longer than a tenth of the outage so far, within these bounds, so waiting adds little to it.
_SHORT_PAUSE_S, _LONGEST_PAUSE_S = 1.0, 10.0
# How long a caller waits for a peer that may be on its way back, after a short outage.
COMEBACK_S = 3.0


async def redial(open_: Callable[[], Awaitable[C]], note: Callable[[SyncError], None]) -> C:
    """Try until it works. Attempts overlap, because one that began in a blackout backs off for seconds."""
    opened: list[C] = []

    async def attempt() -> None:
        try:
            opened.append(await open_())
            nursery.cancel_scope.cancel()
        except SyncError as error:
            note(error)

    began, backoff = trio.current_time(), Backoff(_FIRST_PAUSE_S, _LONGEST_PAUSE_S)
    try:
        async with trio.open_nursery() as nursery:
            while True:
                # A pause comes first: when a relay restarts, its peers must not all come back in the same instant.
                await trio.sleep(backoff.next(at_most=max((trio.current_time() - began) / 10, _SHORT_PAUSE_S)))
                nursery.start_soon(attempt)
        return opened.pop(0)
    finally:
        for spare in opened:
            spare.close()
