"""Tasks that last as long as something else does."""

from __future__ import annotations

from collections.abc import Awaitable, Callable

import trio

from p2psync._errors import ungrouped

Work = Callable[[], Awaitable[object]]


async def until(event: trio.Event, work: Work, *beside: Work) -> None:
    """Returns when the event is set or `work` has returned, and cancels the rest."""

    async def end_with(awaited: Work) -> None:
        await awaited()
        nursery.cancel_scope.cancel()

    with ungrouped():
        async with trio.open_nursery() as nursery:
            for each in beside:
                nursery.start_soon(each)
            nursery.start_soon(end_with, event.wait)
            await end_with(work)
