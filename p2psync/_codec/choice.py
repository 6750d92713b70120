"""Decides from a sample how a chunk should be encoded."""

from __future__ import annotations

import enum
import math
from typing import NamedTuple, Protocol

from p2psync import _native

# A plane with more bits of entropy per byte saves under 3%, which is not worth the time on both sides.
_WORTH_PACKING_BITS = 7.75
# The base must beat the chunk alone by more than the sampling error.
_BASE_MUST_SAVE_BITS = 0.25
# With a greater share of the elements changed, planes are about as small and much faster.
_SPARSE_UP_TO = 0.25
# Bytes with an entropy between these may be text or a program. Masks have less, and quantized weights more.
_TEXT_BITS = 3.0, 6.5
# Small files of text between images have more entropy. This share of spaces and quotes gives them away.
_SEPARATORS, _SEPARATOR_SHARE, _SAMPLE = b' "', 0.035, 1024


class _DType(Protocol):
    """Ours or torch's."""

    @property
    def itemsize(self) -> int: ...
    @property
    def is_floating_point(self) -> bool: ...
    @property
    def is_complex(self) -> bool: ...


class Element(NamedTuple):
    """A hint about a chunk's elements. A wrong one costs size, never correctness."""

    width: int  # in bytes; of one component, for complex numbers
    floating: bool

    @classmethod
    def of(cls, dtype: _DType) -> Element:
        return cls(dtype.itemsize // (1 + dtype.is_complex), dtype.is_floating_point or dtype.is_complex)


class Transform(enum.IntEnum):
    """What becomes of an element before it is split into planes, as in csrc/codec/kernels.h."""

    XOR = 0
    ROTATE = 1
    SUBTRACT = 2


class Choice(NamedTuple):
    width: int
    transform: Transform
    mask: int  # a bit for each plane that is worth packing
    delta: bool
    sparse: bool
    share: float  # of the chunk, that its planes are expected to take
    halves: bool  # the elements are float32 with nothing in their low halves
    text: bool  # it may have repeats that lie far apart


def choose(chunk: memoryview, element: Element, base: memoryview | None, vectorised: bool) -> Choice:
    """Takes tens of microseconds, too few to release the GIL for."""
    width = math.gcd(element.width, chunk.nbytes, 8)
    transform = Transform.ROTATE if element.floating and width > 1 else Transform.XOR
    _, entropies = _native.survey(chunk, None, width, transform, vectorised)
    delta = sparse = False
    if base is not None:
        best = transform
        changed, delta_entropies = _native.survey(chunk, base, width, best, vectorised)
        if changed > _SPARSE_UP_TO:
            _, difference_entropies = _native.survey(chunk, base, width, Transform.SUBTRACT, vectorised)
            if sum(difference_entropies) < sum(delta_entropies):
                best, delta_entropies = Transform.SUBTRACT, difference_entropies
        if sum(delta_entropies) + _BASE_MUST_SAVE_BITS < sum(entropies):
            transform, entropies, delta, sparse = best, delta_entropies, True, changed <= _SPARSE_UP_TO
    worth_packing = [bits < _WORTH_PACKING_BITS for bits in entropies[:width]]
    if not element.floating and any(worth_packing):
        worth_packing = [True] * width  # a counter's low byte looks like noise to a histogram, yet it repeats
    mask = sum(worth << plane for plane, worth in enumerate(worth_packing))
    halves = width == 4 and not any(entropies[:2])
    text = element == (1, False) and not delta and bool(mask) and _may_hold_text(chunk, entropies[0])
    return Choice(width, transform, mask, delta, sparse, sum(entropies) / (8 * width), halves, text)


def _may_hold_text(chunk: memoryview, bits: float) -> bool:
    if bits < _TEXT_BITS[1]:
        return bits > _TEXT_BITS[0]
    sample = bytes(chunk[:: len(chunk) // _SAMPLE | 1])
    return sum(map(sample.count, _SEPARATORS)) > _SEPARATOR_SHARE * len(sample)
