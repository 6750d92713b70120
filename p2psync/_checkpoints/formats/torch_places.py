"""Where the tensors that `torch_file.read` gave lie in their files. This needs torch."""

from __future__ import annotations

import bisect
import ctypes
import os
import tempfile
from collections.abc import Iterable, Sequence

import torch

from p2psync._native import Descriptor
from p2psync._store.files.extents import Extent
from p2psync._store.files.hash_cache import cache_home
from p2psync._store.files.held import HeldFile

# Tensors that do not lie in a file as they travel, such as transposed ones, are copied. Beyond this, to a file.
_LOOSE_BYTES = 16 << 20
_SLICE_BYTES = 8 << 20


def locate(placements: Iterable[tuple[torch.Tensor, int]], files: Sequence[HeldFile]) -> list[Extent[HeldFile]]:
    mapped = {address: file for file in files if (address := file.address) is not None}
    addresses = sorted(mapped)
    extents, loose = [], []
    for tensor, start in placements:
        below = bisect.bisect_right(addresses, tensor.data_ptr())
        file = mapped[addresses[below - 1]] if below else None
        offset = tensor.data_ptr() - addresses[below - 1] if below else 0
        as_stored = tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
        if file is not None and as_stored and offset + tensor.nbytes <= file.size:
            extents.append(Extent(start, tensor.nbytes, file, offset))
        elif tensor.nbytes:
            loose.append((tensor, start))
    return extents + (_set_aside(loose, files) if loose else [])


def _nameless_file(*, in_memory: bool) -> Descriptor:
    if not in_memory:  # the usual temporary folder is often in memory itself
        cache_home().mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=cache_home()) as file:
            return Descriptor(os.dup, file.fileno())
    # A Python that was built against an old C library, as conda's is, has no `os.memfd_create`.
    made = Descriptor(ctypes.CDLL(None, use_errno=True).memfd_create, b"p2psync", 1)  # MFD_CLOEXEC
    if made.fd < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return made


def _set_aside(loose: Sequence[tuple[torch.Tensor, int]], files: Sequence[HeldFile]) -> list[Extent[HeldFile]]:
    small = sum(tensor.nbytes for tensor, _ in loose) <= _LOOSE_BYTES
    aside = _nameless_file(in_memory=small or all(file.copy is not None for file in files))
    offsets = []
    with open(aside.fd, "wb", closefd=False) as out:
        for tensor, _ in loose:
            offsets.append(out.tell())
            rows = torch.atleast_1d(tensor.detach())
            for part in rows.split(max(1, len(rows) * _SLICE_BYTES // tensor.nbytes)):
                plain = part.resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
                out.write(plain.view(-1).view(torch.uint8).numpy().data)
                for file in () if small else files:
                    file.forget_pages()
    held = HeldFile.of(aside, "")
    held.identity = None
    return [Extent(start, tensor.nbytes, held, at) for (tensor, start), at in zip(loose, offsets, strict=True)]
