"""The deltas that bring a receiver's chunk up to date: from the history if they are there, and else into it."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator

import trio

from p2psync._channel import new_buffer
from p2psync._channel.coder import Coder
from p2psync._limits import cpu_count
from p2psync._store.assembly import Base
from p2psync._store.catalog import Catalog
from p2psync._store.history import Change, budget, is_sparse, is_worth_sending
from p2psync._store.served import Gone
from p2psync._store.snapshot import Snapshot

# A bridge is given up if it is not sparse after this many bytes of chunks.
_TRIAL_BYTES = 8 << 20
# To hash so many chunks takes about as long as to send one over a slow link.
_SEARCHED = 16


class Deltas:
    """Lanes' threads call it."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._coder = Coder("on")
        self._turns = threading.Semaphore(cpu_count())
        self._bridging = threading.Lock()
        self._bridged = 0

    def trim(self) -> None:
        self._coder = Coder("on")

    def knows(self, name: str, snapshot: Snapshot, chunk: int, base: bytes) -> bool:
        """Whether a delta might lead from there. It reads nothing."""
        catalog = self._catalog
        is_known = catalog.find_base(name, base) is not None or catalog.history(name).leads_on(base)
        is_known = is_known or _from_model(snapshot, snapshot.place(chunk), base) is not None
        return is_known or any(old.is_searchable for old in catalog.snapshots(name))

    def find(
        self, name: str, snapshot: Snapshot, chunk: int, base: bytes, *, shared: bool, slow: bool
    ) -> list[bytes] | None:
        """Encodings to decode in turn, starting from `base`. None if no way leads from there, or none is short.

        A dense one is kept only if it is `shared`, which is to say that other receivers are connected. On a `slow`
        link it is worth looking for the base in other places than the chunk's own.
        """
        history, new, size = self._catalog.history(name), snapshot.hashes[chunk], len(span := snapshot.place(chunk))

        def is_end(chunk_hash: bytes) -> bool:
            is_known = history.get(Change(chunk_hash, new)) is not None or bool(_from_model(snapshot, span, chunk_hash))
            return is_known or self._catalog.find_base(name, chunk_hash) is not None

        if (found := history.chain(base, size, is_end)) is None:
            # A version is hashed when a peer first asks for it. The receiver may have come by it in another way.
            for old in reversed(self._catalog.snapshots(name)):
                if old.is_searchable and not is_end(base):
                    with self._turns, contextlib.suppress(Gone):
                        old.search(base, chunk, _SEARCHED if slow else 1)
        links, base = found or ([], base)
        if not (links and base == new):
            if (last := self._delta(name, snapshot, chunk, Change(base, new), shared=shared)) is None:
                return None
            links.append(last)
        return links if len(links) == 1 or is_worth_sending(links, size) else None

    def bridge_soon(self, name: str, version: bytes) -> None:
        """A follower has reached this version. See that deltas lead here from the older ones that others still hold.

        Mostly they do, since it came by them. But one that has just joined came by none.
        """
        try:
            new, now = self._catalog.find(name, version), time.monotonic()
        except Gone:
            return
        older = [old for old in self._catalog.snapshots(name) if old.created < new.created and old.leases.is_base(now)]
        if older and self._bridged != new.serial and self._bridging.acquire(blocking=False):
            self._bridged = new.serial
            try:
                trio.lowlevel.start_thread_soon(
                    lambda: self._bridge(name, older, new), lambda _: self._bridging.release(), "p2psync worker"
                )
            except RuntimeError:  # no thread: they will get whole chunks
                self._bridging.release()

    def _bridge(self, name: str, older: list[Snapshot], new: Snapshot) -> None:
        history, spent, covered = self._catalog.history(name), 0, 0
        for old in (old for old in older if old.version and old.bounds == new.bounds):
            with contextlib.suppress(Gone):
                for chunk in range(len(new.bounds) - 1):
                    change, size = Change(old.hashes[chunk], new.hashes[chunk]), len(new.place(chunk))
                    if change.base != change.new and not history.leads_on(change.base):
                        delta = self._delta(name, new, chunk, change, shared=False)
                        spent, covered = spent + (len(delta) if delta else size), covered + size
                        if covered > _TRIAL_BYTES and not is_sparse(spent, covered):
                            return

    def _delta(self, name: str, snapshot: Snapshot, chunk: int, change: Change, *, shared: bool) -> bytes | None:
        span = snapshot.place(chunk)

        def encode() -> bytes | None:
            with self._turns, self._base(name, snapshot, span, change.base) as old:
                if old is None:
                    return None
                with snapshot.reading(span) as new:
                    return self._coder.encode(new, snapshot.element(span.start), old)

        def limit(size: int) -> int | None:
            dense = not is_sparse(size, len(span))
            return None if dense and not shared else budget(snapshot.bounds[-1], dense=dense)

        return self._catalog.history(name).delta(change, encode, limit)

    @contextlib.contextmanager
    def _base(self, name: str, snapshot: Snapshot, span: range, base: bytes) -> Iterator[memoryview | None]:
        """The bytes of that name, from a version that is kept, or else from the model that this one derives from."""
        with contextlib.ExitStack() as stack:
            old = None
            with contextlib.suppress(Gone):
                if found := self._catalog.find_base(name, base):
                    old = stack.enter_context(found[0].reading(found[0].place(found[1])))
                elif model := _from_model(snapshot, span, base):
                    model.load(data := new_buffer(len(span)))
                    old = data
            yield old if old is not None and len(old) == len(span) else None


def _from_model(snapshot: Snapshot, span: range, name: bytes) -> Base | None:
    base = snapshot.base_at(span) if snapshot.base_at else None
    return base if base and base.hash == name else None
