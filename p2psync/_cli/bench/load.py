"""What a size or a checkpoint amounts to on the wire. It reads headers and a few samples, and needs no torch."""

from __future__ import annotations

import bisect
import itertools
import math
import posixpath
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from p2psync._checkpoints import names
from p2psync._checkpoints.formats.stored import Stored
from p2psync._checkpoints.formats.tensors import named
from p2psync._cli.bench.words import Load
from p2psync._codec import Codec, Element
from p2psync._format.dtypes import BY_NAME, UINT8
from p2psync._mirror.source import Rules, read_source
from p2psync._store.files.held import HeldFile

PACKED = {"float32": 3.35, "bfloat16": 1.35, "float16": 1.7, "float64": 7.0}
"""The dtypes that are trained, and the bytes that the codec leaves of a gradient or a weight in each."""
_SAMPLES, _SAMPLE_BYTES = 64, 256 << 10
_OF_AN_OPTIMIZER = re.compile(r"(^|\.)(optim[^.]*|state\.\d+)\.")
_OF_AN_AVERAGE = re.compile(r"(^|[._])ema[._]")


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
    stretches, tensors = list[_Stretch](), dict[str, list[Stored]]()
    for name, file in checkpoint.files.items():
        tensors[name] = list(named(checkpoint.examined[name].state))
        spans = {each.span: Element.of(BY_NAME.get(each.dtype, UINT8)) for each in tensors[name]}
        stretches += [_Stretch(file, *each) for each in (spans or {range(file.size): Element.of(UINT8)}).items()]
    main = checkpoint.contents.shards or [name for name in tensors if not names.is_training_state(name)]
    weights = _each_once({name: _trained(tensors[name]) for name in main})
    counts = [(math.prod(tensor.shape), tensor.dtype) for tensor in weights]
    size = sum(file.size for file in checkpoint.files.values())
    return Load(
        file_bytes=size,
        packed_bytes=round(size * _packed_share(stretches)),
        weights=sum(count for count, _ in counts),
        weight_bytes=sum(count * BY_NAME[dtype].itemsize for count, dtype in counts),
        packed_gradient_bytes=round(sum(count * PACKED[dtype] for count, dtype in counts)),
    )


def _trained(tensors: Sequence[Stored]) -> list[Stored]:
    """Of one file. Tied ones count once, and a moving average only where nothing else is there."""
    weights = [each for each in tensors if each.dtype in PACKED and not _OF_AN_OPTIMIZER.search(each.name)]
    weights = [each for each in weights if not _OF_AN_AVERAGE.search(each.name)] or weights
    return list({each.span: each for each in weights}.values())


def _each_once(files: Mapping[str, Sequence[Stored]]) -> list[Stored]:
    """A folder may hold a model in several forms or saves, and a run has a folder for each save."""
    folders = defaultdict[str, dict[object, Stored]](dict)
    for name in sorted(files, key=len, reverse=True):  # so that `model` wins over `model.fp16`
        folders[posixpath.dirname(name)] |= {(each.name, each.shape): each for each in files[name]}
    models = {frozenset(model): model for model in folders.values()}
    return [each for model in models.values() for each in model.values()]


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
