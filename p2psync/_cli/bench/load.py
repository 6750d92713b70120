"""What a size or a checkpoint amounts to on the wire. It reads headers and a few samples, and needs no torch."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from p2psync._checkpoints.contents import Kind
from p2psync._checkpoints.formats.stored import Stored
from p2psync._cli.bench.words import Load
from p2psync._codec import Codec, Element
from p2psync._format import tree
from p2psync._format.dtypes import BY_NAME, UINT8
from p2psync._mirror.source import Rules, read_source
from p2psync._store.files.held import HeldFile

PACKED = {"float32": 3.35, "bfloat16": 1.35, "float16": 1.7, "float64": 7.0}
"""The dtypes that are trained, and the bytes that the codec leaves of a gradient or a weight in each."""
_SAMPLES, _SAMPLE_BYTES = 64, 256 << 10


class _Stretch(NamedTuple):
    file: HeldFile
    span: range
    element: Element


def of_size(size: int) -> Load:
    """So many bytes of float32 weights."""
    packed = round(size / 4 * PACKED["float32"])
    return Load(size, packed, -(-size // 4), size, packed)


def of_checkpoint(path: Path) -> Load:
    """All its files count for a copy, and its main weights for training."""
    checkpoint = read_source(path, Rules(secrets=None, hidden=True, unfinished=True, memory_share=0)).checkpoint
    assert checkpoint is not None
    examined = checkpoint.examined
    main = checkpoint.contents.shards or [name for name in examined if examined[name].kind is Kind.SAFETENSORS]
    stretches, weights = list[_Stretch](), dict[object, Stored]()
    for name, file in checkpoint.files.items():
        tensors = {keys: leaf for keys, leaf in tree.leaves(examined[name].state) if isinstance(leaf, Stored)}
        spans = {each.span: Element.of(BY_NAME.get(each.dtype, UINT8)) for each in tensors.values()}
        stretches += [_Stretch(file, *each) for each in (spans or {range(file.size): Element.of(UINT8)}).items()]
        for keys, tensor in tensors.items() if name in main else ():
            if tensor.dtype in PACKED and not (len(keys) > 1 and str(keys[0]).startswith("optim")):
                weights[name, tensor.span] = tensor  # tied ones count once
    counts = [(math.prod(tensor.shape), tensor.dtype) for tensor in weights.values()]
    size = sum(file.size for file in checkpoint.files.values())
    return Load(
        file_bytes=size,
        packed_bytes=round(size * _packed_share(stretches)),
        weights=sum(count for count, _ in counts),
        weight_bytes=sum(count * BY_NAME[dtype].itemsize for count, dtype in counts),
        packed_gradient_bytes=round(sum(count * PACKED[dtype] for count, dtype in counts)),
    )


def _packed_share(stretches: Sequence[_Stretch]) -> float:
    """From samples at even distances."""
    bounds, codec, shares = [0, *itertools.accumulate(len(each.span) for each in stretches)], Codec(), list[float]()
    for number in range(_SAMPLES if bounds[-1] else 0):
        at = bounds[-1] * number // _SAMPLES
        file, span, element = stretches[index := bisect.bisect_right(bounds, at) - 1]
        span = span[(at - bounds[index]) // _SAMPLE_BYTES * _SAMPLE_BYTES :][:_SAMPLE_BYTES]
        sample = memoryview(file.read(span.start, len(span)))
        shares.append(len(codec.encode(sample, element) or sample) / len(sample) if sample else 1.0)
    return sum(shares) / len(shares) if shares else 1.0
