"""Which of the caller's values differ from a peer's, found from hashes alone."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from p2psync._channel.worker import reject
from p2psync._delivery import tensors
from p2psync._delivery.shares import check_comparable
from p2psync._errors import NoStateError, ProtocolError
from p2psync._fetch.peers import Peers
from p2psync._fetch.remote_peer import Described, RemotePeer
from p2psync._format import manifest, tree
from p2psync._format.manifest import HASH_BYTES, Manifest, chunks_under, digest, padded, split_hashes
from p2psync._format.slots import Run, Slot
from p2psync._staging import Stager, Streams
from p2psync._store.served import Gone
from p2psync._threads import Stop, for_each, stoppable
from p2psync._wire.messages import MAX_CUTS, Data, Digest, Message

# A peer that replaces its version this often in a row while it is asked will go on doing so.
_ATTEMPTS = 4


class _Piece(NamedTuple):
    """The part of one of the peer's blobs, with its padding, that lies in one chunk."""

    path: tree.Path
    chunk: int
    span: range
    """Within the chunk."""
    blob: torch.Tensor | Run
    skip: int
    """The blob's bytes before the piece."""


class Comparison:
    def __init__(self, state: object, stager: Stager, streams: Streams) -> None:
        """Call it in the user's thread. Modules stand for their `state_dict`."""
        state = tree.map_leaves(state, lambda _, v: v.state_dict() if isinstance(v, torch.nn.Module) else v)
        self._values = dict(tree.objects(state))
        head, bounds, placed = manifest.draft(tree.map_objects(state, lambda _, leaf: tensors.plain(leaf)))
        self._ours = manifest.parse(manifest.finish(head, [digest(b"%d" % at) for at in bounds[1:]]))
        self._blobs = {offset: blob for blob, offset in placed if blob.nbytes}
        self._stager, self._streams = stager, streams

    async def run(self, peers: Peers, step: int | None) -> list[str]:
        async def ask(peer: RemotePeer) -> list[str]:
            for _ in range(_ATTEMPTS):
                try:
                    described = await peer.describe(step, lambda: "0 B")
                    check_comparable(described.manifest.skeleton, self._values)
                    return await self._compare(peer, described)
                except Gone:
                    continue
            raise NoStateError("the peer keeps replacing its state. Raise its keep_versions, or compare again.")

        try:
            return await peers.lead(step, ask, lambda: "0 B")
        finally:
            peers.close(done=True)

    async def _compare(self, peer: RemotePeer, described: Described) -> list[str]:
        theirs = described.manifest
        mine, others = dict(tree.leaves(self._ours.skeleton)), dict(tree.leaves(theirs.skeleton))
        paths = list(dict.fromkeys([*mine, *others]))
        different = {path for path in paths if path not in mine or path not in others}
        different |= {
            path for path in paths if path not in different and not self._alike(mine[path], others[path], theirs)
        }
        slots = [(path, mine[path], others[path]) for path in paths if path not in different]
        pieces = [piece for entry in slots if isinstance(entry[1], Slot) for piece in self._pieces(theirs, *entry)]
        hashes = await stoppable(functools.partial(self._hash, pieces))

        # A chunk's hash speaks for a tensor that has it alone. Of the other chunks the peer hashes the pieces.
        by_chunk = sorted(zip(pieces, hashes, strict=True), key=lambda pair: pair[0].chunk)
        for chunk, group in itertools.groupby(by_chunk, key=lambda pair: pair[0].chunk):
            here, size = list(group), theirs.bounds[chunk + 1] - theirs.bounds[chunk]
            cuts = sorted({0, size, *(at for piece, _ in here for at in (piece.span.start, piece.span.stop))})
            if len(cuts) == 2:
                digests = [theirs.hashes[chunk]]
            else:
                digests = await _digests(peer, theirs.version, chunk, cuts)
            at = dict(zip(cuts, digests, strict=False))
            different |= {piece.path for piece, own in here if at[piece.span.start] != own}
        return [tree.dotted(path) for path in paths if path in different]

    def _alike(self, mine: Any, other: Any, theirs: Manifest) -> bool:
        """Equal plain values, or slots that differ at most in their bytes."""
        if not (isinstance(mine, Slot) and isinstance(other, Slot)):
            return type(mine) is type(other) and repr(mine) == repr(other)  # which tells -0.0, and matches NaN
        specs = [self._ours.blobs[blob][:2] for blob in mine.blobs], [theirs.blobs[blob][:2] for blob in other.blobs]
        return mine.signature == other.signature and specs[0] == specs[1]

    def _pieces(self, theirs: Manifest, path: tree.Path, mine: Slot, other: Slot) -> Iterator[_Piece]:
        bounds = theirs.bounds
        for own, blob in zip(mine.blobs, other.blobs, strict=True):
            _, _, start, nbytes = theirs.blobs[blob]
            end = start + padded(nbytes)
            for chunk in chunks_under(bounds, start, end) if nbytes else ():
                first, last = max(start, bounds[chunk]), min(end, bounds[chunk + 1])
                span = range(first - bounds[chunk], last - bounds[chunk])
                yield _Piece(path, chunk, span, self._blobs[self._ours.blobs[own].offset], first - start)

    def _hash(self, pieces: Sequence[_Piece], stop: Stop) -> list[bytes]:
        hashes = [b""] * len(pieces)

        def hash_one(index: int) -> None:
            piece = pieces[index]
            data = np.empty(len(piece.span), np.uint8).data
            if isinstance(piece.blob, Run):
                self._stager.gather_bytes([(piece.blob.source, 0)], data, start=piece.skip)
            else:
                self._stager.gather([(piece.blob, 0)], data, self._streams, start=piece.skip)
            hashes[index] = digest(data)

        for_each(range(len(pieces)), hash_one, stop)
        return hashes


async def _digests(peer: RemotePeer, version: bytes, chunk: int, cuts: Sequence[int]) -> list[bytes]:
    """The hashes of a chunk's bytes between each cut and the next."""

    def check(answer: Message, size: int) -> None:
        if not isinstance(answer, Data):
            reject(answer)
        if size != (expected := (len(batch) - 1) * HASH_BYTES):
            raise ProtocolError(f"the peer sent {size:,} bytes where {expected:,} were asked for.")

    hashes = []
    async with peer.client.errand(peer.standing.health, lambda: "while comparing") as errand:
        for at in range(0, len(cuts) - 1, MAX_CUTS - 1):
            batch = tuple(cuts[at : at + MAX_CUTS])
            hashes += split_hashes(bytes((await errand.ask(Digest(peer.name, version, chunk, batch), check))[1]))
            peer.standing.health.note_progress()
    return hashes
