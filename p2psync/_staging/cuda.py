"""Opens each CUDA device on first use, and decides whether the extension may stage its tensors."""

from __future__ import annotations

import contextlib
import os
import threading
import warnings
from collections.abc import Iterator

import torch

from p2psync import _native
from p2psync._errors import SyncError
from p2psync._staging import nvrtc, self_check
from p2psync._staging.placements import Gpu, Pin
from p2psync._text import format_bytes

DRIVER_LIBRARY = "libcuda.so.1"


class Gpus:
    """One stager's CUDA devices. Touches neither the driver nor torch.cuda until one is asked for."""

    def __init__(self, pinned_limit: int) -> None:
        self._pinned_limit = pinned_limit
        self._lock = threading.Lock()
        self._runtime: _native._Runtime | None = None
        self._process: int | None = None  # the one that first asked for a device
        self._opened: dict[int, Gpu | None] = {}
        self._warned: set[str] = set()

    @property
    def pinned_bytes(self) -> int:
        return 0 if self._runtime is None else _native.pinned_bytes(self._runtime)

    def get(self, device: torch.device) -> Gpu | None:
        """The device, opened and checked, or None if its tensors must take torch's copies."""
        if device.type != "cuda" or torch.version.hip or self._pinned_limit == 0:
            return None
        self._process = self._process or os.getpid()
        if self._process != os.getpid():
            raise SyncError("CUDA cannot be used in a forked process. Start it with the 'spawn' method.")
        index = torch.cuda.current_device() if device.index is None else device.index
        with self._lock:
            if index not in self._opened:
                # A GPU that is too full for the self-check may have room the next time.
                with contextlib.suppress(torch.OutOfMemoryError):
                    self._opened[index] = self._open_or_warn(torch.device("cuda", index))
            return self._opened.get(index)

    def pin(self, gpu: Gpu, size: int) -> memoryview | None:
        """Pinned memory, or None if the budget or the driver has too little."""
        with self._warning_if_refused(size):
            block = _native.pin(gpu.runtime, gpu.handle, size)
            return None if block is None else memoryview(block)
        return None

    def pin_in_place(self, gpu: Gpu, memory: memoryview) -> Pin | None:
        with self._warning_if_refused(len(memory)):
            handle = _native.pin_in_place(gpu.runtime, gpu.handle, memory)
            return None if handle is None else Pin(handle, memory)
        return None

    @contextlib.contextmanager
    def _warning_if_refused(self, size: int) -> Iterator[None]:
        try:
            yield
        except _native.DriverError as error:
            self._warn_once(
                "pin",
                f"cannot pin {format_bytes(size)} ({error}), so large states take a slower path. "
                "Lower pinned_limit to stop it trying.",
            )

    def close(self) -> None:
        """Release the devices and the ring, once the copies in progress have finished with them."""
        self._opened = {}

    def _open_or_warn(self, device: torch.device) -> Gpu | None:
        try:
            with torch.cuda.device(device):
                gpu = self._open(device.index)
                if self_check.round_trip_matches(gpu.handle, device, strided=gpu.has_kernel):
                    return gpu
            reason = "its self-check gave other bytes than torch's copy"
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:  # from the driver, or from torch's side of the self-check
            reason = str(error)
        self._warn_once(
            reason,
            f"cannot use its own staging on {device} ({reason}), and falls back to torch's slower copies. "
            "Set pinned_limit=0 to choose those without this warning.",
        )
        return None

    def _open(self, index: int) -> Gpu:
        if self._runtime is None:
            self._runtime = _native.load_driver(DRIVER_LIBRARY, self._pinned_limit)
        runtime = self._runtime
        try:
            image = nvrtc.compile_kernel(_native.architecture(runtime, index))
        except nvrtc.NvrtcError as error:
            image = b""
            self._warn_once(
                "kernel",
                f"cannot compile its CUDA kernel ({error}), so small and strided tensors are copied more "
                "slowly. Install the nvidia-cuda-nvrtc package that matches torch's CUDA release.",
            )
        return Gpu(runtime, _native.open_device(runtime, index, image), has_kernel=bool(image))

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(f"p2psync {message}", RuntimeWarning, stacklevel=1)
