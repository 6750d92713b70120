"""Answering a `Read`: chunks as they lie, which the channel may compress, or deltas against what the receiver has."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager

from p2psync._channel.outbox import Loan
from p2psync._format.manifest import HASH_BYTES, split_hashes
from p2psync._serve.deltas import Deltas
from p2psync._serve.session import Session
from p2psync._store.history import is_sparse
from p2psync._store.served import ChunkSource, Gone, Seed
from p2psync._store.snapshot import Snapshot
from p2psync._wire import messages
from p2psync._wire.messages import MAX_READ, Data, Read

# After so many dense deltas in a row on a fast link, only one chunk in so many is tried. The sizes of as many
# chains of deltas fit one head.
_CHUNKS = 32


class Reading:
    """Any thread may use it."""

    def __init__(
        self,
        session: Session,
        number: int,
        request: Read,
        source: ChunkSource,
        deltas: Deltas,
        *,
        fair_lanes: int,
        is_shared: bool,
        on_progress: Callable[[], object],
    ) -> None:
        """`on_progress` is called as bytes leave, and as they are confirmed."""
        self._session, self._number, self._request, self._source = session, number, request, source
        self._deltas, self._fair_lanes, self._is_shared, self._on_progress = deltas, fair_lanes, is_shared, on_progress

    def start(self) -> None:
        """Raises `Gone`."""
        request, source = self._request, self._source
        chunks = range(request.first, request.first + request.count)
        if not 0 < request.count <= MAX_READ or len(request.bases) not in (0, request.count):
            return self._session.refuse(self._number, messages.INVALID, "that is too many chunks, or none")
        if not isinstance(source, Seed) and source.span(request.first, request.count) is None:
            return self._session.refuse(self._number, messages.INVALID, "there are no such chunks")
        for has_base, group in itertools.groupby(chunks, self._has_base) if request.bases else [(False, chunks)]:
            for batch in self._batches(list(group)):
                if has_base:
                    job = functools.partial(self._send_deltas, batch)
                    self._session.defer(self._number, job, alone=not self._is_shared)
                else:
                    self._send_plain(batch)

    def _bases(self, chunk: int) -> list[bytes]:
        return split_hashes(self._request.bases[chunk - self._request.first][: 2 * HASH_BYTES])

    def _has_base(self, chunk: int) -> bool:
        source, bases = self._source, self._bases(chunk)
        if isinstance(source, Seed):
            return chunk in source.encoded and source.encoded[chunk].base in bases
        assert isinstance(source, Snapshot)
        is_allowed, name = self._session.channel.coder.is_allowed, self._request.name
        return is_allowed and any(self._deltas.knows(name, source, chunk, base) for base in bases)

    def _batches(self, chunks: Sequence[int]) -> Iterator[range]:
        """Of one dtype, for the codec's sake. Only a fast link gains from large ones."""
        source, first = self._source, chunks[0]
        most = min(self._request.most, _CHUNKS) if self._session.channel.outbox.is_near else 1
        for chunk in chunks[1:]:
            if chunk - first >= most or not source.span(first, chunk + 1 - first) or _is_mixed(source, first, chunk):
                yield range(first, chunk)
                first = chunk
        yield range(first, chunks[-1] + 1)

    def _send_plain(self, chunks: range) -> None:
        source = self._source
        if not source.is_readable or (span := source.span(chunks.start, len(chunks))) is None:
            raise Gone
        loan = Loan(self._lend, span, functools.partial(self._session.refuse, self._number, messages.GONE))
        self._reply(chunks, loan, offset=span.start)

    def _lend(self, span: range) -> AbstractContextManager[memoryview]:
        self._on_progress()
        return self._source.reading(span)

    def _send_deltas(self, chunks: range) -> None:
        """A seed passes on what it was sent, which for some chunks was no delta."""
        found = [(chunk, *self._chain(chunk)) for chunk in chunks]
        for is_whole, group in itertools.groupby(found, lambda it: self._is_whole(*it[:2]) if it[1] else None):
            numbers, chains, places = zip(*group, strict=True)
            run, payload = range(numbers[0], numbers[-1] + 1), b"".join(itertools.chain(*chains))
            if is_whole is None:
                self._send_plain(run)
            elif is_whole:
                self._reply(run, payload, offset=self._source.place(run.start).start)
            else:
                sizes = tuple(tuple(map(len, chain)) for chain in chains)
                self._reply(run, payload, deltas=sizes, second=sum(place << at for at, place in enumerate(places)))

    def _is_whole(self, chunk: int, chain: Sequence[bytes]) -> bool:
        return len(chain[0]) == len(self._source.place(chunk))

    def _chain(self, chunk: int) -> tuple[Sequence[bytes], int]:
        """Also gives its base's place among those named.

        Where the link is faster than the codec, only a sparse delta arrives sooner than the chunk.
        """
        source, bases = self._source, self._bases(chunk)
        if isinstance(source, Seed):
            return source.encoded[chunk].parts, bases.index(source.encoded[chunk].base)
        assert isinstance(source, Snapshot)
        session, slow = self._session, self._session.channel.coder.pays
        session.dense_chunks += 1
        is_trial = session.dense_chunks <= _CHUNKS or not session.dense_chunks % _CHUNKS
        for place, base in enumerate(bases if slow or is_trial else ()):
            shared = self._is_shared and slow
            if chain := self._deltas.find(self._request.name, source, chunk, base, shared=shared, slow=slow):
                if is_sparse(sum(map(len, chain)), 2 * len(source.place(chunk))):
                    session.dense_chunks = 0
                return chain, place
        return (), 0

    def _reply(
        self,
        chunks: range,
        payload: bytes | Loan,
        *,
        offset: int | None = None,
        deltas: tuple[tuple[int, ...], ...] = (),
        second: int = 0,
    ) -> None:
        data = Data(chunks.start, len(chunks), self._fair_lanes, deltas, second)
        element = None if offset is None else self._source.element(offset)
        self._session.reply(self._number, data, payload, element=element, on_delivered=self._on_progress)


def _is_mixed(source: ChunkSource, one: int, other: int) -> bool:
    return source.element(source.place(one).start) != source.element(source.place(other).start)
