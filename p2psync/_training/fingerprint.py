"""A record of tensors' values that is cheap enough to take on every step. docs/internals/live-runs.md has its limits.

It has two halves, which cover each other's blind spots. A sample of every row and every column sees whatever changes
or moves one of those. A sum of all bits sees a write to a single element, but is taken only where time allows.
Without a sum, a write that torch has counted is a change, whatever the sample says.
"""

from __future__ import annotations

import itertools
import math
import operator
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence, Set
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from p2psync._format.torch_values import parts_of_sparse

# Tensors that are this small in all are recorded whole, in under 0.1 ms.
_WHOLE_BYTES = 1 << 20
# Copying this many elements is faster than sampling them.
_WHOLE_TENSOR = 1 << 10
# Biases and the weights of normalisation layers are recorded whole. Longer vectors are flattened matrices.
_WHOLE_VECTOR = 1 << 14
_FLAT_SPACING = 1021
# The largest vocabularies have this many rows. A longer table is sampled as if it were flat.
_MOST_ROWS = 1 << 18
# Sums may take this share of the time since the last fingerprint. The first belongs to no step, and may take a second.
_SUMS_SHARE, _FIRST_SUMS_S = 0.002, 1.0
# Slow machines' figures. To measure a GPU's, we would have to wait for it.
_CALL_S, _HOST_RATE, _DEVICE_RATE = 20e-6, 4e9, 200e9

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_PLAIN = frozenset({Tensor, Parameter})
_nbytes, _version = operator.attrgetter("nbytes"), operator.attrgetter("_version")


def _pieces(tensor: Tensor) -> Iterator[Tensor]:
    """The dense tensors that hold its values: a DTensor's shard, a quantised tensor's integers and scales."""
    if hasattr(type(tensor), "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:  # type: ignore[attr-defined]
            if isinstance(inner := getattr(tensor, name), Tensor):
                yield from _pieces(inner)
    elif tensor.is_nested or type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return  # it cannot travel either
    elif tensor.layout is torch.strided:
        yield tensor
    else:
        yield from parts_of_sparse(tensor)


def _owned_pieces(tensors: Sequence[Tensor]) -> list[tuple[int, Tensor]]:
    """Each with the index of its tensor."""
    return [(index, piece) for index, tensor in enumerate(tensors) for piece in _pieces(tensor)]


def _spacing(shape: Sequence[int]) -> int:
    """Taking every so many elements meets each row, as no row is shorter, and each column, as they share no factor."""
    count = math.prod(shape)
    if count <= _WHOLE_TENSOR:
        return 1
    splits = ((rows, count // rows) for rows in itertools.accumulate(shape, operator.mul))
    rows, columns = max(splits, key=min)
    if min(rows, columns) == 1:
        return 1 if count <= _WHOLE_VECTOR else min(math.isqrt(count), _FLAT_SPACING)
    widest = max(min(rows, columns), min(count // _MOST_ROWS, _FLAT_SPACING))
    return next(spacing for spacing in range(widest, 0, -1) if math.gcd(spacing, columns) == 1)


def _has_values(piece: Tensor) -> bool:
    """Not if it is empty or on the meta device, or if FSDP or an offloading hook has freed its memory."""
    return piece.numel() > 0 and not piece.is_meta and piece.untyped_storage().nbytes() > 0


class _Recipe(NamedTuple):
    """How a piece is sampled. It gives the same for a copy with other strides, or on another device."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    order: tuple[int, ...]
    """Of its dimensions in memory."""
    spacing: int

    @classmethod
    def of(cls, piece: Tensor, *, whole: bool) -> _Recipe:
        order = tuple(sorted(range(piece.dim()), key=piece.stride, reverse=True))
        spacing = 1 if whole or not _has_values(piece) else _spacing([piece.shape[dim] for dim in order])
        return cls(tuple(piece.shape), piece.dtype, order, spacing)

    def words(self, piece: Tensor) -> Tensor:
        """Its bits as a vector of integers, in which a NaN equals itself. It is a view if the piece has no gaps."""
        if not _has_values(piece):
            return torch.empty(0, dtype=torch.uint8)
        values = piece.int_repr() if piece.is_quantized else piece.detach().permute(self.order)
        return values.resolve_conj().resolve_neg().contiguous().view(-1).view(_WORDS[min(values.itemsize, 8)])


def _sum(words: Tensor) -> Tensor:
    """It wraps around. A wider result would make torch convert the whole tensor first."""
    return words.sum(dtype=words.dtype)


def _write_counts(tensors: Sequence[Tensor]) -> list[int]:
    """Torch misses some writes, so only a count that has grown says anything."""
    try:
        return list(map(_version, tensors))
    except RuntimeError:
        return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def _borrowed(view: Tensor) -> Tensor:
    """The same vector, without a claim on its memory: a model that is moved or offloaded must still free that."""
    own = view.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(own.data_ptr(), own.device, own.nbytes())
    return view.new_empty(0).set_(memory, view.storage_offset(), view.shape, view.stride())


def _identity(piece: Tensor) -> object:
    return piece.data_ptr(), piece.dtype, piece.shape, piece.stride(), piece.device


class _Tap(NamedTuple):
    """A way to a piece's sample, for as long as the piece stays where it is."""

    identity: object
    recipe: _Recipe
    kind: tuple[torch.device, torch.dtype]
    length: int
    sample: Tensor | None
    """None if it is no view, and has to be made each time."""

    @classmethod
    def of(cls, piece: Tensor, *, whole: bool) -> _Tap:
        recipe = _Recipe.of(piece, whole=whole)
        sample = recipe.words(piece)[:: recipe.spacing]
        is_view = len(sample) and (piece.is_cpu or piece.is_cuda) and sample.data_ptr() == piece.data_ptr()
        kind = (sample.device, sample.dtype)
        return cls(_identity(piece), recipe, kind, len(sample), _borrowed(sample) if is_view else None)


class _Plan:
    """The taps of all pieces, in batches of one device and width. Each batch is one call of `torch.cat`."""

    def __init__(self, tensors: Sequence[Tensor], places: tuple[list[int], list[int]], earlier: _Plan | None) -> None:
        owned = _owned_pieces(tensors)
        pieces, self.places = [piece for _, piece in owned], places
        self.whole: bool = sum(places[1]) <= _WHOLE_BYTES
        known = {tap.identity: tap for tap in earlier.taps} if earlier and earlier.whole == self.whole else {}
        self.taps: list[_Tap] = [known.get(_identity(piece)) or _Tap.of(piece, whole=self.whole) for piece in pieces]
        batches: defaultdict[object, list[int]] = defaultdict(list)
        for at, tap in enumerate(self.taps):
            batches[tap.kind, tap.recipe.spacing == 1].append(at)  # `cat` is far faster if none has gaps
        self.batches = list(batches.values())
        self._views = [[view for at in batch if (view := self.taps[at].sample) is not None] for batch in self.batches]
        self.sampled = [at for at, tap in enumerate(self.taps) if tap.recipe.spacing > 1]
        # By the pieces that are sampled. It is a wrapper that counts the writes to its pieces.
        self.owners = {at: owned[at][0] for at in self.sampled}
        self.buffers = [at for at, index in self.owners.items() if not isinstance(tensors[index], Parameter)]
        rates = (_HOST_RATE if self.taps[at].kind[0].type == "cpu" else _DEVICE_RATE for at in self.sampled)
        self.sums_s = sum(_CALL_S + places[1][at] / rate for at, rate in zip(self.sampled, rates, strict=True))

    def samples(self, pieces: Sequence[Tensor]) -> list[Tensor]:
        def sample(at: int) -> Tensor:
            tap = self.taps[at]
            return tap.recipe.words(pieces[at])[:: tap.recipe.spacing] if tap.sample is None else tap.sample

        batches = zip(self.batches, self._views, strict=True)
        return [torch.cat(views if len(views) == len(batch) else list(map(sample, batch))) for batch, views in batches]


class Fingerprint:
    """The values that some tensors had. It keeps none of them alive, and any thread may use it."""

    def __init__(self, plan: _Plan, samples: list[Tensor], sums: dict[int, Tensor], writes: dict[int, int]) -> None:
        self._plan, self._samples, self._sums, self._writes = plan, samples, sums, writes

    @property
    def devices(self) -> set[torch.device]:
        """Where it lies. Another thread must make the taker's streams on these current before it compares."""
        return {sample.device for sample in self._samples}

    def first_change(self, tensors: Sequence[Tensor], read: Callable[[Tensor], Tensor] | None = None) -> int | None:
        """The index of the first tensor whose values are others now, if there is one. It waits for devices.

        The tensors may be the same ones, or copies on any device. `read` gives a copy to look at in place of each
        dense tensor inside them. Only a look at a copy proves anything about that copy: the original may have been
        changed and changed back meanwhile.
        """
        taps = self._plan.taps
        recorded: dict[int, Tensor] = {}
        for batch, samples in zip(self._plan.batches, self._samples, strict=True):
            recorded.update(zip(batch, samples.cpu().split([taps[at].length for at in batch]), strict=True))

        def is_same(at: int, piece: Tensor) -> bool:
            if at >= len(taps) or (tuple(piece.shape), piece.dtype) != (recipe := taps[at].recipe)[:2]:
                return False
            words = recipe.words(piece if read is None else read(piece))
            if not torch.equal(words[:: recipe.spacing].cpu(), recorded[at]):
                return False
            return torch.equal(_sum(words).cpu(), self._sums[at].cpu()) if at in self._sums else at not in written

        with torch._C.DisableTorchFunctionSubclass():
            owned, written = _owned_pieces(tensors), self._written(tensors, self._plan.sampled)
            changes = (index for at, (index, piece) in enumerate(owned) if not is_same(at, piece))
            return next(changes, None if len(owned) == len(taps) else max(len(tensors) - 1, 0))

    def rewritten_buffers(self, tensors: Sequence[Tensor]) -> set[int]:
        """For the next `take`. It reads no value."""
        return self._written(tensors, self._plan.buffers)

    def _written(self, tensors: Sequence[Tensor], pieces: Sequence[int]) -> set[int]:
        owners = self._plan.owners
        present = [at for at in pieces if owners[at] < len(tensors)]
        counts = _write_counts([tensors[owners[at]] for at in present])
        return {at for at, count in zip(present, counts, strict=True) if count > self._writes[at]}


class Fingerprinter:
    """Takes one fingerprint after another, in one thread at a time. That is fastest if the tensors stay the same."""

    def __init__(self) -> None:
        self._plan: _Plan | None = None
        self._taken_at: float | None = None

    def take(self, tensors: Sequence[Tensor], rewritten: Set[int] = frozenset()) -> Fingerprint:
        """It queues its work on the current streams, waits for no device, and runs no collective.

        What was `rewritten` after the last is always summed: DDP writes the same values to buffers in each forward.
        """
        with torch._C.DisableTorchFunctionSubclass():
            pieces, plan = tensors, self._plan
            if plan is None or not _are_at(tensors, plan.places):
                pieces = list(itertools.chain.from_iterable(map(_pieces, tensors)))
                places = _places(pieces)
                if plan is None or plan.places != places:
                    plan = self._plan = _Plan(tensors, places, plan)
            now = time.monotonic()
            allowed_s = _FIRST_SUMS_S if self._taken_at is None else _SUMS_SHARE * (now - self._taken_at)
            self._taken_at = now
            summed = plan.sampled if plan.sums_s <= allowed_s else plan.owners.keys() & rewritten
            sums = {at: _sum(plan.taps[at].recipe.words(pieces[at])) for at in summed}
            writes = _write_counts(list(map(tensors.__getitem__, plan.owners.values())))
            return Fingerprint(plan, plan.samples(pieces), sums, dict(zip(plan.sampled, writes, strict=True)))


def _places(pieces: Sequence[Tensor]) -> tuple[list[int], list[int]]:
    return list(map(Tensor.data_ptr, pieces)), list(map(_nbytes, pieces))


def _are_at(tensors: Sequence[Tensor], places: tuple[list[int], list[int]]) -> bool:
    """Whether they are their own pieces, and lie there."""
    try:
        return _PLAIN.issuperset(map(type, tensors)) and _places(tensors) == places
    except RuntimeError:  # one is sparse, and has no address
        return False
