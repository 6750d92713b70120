"""What members send and how it is merged. There is no I/O here, and no clock.

Every member holds the same shared weights, and trains a copy of its own. A message is a part of `own - shared`. A round
adds its messages to the shared weights, and each member adds the same to its own, less what it sent itself. What was
not sent, or did not count, is still in `own - shared`. docs/internals/local-training.md says why.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch

from p2psync._training.averaging import method_messages as messages
from p2psync._training.averaging.method_messages import Change, Floats, Kind, Positions
from p2psync._training.averaging.method_rate import Rate
from p2psync._training.averaging.method_settings import Averaging
from p2psync._training.averaging.method_weights import Weights

# A round carries at most one weight in so many.
DENSEST = 16
# The device offers the largest change in each block, with at least so many blocks for each value that is sent.
CANDIDATES = 4


class Diverged(Exception):
    """This member's weights are not finite, so it has nothing to give."""


class Method:
    """One member's side. The shared weights start as its own.

    Only `correct`, `reset` and `finish` write to the model, so training waits for those alone. Make one call at a time,
    except that `read` may run beside any, and `correct` beside `merge`.
    """

    def __init__(self, weights: Sequence[torch.Tensor], settings: Averaging) -> None:
        self._own, self._settings = Weights(weights), settings
        self.total = self._own.total
        self._rate = Rate(self.total)
        wide = any(tensor.dtype is torch.float64 for tensor in weights)
        self.shared = torch.empty(self.total, dtype=torch.float64 if wide else torch.float32, device="cpu")
        """On the host, end to end. Every member has the same bits here."""
        self.rebase()

    @property
    def largest_message(self) -> int:
        if self._settings.lossless:
            return messages.size_of(Kind.EXACT, self.total, self.total)
        return messages.size_of(Kind.SPARSE, -(-self.total // DENSEST), self.total)

    def last_message_size(self, buffers: Sequence[torch.Tensor]) -> int:
        return messages.size_of(self._last_kind, self.total, self.total) + _size(buffers)

    def propose(self, budget: int, speed: float, others: Sequence[float]) -> bytes:
        """The largest changes that fit in `budget` bytes, and at least one.

        `speed` is this member's, and `others` are those of the others that train, all in one unit.

        This only reads the weights, and training may go on meanwhile: a value from between two steps is as good as any.
        """
        share = self._share(speed, others)
        count = max(messages.count_within(min(budget, self.largest_message), self.total), 1)
        with self._own.beside_training():
            if self._settings.lossless:
                return self._dense(Kind.EXACT, share)
            positions, values = self._largest(count)
        return messages.head(Kind.SPARSE, share, len(values)) + messages.sparse(positions, values, self.total)

    def propose_last(self, speed: float, others: Sequence[float], buffers: Sequence[torch.Tensor]) -> bytes:
        """All that this member has not yet sent, and its buffers."""
        raw = map(_bytes, buffers)
        return b"".join((self._dense(self._last_kind, speed / (speed + sum(others))), *raw))

    def read(self, data: bytes | bytearray | memoryview) -> Change:
        """Check and decode a message, this member's own included. Raises ProtocolError."""
        return messages.read(data, self.total)

    def read_last(self, data: bytes | bytearray | memoryview, buffers: Sequence[torch.Tensor]) -> Change:
        return messages.read(data, self.total, _size(buffers))

    def merge(self, changes: Mapping[int, Change], me: int | None) -> Change:
        """Add a round's changes, by member, to the shared weights. Returns what `correct` must add to this member's."""
        ordered = [changes[member] for member in sorted(changes)]
        step = _sum(ordered, [change.share for change in ordered], self.total)
        self._advance(step)
        for member, change in changes.items():
            if member != me:
                self._rate.heard(change)
        if me not in changes:
            return step
        assert me is not None
        return _sum([step, changes[me]], [1, -1], self.total)

    def correct(self, correction: Change) -> None:
        self._own.add(correction)

    def finish(self, changes: Mapping[int, Change], buffers: Sequence[torch.Tensor]) -> None:
        """Merge the last messages, and set the model's weights and buffers to the result."""
        ordered = [changes[member] for member in sorted(changes)]
        whole = math.fsum(change.share for change in ordered)
        shares = [change.share / whole for change in ordered]
        self._advance(_sum(ordered, shares, self.total))
        self.reset()
        start = 0
        for buffer in buffers:
            stop = start + _size([buffer])
            if ordered and stop > start:
                raw = [bytearray(change.buffers[start:stop]) for change in ordered]
                copies = [torch.frombuffer(each, dtype=buffer.dtype) for each in raw]
                buffer.detach().copy_(_merged_buffer(copies, shares).view(buffer.shape))
            start = stop

    def reset(self) -> None:
        """Set this member's weights to the shared ones."""
        self._own.assign(self.shared)

    def rebase(self) -> None:
        """Set the shared weights to this member's. Only a member that is alone may."""
        self._own.copy_to(self.shared)

    @property
    def _last_kind(self) -> Kind:
        return Kind.EXACT if self._settings.lossless else Kind.COARSE

    def _share(self, speed: float, others: Sequence[float]) -> float:
        if self._settings.outer_rate is not None:
            return self._settings.outer_rate / (1 + len(others))
        return self._rate.share(speed, others)

    def _advance(self, step: Change) -> None:
        self.shared.numpy()[slice(None) if step.positions is None else step.positions] += step.values

    def _unsent(self) -> Iterator[tuple[int, torch.Tensor]]:
        """`own - shared` in pieces, each with its start."""
        sample, stride = [], self._rate.stride
        for start, piece in self._own.minus(self.shared):
            sample.append(_sane(piece[-start % stride :: stride].to("cpu", torch.float32, copy=True).numpy()))
            yield start, piece
        self._rate.saw(np.concatenate(sample))

    def _largest(self, count: int) -> tuple[Positions, Floats]:
        width = 1 << max((self.total // (CANDIDATES * count)).bit_length() - 1, 0)
        found: list[tuple[Positions, Floats]] = []
        for start, piece in self._unsent():
            padded = torch.nn.functional.pad(piece, (0, -len(piece) % width)) if len(piece) % width else piece
            blocks = padded.view(-1, width)
            where = blocks.abs().max(dim=1, keepdim=True).indices
            what = blocks.gather(1, where).view(-1).float().cpu().numpy()
            found.append((where.view(-1).cpu().numpy() + np.arange(start, start + len(padded), width), what))
        positions, values = (np.concatenate(column) for column in zip(*found, strict=True))
        sizes = np.abs(_sane(values))
        keep = np.sort(np.argpartition(sizes, -count)[-count:]) if count < len(sizes) else np.arange(len(sizes))
        keep = keep[sizes[keep] >= messages.SMALLEST]
        return positions[keep], values[keep]

    def _dense(self, kind: Kind, share: float) -> bytes:
        parts = [messages.head(kind, share, self.total)]
        for _, piece in self._unsent():
            values = _sane(piece.cpu().float().numpy())
            parts.append(values.astype("<f4").tobytes() if kind is Kind.EXACT else messages.coarse(values))
        return b"".join(parts)


def _sum(changes: Sequence[Change], shares: Sequence[float], total: int) -> Change:
    """Each product and each sum is a numpy operation of its own, in a fixed order, so IEEE 754 fixes every bit."""
    sparse = [change.positions for change in changes if change.positions is not None]
    positions = None
    if len(sparse) == len(changes):
        positions = np.sort(np.concatenate([np.empty(0, np.int64), *sparse]), kind="stable")
        positions = positions[np.diff(positions, prepend=-1) > 0]
    values = np.zeros(total if positions is None else len(positions), np.float32)
    for change, share in zip(changes, shares, strict=True):
        term = change.values * np.float32(share)
        if change.positions is None:
            values += term
        else:
            values[change.positions if positions is None else np.searchsorted(positions, change.positions)] += term
    return Change(values, positions)


def _merged_buffer(copies: Sequence[torch.Tensor], shares: Sequence[float]) -> torch.Tensor:
    """The mean of the finite values. Counters, and values that are finite nowhere, come from the fastest member."""
    fastest = copies[shares.index(max(shares))]
    if not fastest.is_floating_point():
        return fastest
    wide = [copy.double().numpy() for copy in copies]
    total, weight = np.zeros(len(fastest)), np.zeros(len(fastest))
    for values, share in zip(wide, shares, strict=True):
        finite = np.isfinite(values)
        total += np.where(finite, values, 0) * share
        weight += finite * share
    keep = (weight == 0) | np.logical_and.reduce([values == wide[0] for values in wide])
    mean = torch.from_numpy(total / np.where(keep, 1, weight)).to(fastest.dtype)
    return torch.where(torch.from_numpy(keep), fastest, mean)


def _sane(values: Floats) -> Floats:
    if not messages.in_range(values):
        raise Diverged
    return values


def _size(buffers: Sequence[torch.Tensor]) -> int:
    return sum(buffer.numel() * buffer.element_size() for buffer in buffers)


def _bytes(buffer: torch.Tensor) -> bytes:
    packed = torch.empty(buffer.numel(), dtype=buffer.dtype, device="cpu").copy_(buffer.detach().reshape(-1))
    return packed.view(torch.uint8).numpy().tobytes()
