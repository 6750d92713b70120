"""One fetch: download a version, catch up if asked to, and hand the result over."""

from __future__ import annotations

import dataclasses
import logging
import math
import time
from collections.abc import Awaitable, Callable
from typing import Any

import trio

from p2psync._delivery import statistics
from p2psync._delivery.plan import WritePlan
from p2psync._delivery.received import Received
from p2psync._errors import StalledError, SyncError, ungrouped
from p2psync._fetch.catch_up import CatchUpPolicy
from p2psync._fetch.download import Download
from p2psync._fetch.follow import Subscription
from p2psync._fetch.meter import Meter, Odometer
from p2psync._fetch.peers import Peers
from p2psync._fetch.request import Request
from p2psync._fetch.resources import Resources
from p2psync._format.manifest import Manifest, digest
from p2psync._lanes.health import TICK_S
from p2psync._report import Fetched, Phase, Progress, Report
from p2psync._staging import Streams
from p2psync._threads import run_sync

logger = logging.getLogger("p2psync")

Notify = Callable[[Phase, Progress], Awaitable[None]]


class Fetch:
    """Use it as a context manager: leaving it gives what it holds to the cache."""

    def __init__(
        self,
        resources: Resources,
        peers: Peers,
        request: Request,
        streams: Streams,
        subscription: Subscription | None = None,
    ) -> None:
        """With a `subscription` it waits for a version that is news, and leaves the peers' lanes open."""
        self._resources = resources
        self._peers = peers
        self._request = request
        self._destination = request.destination
        self._streams = streams
        self._catch_up = request.catch_up
        self._subscription = subscription
        self._started = time.monotonic()
        # The last complete version, the newest download that has finished, and the one that is running.
        self._whole = self._newest = self._running = Download(resources, peers, streams)
        self._phase: Phase | None = None
        self._commit: Callable[[], Any] | None = None
        self._delivered = False

    @property
    def step(self) -> int:
        return self._newest.step

    def __enter__(self) -> Fetch:
        return self

    def __exit__(self, *_: object) -> None:
        for download in (self._running, self._newest, self._whole):
            download.close(delivered=self._delivered)
        self._commit = None  # a traceback may keep this object, and must not keep the state's memory

    async def download(self, notify: Notify | None) -> None:
        """Do everything but change the caller's tensors. Cancellation keeps the chunks that have arrived."""
        finished, resumable, timeout = trio.Event(), True, self._request.timeout
        try:
            with ungrouped():
                async with trio.open_nursery() as nursery:
                    if notify is not None:
                        nursery.start_soon(self._report, notify, finished)
                    await self._download(math.inf if timeout is None else timeout)
                    resumable = False
                    finished.set()
        except StalledError as error:
            error.resumable = True
            raise
        except SyncError:
            resumable = False
            raise
        finally:
            if self._subscription is None:
                if not resumable:
                    self._peers.release(keep=self._request.keep_base)
                self._peers.close(done=False)

    def commit(self) -> Fetched:
        """Deliver the downloaded version. Blocks for the copy, and must not be interrupted."""
        assert self._commit is not None
        state = self._commit()
        self._delivered = True
        whole, sources = self._whole.complete, self._peers.sources()
        report = Report(
            total_bytes=whole.total_bytes,
            wire_bytes=sum(source.wire_bytes for source in sources),
            reused_bytes=whole.total_bytes - whole.fetched_bytes,
            seconds=time.monotonic() - self._started,
            sources=sources,
            step=self.step,
            statistics_step=self._whole.step,
        )
        return Fetched(state=state, step=self.step, version=self._version().hex(), report=report)

    def _version(self) -> bytes:
        """New parameters with older statistics are a state that no peer has published, and get a name of their own."""
        newest, whole = (download.complete.selection.manifest.version for download in (self._newest, self._whole))
        return newest if newest == whole else digest(b"p2psync parameters and statistics" + newest + whole)

    async def _download(self, timeout: float) -> None:
        deadline = trio.current_time() + timeout
        with trio.move_on_at(deadline) as scope:
            await self._first_version()
        if scope.cancelled_caught:
            raise StalledError(
                f"the timeout of {timeout:g} s ran out while {self._activity()[1]}, at {self._running.position()} "
                f"from peer {', '.join(peer.label for peer in self._peers.named)}."
            )
        if self._catch_up:
            with trio.move_on_at(deadline) as scope:
                objection = await self._follow_up()
            if objection := "the timeout ran out" if scope.cancelled_caught else objection:
                logger.warning("cannot catch up, and stays at step %d: %s.", self.step, objection.rstrip("."))
        self._phase = Phase.APPLYING
        self._commit = await run_sync(self._prepare)

    async def _first_version(self) -> None:
        if (subscription := self._subscription) is None:
            return await self._whole.run(self._plan_whole, self._request.step, self._request.version)
        while True:
            self._phase = Phase.UP_TO_DATE
            await subscription.wait(self._peers)
            self._phase, self._started = None, time.monotonic()
            await self._whole.run(self._plan_whole)
            self._peers.release(keep=True)
            if subscription.is_news(self.step, self._whole.complete.selection.manifest.version):
                return

    async def _follow_up(self) -> str | None:
        """Fetch ever newer versions by deltas. If one fails, the last stands. Returns why it fell short."""
        policy, started, received = CatchUpPolicy(), self._started, 0
        while policy.is_worthwhile(seconds := time.monotonic() - started):
            self._peers.release(keep=True)
            try:
                newest = await self._peers.peek(None, self._running.position)
                if newest <= self.step + self._request.tolerance:
                    break
                if objection := policy.objection(newest - self.step, seconds, self._peers.wire_bytes - received):
                    advice = "" if self._catch_up == "parameters" else '; catch_up="parameters" moves less'
                    return objection + advice
                started, received = time.monotonic(), self._peers.wire_bytes
                await self._advance()
            except SyncError as error:
                return str(error)
        return None

    async def _advance(self) -> None:
        old = {self._whole, self._newest}
        self._running = newer = Download(self._resources, self._peers, self._streams, self._newest)
        try:
            await newer.run(self._plan_newer)
            if newer.step > self.step:
                self._newest = newer
                if not self._keeps_statistics(newer.complete.selection.manifest):
                    self._whole = newer
        finally:
            self._running = self._newest
            for outdated in {*old, newer} - {self._whole, self._newest}:
                outdated.close(delivered=True)

    def _keeps_statistics(self, newer: Manifest) -> bool:
        whole = self._whole.complete.selection.manifest
        return (
            self._catch_up == "parameters"
            and newer.blobs == whole.blobs
            and statistics.can_graft(newer.skeleton, whole.skeleton)
        )

    def _plan_whole(self, manifest: Manifest) -> WritePlan:
        return self._destination.plan(manifest.skeleton)

    def _plan_newer(self, manifest: Manifest) -> WritePlan:
        if not self._keeps_statistics(manifest):
            return self._plan_whole(manifest)
        older = self._whole.complete.selection.manifest.skeleton
        plan = self._destination.plan(statistics.graft(manifest.skeleton, older))
        kept = statistics.statistics_blobs(older)
        return dataclasses.replace(plan, blobs=[blob for blob in plan.blobs if blob not in kept])

    def _prepare(self) -> Callable[[], Any]:
        assemblies = [download.complete for download in dict.fromkeys((self._newest, self._whole))]
        parts = [(assembly.selection, assembly.store.contents()) for assembly in assemblies]
        return self._newest.plan.prepare(Received(parts, self._resources.stager, self._streams))

    def _activity(self) -> tuple[Phase, str]:
        """For code, and for people."""
        phase = self._phase or self._running.phase
        if phase is Phase.CONNECTING:
            for peer in self._peers.named:
                if (activity := peer.standing.health.activity) is not None:
                    return Phase.PEER_BUSY, f"waiting for peer {peer.label}, which is {activity}"
        if phase is Phase.DOWNLOADING and self._running is not self._newest:
            phase = Phase.CATCHING_UP
        return phase, phase.value

    async def _report(self, notify: Notify, finished: trio.Event) -> None:
        wire, payload, odometer, last = Meter(), Meter(), Odometer(), False
        while not last:
            last, assembly, now = finished.is_set(), self._running.assembly, time.monotonic()
            done, total = (assembly.done_bytes, assembly.total_bytes) if assembly else (0, 0)
            done = odometer.read(now, done, self._running.unverified_bytes, total)
            rate = wire.rate(now, self._peers.wire_bytes)
            pace = max(rate, payload.rate(now, assembly.fetched_bytes if assembly else 0))  # encoded bytes go further
            phase, text = self._activity()
            await notify(
                phase,
                Progress(
                    phase=text,
                    done_bytes=done,
                    total_bytes=total,
                    rate=rate,
                    eta=(total - done) / pace if pace and self._running.phase is Phase.DOWNLOADING else None,
                    peers=tuple(peer.label for peer in self._peers.everyone if peer.pool.lanes),
                ),
            )
            with trio.move_on_after(TICK_S):
                await finished.wait()
