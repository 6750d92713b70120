"""What `subscribe` gives, for blocking code and for trio."""

from __future__ import annotations

import contextlib
from typing import Self

from p2psync._errors import SyncError
from p2psync._node.api import Core
from p2psync._node.follower import Background
from p2psync._report import Fetched
from p2psync._signals import uninterrupted
from p2psync._threads import run_sync


class Subscription:
    """Versions that are downloaded and verified in the background. `Node.subscribe` makes one."""

    def __init__(self, core: Core, background: Background) -> None:
        self._core, self._background = core, background
        background.belong_to(self)
        core.spawn(background.run)

    def wait(self, timeout: float | None = None) -> bool:
        """True once a version is ready to apply, and False after `timeout` seconds. Raises if the download fails."""
        return self._core.run(lambda: self._background.wait(timeout))

    def apply(self) -> Fetched | None:
        """Write the newest ready version, whole and without the network. None if there is none.

        An error leaves the target untouched. Ctrl-C is raised when the write is complete.
        """
        write = self._background.apply()
        with uninterrupted():
            return write()

    def close(self) -> None:
        """Stop downloading, and drop a version that has not been applied."""
        with contextlib.suppress(SyncError):  # the node is closed, and has done that
            self._core.run(self._background.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncSubscription:
    """`Subscription` for trio programs."""

    def __init__(self, background: Background) -> None:
        self._background = background

    async def wait(self, timeout: float | None = None) -> bool:
        return await self._background.wait(timeout)

    async def apply(self) -> Fetched | None:
        """Cancellation is deferred once the write has begun."""
        write = self._background.apply()
        with uninterrupted():
            return await run_sync(write)
