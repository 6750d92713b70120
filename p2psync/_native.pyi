from collections.abc import Callable
from typing import NewType

from typing_extensions import Buffer

ALIGNMENT: int
PACK_CU: str
PIECE_H: str

# Opaque handles, which release what they hold when they die.
_Runtime = NewType("_Runtime", object)
_Device = NewType("_Device", object)
_Pin = NewType("_Pin", object)

class DriverError(RuntimeError):
    """A call to the CUDA driver failed. The message names it."""

class Descriptor:
    """Owns the file descriptor that `opener` returns, and closes it when it dies, if not before.

    With a built-in such as `os.open` or `os.dup`, no Python runs between the opening and the owning, or in the closing.
    So a signal handler that raises cannot lose it, as it can a bare number.
    """

    def __new__(cls, opener: Callable[..., int], /, *args: object, **kwargs: object) -> Descriptor: ...
    @property
    def fd(self) -> int:
        """-1 once it is closed."""

    def close(self) -> None: ...
    def __enter__(self) -> int: ...
    def __exit__(self, *_: object) -> None: ...

def copy(
    gather: bool,
    window: memoryview,
    start: int,
    host_table: list[int],
    jobs: list[tuple[_Device, int, bool, list[int]]],
    threads: int,
    /,
) -> None:
    """Gather or scatter, releasing the GIL once. csrc/plan.h describes the tables.

    A job is a device, the caller's stream on it, whether to wait for that, and a table. Once one job has waited, so
    have all later ones on its device. All devices must come from one runtime.
    """

def cast(source_dtype: str, source: Buffer, dtype: str, out: Buffer, /) -> None:
    """Among bfloat16, float16 and float32, rounding as torch does. Raises ValueError if the sizes do not fit."""

def fold(
    op: str,
    dtype: str,
    shares: list[memoryview],
    out: memoryview,
    divisor: float = 1,
    weights: list[float] = ...,
    vectorised: bool = True,
    /,
) -> None:
    """Combine the shares in their order, and divide. `out` may be one of them. A large fold releases the GIL once.

    `op` is SUM, PRODUCT, MIN, MAX, BAND, BOR, BXOR, or MEAN with a non-zero weight for each share. `dtype` is torch's
    name. Narrow floats are computed in float32 and rounded once. The result has the same bits on any CPU.
    Raises ValueError if the arguments do not fit each other.
    """

def load_driver(library: str, pinned_limit: int, /) -> _Runtime: ...
def architecture(runtime: _Runtime, index: int, /) -> int:
    """The device's compute capability: 90 for 9.0."""

def open_device(runtime: _Runtime, index: int, image: bytes, /) -> _Device:
    """`image` is the compiled kernel, or empty to do without."""

def is_capturing(device: _Device, stream: int, /) -> bool: ...
def pin(runtime: _Runtime, device: _Device, size: int, /) -> Buffer | None:
    """Pinned memory, or None if `size` exceeds what is left of the budget."""

def pin_in_place(runtime: _Runtime, device: _Device, memory: Buffer, /) -> _Pin | None:
    """Like `pin`, for memory that must outlive the result."""

def pinned_bytes(runtime: _Runtime, /) -> int: ...
def pulse(socket: int, flag: Buffer, interval_ms: int, /) -> None:
    """At each interval, send the one byte of `flag` and set it to 1. Blocks without the GIL until the socket ends."""

def send_records(
    socket: int,
    sealer: tuple[int, bytes, int],
    plain: Buffer,
    record: int,
    buffer: Buffer,
    waiting: int,
    wait_ms: int,
    /,
) -> tuple[int, int, int, int]:
    """Send the first `waiting` bytes of `buffer`, then `plain` in AEGIS records of this length. Releases the GIL once.

    `sealer` is the address of libaegis's function, the key and the first nonce. An error, or a socket that is still
    full after `wait_ms`, stops it early. Returns how much of `plain` it sealed, how many bytes it sent, and where in
    `buffer` those that are sealed and not sent start and end.
    """

def open_records(opener: tuple[int, bytes, int], sealed: Buffer, record: int, out: Buffer, /) -> bool:
    """Fill `out` from framed AEGIS records of this length, and say whether all were sound. Releases the GIL once."""

def has_room(socket: int, /) -> bool:
    """Whether sending would not block, without releasing the GIL."""

def receive(socket: int, out: Buffer, /) -> tuple[int, bytes]:
    """Fill `out` until the socket's timeout, then take up to 4 KiB that have come behind it. Releases the GIL once.

    Returns how much it filled, and those bytes. If `out` is empty, it waits for them. Raises as `socket.recv` does.
    """

# The codec of docs/internals/codec.md. Sizes that do not fit each other, and malformed changes, raise ValueError.
# `transform` is a `Transform` of _codec/choice.py.
# `vectorised=False` forces the portable kernels. The functions that touch a whole chunk release the GIL once.

def is_vectorised() -> bool:
    """Whether there are vectorised kernels for this CPU."""

def survey(
    chunk: Buffer, base: Buffer | None, width: int, transform: int, vectorised: bool, /
) -> tuple[float, tuple[float, ...]]:
    """From a transformed sample: the share of non-zero elements, and 8 planes' entropies in bits per byte."""

def split_planes(
    chunk: Buffer,
    base: Buffer | None,
    width: int,
    transform: int,
    mask: int,
    packed: Buffer,
    stored: Buffer,
    vectorised: bool,
    /,
) -> None:
    """Write the transformed chunk's planes: those whose bits are set in `mask` to `packed`, the rest to `stored`."""

def join_planes(
    chunk: Buffer,
    base: Buffer | None,
    width: int,
    transform: int,
    mask: int,
    packed: Buffer,
    stored: Buffer,
    vectorised: bool,
    /,
) -> None:
    """The inverse of `split_planes`."""

def encode_dense(chunk: Buffer, base: Buffer, width: int, out: Buffer, /) -> int | None:
    """Write the differences to `out`. Returns their size, or None if they do not fit."""

def decode_dense(chunk: Buffer, base: Buffer, width: int, differences: Buffer, /) -> None: ...
def encode_sparse(
    chunk: Buffer, base: Buffer, width: int, allow_by_exponent: bool, changes: Buffer, vectorised: bool, /
) -> tuple[int, bool] | None:
    """Write to `changes`. Returns their size and whether they are coded by exponent, or None if they do not fit."""

def decode_sparse(
    chunk: Buffer, base: Buffer | None, width: int, by_exponent: bool, changes: Buffer, vectorised: bool, /
) -> None: ...
