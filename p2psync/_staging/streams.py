"""The caller's current streams, carried to the threads that copy for it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from p2psync import _torch
from p2psync._torch import Device

# The backends that have streams. ROCm goes by "cuda"; MPS has one queue for all threads.
_BACKENDS = ("cuda", "xpu")


@dataclass(frozen=True)
class Streams:
    """Torch's current stream on each device, which is thread-local, as one thread saw it."""

    _current: Mapping[tuple[str, int], Any]

    @classmethod
    def capture(cls) -> Streams:
        """Remember the calling thread's streams. Initialises no backend and creates no context."""
        torch = _torch.in_use()
        backends = {kind: getattr(torch, kind) for kind in _BACKENDS} if torch else {}
        return cls(
            {
                (kind, index): backend.current_stream(index)
                for kind, backend in backends.items()
                if backend.is_initialized()
                for index in range(backend.device_count())
            }
        )

    def cuda_handle(self, index: int) -> int:
        """The driver's handle for the stream on one CUDA device. 0 is the default stream."""
        stream = self._current.get(("cuda", index))
        return 0 if stream is None else int(stream.cuda_stream)

    @contextlib.contextmanager
    def activate(self, device: Device) -> Iterator[None]:
        """Make the captured stream current in this thread, or the default one if none was captured."""
        if device.type not in _BACKENDS:
            yield
            return
        backend = getattr(_torch.in_use(), device.type)
        # Select the device first: else leaving the stream selects device 0, which creates a context there.
        with (
            backend.device(device),
            backend.stream(self._current.get((device.type, backend.current_device()))),
        ):
            yield
