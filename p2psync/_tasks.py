"""Tasks that last as long as something else does."""

from __future__ import annotations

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
