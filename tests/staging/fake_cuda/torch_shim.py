"""Makes enough of torch work on the fake driver that a test reads the same on a real GPU.

A fake CUDA tensor is a plain tensor, over memory that faults when touched, whose `device` says "cuda". Views
work as ever, and so do `torch.empty`, `to`, `cpu`, `copy_`, `sum`, `torch.cat` of vectors, and streams.
Any other operation must be given `shim.bytes_behind(tensor)` instead, or it crashes the process.
"""

import contextlib
import ctypes
import threading
import weakref
from dataclasses import dataclass

import torch

DEVICES = 2

_real = torch._C.TensorBase
_real_empty, _real_cat = torch.empty, torch.cat


@dataclass(frozen=True)
class Stream:
    index: int
    cuda_stream: int = 0


class _Current(threading.local):
    def __init__(self):
        self.device = 0
        self.streams = [Stream(index) for index in range(DEVICES)]


class TorchShim:
    def __init__(self, driver):
        self._library = driver.library
        self._current = _Current()
        self._allocations = {}  # device address -> (device index, address of the bytes)

    def install(self, monkeypatch):
        for name, value in {
            "device": property(self._device_of),
            "is_cpu": property(lambda tensor: tensor.device.type == "cpu"),
            "is_cuda": property(lambda tensor: tensor.device.type == "cuda"),
            "to": lambda tensor, *args, **options: self._to(tensor, *args, **options),
            "cpu": lambda tensor: tensor.to("cpu"),
            "copy_": lambda target, source: self._copy(target, source),
            "sum": lambda tensor, *args, **options: _real.sum(self.bytes_behind(tensor), *args, **options),
            "__repr__": lambda tensor: f"<{tensor.dtype} {tuple(tensor.shape)} on {tensor.device}>",
        }.items():
            monkeypatch.setattr(torch.Tensor, name, value)
        for name, value in {
            "is_available": lambda: True,
            "is_initialized": lambda: True,
            "device_count": lambda: DEVICES,
            "current_device": lambda: self._current.device,
            "current_stream": lambda device=None: self._current.streams[self._index(device)],
            "device": self._selecting,
            "stream": self._streaming,
            "Stream": self._create_stream,
            "_sleep": lambda cycles: None,  # a lazy stream is always behind
        }.items():
            monkeypatch.setattr(torch.cuda, name, value)
        monkeypatch.setattr(torch, "empty", self._empty)
        monkeypatch.setattr(torch, "cat", self._cat)

    def bytes_behind(self, tensor):
        """A CPU alias of the tensor, after the work on its device's current stream."""
        if not tensor.is_cuda:
            return tensor
        storage = tensor.untyped_storage()
        index, address = self._allocations[storage.data_ptr()]
        self._library.fake_synchronize(index, self._current.streams[index].cuda_stream)
        alias = _tensor_over((ctypes.c_char * storage.nbytes()).from_address(address), like=tensor)
        alias = alias.conj() if tensor.is_conj() else alias
        return torch._neg_view(alias) if tensor.is_neg() else alias

    def _device_of(self, tensor):
        dense = tensor.layout == torch.strided
        allocation = self._allocations.get(tensor.untyped_storage().data_ptr()) if dense else None
        return _real.device.__get__(tensor) if allocation is None else torch.device("cuda", allocation[0])

    def _index(self, device):
        index = device if device is None or isinstance(device, int) else torch.device(device).index
        return self._current.device if index is None else index

    def _empty(self, *size, device=None, **options):
        if device is None or torch.device(device).type != "cuda":
            return _real_empty(*size, device=device, **options)
        return self._allocate(_real_empty(*size, **options), self._index(device))

    def _cat(self, tensors, *args, **options):
        if not tensors[0].is_cuda:
            return _real_cat(tensors, *args, **options)
        sizes = [len(tensor) for tensor in tensors]
        whole = self._empty(sum(sizes), dtype=tensors[0].dtype, device=tensors[0].device)
        for part, tensor in zip(whole.split(sizes), tensors, strict=True):
            part.copy_(tensor)
        return whole

    def _allocate(self, like, index):
        size, behind = max(like.nbytes, 1), ctypes.c_void_p()
        address = self._library.fake_allocate(index, size, behind)
        self._allocations[address] = (index, behind.value)
        memory = (ctypes.c_char * size).from_address(address)
        weakref.finalize(memory, self._free, address)
        return _tensor_over(memory, like)

    def _free(self, address):
        del self._allocations[address]
        self._library.fake_free(address)

    def _to(self, tensor, *args, **options):
        device = args[0] if args and isinstance(args[0], str | torch.device) else None
        if device is not None and torch.device(device).type == "cuda":
            return self._allocate(torch.empty_like(tensor), self._index(device)).copy_(tensor)
        if tensor.is_cuda:
            return self.bytes_behind(tensor).clone().to(*args, **options)
        return _real.to(tensor, *args, **options)

    def _copy(self, target, source):
        flat = target.is_contiguous() and source.is_contiguous() and target.dtype == source.dtype
        if target.is_cuda and target.device == source.device and flat and target.shape == source.shape:
            stream = self._current.streams[target.device.index]
            addresses = target.data_ptr(), source.data_ptr()
            self._library.fake_queue_copy(stream.index, stream.cuda_stream, *addresses, target.nbytes)
        else:
            _real.copy_(self.bytes_behind(target), self.bytes_behind(source))
        return target

    def _create_stream(self, device=None):
        index = self._index(device)
        return Stream(index, self._library.fake_create_stream(index))

    @contextlib.contextmanager
    def _selecting(self, device):
        before, self._current.device = self._current.device, self._index(device)
        try:
            yield
        finally:
            self._current.device = before

    @contextlib.contextmanager
    def _streaming(self, stream):
        before = list(self._current.streams)
        if stream is not None:
            self._current.streams[stream.index] = stream
        try:
            yield
        finally:
            self._current.streams = before


def _tensor_over(memory, like):
    storage = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
    return _real_empty(0, dtype=like.dtype).set_(storage, like.storage_offset(), like.shape, like.stride())
