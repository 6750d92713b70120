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
# The mean of two equally trained models is worse than either once their weights differ by this part of their size.
FAR_APART = 0.35


class Diverged(Exception):
    """This member's weights are not finite, so it has nothing to give."""


class Method:
    """One member's side. The shared weights start as its own.

    Only `correct` and `reset` write to the model, so training waits for those alone. Make one call at a time,
    except that `read` may run beside any, and `correct` beside `merge`. Apply every correction before proposing.
    """

    def __init__(self, weights: Sequence[torch.Tensor], settings: Averaging) -> None:
        self._own, self._settings = Weights(weights), settings
        self.total = self._own.total
        self._rate = Rate(self.total)
        self._rounds = 0  # since its own weights were the shared ones
        wide = any(tensor.dtype is torch.float64 for tensor in weights)
        self.shared = torch.empty(self.total, dtype=torch.float64 if wide else torch.float32, device="cpu")
        """On the host, end to end. Every member has the same bits here."""
        self.rebase()

    @property
    def largest_message(self) -> int:
        if self._settings.lossless:
            return messages.size_of(Kind.EXACT, self.total, self.total)
        return messages.size_of(Kind.SPARSE, -(-self.total // DENSEST), self.total)

    @property
    def last_message_size(self) -> int:
        return messages.size_of(self._last_kind, self.total, self.total)

    def propose(self, budget: int, speed: float, others: Sequence[float]) -> bytes:
        """The largest changes that fit in `budget` bytes, and at least one.

        `speed` is this member's, and `others` are those of the others that train, all in one unit.

        This only reads the weights, and training may go on meanwhile: a value from between two steps is as good as any.
        """
        count = max(messages.count_within(min(budget, self.largest_message), self.total), 1)
        share = self._share(speed, others, 1 if self._settings.lossless else count / self.total)
        with self._own.beside_training():
            if self._settings.lossless:
                return self._dense(Kind.EXACT, share)
            positions, values = self._largest(count)
        return messages.head(Kind.SPARSE, share, len(values)) + messages.sparse(positions, values, self.total)

    def propose_last(self, speed: float, others: Sequence[float]) -> bytes:
        """All that this member has not yet sent. After the round with all such messages, `reset`."""
        return self._dense(self._last_kind, speed / (speed + sum(others)), speed * (1 + self._rounds))

    def read(self, data: bytes | bytearray | memoryview) -> Change:
        """Check and decode a message, this member's own included. Raises ProtocolError."""
        return messages.read(data, self.total)

    def merge(self, changes: Mapping[int, Change], me: int | None) -> Change:
        """Add a round's changes, by member, to the shared weights. Returns what `correct` must add to this member's."""
        ordered = [changes[member] for member in sorted(changes)]
        step = _sum(ordered, self._shares(ordered), self.total)
        self.shared.numpy()[slice(None) if step.positions is None else step.positions] += step.values
        self._rounds += 1
        for member, change in changes.items():
            if member != me:
                self._rate.heard(change)
        if me not in changes:
            return step
        assert me is not None
        return _sum([step, changes[me]], [1, -1], self.total)

    def correct(self, correction: Change) -> None:
        self._own.add(correction)

    def reset(self) -> None:
        """Set this member's weights to the shared ones."""
        self._own.assign(self.shared)
        self._rounds = 0

    def rebase(self) -> None:
        """Set the shared weights to this member's. Only a member that is alone may."""
        self._own.copy_to(self.shared)
        self._rounds = 0

    @property
    def _last_kind(self) -> Kind:
        return Kind.EXACT if self._settings.lossless else Kind.COARSE

    def _share(self, speed: float, others: Sequence[float], density: float) -> float:
        if self._settings.outer_rate is not None:
            return self._settings.outer_rate / (1 + len(others))
        return self._rate.share(speed, others, density)

    def _shares(self, changes: Sequence[Change]) -> list[float]:
        """Last messages pool their shares, and split them by work among those that are close to the one with the most.

        On a starved link members drift apart. A member that has done less must be closer, since its model is worse.
        """
        last = [change for change in changes if change.work]
        if len(last) < 2:
            return [change.share for change in changes]
        best, sample = max(last, key=lambda change: change.work), slice(None, None, self._rate.stride)
        limit = FAR_APART * _middle(self.shared.numpy()[sample] + best.values[sample])

        def counted(change: Change) -> float:
            work = change.work / best.work
            return work if _middle(change.values[sample] - best.values[sample]) <= limit * work * work else 0.0

        scale = math.fsum(change.share for change in last) / math.fsum(map(counted, last))
        return [scale * counted(change) if change.work else change.share for change in changes]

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

    def _dense(self, kind: Kind, share: float, work: float = 0.0) -> bytes:
        parts = [messages.head(kind, share, self.total, work)]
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


def _middle(values: Floats) -> float:
    """The median size of those that are not zero. Unlike a norm, it has no sum whose order could differ."""
    sizes = np.abs(values)
    sizes = sizes[sizes >= messages.SMALLEST]
    return float(np.partition(sizes, len(sizes) // 2)[len(sizes) // 2]) if len(sizes) else 0.0


def _sane(values: Floats) -> Floats:
    if not messages.in_range(values):
        raise Diverged
    return values
