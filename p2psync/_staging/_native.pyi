from typing import NewType

from typing_extensions import Buffer

ALIGNMENT: int
PACK_CU: str
PIECE_H: str

# Opaque handles, which release what they hold when they die.
_Runtime = NewType("_Runtime", object)
_Device = NewType("_Device", object)

class DriverError(RuntimeError):
    """A call to the CUDA driver failed. The message names it."""

def copy(
    gather: bool,
    window: memoryview,
    start: int,
    host_table: list[int],
    jobs: list[tuple[_Device, int, list[int]]],
    threads: int,
    /,
) -> None:
    """Gather or scatter, releasing the GIL once. csrc/plan.h describes the tables.

    A job is a device, the caller's stream on it, and a table. All devices must come from one runtime.
    """

def load_driver(library: str, pinned_limit: int, /) -> _Runtime: ...
def architecture(runtime: _Runtime, index: int, /) -> int:
    """The device's compute capability: 90 for 9.0."""

def open_device(runtime: _Runtime, index: int, image: bytes, /) -> _Device:
    """`image` is the compiled kernel, or empty to do without."""

def is_capturing(device: _Device, stream: int, /) -> bool: ...
def pin(runtime: _Runtime, device: _Device, size: int, /) -> Buffer | None:
    """Pinned memory, or None if `size` exceeds what is left of the budget."""

def pinned_bytes(runtime: _Runtime, /) -> int: ...
