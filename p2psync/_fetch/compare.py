"""Which of the caller's values differ from a peer's, found from hashes alone."""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from p2psync._channel.worker import reject
from p2psync._delivery import tensors
from p2psync._delivery.shares import check_comparable
from p2psync._errors import NoStateError, ProtocolError
from p2psync._fetch.peers import Peers
from p2psync._fetch.remote_peer import RemotePeer
from p2psync._format import manifest, tree
from p2psync._format.manifest import HASH_BYTES, Manifest, chunks_under, digest, padded, split_hashes
from p2psync._format.slots import Run, Slot
from p2psync._staging import Stager, Streams
from p2psync._store.served import Gone
from p2psync._threads import Stop, for_each, stoppable
from p2psync._wire.messages import MAX_CUTS, Data, Digest, Message

# A peer that replaces its version this often in a row while it is asked will go on doing so.
_ATTEMPTS = 4
_ABSENT = object()


class _Part(NamedTuple):
    """One of our blobs, where the peer has its counterpart."""

    start: int
    end: int
    """With its padding."""
    blob: torch.Tensor | Run
    path: tree.Path


class _Doubt(NamedTuple):
    """What we hold of one value in a chunk whose hash is not ours."""

    path: tree.Path
    span: range
    hash: bytes


class Comparison:
    def __init__(self, state: object, stager: Stager, streams: Streams) -> None:
        """Call it in the user's thread. Modules stand for their `state_dict`."""
        state = tree.map_objects(state, lambda _, v: v.state_dict() if isinstance(v, torch.nn.Module) else v)
        self._values = dict(tree.objects(state))
        self._skeleton, self._blobs = manifest.outline(tree.map_objects(state, lambda _, leaf: tensors.plain(leaf)))
        self._stager, self._streams = stager, streams

    async def run(self, peers: Peers, step: int | None) -> list[str]:
        async def ask(peer: RemotePeer) -> list[str]:
            for _ in range(_ATTEMPTS):
                try:
                    described = await peer.describe(step, lambda: "0 B")
                    check_comparable(described.manifest.skeleton, self._values)
                    return await self._compare(peer, described.manifest)
                except Gone:
                    continue
            raise NoStateError("the peer keeps replacing its state. Raise its keep_versions, or compare again.")

        try:
            return await peers.lead(step, ask, lambda: "0 B")
        finally:
            peers.close(done=True)

    async def _compare(self, peer: RemotePeer, theirs: Manifest) -> list[str]:
        is_different, doubts = await stoppable(functools.partial(self._survey, theirs))
        # A chunk's hash speaks for a value that has it alone. Of the other chunks the peer hashes the pieces.
        for chunk, here in doubts:
            size = theirs.bounds[chunk + 1] - theirs.bounds[chunk]
            cuts = sorted({0, size, *(at for doubt in here for at in (doubt.span.start, doubt.span.stop))})
            digests = [theirs.hashes[chunk]] if len(cuts) == 2 else await _digests(peer, theirs.version, chunk, cuts)
            at = dict(zip(cuts, digests, strict=False))
            is_different |= {doubt.path: True for doubt in here if at[doubt.span.start] != doubt.hash}
        return [tree.dotted(path) for path, differs in is_different.items() if differs]

    def _survey(self, theirs: Manifest, stop: Stop) -> tuple[dict[tree.Path, bool], list[tuple[int, list[_Doubt]]]]:
        """Which paths are known to differ, with ours first, and the chunks that leave others in doubt."""
        is_different, only_theirs = {}, []
        # What is tied at the peer need not be here, so each use of a blob is laid out by itself.
        parts: defaultdict[tuple[int, int], list[_Part]] = defaultdict(list)
        uses = [0] * len(theirs.blobs)
        for path, mine, other in _pairs(self._skeleton, theirs.skeleton):
            if mine is _ABSENT:
                only_theirs.append(path)
                continue
            is_different[path] = not self._alike(mine, other, theirs)
            if isinstance(mine, Slot) and not is_different[path]:
                for own, blob in zip(mine.blobs, other.blobs, strict=True):
                    _, _, start, nbytes = theirs.blobs[blob]
                    part = _Part(start, start + padded(nbytes), self._blobs.values[own], path)
                    uses[blob] += 1
                    for chunk in chunks_under(theirs.bounds, start, part.end) if nbytes else ():
                        parts[chunk, uses[blob]].append(part)
        doubts = []

        def examine(key: tuple[int, int]) -> None:
            if found := self._doubts(theirs, key[0], parts[key]):
                doubts.append((key[0], found))

        for_each(list(parts), examine, stop)
        return is_different | dict.fromkeys(only_theirs, True), doubts

    def _alike(self, mine: Any, other: Any, theirs: Manifest) -> bool:
        """Equal plain values, or slots that differ at most in their bytes."""
        if not (isinstance(mine, Slot) and isinstance(other, Slot)):
            # The text tells -0.0, and matches NaN. A very long integer has none.
            return type(mine) is type(other) and (mine == other if type(mine) is int else repr(mine) == repr(other))
        return mine.signature == other.signature and (
            mine.kind == "tensor"
            or [(self._blobs.dtypes[blob], self._blobs.values[blob].shape) for blob in mine.blobs]
            == [theirs.blobs[blob][:2] for blob in other.blobs]
        )

    def _doubts(self, theirs: Manifest, chunk: int, parts: list[_Part]) -> list[_Doubt]:
        first, last = theirs.bounds[chunk : chunk + 2]
        parts.sort(key=operator.itemgetter(0))
        data = np.zeros(last - first, np.uint8).data
        runs = [(blob.source, start) for start, _, blob, _ in parts if isinstance(blob, Run)]
        self._stager.gather_bytes(runs, data, start=first)
        dense = [(blob, start) for start, _, blob, _ in parts if not isinstance(blob, Run)]
        self._stager.gather(dense, data, self._streams, start=first)
        if (whole := digest(data)) == theirs.hashes[chunk]:
            return []
        spans = (range(max(part.start, first) - first, min(part.end, last) - first) for part in parts)
        return [
            _Doubt(part.path, span, whole if len(span) == len(data) else digest(data[span.start : span.stop]))
            for part, span in zip(parts, spans, strict=True)
        ]


def _pairs(mine: Any, other: Any, path: tree.Path = ()) -> Iterator[tuple[tree.Path, Any, Any]]:
    """Each leaf of either tree, with its counterpart or `_ABSENT`. Equal logs of plain values are passed over."""
    if tree.is_container(mine) and tree.is_container(other):
        if any(tree.objects(mine)) or any(tree.objects(other)) or mine != other or repr(mine) != repr(other):
            ours, theirs = dict(tree.children(mine)), dict(tree.children(other))
            for key in ours | theirs:
                yield from _pairs(ours.get(key, _ABSENT), theirs.get(key, _ABSENT), (*path, key))
    elif tree.is_container(mine) or tree.is_container(other):
        yield from ((inner, leaf, _ABSENT) for inner, leaf in tree.leaves(mine, path) if leaf is not _ABSENT)
        yield from ((inner, _ABSENT, leaf) for inner, leaf in tree.leaves(other, path) if leaf is not _ABSENT)
    else:
        yield path, mine, other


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
