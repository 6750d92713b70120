"""hivemind's own compression of averaged tensors, with its codecs and its arithmetic, carried on lanes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from hivemind.compression import deserialize_torch_tensor, serialize_torch_tensor
from hivemind.proto import runtime_pb2

from p2psync._collectives.averaging.chunks import DTYPES, Answer, Chunk
from p2psync._errors import ProtocolError, UnsupportedValueError
from p2psync._text import printable
from p2psync.hivemind._codecs import fault_in

_LENGTH_BYTES = 4
# Room for a part's codebook and its description.
_OVERHEAD = 8 << 10


class Lossy:
    """A `Coding`. An answer is the mean less the share, which loses far less to a codec than the mean would."""

    def __init__(self, compression: Any) -> None:
        self._compression = compression
        self.fault: UnsupportedValueError | None = None
        """Set if a member has used a codec that does not work on this machine."""

    def limit(self, chunk: Chunk) -> int:
        return chunk.numel * torch.float64.itemsize + len(chunk.parts) * _OVERHEAD

    def element(self, chunk: Chunk) -> None:
        return None

    def share(self, chunk: Chunk, weight: float) -> bytes:
        try:
            return _join(self._compression.compress(part.values, part.note) for part in chunk.parts)
        except Exception as error:  # it may be the user's
            raise UnsupportedValueError(f"{self._compression!r} failed here: {error}") from error

    def read(self, chunk: Chunk, data: memoryview, weight: float) -> tuple[torch.Tensor, Answer]:
        codecs, parts = zip(*self._split(chunk, data), strict=True)

        def answer(mean: torch.Tensor) -> bytes:
            means = mean.split([part.numel() for part in parts])
            return _join(serialize_torch_tensor(m - p, codec) for m, p, codec in zip(means, parts, codecs, strict=True))

        return torch.cat(parts), answer

    def apply(self, chunk: Chunk, answer: memoryview, alpha: float) -> None:
        for part, (_, difference) in zip(chunk.parts, self._split(chunk, answer), strict=True):
            part.values.add_(difference, alpha=alpha)

    def _split(self, chunk: Chunk, data: memoryview) -> list[tuple[int, torch.Tensor]]:
        """Each part's codec and values."""
        parts, message = [], runtime_pb2.Tensor()
        try:
            for part in chunk.parts:
                end = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES], "big")
                message, data = runtime_pb2.Tensor.FromString(bytes(data[_LENGTH_BYTES:end])), data[end:]
                if list(message.size) != [part.values.numel()] or f"torch.{message.dtype}" not in map(str, DTYPES):
                    raise ValueError("it has another size or dtype than ours")
                parts.append((message.compression, deserialize_torch_tensor(message).detach()))
        except Exception as error:  # each codec fails in its own way
            if fault := fault_in(message.compression):
                self.fault = fault
                raise ProtocolError(f"the receiver says that {fault}") from None
            raise ProtocolError(f"the peer sent a part that cannot be decoded ({printable(error)}).") from None
        return parts


def _join(messages: Iterable[Any]) -> bytes:
    bodies = [message.SerializeToString() for message in messages]
    return b"".join(piece for body in bodies for piece in (len(body).to_bytes(_LENGTH_BYTES, "big"), body))
