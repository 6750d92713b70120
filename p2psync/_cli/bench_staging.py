"""`p2psync bench --device cuda`: staging beside one large pinned copy, and beside a loop over the tensors."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import random
import statistics
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from p2psync._cli.console import UsageError
from p2psync._errors import LimitExceededError, SyncError
from p2psync._staging import ALIGNMENT, Stager, Streams
from p2psync._text import format_bytes

RUNS = 9
GPT2_WIDTH, GPT2_LAYERS, GPT2_VOCABULARY, GPT2_CONTEXT = 768, 12, 50257, 1024
SMALL_TENSOR_ITEMS = 12_500  # 50 kB

LABELS = {
    "pinned_copy": "one large pinned copy",
    "loop": "a loop of .cpu() or .copy_()",
    "staged": "p2psync, pinned snapshot",
    "ring": "p2psync, through the ring",
}


class Result(NamedTuple):
    state: str
    tensors: int
    total_bytes: int
    to_host: dict[str, float]  # bytes a second, for each key of LABELS
    to_device: dict[str, float]


def run(device: str, size: int | None, as_json: bool) -> None:
    gpu = _find_gpu(device)
    shapes = _gpt2_shapes(size)
    try:
        with torch.cuda.device(gpu):
            results = [_measure(name, build(shapes, gpu), gpu) for name, build in _STATES.items()]
    except torch.OutOfMemoryError:
        raise LimitExceededError(f"{gpu} has no room for the benchmark. Give a smaller --size.") from None
    name = torch.cuda.get_device_name(gpu)
    if as_json:
        print(json.dumps({"device": name, "runs": RUNS, "states": [result._asdict() for result in results]}))
    else:
        print(f"{name}, median of {RUNS}. Ratios are to the pinned copy and to the loop.")
        print("\n".join(line for result in results for line in _table(result)))


def _find_gpu(text: str) -> torch.device:
    kind, _, index = text.partition(":")
    if kind != "cuda" or not (index or "0").isdecimal():
        raise UsageError(f"--device takes a CUDA device, such as cuda or cuda:1, not {text!r}.")
    count = torch.cuda.device_count()
    if int(index or 0) >= count:
        raise UsageError(f"there is no {text}: torch {torch.__version__} sees {count} CUDA devices.")
    return torch.device("cuda", int(index or 0))


def _gpt2_shapes(size: int | None) -> list[tuple[int, ...]]:
    """GPT-2's parameters. Given a size, its layers are repeated or cut, and its vocabulary shrinks, to fit."""
    width = GPT2_WIDTH
    matrices = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    layer = [(width,)] * 4 + [shape for matrix in matrices for shape in (matrix, matrix[1:])]
    outer = [(GPT2_VOCABULARY, width), (GPT2_CONTEXT, width), (width,), (width,)]
    if size is None:
        return outer + layer * GPT2_LAYERS
    items = size // 12  # three float32 values each
    shapes: list[tuple[int, ...]] = [(min(GPT2_VOCABULARY, items // 3 // width + 1), width)]
    items -= math.prod(shapes[0])
    for shape in itertools.cycle(layer):
        if (items := items - math.prod(shape)) < 0:
            break
        shapes.append(shape)
    return shapes


def _adamw(shapes: list[tuple[int, ...]], gpu: torch.device) -> list[torch.Tensor]:
    """Weights, then each one's step count, which AdamW keeps on the CPU, and its two moments."""
    weights = [torch.randn(shape, device=gpu) for shape in shapes]
    return weights + [t for w in weights for t in (torch.rand(()), torch.randn_like(w), torch.rand_like(w))]


def _small(shapes: list[tuple[int, ...]], gpu: torch.device) -> list[torch.Tensor]:
    count = 2 * sum(map(math.prod, shapes)) // SMALL_TENSOR_ITEMS + 1
    return [torch.randn(SMALL_TENSOR_ITEMS, device=gpu) for _ in range(count)]


def _transposed(shapes: list[tuple[int, ...]], gpu: torch.device) -> list[torch.Tensor]:
    return [torch.randn(shape, device=gpu).t() for shape in shapes if len(shape) == 2]


_STATES = {"GPT-2 with AdamW": _adamw, "small tensors": _small, "transposed weights": _transposed}


def _measure(name: str, tensors: list[torch.Tensor], gpu: torch.device) -> Result:
    *offsets, size = itertools.accumulate((-(-t.nbytes // ALIGNMENT) * ALIGNMENT for t in tensors), initial=0)
    placements = list(zip(tensors, offsets, strict=True))
    on_host = [tensor.to("cpu", copy=True) for tensor in tensors]
    flat = torch.randint(256, (size,), dtype=torch.uint8, device=gpu)
    flat_pinned = torch.empty(size, dtype=torch.uint8, pin_memory=True)

    with contextlib.closing(Stager(pinned_limit=size + (1 << 30))) as stager:
        pinned, pageable = stager.allocate(size, pin_for=gpu), stager.allocate(size)
        to_host = _race(
            pinned_copy=lambda: flat_pinned.copy_(flat, non_blocking=True),
            loop=lambda: [tensor.cpu() for tensor in tensors],
            staged=lambda: stager.gather(placements, pinned, Streams.capture()),
            ring=lambda: stager.gather(placements, pageable, Streams.capture()),
        )
        to_device = _race(
            pinned_copy=lambda: flat.copy_(flat_pinned, non_blocking=True),
            loop=lambda: [tensor.copy_(source) for tensor, source in zip(tensors, on_host, strict=True)],
            staged=lambda: stager.scatter(pinned, placements, Streams.capture()),
            ring=lambda: stager.scatter(pageable, placements, Streams.capture()),
        )
        for buffer in (pinned, pageable):
            for tensor in tensors:
                tensor.zero_()
            stager.scatter(buffer, placements, Streams.capture())
            if not all(torch.equal(t.cpu(), expected) for t, expected in zip(tensors, on_host, strict=True)):
                raise SyncError(f"staging changed the bytes of the {name}. Please report this as a bug.")

    rates = ({method: size / seconds for method, seconds in times.items()} for times in (to_host, to_device))
    return Result(name, len(tensors), size, *rates)


def _race(**methods: Callable[[], object]) -> dict[str, float]:
    """Each method's median seconds after a warm-up. They take shuffled turns, to meet the same noise."""
    times: dict[str, list[float]] = {name: [] for name in methods}
    shuffler = random.Random(0)
    for _ in range(1 + RUNS):
        for name, method in shuffler.sample(list(methods.items()), len(methods)):
            torch.cuda.synchronize()
            start = time.perf_counter()
            result = method()
            torch.cuda.synchronize()
            times[name].append(time.perf_counter() - start)
            del result  # freeing it is not part of the copy
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def _table(result: Result) -> Iterator[str]:
    def cells(rates: dict[str, float], method: str) -> str:
        rate = rates[method]
        return f"{rate / 1e9:>8.1f} GB/s{rate / rates['pinned_copy']:>7.2f}x{rate / rates['loop']:>7.1f}x"

    yield f"\n{result.state}: {result.tensors:,} tensors, {format_bytes(result.total_bytes)}"
    yield f"{'':<32}{'device to host':>29}{'host to device':>29}"
    for method, label in LABELS.items():
        yield f"  {label:<30}{cells(result.to_host, method)}{cells(result.to_device, method)}"
