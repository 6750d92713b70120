"""Tasks and waits that last until something else happens."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Awaitable, Callable

import trio

from p2psync._errors import ungrouped

Work = Callable[[], Awaitable[object]]


async def race(*works: Work) -> None:
    """Returns when one has, and cancels the rest."""

    async def end_with(awaited: Work) -> None:
        await awaited()
        nursery.cancel_scope.cancel()

    with ungrouped():
        async with trio.open_nursery() as nursery:
            for each in works[1:]:
                nursery.start_soon(end_with, each)
            await end_with(works[0])


async def until(event: trio.Event, work: Work, *beside: Work) -> None:
    """Returns when the event is set or `work` has returned, and cancels the rest."""

    async def stay(each: Work) -> None:
        await each()
        await trio.sleep_forever()

    await race(work, event.wait, *(functools.partial(stay, each) for each in beside))


class Nap:
    """One task's rest between its turns. An `end` that comes while it is awake cuts the next one short."""

    def __init__(self) -> None:
        self._scope = trio.CancelScope()

    async def take(self, seconds: float) -> None:
        with self._scope:
            await trio.sleep(seconds)
        self._scope = trio.CancelScope()

    def end(self) -> None:
        self._scope.cancel()

    def ender(self) -> Callable[[], None]:
        """An `end` for any thread."""
        token = trio.lowlevel.current_trio_token()

        def end() -> None:
            with contextlib.suppress(trio.RunFinishedError):
                token.run_sync_soon(self.end, idempotent=True)

        return end
