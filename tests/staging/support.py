"""Tensors with known bytes, and a reference for their packed form that shares no code with the product."""

import os
import random
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from p2psync._staging import ALIGNMENT, Streams

# Leaves room for a ring of small slots, which a few megabytes go round several times.
SMALL_PINNED_LIMIT = 2 << 20

JUNK = 0xEE


def noise(*shape, dtype=torch.uint8, seed=0):
    count = torch.Size(shape).numel()
    raw = np.random.default_rng(seed).bytes(max(count, 1) * dtype.itemsize)
    return torch.frombuffer(bytearray(raw), dtype=dtype)[:count].view(shape)


def bytes_of(tensor):
    """The tensor's bytes in row-major order."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.dtype != torch.complex128:
        tensor = tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize])
    return tensor.cpu().numpy().tobytes()


def padded(size):
    return -(-size // ALIGNMENT) * ALIGNMENT


def place(tensors, gap=0):
    """Placements one after another, and the size of their stream."""
    placements, size = [], 0
    for tensor in tensors:
        placements.append((tensor, size))
        size += padded(tensor.nbytes) + gap
    return placements, size


def packed(tensors, gap=0):
    """What a gather should make of a buffer full of JUNK."""
    return b"".join(bytes_of(t).ljust(padded(t.nbytes), b"\0") + bytes([JUNK]) * gap for t in tensors)


def junk_buffer(stager, size, pin_for=None):
    buffer = stager.allocate(size, pin_for=pin_for)
    np.frombuffer(buffer, np.uint8).fill(JUNK)
    return buffer


def gathered(stager, tensors, *, pin_for=None, gap=0):
    placements, size = place(tensors, gap)
    buffer = junk_buffer(stager, size, pin_for)
    stager.gather(placements, buffer, Streams.capture())
    return bytes(buffer)


def scatter_bytes(stager, data, targets, *, pin_for=None):
    buffer = stager.allocate(len(data), pin_for=pin_for)
    buffer[:] = data
    stager.scatter(buffer, place(targets)[0], Streams.capture())


def assert_same(actual, expected):
    """Names the first difference, which pytest would take minutes to find in megabytes."""
    assert len(actual) == len(expected)
    wrong = np.flatnonzero(np.frombuffer(actual, np.uint8) != np.frombuffer(expected, np.uint8))
    assert len(wrong) == 0, f"{len(wrong)} bytes differ, from offset {wrong[0]}"


def on_another_thread(function, *args, **options):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *args, **options).result()


def passes_after_fork(function):
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # forking beside threads
        child = os.fork()
    if child == 0:
        try:
            function()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def random_view(base, seed, *, expand):
    """A view of a flat tensor with random rank, offset, steps and axis order; the same for the same seed."""
    rng = random.Random(seed)
    shape = [rng.choice([1, 2, 3, 4, 7, 16, 67, 130]) for _ in range(rng.randrange(6))]
    while (count := torch.Size(shape).numel()) > len(base) // 2:
        shape.pop()
    start = rng.choice([0, 0, 1, 2, 16])
    view = base[start : start + count].view(shape)
    view = view[tuple(slice(rng.randrange(min(n, 2)), None, rng.choice([1, 1, 1, 2, 3])) for n in shape)]
    view = view.permute(rng.sample(range(len(shape)), len(shape))) if rng.random() < 0.6 else view
    if expand and rng.random() < 0.3:
        view = view.unsqueeze(rng.randrange(view.dim() + 1))
        view = view.expand([3 if n == 1 else n for n in view.shape])
    return view
