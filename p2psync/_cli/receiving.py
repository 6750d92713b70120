"""From a peer's states to one whole output."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from p2psync import Fetched, Node, NoStateError, Progress
from p2psync._checkpoints import CheckpointError, names
from p2psync._checkpoints.layout import LAYOUT, RAW, Layout, invalid
from p2psync._checkpoints.sink.assembler import Assembler
from p2psync._checkpoints.sink.choice import Choice, Wish, choose
from p2psync._checkpoints.sink.output import Output
from p2psync._cli.console import tell
from p2psync._delivery.plan import WritePlan
from p2psync._delivery.received import Received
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
            if contents != written and not contents.layout.unavailable and not self._goes_back(contents.step):
                try:
                    written, result = self._write(contents)
                except _Unavailable:
                    continue
                yield result

    def _follow_program(self) -> Iterator[Written]:
        choice = self._begin(None)
        [(name, wanted)] = choice.states.items()
        assembler = Assembler(self._output, wanted, self._cache(name))
        for fetched in self._core.follow(dataclasses.replace(self._part(name, assembler), wait=True)):
            if self._goes_back(fetched.step):
                continue
            self._parts = [fetched]
            yield self._finish(choice, [assembler], time.monotonic() - fetched.report.seconds)
            self._begin(None)

    def _goes_back(self, step: int | None) -> bool:
        if (held := self._output.would_go_back(step or 0)) is not None:
            tell(
                f"warning: passed over the peer's step {step}, since the output holds step {held}. To follow a run "
                "that has started over, give another output, or --force."
            )
        return held is not None

    def _ask(self) -> Contents:
        def show_if_busy(phase: api.Phase, now: Progress) -> None:
            if phase is api.Phase.PEER_BUSY:
                self.show(dataclasses.replace(self.progress, phase=now.phase))

        self.show(self.progress)
        if self._request.name != DEFAULT_NAME:
            return Contents()
        try:
            return Contents.of(
                self._core.fetch(api.Request(peers=self._request.peers, name=LAYOUT, watch=show_if_busy))
            )
        except NoStateError:
            return Contents()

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
                if contents.layout is not None and not contents.layout.unavailable and self._goes_back(contents.step):
                    raise _Unavailable from None
                if contents.layout is not None and contents.layout.unavailable:
                    raise _unavailable(contents.layout) from None
                if contents == tried:
                    raise
            else:
                return contents, self._finish(choice, assemblers, began)

    def _begin(self, layout: Layout | None) -> Choice:
        choice = choose(layout, self._wish, self._request.name)
        self._parts = []
        taken = self._output.begin(choice.paths, is_folder=choice.is_folder)
        check_space(self._output.path.parent, choice.size - taken)
        return choice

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

    def _finish(self, choice: Choice, assemblers: list[Assembler], began: float) -> Written:
        self.show(dataclasses.replace(self.progress, phase="writing", rate=0, eta=None, peers=()))
        refused = [path for assembler in assemblers for path in assembler.finish(trust=self._wish.trust)]
        if lost := [path for path in refused if not path or names.is_torch_weights(path) or path in choice.needed]:
            shown = names.listed(path or self._output.path.name for path in lost)
            raise CheckpointError(
                f"the peer sent a pickle or code as if it were data: {shown}. "
                "If you trust the peer, fetch with --trust."
            )
        size = sum(self._output.staged(path).stat().st_size for path in set(choice.paths) - set(refused))
        self._output.commit(self._parts[-1].step)
        self.progress = dataclasses.replace(self.progress, done_bytes=0, total_bytes=0)
        return Written(
            self._parts,
            size,
            sorted({*refused, *choice.skipped}),
            time.monotonic() - began,
            {*refused, *choice.untrusted},
            choice.omitted,
        )


class _Unavailable(NoStateError):
    pass


def _unavailable(layout: Layout) -> _Unavailable:
    return _Unavailable(f"the peer has no checkpoint to give: {printable(layout.unavailable, 400)}.")
