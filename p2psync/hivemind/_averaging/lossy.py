"""hivemind's own compression of averaged tensors, with its codecs and its arithmetic, carried on lanes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from hivemind.compression import deserialize_torch_tensor, serialize_torch_tensor
from hivemind.proto import runtime_pb2

from p2psync._collectives.averaging.chunks import DTYPES, Chunk, Weighted, mean_of, raw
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

    def reduce(
        self, chunk: Chunk, weight: float, shares: Mapping[bytes, Weighted], out: memoryview
    ) -> Callable[[bytes], bytes]:
        mean = torch.empty(chunk.numel, dtype=torch.promote_types(chunk.dtype, torch.float32))
        every = [([part.values for part in chunk.parts], weight)]
        every += [([part for _, part in share.values], share.weight) for share in shares.values() if share.weight]
        mean_of(mean.dtype, [Weighted(raw(torch.cat(parts).to(mean.dtype)), w) for parts, w in every], raw(mean))
        out[:] = raw(mean.to(chunk.dtype))
        means = mean.split([part.values.numel() for part in chunk.parts])

        def answer(sender: bytes) -> bytes:
            pairs = zip(means, shares[sender].values or (), strict=False)
            return _join(serialize_torch_tensor(mean - part, codec) for mean, (codec, part) in pairs)

        return answer

    def apply(self, chunk: Chunk, answer: list[tuple[int, torch.Tensor]], alpha: float) -> None:
        for part, (_, difference) in zip(chunk.parts, answer, strict=True):
            part.values.add_(difference, alpha=alpha)

    def read(self, chunk: Chunk, data: memoryview) -> list[tuple[int, torch.Tensor]]:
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
