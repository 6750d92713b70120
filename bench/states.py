"""What a benchmark sends, and how it checks what arrived."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import blake3
import numpy as np
import torch

# As large as one projection of a 7-billion-parameter model in bf16.
LARGE_TENSOR_BYTES = 32 << 20


def random_state(size: int, tensor_bytes: int = LARGE_TENSOR_BYTES) -> dict[str, torch.Tensor]:
    """Float32 weights of about this many bytes. No two chunks are alike, so none can be skipped."""
    generator = np.random.default_rng()
    counts = (-(-min(tensor_bytes, size - start) // 4) for start in range(0, size, tensor_bytes))
    return {
        f"layers.{index}.weight": torch.from_numpy(generator.random(count, dtype=np.float32))
        for index, count in enumerate(counts)
    }


def digest(state: object) -> str:
    """A hash of every tensor and array, in order. It shares no code with the transfer that it checks."""
    hasher = blake3.blake3()
    for data in _buffers(state):
        hasher.update(data)
    return hasher.hexdigest()


def _buffers(state: object) -> Iterator[bytes | memoryview]:
    if isinstance(state, torch.Tensor):
        if state.numel():
            dense = state.detach().to_dense().resolve_conj().resolve_neg()
            yield dense.contiguous().view(-1).view(torch.uint8).numpy().data
    elif isinstance(state, np.ndarray):
        yield state.tobytes()
    elif isinstance(state, Mapping | list | tuple):
        for value in state.values() if isinstance(state, Mapping) else state:
            yield from _buffers(value)
