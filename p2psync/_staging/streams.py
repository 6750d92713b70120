"""The caller's current streams, carried to the threads that copy for it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

# The backends that have streams. ROCm goes by "cuda"; MPS has one queue for all threads.
_BACKENDS = {"cuda": torch.cuda, "xpu": torch.xpu}


@dataclass(frozen=True)
class Streams:
    """Torch's current stream on each device, which is thread-local, as one thread saw it."""

    _current: Mapping[tuple[str, int], Any]

    @classmethod
    def capture(cls) -> Streams:
        """Remember the calling thread's streams. Initialises no backend and creates no context."""
        return cls(
            {
                (kind, index): backend.current_stream(index)
                for kind, backend in _BACKENDS.items()
                if backend.is_initialized()
                for index in range(backend.device_count())
            }
        )

    def cuda_handle(self, index: int) -> int:
        """The driver's handle for the stream on one CUDA device. 0 is the default stream."""
        stream = self._current.get(("cuda", index))
        return 0 if stream is None else int(stream.cuda_stream)

    @contextlib.contextmanager
    def activate(self, device: torch.device) -> Iterator[None]:
        """Make the captured stream current in this thread, or the default one if none was captured."""
        backend = _BACKENDS.get(device.type)
        if backend is None:
            yield
            return
        # Select the device first: else leaving the stream selects device 0, which creates a context there.
        with (
            backend.device(device),
            backend.stream(self._current.get((device.type, backend.current_device()))),
        ):
            yield
