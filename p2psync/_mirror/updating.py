"""Bringing an output up to a peer's offer, once or for as long as it follows."""

from __future__ import annotations

import dataclasses
import secrets
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from p2psync._checkpoints import CheckpointError, keeping, names
from p2psync._checkpoints.contents import SAVES, Origin
from p2psync._errors import NoStateError
from p2psync._format.manifest import digest
from p2psync._mirror.choice import Choice, Wish, choose, of_a_program
from p2psync._mirror.layout import Layout
from p2psync._mirror.listing import FILE
from p2psync._mirror.output import Output
from p2psync._mirror.receiving import Received, Receiver
from p2psync._mirror.surplus import hiding, surplus
from p2psync._node import api
from p2psync._node.blocking import Node
from p2psync._options import DEFAULT_NAME
from p2psync._report import Fetched, Report
from p2psync._text import format_bytes, printable


@dataclass(frozen=True, kw_only=True)
class Written:
    output: Path
    step: int
    version: bytes
    origin: Origin | None
    """Only when following."""
    size: int
    """Of the files."""
    total_bytes: int
    reports: list[Report]
    seconds: float
    files: int
    changed: int
    """Files and links, or if there are none, new folders."""
    deleted: int
    skipped: list[str]
    untrusted: set[str]
    omitted: list[str]

    @property
    def reused_bytes(self) -> int:
        return max(0, self.total_bytes - sum(report.total_bytes - report.reused_bytes for report in self.reports))

    @property
    def route(self) -> str:
        return max((source for report in self.reports for source in report.sources), key=lambda it: it.wire_bytes).path

    def summary(self) -> dict[str, Any]:
        wire = sum(report.wire_bytes for report in self.reports)
        identity = {"output": str(self.output), "step": self.step, "version": self.version.hex()}
        cost = {"total_bytes": self.total_bytes, "wire_bytes": wire, "reused_bytes": self.reused_bytes}
        counts = {"files": self.files, "changed": self.changed, "deleted": self.deleted}
        return {**identity, **cost, "seconds": self.seconds, "path": self.route, "skipped": self.skipped, **counts}

    def sentence(self) -> str:
        shown, size = printable(self.output), format_bytes(self.size)
        if not (self.changed or self.deleted or self.origin):
            return f"{shown} is up to date: {size}, checked in {self.seconds:.1f} s."
        reused = self.reused_bytes
        saved = f", of which {format_bytes(reused)} did not need to travel" if reused > self.total_bytes / 100 else ""
        deleted = f" Deleted {self.deleted} that the source lacks." if self.deleted else ""
        what = f"{self.origin} to " if self.origin else ""
        return f"Wrote {what}{shown}: {size} in {self.seconds:.1f} s{saved}. The path was {self.route}.{deleted}"


class _Unavailable(NoStateError):
    pass


class Updater:
    def __init__(
        self,
        node: Node,
        receiver: Receiver,
        output: Output,
        wish: Wish,
        *,
        choose: Callable[[Layout, Wish], Choice] = choose,
        delete: bool = False,
    ) -> None:
        """If the receiver's request names a state, the peer is a program that publishes it."""
        self._core, self._receiver, self._output, self._wish = api.of(node), receiver, output, wish
        self._choose, self._delete = choose, delete
        self._told = ""
        self.newer: list[str] = []
        """What the peer last named as newer than its offer."""

    def once(self, layout: Layout | None = None) -> Written:
        """`layout` is the peer's, if it was asked for already."""
        if (layout := layout or self._ask()) is None:
            return next(self._from_program(lambda request: iter([self._core.fetch(request)])))
        return self._write(available(layout))[1]

    def follow(self) -> Iterator[Written]:
        if self._ask() is None:
            yield from self._from_program(lambda request: self._core.follow(dataclasses.replace(request, wait=True)))
        written = None
        for layout in self._receiver.layouts():
            self._heed(layout)
            if layout.has_ended:
                available(layout)
            if layout != written and not layout.unavailable and not self._is_behind(layout):
                try:
                    written, result = self._write(layout)
                except _Unavailable:
                    continue
                yield result

    def _from_program(self, versions: Callable[[api.Request], Iterator[Fetched]]) -> Iterator[Written]:
        receiver, output, origin = self._receiver, self._output, Origin()
        intake, series = None, None
        while True:
            received = receiver.begin(Layout(), of_a_program(self._wish), output)
            intake = receiver.values_intake(received, output, None, received.comparison.old, intake)
            series = series or versions(receiver.request_for(receiver.request.name, intake))
            fetched = next(series)
            began = time.monotonic() - fetched.report.seconds
            run = origin.run if origin.run and fetched.step > origin.reached else secrets.token_hex(8)
            origin = Origin(run=run, unit="step", reached=fetched.step)
            received.reports, received.total_bytes = [fetched.report], fetched.report.total_bytes
            intake.finish()
            receiver.finish(received, output, ())
            yield self._commit(received, Layout(version=bytes.fromhex(fetched.version), origin=origin), began)

    def _heed(self, layout: Layout) -> None:
        newer = [printable(sentence, 1000) for sentence in layout.newer[: names.MAX_LISTED]]
        for sentence in newer:
            if sentence not in self.newer:
                self._receiver.tell(f"Newer at the peer, and not offered: {sentence}")
        self.newer = newer

    def _is_behind(self, layout: Layout) -> bool:
        held, offered = self._output.held, layout.origin
        if held is None or offered is None or not keeping.is_behind(held.origin, offered):
            return False
        self._receiver.tell(
            f"The peer offers {offered}, which it saved before the {held.origin} that the output holds. Waiting."
        )
        return True

    def _ask(self) -> Layout | None:
        """None from a peer that offers no files."""
        if self._receiver.request.name != DEFAULT_NAME:
            return None
        try:
            self._heed(layout := self._receiver.ask())
        except NoStateError:
            return None
        return layout

    def _write(self, layout: Layout) -> tuple[Layout, Written]:
        began = time.monotonic()
        while True:
            choice, asked = self._choose(layout, self._wish), self._receiver.asked
            received = self._receiver.begin(layout, choice, self._output, deleting=self._delete)
            self._mind_stale_weights(received, layout)
            try:
                self._receiver.fill(received, layout, self._output)
            except NoStateError:  # the sender may have moved on, or have been restarted with other files
                if (newer := self._ask()) is None or newer == layout:
                    raise
                if self._is_behind(layout := available(newer)):
                    raise _Unavailable from None
            else:
                received.reports += filter(None, [asked])
                return layout, self._commit(received, layout, began)

    def _commit(self, received: Received, layout: Layout, began: float) -> Written:
        choice, origin, listing = received.choice, layout.origin or Origin(), received.listing
        sizes = [entry.size for entry in listing.values() if entry.kind is FILE]
        copy = None
        if self._output.follows:
            # With other options, the same checkpoint makes other files, and the next one may lack what this one has.
            options = digest(repr((self._wish.trust, [*self._wish.include, *layout.include])).encode())[:8].hex()
            contents = digest(repr((options, list(listing), sum(sizes), layout.version)).encode()).hex()
            copy = keeping.Copy(origin._replace(run=origin.run and origin.run + options), contents)
        received.comparison.remember(self._output.commit(received, received.remove, copy), received.hashes)
        self._receiver.progress = dataclasses.replace(self._receiver.progress, done_bytes=0, total_bytes=0)
        if self._told != (kept := self._output.where_kept) and kept:
            self._receiver.tell(kept)
        self._told = kept
        return Written(
            output=self._output.path,
            step=layout.step if origin.unit == SAVES else origin.reached,
            version=layout.version,
            origin=origin if self._output.follows else None,
            size=sum(sizes),
            total_bytes=received.total_bytes,
            reports=received.reports,
            seconds=time.monotonic() - began,
            files=len(sizes),
            changed=len(received.differing or listing.keys() - received.present.keys()),
            deleted=len(received.remove),
            skipped=sorted({*received.refused, *choice.skipped}),
            untrusted={*received.refused, *choice.untrusted},
            omitted=choice.omitted,
        )

    def _mind_stale_weights(self, received: Received, layout: Layout) -> None:
        """A backup that is under way goes on, since to stop it would be worse."""
        listing, ours = received.listing, self._output.ours
        others = surplus(layout, listing, received.present) - received.remove - ours
        if stale := hiding(others, listing, received.differing):
            shown = printable(self._output.path)
            problem = f"in {shown}, {names.listed(stale)} would be loaded in place of the new weights"
            if not ours:
                raise CheckpointError(f"{problem}. Move that away, or give --delete. To keep it, --exclude it.")
            self._receiver.tell(f"warning: {problem}. Move that away.")


def available(layout: Layout) -> Layout:
    if layout.has_ended:
        raise CheckpointError(f"the sender has given up: {printable(layout.unavailable, 1000)}")
    if layout.unavailable:
        raise _Unavailable(f"the peer has no checkpoint to give: {printable(layout.unavailable, 400)}.")
    return layout
