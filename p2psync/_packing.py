"""msgpack, as every p2psync format uses it."""

from __future__ import annotations

from typing import Any

import msgpack

# An empty map takes one byte to send and 64 to hold, so a size limit alone does not bound memory.
MAX_CONTAINERS = 4_000_000


def pack(value: object) -> bytes:
    # Python strings may hold lone surrogates, as file names do.
    packed: bytes = msgpack.packb(value, unicode_errors="surrogatepass")
    return packed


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
        # Decoding allocates each array at its declared length. A dry run shows that the items are there.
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
