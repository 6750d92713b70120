"""From a peer's offer to a staged change. Nothing here touches the output."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from p2psync._checkpoints import CheckpointError, names
from p2psync._checkpoints.formats import sniff
from p2psync._delivery.plan import WritePlan
from p2psync._errors import LimitExceededError
from p2psync._mirror.base import Bases
from p2psync._mirror.choice import Choice, as_it_is
from p2psync._mirror.comparing import Comparison
from p2psync._mirror.converting import ValuesIntake
from p2psync._mirror.intake import BytesIntake, Intake
from p2psync._mirror.layout import FILES, LAYOUT, NAME, Layout
from p2psync._mirror.listing import FILE, Listing, part
from p2psync._mirror.output import Output, Staged
from p2psync._mirror.staging import Staging
from p2psync._mirror.surplus import surplus
from p2psync._node import api
from p2psync._node.blocking import Node
from p2psync._report import Fetched, Progress, Report
from p2psync._store.disk_cache import DiskCache
from p2psync._store.files.held import HeldFile
from p2psync._store.files.store import check_space
from p2psync._text import printable


@dataclass(kw_only=True)
class Received(Staged):
    comparison: Comparison
    choice: Choice
    reports: list[Report] = field(default_factory=list)
    refused: list[str] = field(default_factory=list)
    """The files that were not the data that they claimed to be."""
    total_bytes: int = 0
    hashes: list[bytes] = field(default_factory=list)
    remove: set[str] = field(default_factory=set)
    """What the user has asked to delete."""


class _AsItIs:
    """A layout lies in its manifest."""

    def plan(self, skeleton: Any) -> WritePlan:
        return WritePlan([], lambda _: lambda **_: skeleton)


class Receiver:
    def __init__(
        self,
        node: Node,
        request: api.Request,
        *,
        name: str = NAME,
        cache_dir: Path | None = None,
        bases: Bases | None = None,
        tell: Callable[[str], object] = lambda _: None,
    ) -> None:
        """`request` has the peers, and what else holds for each fetch. Its `progress` sees all of them as one."""
        self._core, self.request, self._name, self._cache_dir, self.tell = api.of(node), request, name, cache_dir, tell
        self._bases = bases or Bases()
        self.show: Callable[[Progress], object] = request.progress if callable(request.progress) else lambda _: None
        self.progress = Progress(phase="connecting", done_bytes=0, total_bytes=0, rate=0, eta=None, peers=())
        self.asked: Report | None = None
        """What the last layout cost."""

    def ask(self) -> Layout:
        """Raises `NoStateError` if the peer offers nothing under this name."""

        def show_if_busy(phase: api.Phase, now: Progress) -> None:
            if phase is api.Phase.PEER_BUSY:
                self.show(dataclasses.replace(self.progress, phase=now.phase))

        self.show(self.progress)
        return self._layout(self._core.fetch(self._for_layout(watch=show_if_busy, timeout=self.request.timeout)))

    def layouts(self) -> Iterator[Layout]:
        """The present one, and then each new one."""
        return map(self._layout, self._core.follow(self._for_layout(wait=True)))

    def _for_layout(self, **options: Any) -> api.Request:
        return api.Request(peers=self.request.peers, name=f"{self._name}.{LAYOUT}", destination=_AsItIs(), **options)

    def _layout(self, fetched: Fetched) -> Layout:
        self.asked = fetched.report
        return Layout.decode(fetched.state)

    def stage(self, layout: Layout, output: Output, *, earlier: Mapping[str, Path] = {}) -> Received:
        """Fetch what the output lacks of the listing. Raises `NoStateError` if that is withdrawn.

        `earlier` names files that may hold some of it, beside the output's own.
        """
        return self.fill(self.begin(layout, as_it_is(layout), output), layout, output, earlier)

    def fill(self, received: Received, layout: Layout, output: Output, earlier: Mapping[str, Path] = {}) -> Received:
        """Fetch what `begin` has made room for."""
        choice, comparison, staging = received.choice, received.comparison, received.staging
        sizes = {path: choice.listing[path].size for path in (*choice.verbatim, *choice.made)}
        total = received.total_bytes = sum(sizes.values())
        if staging is None:
            return received
        building = [path for path, entry in staging.listing.items() if entry.kind is FILE]
        lent = comparison.earlier(building) | {path: HeldFile.open(file) for path, file in earlier.items()}
        done, made = total - sum(map(sizes.__getitem__, building)), sum(map(sizes.__getitem__, choice.made))
        if choice.made:
            values = self.values_intake(received, output, layout.version, lent)
            report = self._fetch(f"{self._name}.{choice.state}", values, layout, None, (done, made, total))
            received.reports.append(report)
            received.total_bytes += report.total_bytes - made
            values.finish()
        files = {choice.verbatim[it]: staging.file(it, sizes[it]) for it in building if it in choice.verbatim}
        lent = {choice.verbatim[path]: file for path, file in lent.items() if path in choice.verbatim}
        intake = BytesIntake(layout, files, lent, output.work, comparison.cache, self._cache(output, ""))
        if intake.units:
            share = done + made, total - done - made, total
            with staging.flushing():
                received.reports.append(self._fetch(f"{self._name}.{FILES}", intake, layout, layout.version, share))
            received.hashes = list(intake.hashes)
        self.finish(received, output, frozenset() if layout.contents is None else layout.contents.needed)
        return received

    def begin(self, layout: Layout, choice: Choice, output: Output, *, deleting: bool = False) -> Received:
        """Compare, refuse what would lose files or does not fit, and make room for what must be built."""
        if os.path.lexists(output.path):
            self.show(dataclasses.replace(self.progress, phase=api.Phase.CHECKING.value))
        comparison = Comparison(layout, choice, output, everywhere=deleting)
        listing, present = choice.listing, comparison.present
        remove = surplus(layout, listing, present) if deleting else None
        output.check(listing, present, comparison.differing, remove)
        # A follower's files may be kept under a second name, and a seed passes on only what it has staged.
        wanted = listing.keys() - (() if output.follows or self.request.seed else comparison.same)
        building = part(listing, wanted)
        staging = output.begin(building, listing | present, is_faithful=choice.is_faithful) if wanted else None
        if staging is not None:
            self._make_room(output, staging, building)
        return Received(
            listing=listing,
            present=present,
            differing=comparison.differing,
            staging=staging,
            is_faithful=choice.is_faithful,
            comparison=comparison,
            choice=choice,
            remove=remove or set(),
        )

    def _make_room(self, output: Output, staging: Staging, building: Listing) -> None:
        needed = sum(entry.size for entry in building.values()) - sum(entry.size for entry in staging.left.values())
        while True:
            try:
                return check_space(output.staging, needed)
            except LimitExceededError:
                if (spare := output.make_room()) is None:
                    raise
                self.tell(f"The disk is full, so {printable(output.shelf.path_of(spare))} is no longer kept.")

    def values_intake(
        self,
        received: Received,
        output: Output,
        of: bytes | None,
        earlier: Mapping[str, HeldFile],
        intake: ValuesIntake | None = None,
    ) -> ValuesIntake:
        """`intake` is the one of the last version, in a series."""
        assert received.staging is not None
        made, cache = received.choice.made, self._cache(output, received.choice.state)
        intake = intake or ValuesIntake(made, of, output.work, received.comparison.cache, cache)
        intake.begin(
            received.staging,
            earlier,
            received.comparison.cache,
            lambda: output.check(received.listing, received.present, made),
        )
        return intake

    def finish(self, received: Received, output: Output, needed: Collection[str]) -> None:
        """Look at what has arrived."""
        staging, choice = received.staging, received.choice
        assert staging is not None
        self.show(dataclasses.replace(self.progress, phase="writing", rate=0, eta=None, peers=()))
        for path in choice.verbatim.keys() & staging.listing.keys() if not choice.is_faithful else ():
            with staging.root.open(path, os.O_RDONLY) as fd, open(fd, "rb", closefd=False) as file:
                if sniff.needs_trust(path, file):
                    received.refused.append(path)
        for path in received.refused:
            staging.drop(path)
            received.differing.discard(path)
            del received.listing[path], choice.verbatim[path]
        if lost := [
            it for it in received.refused if not choice.is_folder or names.is_torch_weights(it) or it in needed
        ]:
            raise CheckpointError(
                f"the peer sent a pickle or code as if it were data: {names.listed(lost)}. "
                "If you trust the peer, fetch with --trust."
            )
        received.listing.update({path: staging.listing[path] for path in choice.made})
        same = received.comparison.settle(staging.root, staging.listing)
        if not output.follows:
            for path in same:
                staging.drop(path)
            if staging.listing.keys() <= received.present.keys() and not (received.differing or self.request.seed):
                received.staging = None

    def _cache(self, output: Output, state: str) -> DiskCache | None:
        """In one cache, a state could evict the one that came before it."""
        folder = self._cache_dir or (output.work.cache if output.work.cache.exists() else None)
        return None if folder is None else DiskCache((folder / state).expanduser().absolute(), None)

    def _fetch(
        self, name: str, intake: Intake, layout: Layout, version: bytes | None, share: tuple[int, int, int]
    ) -> Report:
        request, base = self.request_for(name, intake, share), functools.partial(self._bases.find, layout.extras)
        request = dataclasses.replace(request, step=layout.step, version=version, base=base)
        return self._core.fetch(request).report

    def request_for(self, name: str, intake: Intake, share: tuple[int, int, int] = (0, 0, 0)) -> api.Request:
        """`share` has the bytes that are done before it, those that it stands for, and all. Zeros mean unknown."""
        before, size, total = share

        def update(now: Progress) -> None:
            if total:
                done = before + (size * now.done_bytes // now.total_bytes if now.total_bytes else 0)
                left = now.total_bytes - now.done_bytes
                eta = now.eta and left and now.eta * (total - done) / left
                now = dataclasses.replace(now, done_bytes=done, total_bytes=total, eta=eta)
            self.progress = now
            self.show(now)

        return dataclasses.replace(self.request, name=name, destination=intake, cache=intake, progress=update)
