"""One fetch: download a version, catch up if asked to, and hand the result over."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import math
import time
from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np
import trio

from p2psync._channel.health import TICK_S
from p2psync._delivery import statistics
from p2psync._delivery.patching import PatchAssembly
from p2psync._delivery.plan import Destination, Overwriting, WritePlan
from p2psync._delivery.received import Received
from p2psync._errors import NoStateError, StalledError, SyncError, ungrouped
from p2psync._fetch.catch_up import CatchUpPolicy
from p2psync._fetch.download import Download
from p2psync._fetch.follow import Series
from p2psync._fetch.meter import Meter, Odometer
from p2psync._fetch.peers import POLL_S, Peers
from p2psync._fetch.request import Request
from p2psync._fetch.resources import Resources
from p2psync._format.manifest import Manifest, digest
from p2psync._report import Fetched, Phase, Progress, Report, Source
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
        series: Series | None = None,
    ) -> None:
        """In a `series` it waits for a version that is news, and leaves the peers' lanes open."""
        self._resources = resources
        self._peers = peers
        self._request = request
        self._destination = request.destination
        self._streams = streams
        self._catch_up = request.catch_up
        self._series = series
        self._started = time.monotonic()
        # The last complete version, the newest download that has finished, and the one that is running.
        self._whole = self._newest = self._running = Download(
            resources, peers, streams, pending=series.pending if series else None, base=request.base
        )
        self._phase: Phase | None = None
        self._commit: Callable[..., Any] | None = None
        self._seconds = self._waited = 0.0
        self._sources: tuple[Source, ...] = ()
        self._delivered = False
        self.version = b""
        """Once it is downloaded."""

    @property
    def step(self) -> int:
        return self._newest.step

    def __enter__(self) -> Fetch:
        return self

    def __exit__(self, *_: object) -> None:
        for download in (self._running, self._newest, self._whole):
            download.close(delivered=self._delivered)
        self._commit = None  # a traceback may keep this object, and must not keep the state's memory

    def discard(self) -> None:
        """A newer version has come before this one was delivered, so its chunks are not worth keeping."""
        self._delivered = True
        self.__exit__()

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
            error.resumable = self._activity()[0] is not Phase.UNPUBLISHED
            raise
        except SyncError:
            resumable = False
            raise
        finally:
            if self._series is None:
                if not resumable:
                    self._peers.release(keep=self._request.keep_base)
                self._peers.close(done=False)

    def commit(self, destination: Destination | None = None, streams: Streams | None = None) -> Fetched:
        """Deliver the downloaded version. Blocks for the copy, and must not be interrupted.

        A `destination` and `streams` replace those that the fetch began with, which may be out of date by now.
        """
        assert self._commit is not None
        began, whole = time.monotonic(), self._whole.complete
        plan, streams = self._newest.plan, streams or self._streams
        if destination is not None:
            plan = destination.plan(whole.selection.manifest.skeleton)
        write_patches = whole.check(plan, self._resources.stager, streams) if isinstance(whole, PatchAssembly) else None
        commit = self._commit if destination is None else self._prepare(plan, streams)
        if write_patches is None:
            state = commit()
        else:
            assert isinstance(whole, PatchAssembly)
            state = commit(unchanged=whole.patched)
            write_patches()
        self._delivered = True
        report = Report(
            total_bytes=whole.total_bytes,
            wire_bytes=sum(source.wire_bytes for source in self._sources),
            reused_bytes=whole.total_bytes - whole.fetched_bytes,
            seconds=self._seconds + time.monotonic() - began,
            sources=self._sources,
            step=self.step,
            statistics_step=self._whole.step,
        )
        return Fetched(state=state, step=self.step, version=self.version.hex(), report=report)

    def _version(self) -> bytes:
        """New parameters with older statistics are a state that no peer has published, and get a name of their own."""
        newest, whole = (download.complete.selection.manifest.version for download in (self._newest, self._whole))
        return newest if newest == whole else digest(b"p2psync parameters and statistics" + newest + whole)

    async def _download(self, timeout: float) -> None:
        deadline = trio.current_time() + timeout
        with trio.move_on_at(deadline) as scope:
            await self._first_version()
        if scope.cancelled_caught:
            raise StalledError(self._out_of_time(timeout))
        if self._catch_up:
            with trio.move_on_at(deadline) as scope:
                objection = await self._follow_up()
            if objection := "the timeout ran out" if scope.cancelled_caught else objection:
                logger.warning("cannot catch up, and stays at step %d: %s.", self.step, objection.rstrip("."))
        self._phase, self.version = Phase.APPLYING, self._version()
        self._keep_seeding()
        self._commit = await run_sync(self._prepare, self._newest.plan, self._streams)
        self._seconds, self._sources = time.monotonic() - self._started, self._peers.sources()

    def _out_of_time(self, timeout: float) -> str:
        (phase, activity), step = self._activity(), self._request.step
        labels = ", ".join(peer.label for peer in self._peers.named)
        where = f"ran out while {activity}, at {self._running.position()} from peer {labels}."
        if phase is Phase.UNPUBLISHED:
            return f"the timeout of {timeout:g} s {where} Last, {self._peers.unpublished}"
        if not self._waited:
            return f"the timeout of {timeout:g} s {where}"
        wanted = "the state" if step is None else f"step {step}"
        return f"of the timeout of {timeout:g} s, {self._waited:.1f} s went on waiting for {wanted}. Then it {where}"

    async def _first_version(self) -> None:
        while True:
            try:
                if series := self._series:
                    self._phase = Phase.UP_TO_DATE
                    await series.wait(self._peers)
                    self._phase, self._started = None, time.monotonic()
                await self._whole.run(self._plan_whole, self._request.step, self._request.version)
            except NoStateError as error:
                if self._request.wait is None or self._request.version or await self._has_passed_the_step():
                    raise
                if not self._request.wait:
                    error.args = (f"{error.args[0]} To wait until the peer has published it, pass wait=True.",)
                    raise
                self._peers.note_unpublished(error)
                self._waited = time.monotonic() - self._started
                await trio.sleep(POLL_S)
                continue
            self._peers.unpublished = None
            if series is None:
                return
            self._peers.release(keep=True)
            if series.is_news(self.step, self._version()):
                return

    async def _has_passed_the_step(self) -> bool:
        """Whether every peer that answers is beyond it, so that it will never come. Each then gets a new chance."""
        passed, wanted = False, self._request.step
        self._peers.table.start_again()
        if wanted is not None:
            with contextlib.suppress(NoStateError):
                await self._peers.peek()
                rows = [peer.standing for peer in self._peers.named]
                passed = not any(
                    isinstance(row.failure, NoStateError) or (not row.failure and (row.step or 0) <= wanted)
                    for row in rows
                )
            self._peers.table.start_again()
        return passed

    def _keep_seeding(self) -> None:
        if (seeder := self._peers.asker.seeder) is None or not seeder.lasting or seeder.closed:
            return
        if self._catch_up:  # its last download may have been a part of a version
            seeder.serve(self._whole.complete, b"")
            seeder.finish(whole=True)
        if (earlier := self._resources.seeders.get(self._peers.name, seeder)) is not seeder:
            earlier.close()
        self._resources.seeders[self._peers.name] = seeder
        seeder.announce(self._peers.name, [peer.client for peer in self._peers.named])
        self._delivered = True  # whatever becomes of the commit, the cache must not reuse this memory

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

    def _prepare(self, plan: WritePlan, streams: Streams) -> Callable[..., Any]:
        stager, parts = self._resources.stager, []
        for download in dict.fromkeys((self._newest, self._whole)):
            data = (store := download.complete.store).contents()
            if self._request.seed and not (store.durable or isinstance(self._destination, Overwriting)):
                np.copyto(np.asarray(own := stager.allocate(len(data))), data)  # the caller may change what it gets
                data = own
            parts.append((download.complete.selection, data))
        return plan.prepare(Received(parts, stager, streams))

    def _activity(self) -> tuple[Phase, str]:
        """For code, and for people."""
        phase = self._phase or self._running.phase
        if phase is Phase.CONNECTING and (busy := self._peers.busy_with()):
            return Phase.PEER_BUSY, busy
        if phase in (Phase.CONNECTING, Phase.UP_TO_DATE) and self._peers.unpublished is not None:
            phase = Phase.UNPUBLISHED
        if phase is Phase.DOWNLOADING and self._running is not self._newest:
            phase = Phase.CATCHING_UP
        return phase, phase.value

    async def _report(self, notify: Notify, finished: trio.Event) -> None:
        wire, payload, odometer, last = Meter(), Meter(), Odometer(), False
        while not last:
            last, assembly, now = finished.is_set(), self._running.assembly, time.monotonic()
            done, total = (assembly.done_bytes, assembly.total_bytes) if assembly else (0, 0)
            done = odometer.read(now, done, self._running.unverified_bytes, total)
            if not (assembly and (assembly.fetched_bytes or self._running.unverified_bytes)):
                wire, payload = Meter(), Meter()  # a handshake and a manifest say nothing of the link's rate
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
                    peers=tuple(peer.label for peer in self._peers.everyone if peer.client.lanes),
                ),
            )
            with trio.move_on_after(TICK_S):
                await finished.wait()
