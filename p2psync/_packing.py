"""msgpack, as every p2psync format uses it."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import msgpack

# An empty map takes one byte to send and 64 to hold, so a size limit alone does not bound memory.
MAX_CONTAINERS = 4_000_000
# msgpack takes no array to be longer than its input, so this many bytes can claim no more than half a megabyte.
_SHORT = 256


def pack(value: object) -> bytes:
    # Python strings may hold lone surrogates, as file names do.
    packed: bytes = msgpack.packb(value, unicode_errors="surrogatepass")
    return packed


def new_packer() -> Any:
    """One that collects what it is given, until `bytes` is called."""
    return msgpack.Packer(autoreset=False, unicode_errors="surrogatepass", buf_size=1024)


def split_map(data: bytes | memoryview, names: Collection[str]) -> dict[str, memoryview]:
    """These fields of an untrusted map, still packed. Raises `ValueError` unless the whole of it is valid."""
    fields = {}
    unpacker = msgpack.Unpacker(max_buffer_size=len(data) + 1, max_array_len=0, max_map_len=0)
    try:
        unpacker.feed(data)
        for _ in range(unpacker.read_map_header()):
            name, start = unpacker.unpack(), unpacker.tell()
            unpacker.skip()
            if name in names:
                fields[name] = memoryview(data)[start : unpacker.tell()]
        if unpacker.tell() != len(data):
            raise ValueError("more after its end")
    except (msgpack.UnpackException, ValueError, TypeError) as error:
        raise ValueError(f"invalid msgpack ({str(error) or type(error).__name__})") from None
    return fields


def unpack_plain(data: memoryview) -> Any:
    """A value that is no container."""
    return msgpack.unpackb(data, max_array_len=0, max_map_len=0)


def unpack_map(data: bytes | bytearray | memoryview) -> dict[str, Any]:
    """Decode an untrusted map, with arrays as tuples. Raises `ValueError` for anything else."""
    containers = 0

    def count(container: object) -> object:
        nonlocal containers
        containers += 1
        if containers > MAX_CONTAINERS:
            raise ValueError(f"more than {MAX_CONTAINERS:,} containers")
        return container

    try:
        if len(data) <= _SHORT:
            value = msgpack.unpackb(data, use_list=False, unicode_errors="surrogatepass")
        else:  # decoding allocates each array at its declared length, and a dry run shows that the items are there
            dry_run = msgpack.Unpacker(max_buffer_size=len(data) + 1)
            dry_run.feed(data)
            dry_run.skip()
            value = msgpack.unpackb(
                data, use_list=False, unicode_errors="surrogatepass", list_hook=count, object_hook=count
            )
    except (msgpack.UnpackException, ValueError, TypeError) as error:
        raise ValueError(f"invalid msgpack ({str(error) or type(error).__name__})") from None
    if not isinstance(value, dict):
        raise ValueError("not a map")
    return value
