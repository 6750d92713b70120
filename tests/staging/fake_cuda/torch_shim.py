"""Makes enough of torch work on the fake driver that a test reads the same on a real GPU.

A fake CUDA tensor is a plain tensor, over memory that faults when touched, whose `device` says "cuda". Views
work as ever, and so do `to`, `copy_`, streams, events, futures and the operations in KERNELS.
Any other operation must be given `shim.bytes_behind(tensor)` instead, or it crashes the process.
"""

import contextlib
import ctypes
import functools
import math
import threading
import weakref
from dataclasses import dataclass, field

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICES = 2

# Each runs at once, after what is queued on the current stream, as a method and as a function where torch has it.
KERNELS = """
    __add__ __eq__ __iadd__ __mod__ __mul__ __setitem__ add_ all arange cat clone div_ empty empty_like equal fill_
    float full item mul mul_ ones ones_like randn stack sub_ sum take tolist zero_ zeros zeros_like
""".split()  # noqa: SIM905

_real = torch._C.TensorBase
_real_empty, _real_empty_like = torch.empty, torch.empty_like


@dataclass(frozen=True)
class Stream:
    shim: "TorchShim"
    index: int
    cuda_stream: int = 0
    downloads: list = field(default_factory=list, compare=False)
    """Copies to the host that nobody has waited for."""

    @property
    def device(self):
        return torch.device("cuda", self.index)

    def record_event(self):
        return Event(self, list(self.downloads))

    def synchronize(self):
        self.record_event().synchronize()


@dataclass(frozen=True)
class Event:
    stream: Stream
    downloads: list

    def synchronize(self):
        self.stream.shim.use_current_device()
        self.stream.shim.finish(self.stream)
        for target, values in self.downloads:
            _real.copy_(target, values)
        self.stream.downloads[:] = [d for d in self.stream.downloads if not any(d is own for own in self.downloads)]


class _Current(threading.local):
    def __init__(self, default_streams):
        self.device = 0
        self.streams = list(default_streams)


class TorchShim:
    def __init__(self, driver):
        self._library = driver.library
        self._current = _Current([Stream(self, index) for index in range(DEVICES)])
        self._allocations = {}  # device address -> (device index, address of the bytes)
        self.contexts = set()
        """The devices on which real torch would have made a context."""
        self.largest_allocation = math.inf
        """A larger one on a device fails."""

    def install(self, monkeypatch):
        for name in KERNELS:
            for owner in (torch.Tensor, torch):
                if callable(real := getattr(owner, name, None)) and not (owner is torch and name.startswith("__")):
                    monkeypatch.setattr(owner, name, self._kernel(real))
        for name, value in {
            "device": property(self._device_of),
            "is_cpu": property(lambda tensor: tensor.device.type == "cpu"),
            "is_cuda": property(lambda tensor: tensor.device.type == "cuda"),
            "to": lambda tensor, *args, **options: self._to(tensor, *args, **options),
            "cpu": lambda tensor: tensor.to("cpu"),
            "contiguous": lambda tensor, **options: self._contiguous(tensor, **options),
            "copy_": lambda target, source, non_blocking=False: self._copy(target, source),
            "__repr__": lambda tensor: f"<{tensor.dtype} {tuple(tensor.shape)} on {tensor.device}>",
        }.items():
            monkeypatch.setattr(torch.Tensor, name, value)
        for name, value in {
            "is_available": lambda: True,
            "is_initialized": lambda: True,
            "is_current_stream_capturing": lambda: False,
            "device_count": lambda: DEVICES,
            "current_device": lambda: self._current.device,
            "set_device": self._select,
            "current_stream": lambda device=None: self._current.streams[self._index(device)],
            "synchronize": lambda device=None: torch.cuda.current_stream(device).synchronize(),
            "device": self._selecting,
            "stream": self._streaming,
            "Stream": self._create_stream,
            "_sleep": lambda cycles: None,  # a lazy stream is always behind
        }.items():
            monkeypatch.setattr(torch.cuda, name, value)
        monkeypatch.setattr(torch._C, "_cuda_hasPrimaryContext", self._has_context, raising=False)
        self._install_futures(monkeypatch)

    def bytes_behind(self, tensor):
        """A CPU alias of the tensor, after the work on its device's current stream."""
        if not tensor.is_cuda:
            return tensor
        storage = tensor.untyped_storage()
        index, address = self._allocations[storage.data_ptr()]
        self.finish(self._current.streams[index])
        alias = _tensor_over((ctypes.c_char * storage.nbytes()).from_address(address), like=tensor)
        alias = alias.conj() if tensor.is_conj() else alias
        return torch._neg_view(alias) if tensor.is_neg() else alias

    def finish(self, stream):
        self._library.fake_synchronize(stream.index, stream.cuda_stream)

    def use_current_device(self):
        self.contexts.add(self._current.device)

    def _has_context(self, index):
        return index in self.contexts or self._library.fake_calls(f"context {index}".encode()) > 0

    def _device_of(self, tensor):
        dense = tensor.layout == torch.strided
        allocation = self._allocations.get(tensor.untyped_storage().data_ptr()) if dense else None
        return _real.device.__get__(tensor) if allocation is None else torch.device("cuda", allocation[0])

    def _index(self, device):
        index = device if device is None or isinstance(device, int) else torch.device(device).index
        return self._current.device if index is None else index

    def _kernel(self, real):
        @functools.wraps(real)
        def run(*args, **options):
            on_gpu = [leaf for leaf in tree_leaves((args, options)) if isinstance(leaf, torch.Tensor) and leaf.is_cuda]
            device = options.get("device") or (on_gpu[0].device if on_gpu else "cpu")
            if not on_gpu and torch.device(device).type != "cuda":
                return real(*args, **options)
            if len({tensor.device for tensor in on_gpu}) > 1:
                raise RuntimeError("Expected all tensors to be on the same device")
            aliases, options = tree_map_only(torch.Tensor, self.bytes_behind, (args, options))
            result = real(*aliases, **options | ({"device": "cpu"} if "device" in options else {}))
            if args and result is aliases[0]:
                return args[0]
            if not isinstance(result, torch.Tensor) or torch.device(device).type != "cuda":
                return result
            made = self._allocate(result, self._index(device))
            return made if real in (_real_empty, _real_empty_like) else made.copy_(result)

        return run

    def _allocate(self, like, index):
        if like.nbytes > self.largest_allocation:
            raise torch.OutOfMemoryError("CUDA out of memory")
        self.contexts.add(index)
        size, behind = max(like.nbytes, 1), ctypes.c_void_p()
        address = self._library.fake_allocate(index, size, behind)
        self._allocations[address] = (index, behind.value)
        memory = (ctypes.c_char * size).from_address(address)
        weakref.finalize(memory, self._free, address)
        return _tensor_over(memory, like)

    def _free(self, address):
        del self._allocations[address]
        self._library.fake_free(address)

    def _contiguous(self, tensor, **options):
        if not tensor.is_cuda or tensor.is_contiguous(**options):
            return _real.contiguous(tensor, **options)
        return self._to(_real.contiguous(self.bytes_behind(tensor), **options), tensor.device)

    def _to(self, tensor, *args, copy=False, **options):
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **options)
        device, dtype = device or tensor.device, dtype or tensor.dtype
        if device.type != "cuda" and not tensor.is_cuda:
            return _real.to(tensor, *args, copy=copy, **options)
        if device.type == "cuda":
            if (torch.device("cuda", self._index(device)), dtype, copy) == (tensor.device, tensor.dtype, False):
                return tensor
            like = _real_empty_like(tensor, dtype=dtype)
            return self._allocate(like, self._index(device)).copy_(tensor)
        values = _real.to(self.bytes_behind(tensor), device, dtype, copy=True)
        if not non_blocking:
            return values
        torch.cuda.current_stream(tensor.device).downloads.append((late := torch.zeros_like(values), values))
        return late

    def _copy(self, target, source):
        flat = target.is_contiguous() and source.is_contiguous() and target.dtype == source.dtype
        if target.is_cuda and target.device == source.device and flat and target.shape == source.shape:
            stream = self._current.streams[target.device.index]
            addresses = target.data_ptr(), source.data_ptr()
            self._library.fake_queue_copy(stream.index, stream.cuda_stream, *addresses, target.nbytes)
            return target
        for end in (target, source) if target.device != source.device else ():
            if end.is_cuda and not end.is_contiguous() and end.nbytes > self.largest_allocation:
                raise torch.OutOfMemoryError("CUDA out of memory")  # torch goes through a temporary
        _real.copy_(self.bytes_behind(target), self.bytes_behind(source))
        return target

    def _create_stream(self, device=None):
        index = self._index(device)
        self.contexts.add(index)
        return Stream(self, index, self._library.fake_create_stream(index))

    def _select(self, device):
        self._current.device = self._index(device)
        self.use_current_device()

    @contextlib.contextmanager
    def _selecting(self, device):
        before = self._current.device
        self._select(device)
        try:
            yield
        finally:
            self._current.device = before  # torch goes back without making a context

    @contextlib.contextmanager
    def _streaming(self, stream):
        before = list(self._current.streams)
        if stream is not None:
            self.use_current_device()  # leaving selects this device's stream again
            self._current.streams[stream.index] = stream
        try:
            yield
        finally:
            self._current.streams = before

    def _install_futures(self, monkeypatch):
        """With devices, completing one selects each of them, and then this thread's own device again."""
        create, complete = torch.futures.Future.__init__, torch.futures.Future.set_result

        def initialize(future, *, devices=None):
            create(future)
            future.has_devices = bool(devices)

        def set_result(future, result):
            if future.has_devices:
                self.use_current_device()
            complete(future, result)

        monkeypatch.setattr(torch.futures.Future, "__init__", initialize)
        monkeypatch.setattr(torch.futures.Future, "set_result", set_result)


def _tensor_over(memory, like):
    storage = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
    return _real_empty(0, dtype=like.dtype).set_(storage, like.storage_offset(), like.shape, like.stride())
