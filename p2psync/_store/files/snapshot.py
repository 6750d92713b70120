"""A version that is served from the files in which its tensors lie, without a copy."""

from __future__ import annotations

import bisect
import collections
import contextlib
import ctypes
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence

import torch

from p2psync._format import manifest
from p2psync._packing import pack
from p2psync._store.files.extents import Extent, Extents
from p2psync._store.files.hash_cache import KEY_BYTES, HashCache, cache_home
from p2psync._store.files.held import HeldFile
from p2psync._store.snapshot import Snapshot
from p2psync._threads import Stop

# Tensors that do not lie in a file as they travel, such as transposed ones, are copied. Beyond this, to a file.
_LOOSE_BYTES = 16 << 20
_SLICE_BYTES = 8 << 20
# Fresh memory for each read would cost more than the read.
_spare_buffers: collections.deque[bytearray] = collections.deque(maxlen=16)


class FileSnapshot(Snapshot):
    def __init__(self, state: object, step: int, files: Iterable[HeldFile], cache: HashCache | None = None) -> None:
        """The state's tensors lie over the views of these files."""
        head, bounds, placements = manifest.draft(state)
        super().__init__(step, head, bounds, placements.dtypes())
        raw = [(_as_tensor(run.source), at) for run, at in placements.runs if run.nbytes]
        extents = Extents(_locate([*placements.tensors, *raw], list(files)))
        self._cache = cache
        self._keys = [_key(extents, range(*bounds[c : c + 2])) for c in range(len(bounds) - 1)] if cache else []
        for chunk, key in enumerate(self._keys):
            if cache and key and (known := cache.get(key)):
                self.hashes[chunk] = known
        self.fill(lambda span: _lend(extents, span))

    def compute_hashes(self, stop: Stop) -> None:
        try:
            super().compute_hashes(stop)
        finally:
            if self._cache is not None and (keys := self._keys):
                self._keys = [] if self.version else keys
                self._cache.add({key: value for c, value in self.hashes.copy().items() if (key := keys[c])})


@contextlib.contextmanager
def _lend(extents: Extents[HeldFile], span: range) -> Iterator[memoryview]:
    first = next(extents.within(span), None)
    if first is not None and first.size == len(span) and first.file.copy is not None:
        yield first.file.copy[first.offset : first.offset + first.size]
        return
    try:
        buffer = _spare_buffers.pop()
    except IndexError:
        buffer = bytearray()
    if len(buffer) < len(span):
        buffer = bytearray(len(span))
    try:
        extents.read_into(span, out := memoryview(buffer)[: len(span)])
        yield out
    finally:
        _spare_buffers.append(buffer)


def _as_tensor(data: memoryview) -> torch.Tensor:
    return torch.frombuffer(bytearray(data) if data.readonly else data, dtype=torch.uint8)


def _key(extents: Extents[HeldFile], span: range) -> bytes | None:
    places = [(start, size, file.identity, offset) for start, size, file, offset in extents.within(span)]
    known = all(place[2] for place in places)
    return manifest.digest(pack([len(span), places]))[:KEY_BYTES] if known else None


def _locate(placements: Iterable[tuple[torch.Tensor, int]], files: Sequence[HeldFile]) -> list[Extent[HeldFile]]:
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


def _file_in_memory() -> int:
    """A Python that was built against an old C library, as conda's is, has no `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"p2psync", 1)  # MFD_CLOEXEC
    if descriptor < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return descriptor


def _set_aside(loose: Sequence[tuple[torch.Tensor, int]], files: Sequence[HeldFile]) -> list[Extent[HeldFile]]:
    small = sum(tensor.nbytes for tensor, _ in loose) <= _LOOSE_BYTES
    in_memory = small or all(file.copy is not None for file in files)
    if not in_memory:  # the usual temporary folder is often in memory itself
        cache_home().mkdir(mode=0o700, parents=True, exist_ok=True)
    offsets = []
    with open(_file_in_memory(), "w+b") if in_memory else tempfile.TemporaryFile(dir=cache_home()) as out:
        for tensor, _ in loose:
            offsets.append(out.tell())
            rows = torch.atleast_1d(tensor.detach())
            for part in rows.split(max(1, len(rows) * _SLICE_BYTES // tensor.nbytes)):
                plain = part.resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
                out.write(plain.view(-1).view(torch.uint8).numpy().data)
                for file in () if small else files:
                    file.forget_pages()
        out.flush()
        held = HeldFile(os.dup(out.fileno()))
    held.identity = None
    return [Extent(start, tensor.nbytes, held, at) for (tensor, start), at in zip(loose, offsets, strict=True)]
