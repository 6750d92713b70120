"""Getting a connection back after it was lost."""

from __future__ import annotations

import random
from collections.abc import Awaitable, Callable

import trio

from p2psync._errors import SyncError
from p2psync._net.connection import Connection

# When a relay restarts, its peers must not all come back in the same instant.
_JITTER_S = 0.25
_MIN_PAUSE_S, _MAX_PAUSE_S = 1.0, 10.0
# How long a caller waits for a peer that may be on its way back, after a short outage.
COMEBACK_S = 3.0


def pause_after(outage: float) -> float:
    """The time between attempts: a tenth of the outage so far, so waiting adds little to it."""
    return min(max(outage / 10, _MIN_PAUSE_S), _MAX_PAUSE_S)


async def redial(open_: Callable[[], Awaitable[Connection]], note: Callable[[SyncError], None]) -> Connection:
    """Try until it works. Attempts overlap, because one that began in a blackout backs off for seconds."""
    opened: list[Connection] = []

    async def attempt() -> None:
        try:
            opened.append(await open_())
            nursery.cancel_scope.cancel()
        except SyncError as error:
            note(error)

    await trio.sleep(random.SystemRandom().uniform(0, _JITTER_S))  # leaves a training run's seeded generator alone
    began = trio.current_time()
    try:
        async with trio.open_nursery() as nursery:
            while True:
                nursery.start_soon(attempt)
                await trio.sleep(pause_after(trio.current_time() - began))
        return opened.pop(0)
    finally:
        for spare in opened:
            spare.close()
