"""The states of a run's ranks, read as one: whole tensors, or the shards that other ranks need. No I/O.

A destination plans against one skeleton in which each tensor is a `Spread`. What its plan asks for is then traced back
to rows of the ranks' blobs, and put together from those.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from p2psync._delivery import header
from p2psync._delivery.layouts import Box, ShardLayout, describe_layout, whole
from p2psync._delivery.mismatch import invalid, mismatch
from p2psync._delivery.plan import Misfit, Needs, WritePlan
from p2psync._delivery.received import Received
from p2psync._delivery.shares import PARTITION, PLAIN_SHARE
from p2psync._delivery.tensors import SHARDING_ADVICE, Spread, is_tensor
from p2psync._errors import ProtocolError
from p2psync._format import tree
from p2psync._format.dtypes import DType
from p2psync._format.manifest import Manifest, padded
from p2psync._format.slots import BlobSpec, Slot
from p2psync._staging import ALIGNMENT, Stager, Streams

_ONE_RUN = "Give the tickets of one run's ranks, as its sync.gather_ticket() has them."


class _Piece(NamedTuple):
    """A blob of one rank, and its place in the whole tensor."""

    source: int
    blob: int
    box: Box


class _Cut(NamedTuple):
    """A box of a whole tensor, and the pieces that overlap it."""

    dtype: DType
    box: Box
    pieces: list[_Piece]

    @property
    def is_one_blob(self) -> bool:
        return len(self.pieces) == 1 and self.pieces[0].box == self.box

    @property
    def nbytes(self) -> int:
        return _volume(self.box) * self.dtype.itemsize


def _volume(box: Box) -> int:
    return math.prod(map(len, box))


def _overlap(one: Box, other: Box) -> Box:
    return tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(one, other, strict=True))


def _within(inner: Box, outer: Box) -> tuple[slice, ...]:
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(inner, outer, strict=True))


class Resharding:
    """What a rank holds for itself, such as its buffers and generators, comes from one of them: the counterpart.

    The counterpart's blobs keep their numbers, and each cut gets a further one.
    """

    def __init__(self, manifests: Sequence[Manifest], rank: tuple[int, int] | None) -> None:
        """`rank` is this process's and the number of ranks, if several load together."""
        self._manifests = manifests
        self._for_rank = rank is not None
        self._cuts: list[_Cut] = []
        self._spreads: dict[object, Spread] = {}
        self._left: dict[str, ShardLayout] = {}
        self._rows: list[dict[int, range]] = [{} for _ in manifests]
        with invalid("training state"):
            self._layouts = [header.layouts(manifest.skeleton) for manifest in manifests]
            self._ranks = [header.rank_of(manifest.skeleton) for manifest in manifests]
            self._counterpart = self._counterpart_of(rank[0] if rank else 0)
            theirs = manifests[self._counterpart].skeleton
            self._partitioned = [] if self._for_rank else header.partitioned(theirs)
            self._owners = header.sharded_owners(theirs)
            donors = (self._ranks[self._counterpart] or (0, 1))[1]
            self._uneven = set() if rank and rank[1] == donors else self._unlike_at_other_ranks()
            self._first_cut = len(manifests[self._counterpart].blobs)
            self.skeleton = header.with_layouts(self._merged(theirs, (), None), self._left)

    def _counterpart_of(self, rank: int) -> int:
        """The first peer stands in for one that was not named, or that is no rank."""
        matches = (source for source, theirs in enumerate(self._ranks) if theirs and theirs[0] == rank % theirs[1])
        return next(matches, 0)

    def _unlike_at_other_ranks(self) -> set[tree.Path]:
        """Such plain tensors are shares of something, as the stages of a pipeline are."""
        everyones = [header.tensors_of(manifest.skeleton) for manifest in self._manifests]
        return {
            path for path, own in everyones[self._counterpart].items() if any(o.get(path) != own for o in everyones)
        }

    def _merged(self, node: Any, path: tree.Path, owner: ShardLayout | None) -> Any:
        """`owner` is the layout of the parameter whose statistics these are."""
        name = tree.dotted(path)
        owner = self._owners.get(name, owner)
        if (layout := self._layouts[self._counterpart].get(name)) and (is_tensor(node) or isinstance(node, dict)):
            if spread := self._spread(node, path, layout):
                return spread
            self._left[name] = layout
            reason = f"is {describe_layout(layout)} at the peer, in a form that cannot be put together"
            return node if self._for_rank else Misfit(reason, "Leave it out with include=, or load it rank by rank.")
        if tree.is_container(node):
            return tree.like(
                node, [(key, self._merged(item, (*path, key), owner)) for key, item in tree.children(node)]
            )
        if is_tensor(node) and any(name.startswith(f"{part}.") for part in self._partitioned):
            return PARTITION
        if not (isinstance(node, Slot) and node.kind == "tensor"):
            return node
        owner = owner if node.shape else None  # a scalar, such as the step, is of the whole parameter
        if path in self._uneven or (owner and not self._for_rank):
            return PLAIN_SHARE
        if not self._for_rank:
            return node
        spread = self._remembered(node, None, [_Piece(self._counterpart, node.blobs[0], whole(node.shape))])
        spread.owner = owner
        return spread

    def _spread(self, first: Any, path: tree.Path, layout: ShardLayout) -> Spread | None:
        """None if its shards are not boxes of plain values."""
        if self._for_rank and not layout.coordinate:
            return None
        pieces: dict[Box, _Piece] = {}
        count = len(self._manifests)
        for source in ((self._counterpart + turn) % count for turn in range(count)):  # of replicas, the nearest
            slot = tree.subtree(self._manifests[source].skeleton, path)
            theirs = self._layouts[source].get(tree.dotted(path))
            if theirs is None or theirs[:3] != layout[:3] or type(slot) is not type(first):
                there = f"{describe_layout(layout)} at one rank, and {describe_layout(theirs)} at another"
                raise mismatch([f"{tree.show(path)} is {there}"], _ONE_RUN)
            if not theirs.coordinate:
                continue
            box = theirs.box
            if box is None or not isinstance(slot, Slot):
                return None
            if slot.signature != ("tensor", first.dtype, tuple(map(len, box))):
                return None
            pieces.setdefault(box, _Piece(source, slot.blobs[0], box))
        if not isinstance(first, Slot):
            return None
        return self._remembered(first, layout, [piece for piece in pieces.values() if _volume(piece.box)])

    def _remembered(self, first: Slot, layout: ShardLayout | None, pieces: list[_Piece]) -> Spread:
        """What is tied at the peer is one object, and so are equal cuts of it."""
        key = (tuple(pieces), first.dtype, first.flags, layout, None if pieces else first)
        if key not in self._spreads:
            shape = first.shape if layout is None else layout.shape
            cut = functools.cache(functools.partial(self._cut, first, pieces))
            entire = cut(whole(shape))
            blobs = () if entire is None else entire.blobs
            self._spreads[key] = Spread(
                "tensor", first.dtype, shape, blobs, first.assemble, first.flags, layout, cut, self._for_rank
            )
        spread = self._spreads[key]
        if not (spread.blobs or self._for_rank):
            raise mismatch([f"the tickets lack ranks of a tensor that is {describe_layout(layout)}"], SHARDING_ADVICE)
        return spread

    def _cut(self, first: Slot, pieces: list[_Piece], box: Box) -> Slot | None:
        """None if the pieces do not fill the box. They are of one layout, so none overlaps another."""
        overlapping = [piece for piece in pieces if _volume(_overlap(piece.box, box))]
        if sum(_volume(_overlap(piece.box, box)) for piece in overlapping) != _volume(box):
            return None
        self._cuts.append(_Cut(first.dtype, box, overlapping))
        number = self._first_cut + len(self._cuts) - 1
        return Slot("tensor", first.dtype, tuple(map(len, box)), (number,), first.assemble, first.flags)

    def _cut_numbered(self, blob: int) -> _Cut:
        if blob >= self._first_cut:
            return self._cuts[blob - self._first_cut]
        dtype, shape, _, nbytes = self._manifests[self._counterpart].blobs[blob]
        box = whole(shape)
        return _Cut(dtype, box, [_Piece(self._counterpart, blob, box)] * bool(nbytes))

    def needs(self, plan: WritePlan) -> list[Needs]:
        """For each rank, the rows of its blobs that the plan needs, and the caller's tensors that may hold them."""
        needs = [Needs({}, []) for _ in self._manifests]
        cuts = {blob: self._cut_numbered(blob) for blob in plan.blobs}
        for cut in cuts.values():
            for source, blob, box in cut.pieces:
                needs[source].spans[blob] = range(cut.dtype.itemsize)
                if box:
                    rows = _overlap(box, cut.box)[0]
                    known = self._rows[source].get(blob, rows)
                    self._rows[source][blob] = rows = range(min(rows.start, known.start), max(rows.stop, known.stop))
                    row = _volume(box[1:]) * cut.dtype.itemsize
                    needs[source].spans[blob] = range(
                        (rows.start - box[0].start) * row, (rows.stop - box[0].start) * row
                    )
        for tensor, number in plan.own:
            for piece in cuts[number].pieces if number in cuts else ():
                box, span = self._fetched_box(piece), needs[piece.source].spans[piece.blob]
                if _overlap(box, cuts[number].box) == box and span.start % ALIGNMENT == 0:
                    needs[piece.source].own.append((tensor.detach()[_within(box, cuts[number].box)], piece.blob))
        offered = sum(manifest.bounds[-1] for manifest in self._manifests)
        if sum(cut.nbytes for cut in cuts.values()) > 2 * offered:
            raise ProtocolError("the peer sent a training state with too many tensors that share their data.")
        return needs

    def _fetched_box(self, piece: _Piece) -> Box:
        return (self._rows[piece.source][piece.blob], *piece.box[1:]) if piece.box else ()

    def put_together(self, plan: WritePlan, fetched: dict[int, Received], stager: Stager, streams: Streams) -> Received:
        """The plan's blobs, from what was fetched of each rank. One that is a rank's blob is not copied."""
        cuts = {blob: self._cut_numbered(blob) for blob in plan.blobs}
        size = sum(padded(cut.nbytes) for cut in cuts.values() if not cut.is_one_blob)
        buffer, end = stager.allocate(size, pin_for=plan.gpu), 0
        places: dict[int, tuple[memoryview, BlobSpec]] = {}
        for blob, cut in cuts.items():
            shape = tuple(map(len, cut.box))
            if cut.is_one_blob:
                data, offset = fetched[cut.pieces[0].source].place_of(cut.pieces[0].blob)
            else:
                data, offset, end = buffer, end, end + padded(cut.nbytes)
                for piece in cut.pieces:
                    theirs, overlap = self._fetched_box(piece), _overlap(piece.box, cut.box)
                    source = _elements(*fetched[piece.source].place_of(piece.blob), theirs, cut.dtype)
                    _elements(data, offset, cut.box, cut.dtype)[_within(overlap, cut.box)] = source[
                        _within(overlap, theirs)
                    ]
            places[blob] = data, BlobSpec(cut.dtype, shape, offset, cut.nbytes)
        return _PutTogether(places, stager, streams)


def _elements(data: memoryview, offset: int, box: Box, dtype: DType) -> np.ndarray[Any, Any]:
    return np.ndarray(tuple(map(len, box)), f"V{dtype.itemsize}", data, offset)


class _PutTogether(Received):
    def __init__(self, places: dict[int, tuple[memoryview, BlobSpec]], stager: Stager, streams: Streams) -> None:
        super().__init__((), stager, streams)
        self._places = places

    def spec_of(self, blob: int) -> BlobSpec:
        return self._places[blob][1]

    def place_of(self, blob: int) -> tuple[memoryview, int]:
        data, spec = self._places[blob]
        return data, spec.offset

    def write(
        self, targets: Iterable[tuple[Tensor, int]], streams: Streams | None = None, unchanged: Collection[int] = ()
    ) -> None:
        by_buffer: dict[int, tuple[memoryview, list[tuple[Tensor, int]]]] = {}
        for tensor, blob in targets:
            data, offset = self.place_of(blob)
            by_buffer.setdefault(id(data), (data, []))[1].append((tensor, offset))
        for data, placements in by_buffer.values():
            self.stager.scatter(data, placements, streams or self.streams)
