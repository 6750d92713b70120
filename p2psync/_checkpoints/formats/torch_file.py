"""One `torch.save` file: a zip archive of a pickle and the storages that it names. This needs torch."""

from __future__ import annotations

import contextlib
import mmap
import os
import pickle
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import _weights_only_unpickler

from p2psync._checkpoints.contents import invalid
from p2psync._format import tree
from p2psync._format.slots import Slot
from p2psync._format.torch_dtypes import as_torch
from p2psync._format.torch_values import dress
from p2psync._staging.pool import check_memory
from p2psync._store.disk_store import MAP_NORESERVE
from p2psync._store.files.held import HeldFile, address_of
from p2psync._store.files.store import StagedFile
from p2psync._text import printable

_ALIGNMENT = 64
# Before each storage, for a header with a name and 64-bit sizes.
_HEADER_ROOM = 128
_READ_BYTES = 4 << 20


def read(file: HeldFile) -> Any:
    """Its values, with the tensors laid over its view where the format allows.

    Raises `pickle.UnpicklingError` if it needs more than tensors and plain values. What a damaged one raises depends
    on where the damage is.
    """
    with torch.serialization.safe_globals(_plain_data()), warnings.catch_warnings(), file.reader() as reader:
        warnings.simplefilter("ignore")  # torch warns of what it is about to refuse
        if not _can_be_mapped(reader):
            check_memory(file.size)
            return torch.load(reader, map_location="cpu", weights_only=True)
        # What torch.load(mmap=True) does, but that takes a path, and cannot map a file larger than memory.
        storage = torch.frombuffer(file.view(), dtype=torch.uint8).untyped_storage()
        archive = torch._C.PyTorchFileReader(reader)
        return torch.serialization._load(
            archive, "cpu", _weights_only_unpickler, overall_storage=storage, encoding="utf-8"
        )


def _can_be_mapped(file: BinaryIO) -> bool:
    try:
        if file.read(2) != b"PK":
            return False
        with zipfile.ZipFile(file) as archive:
            # A whole `read` would first allocate whatever size the archive claims.
            orders = [archive.open(name).read(16) for name in archive.namelist() if name.endswith("/byteorder")]
            return b"big" not in orders and not any(member.compress_type for member in archive.infolist())
    finally:
        file.seek(0)


def lay_out(sizes: Iterable[int]) -> tuple[list[int], int]:
    """The offsets of storages of these sizes, and where they end. The pickle comes after them, once it is known."""
    offsets, end = [], _ALIGNMENT
    for size in sizes:
        offsets.append(-(-end // _ALIGNMENT) * _ALIGNMENT + _HEADER_ROOM)
        end = offsets[-1] + size
    return offsets, end


def write(file: StagedFile, skeleton: Any, offsets: Mapping[int, int], loose: Callable[[Slot], Any]) -> None:
    """Finish a file that holds the blobs of dense tensors at these offsets. `loose` builds the other values."""
    # Never read: it only gives each tensor an address, by which its storage is known to be in its place.
    view = memoryview(mmap.mmap(-1, file.size, flags=mmap.MAP_PRIVATE | MAP_NORESERVE))
    dense: dict[int, torch.Tensor] = {}
    built: dict[Slot, Any] = {}

    def build(slot: Slot) -> Any:
        if slot.kind != "tensor" or (offset := offsets.get(blob := slot.blobs[0])) is None:
            return loose(slot)
        if blob not in dense:
            flat = torch.frombuffer(view[offset : offset + slot.nbytes], dtype=as_torch(slot.dtype))
            dense[blob] = flat.resize_(slot.shape)
        return dress(slot, dense[blob].detach())

    def value(_: object, leaf: Any) -> Any:
        if isinstance(leaf, Slot) and leaf not in built:
            try:
                built[leaf] = build(leaf)
            except (RuntimeError, ValueError, TypeError, IndexError) as error:
                raise invalid(f"it has an invalid {leaf.kind} ({printable(error)})") from None
        return built[leaf] if isinstance(leaf, Slot) else leaf

    state = tree.map_objects(skeleton, value)
    _finish(file, state, {address_of(view) + offset: offset for offset in offsets.values()})


def _finish(file: StagedFile, state: object, in_place: Mapping[int, int]) -> None:
    """Make an archive around the storages that the file holds. `in_place` has their offsets by their addresses."""
    collected = _Records()
    torch.serialization._save(state, collected, pickle, torch.serialization.DEFAULT_PROTOCOL, True)
    placed = sorted(
        (in_place[data.data_ptr()], data.nbytes(), name)
        for name, data in collected.items()
        if not isinstance(data, bytes) and data.data_ptr() in in_place
    )
    rest = {"version": b"3\n", **collected}
    with file.opened() as fd, open(fd, "r+b", closefd=False) as out, contextlib.ExitStack() as stack:
        out.seek(0)
        archive = zipfile.ZipFile(out, "w")
        stack.callback(setattr, archive, "fp", None)  # after a failure, its finalizer would write, and print an error
        archive.writestr(_member("byteorder"), "little")
        for offset, size, name in placed:
            del rest[name]
            member = _member(name)
            member.file_size = member.compress_size = size
            member.CRC = _checksum(file, range(offset, offset + size))
            _add(archive, out, member, offset)
            out.seek(size, os.SEEK_CUR)
        for name, data in rest.items():
            if not isinstance(data, bytes):
                data = torch.empty(0, dtype=torch.uint8).set_(data).numpy().data
            member = _member(name)
            member.file_size = member.compress_size = len(data)
            member.CRC = zlib.crc32(data)
            _add(archive, out, member, -(-out.tell() // _ALIGNMENT) * _ALIGNMENT + _HEADER_ROOM)
            out.write(data)
        archive.start_dir = out.tell()
        archive.close()
        out.truncate()


class _Records(dict[str, Any]):
    """Stands in for torch's writer of archives."""

    def write_record(self, name: str, data: Any, size: int) -> None:
        if not name.startswith("."):  # those promise torch's own order of members
            self[name] = data


def _member(name: str) -> zipfile.ZipInfo:
    return zipfile.ZipInfo(f"archive/{name}")


def _add(archive: zipfile.ZipFile, out: BinaryIO, member: zipfile.ZipInfo, offset: int) -> None:
    """Write a header that ends where the member's data begins."""
    header = member.FileHeader(zip64=member.file_size > zipfile.ZIP64_LIMIT)
    member.header_offset = offset - len(header)
    out.write(header.rjust(offset - out.tell(), b"\0"))
    archive.filelist.append(member)


def _checksum(file: StagedFile, span: range) -> int:
    checksum, buffer = 0, memoryview(bytearray(min(len(span), _READ_BYTES)))
    for start in span[::_READ_BYTES]:
        file.read_into(start, part := buffer[: span.stop - start])
        checksum = zlib.crc32(part, checksum)
    return checksum


def _plain_data() -> list[Any]:
    """What `weights_only` lacks for the numpy RNG states and metrics that trainers save."""
    rebuilders: list[Any] = [np.empty(0).__reduce__()[0], np.float32().__reduce__()[0]]
    # A file names them by where they lived in the numpy that wrote it.
    modules = ("numpy.core.multiarray", "numpy._core.multiarray")
    named = [(function, f"{module}.{function.__name__}") for function in rebuilders for module in modules]
    dtypes = {type(np.dtype(code)) for code in np.typecodes["All"] if code != "O"}
    return [*named, *dtypes, np.dtype, np.ndarray, bytes, frozenset]
