"""One mechanism under `follow` and `subscribe`: a series of fetches that share their lanes and build on each other."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import threading
from collections.abc import Callable

import trio

from p2psync._delivery.patching import Altered
from p2psync._delivery.plan import Destination, Overwriting
from p2psync._errors import StateMismatchError, SyncError
from p2psync._fetch.fetch import Fetch
from p2psync._fetch.follow import Series
from p2psync._fetch.request import Request
from p2psync._node.engine import Engine
from p2psync._options import checked_flag, checked_timeout
from p2psync._report import Fetched
from p2psync._staging import Streams
from p2psync._store.store import RollingCache


class Follower:
    def __init__(
        self,
        engine: Engine,
        request: Request,
        destination_after: Callable[[object], Destination],
        *,
        rollback: bool,
    ) -> None:
        """Call it in the user's thread. The function gives each fetch's destination, from the state before."""
        self.request = request
        self._engine = engine
        self._destination_after = destination_after
        self._earlier: object = None
        self.look()
        self.in_place = isinstance(self._destination, Overwriting)
        self._series = Series(rollback=checked_flag("rollback", rollback), patching=self.in_place and not request.seed)
        self._resources = engine.resources(request)
        if request.cache is None:
            self._resources = dataclasses.replace(self._resources, cache=RollingCache(self._resources.cache))
        self._peers = engine.peers(request, following=True)
        self._commits = 0
        self._disown = engine.when_dropped(self, functools.partial(self._peers.close, done=True))

    def look(self) -> None:
        """Take the target's tensors and the CUDA streams as they are now. Call it in the user's thread."""
        self._destination, self._streams = self._destination_after(self._earlier), Streams.capture()

    def next_fetch(self) -> Fetch:
        self._engine.check_usable()
        request = dataclasses.replace(self.request, destination=self._destination)
        return Fetch(self._resources, self._peers, request, self._streams, self._series)

    def commit(self, fetch: Fetch) -> Fetched | None:
        """Deliver a fetch and close it. None if the target was altered, so that the next fetch must mend it."""
        try:
            fetched = self.deliver(fetch)
        except Altered:
            self.retake()
            return None
        self.taken(fetch)
        return fetched

    def deliver(self, fetch: Fetch, *, anew: bool = False) -> Fetched:
        """With `anew`, to the target as `look` last saw it, and not as the fetch did."""
        with fetch:
            fetched = fetch.commit(self._destination, self._streams) if anew else fetch.commit()
        self._commits += 1
        if not self.in_place:
            self._earlier = fetched.state
            self._destination = self._destination_after(fetched.state)
        elif self._commits == 1 and self._series.pending:
            self._engine.stager.trim()  # patches would leave the first version's buffer unused, and resident
        return fetched

    def taken(self, fetch: Fetch) -> None:
        self._series.taken(fetch.step, fetch.version)

    def retake(self) -> None:
        self._series.retake()

    def after_seeding(self, function: Callable[[], object]) -> None:
        """Call a function once `unpublish` has ended what `seed=True` began, or else now. Use it in the trio thread."""
        if (seeder := self._peers.asker.seeder) and seeder.lasting:
            seeder.on_close = functools.partial(self._engine.soon, function)
            if not seeder.closed:
                self._resources.seeders.setdefault(self.request.name, seeder)  # it may have no version yet
                return
        function()

    def close(self) -> None:
        """Call it in the trio thread."""
        self._disown()
        self._peers.close(done=True)


class Background:
    """Keeps the newest version ready, for a thread that applies it when it likes."""

    def __init__(self, engine: Engine, follower: Follower) -> None:
        self._engine, self._follower = engine, follower
        self._lock = threading.Lock()
        self._ready: Fetch | Fetched | None = None
        self._error: Exception | None = None
        self._applying = threading.Lock()
        self._news = trio.lowlevel.ParkingLot()
        self._scope, self._attempt = trio.CancelScope(), trio.CancelScope()
        self._retaking = self._closed = False
        self._ended = trio.Event()
        self._disown: Callable[[], object] = lambda: None

    async def run(self) -> None:
        try:
            with self._scope:
                while True:
                    with trio.CancelScope() as self._attempt:
                        await self._download()
                    if self._retaking:
                        self._retaking = False
                        self._follower.retake()
                        self._replace(None)
        finally:
            self._closed = True
            self._disown()
            self._replace(None)
            self._follower.close()
            self._ended.set()

    async def _download(self) -> None:
        follower = self._follower
        try:
            with contextlib.ExitStack() as stack:
                await (fetch := stack.enter_context(follower.next_fetch())).download(None)
                follower.taken(fetch)
                stack.pop_all()
            # A new state is complete already, and its tensors are what the next version's deltas start from.
            self._replace(fetch if follower.in_place else follower.deliver(fetch))
        except Exception as error:
            self._error = error
            self._news.unpark_all()
            await trio.sleep_forever()  # until the caller has been told

    def _replace(self, ready: Fetch | Fetched | None) -> None:
        with self._lock:
            outdated, self._ready = self._ready, ready
        if isinstance(outdated, Fetch):
            outdated.discard()
        self._news.unpark_all()

    async def wait(self, timeout: float | None) -> bool:
        with trio.move_on_after(math.inf if (timeout := checked_timeout(timeout)) is None else timeout):
            while self._ready is None or self._retaking:
                self._raise_failure()
                await self._news.park()
            return True
        return False

    def apply(self) -> Callable[[], Fetched | None]:
        """Call it in the user's thread. What it returns blocks for the write, and must not be interrupted."""
        self._engine.check_usable()
        if self._ready is not None and self._follower.in_place:
            self._follower.look()
        return self._apply

    def _apply(self) -> Fetched | None:
        with self._applying:
            with self._lock:
                ready, self._ready = (None, self._ready) if self._retaking else (self._ready, None)
            if not isinstance(ready, Fetch):
                if ready is None:
                    self._raise_failure()
                return ready
            try:
                return self._follower.deliver(ready, anew=True)
            except Exception as error:
                self._retaking = True
                self._engine.soon(self._restart)
                if isinstance(error, Altered):
                    raise StateMismatchError(*error.args, blame=error.blame) from None
                raise

    def _raise_failure(self) -> None:
        """Each is raised once, and then the download is tried again."""
        if self._closed:
            raise SyncError("this subscription is closed. Subscribe again.")
        with self._lock:
            errors, self._error = [self._error], None
        if errors[0] is not None:
            self._engine.soon(self._restart)
            raise errors.pop()  # type: ignore[misc]

    def _restart(self) -> None:
        self._attempt.cancel()

    def belong_to(self, owner: object) -> None:
        """End once the owner is garbage. With `seed=True` others still have a use for it, until the seeding ends."""
        abandon = functools.partial(self._follower.after_seeding, self._scope.cancel)
        self._disown = self._engine.when_dropped(owner, abandon)

    async def close(self) -> None:
        self._scope.cancel()
        with trio.CancelScope(shield=True):
            await self._ended.wait()
