"""From a peer's states to one whole output."""

from __future__ import annotations

import dataclasses
import secrets
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from p2psync import Fetched, LimitExceededError, Node, NoStateError, Progress
from p2psync._checkpoints import CheckpointError, names
from p2psync._checkpoints.layout import LAYOUT, RAW, SAVES, Layout, Origin, invalid
from p2psync._checkpoints.sink import keeping
from p2psync._checkpoints.sink.assembler import Assembler
from p2psync._checkpoints.sink.choice import Choice, Wish, choose
from p2psync._checkpoints.sink.output import Output
from p2psync._cli.console import tell
from p2psync._delivery.plan import WritePlan
from p2psync._delivery.received import Received
from p2psync._format.manifest import digest
from p2psync._node import api
from p2psync._options import DEFAULT_NAME
from p2psync._store.disk_cache import DiskCache
from p2psync._store.files.store import check_space
from p2psync._text import printable


class Contents(NamedTuple):
    """What a donor says that it has."""

    layout: Layout | None = None
    """None from a peer that is not `p2psync serve`."""
    step: int | None = None
    versions: tuple[tuple[str, bytes], ...] = ()
    """Of the states that belong to this layout, by name. So parts of two checkpoints are never mixed."""
    mark: object = None
    """The raw files have no version here, and bear this instead."""

    @classmethod
    def of(cls, fetched: Fetched) -> Contents:
        layout, versions = Layout.from_state(fetched.state), fetched.state.get("versions", {})
        mark = fetched.state.get("mark", b"")
        if not (isinstance(versions, dict) and all(type(value) is bytes for value in (mark, *versions.values()))):
            raise invalid("its layout is malformed")
        return cls(layout, fetched.step, tuple(versions.items()), mark)


class Written(NamedTuple):
    parts: list[Fetched]
    size: int
    """Of the files, which also hold headers and padding."""
    skipped: list[str]
    seconds: float
    untrusted: set[str]
    omitted: list[str]
    origin: Origin

    @property
    def step(self) -> int:
        return self.parts[-1].step if self.origin.unit == SAVES else self.origin.reached


class _IntoFiles(NamedTuple):
    """A fetch's destination. The chunks land in the files as they come, so there is nothing left to commit."""

    assembler: Assembler
    mark: object = None

    def plan(self, skeleton: Any) -> WritePlan:
        if self.mark is not None and not (isinstance(skeleton, dict) and skeleton.get("of") == self.mark):
            raise NoStateError("the peer serves another checkpoint than the one that this fetch began with.")
        return WritePlan(self.assembler.plan(skeleton), self._prepare)

    def _prepare(self, received: Received) -> Callable[..., None]:
        self.assembler.fill(received.bytes_of, received.value)
        return lambda **_: None


class Receiver:
    """The several states of one checkpoint, shown as one transfer."""

    def __init__(self, node: Node, request: api.Request, output: Output, wish: Wish, cache_dir: Path | None) -> None:
        """`request` has the peers and the name."""
        self._core = api.of(node)
        self._request = request
        self._output = output
        self._wish = wish
        self._cache_dir = cache_dir
        self._parts: list[Fetched] = []
        self.newer: list[str] = []
        """What the peer last named as newer than its offer."""
        self.show: Callable[[Progress], None] = lambda _: None
        self.progress = Progress(phase="connecting", done_bytes=0, total_bytes=0, rate=0, eta=None, peers=())

    def once(self) -> Written:
        contents = self._ask()
        if contents.layout is not None and contents.layout.unavailable:
            raise _unavailable(contents.layout)
        return self._write(contents)[1]

    def follow(self) -> Iterator[Written]:
        if self._ask().layout is None:
            yield from self._follow_program()
        written = None
        request = api.Request(peers=self._request.peers, name=LAYOUT, wait=True)
        for contents in map(Contents.of, self._core.follow(request)):
            assert contents.layout is not None
            self._heed(contents.layout)
            if contents != written and not contents.layout.unavailable and not self._is_behind(contents.layout):
                try:
                    written, result = self._write(contents)
                except _Unavailable:
                    continue
                yield result

    def _follow_program(self) -> Iterator[Written]:
        choice = self._begin(None)
        [(name, wanted)] = choice.states.items()
        assembler = Assembler(self._output, wanted, self._cache(name))
        origin = Origin()
        for fetched in self._core.follow(dataclasses.replace(self._part(name, assembler), wait=True)):
            run = origin.run if origin.run and fetched.step > origin.reached else secrets.token_hex(8)
            origin = Origin(run=run, unit="step", reached=fetched.step)
            self._parts = [fetched]
            yield self._finish(choice, [assembler], time.monotonic() - fetched.report.seconds, origin)
            self._begin(None)

    def _heed(self, layout: Layout) -> None:
        newer = [printable(sentence, 1000) for sentence in layout.newer[: names.MAX_LISTED]]
        for sentence in newer:
            if sentence not in self.newer:
                tell(f"Newer at the peer, and not offered: {sentence}")
        self.newer = newer

    def _is_behind(self, layout: Layout) -> bool:
        held, offered = self._output.held, layout.origin
        if held is None or offered is None or not keeping.is_behind(held.origin, offered):
            return False
        tell(f"The peer offers {offered}, which it saved before the {held.origin} that the output holds. Waiting.")
        return True

    def _ask(self) -> Contents:
        def show_if_busy(phase: api.Phase, now: Progress) -> None:
            if phase is api.Phase.PEER_BUSY:
                self.show(dataclasses.replace(self.progress, phase=now.phase))

        self.show(self.progress)
        if self._request.name != DEFAULT_NAME:
            return Contents()
        try:
            fetched = self._core.fetch(api.Request(peers=self._request.peers, name=LAYOUT, watch=show_if_busy))
        except NoStateError:
            return Contents()
        contents = Contents.of(fetched)
        assert contents.layout is not None
        self._heed(contents.layout)
        return contents

    def _write(self, contents: Contents) -> tuple[Contents, Written]:
        began = time.monotonic()
        while True:
            choice, assemblers = self._begin(contents.layout), []
            try:
                for name, wanted in choice.states.items():
                    assemblers.append(assembler := Assembler(self._output, wanted, self._cache(name)))
                    request = self._part(name, assembler, contents.mark if name == RAW else None)
                    request = dataclasses.replace(
                        request, step=contents.step, version=dict(contents.versions).get(name)
                    )
                    self._parts.append(self._core.fetch(request))
            except NoStateError:  # the donor may have moved on, or have been restarted with other files
                tried, contents = contents, self._ask()
                if contents.layout is not None and self._is_behind(contents.layout):
                    raise _Unavailable from None
                if contents.layout is not None and contents.layout.unavailable:
                    raise _unavailable(contents.layout) from None
                if contents == tried:
                    raise
            else:
                origin = contents.layout.origin if contents.layout else None
                return contents, self._finish(choice, assemblers, began, origin)

    def _begin(self, layout: Layout | None) -> Choice:
        choice = choose(layout, self._wish, self._request.name)
        self._parts = []
        taken = self._output.begin(choice.paths, is_folder=choice.is_folder)
        while True:
            try:
                check_space(self._output.path.parent, choice.size - taken)
                return choice
            except LimitExceededError:
                if (spare := self._output.make_room()) is None:
                    raise
                tell(f"The disk is full, so {printable(self._output.shelf.path_of(spare))} is no longer kept.")

    def _cache(self, name: str) -> DiskCache | None:
        folder = self._cache_dir or (self._output.cache if self._output.cache.exists() else None)
        if folder is None:
            return None
        # In one cache, the weights could evict the optimizer state that came before them.
        apart = name != self._request.name
        return DiskCache((folder / name if apart else folder).expanduser().absolute(), None)

    def _part(self, name: str, assembler: Assembler, mark: object = None) -> api.Request:
        def update(now: Progress) -> None:
            before = sum(part.report.total_bytes for part in self._parts)
            done, total = before + now.done_bytes, before + now.total_bytes
            self.progress = dataclasses.replace(now, done_bytes=done, total_bytes=total if now.total_bytes else 0)
            self.show(self.progress)

        destination = _IntoFiles(assembler, mark)
        return dataclasses.replace(self._request, name=name, destination=destination, cache=assembler, progress=update)

    def _finish(self, choice: Choice, assemblers: list[Assembler], began: float, origin: Origin | None) -> Written:
        self.show(dataclasses.replace(self.progress, phase="writing", rate=0, eta=None, peers=()))
        refused = [path for assembler in assemblers for path in assembler.finish(trust=self._wish.trust)]
        if lost := [path for path in refused if not path or names.is_torch_weights(path) or path in choice.needed]:
            shown = names.listed(path or self._output.path.name for path in lost)
            raise CheckpointError(
                f"the peer sent a pickle or code as if it were data: {shown}. "
                "If you trust the peer, fetch with --trust."
            )
        size = sum(self._output.staged(path).stat().st_size for path in set(choice.paths) - set(refused))
        origin = origin or Origin()
        # With other options, the same checkpoint makes other files, and the next one may lack what this one has.
        options = digest(repr((self._wish.trust, list(self._wish.include))).encode())[:8].hex()
        contents = digest(repr((options, choice.paths, size, [part.version for part in self._parts])).encode()).hex()
        self._output.commit(
            choice.modes, keeping.Copy(origin._replace(run=origin.run and origin.run + options), contents)
        )
        self.progress = dataclasses.replace(self.progress, done_bytes=0, total_bytes=0)
        return Written(
            self._parts,
            size,
            sorted({*refused, *choice.skipped}),
            time.monotonic() - began,
            {*refused, *choice.untrusted},
            choice.omitted,
            origin,
        )


class _Unavailable(NoStateError):
    pass


def _unavailable(layout: Layout) -> _Unavailable:
    return _Unavailable(f"the peer has no checkpoint to give: {printable(layout.unavailable, 400)}.")
