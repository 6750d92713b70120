"""The versions that are kept under one name, and making a new one."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence

from p2psync import _torch
from p2psync._format import manifest
from p2psync._format.slots import memory_key
from p2psync._staging import ALIGNMENT, Stager, Streams
from p2psync._staging.pool import hide_from_forks
from p2psync._store.history import History
from p2psync._store.leases import choose_victim
from p2psync._store.live import Verify
from p2psync._store.served import in_memory
from p2psync._store.snapshot import Snapshot
from p2psync._torch import Device, Tensor

# A copy goes in windows, so that a waiting peer sees it advance. Each window waits for the GPU's queue anew,
# so after the first they are as large as can be copied in this time.
FIRST_WINDOW_BYTES = 256 << 20
_WINDOW_S = 2.0


def first_gpu(placements: Sequence[tuple[Tensor, int]]) -> Device | None:
    return next((tensor.device for tensor, _ in placements if tensor.is_cuda), None)


def _copies_in(data: memoryview, placements: Sequence[tuple[Tensor, int]]) -> Callable[[Tensor], Tensor]:
    """A tensor that was not copied as it is, such as one of torch's quantized ones, stands for itself."""
    offsets: dict[object, int] = {}

    def copy_of(tensor: Tensor) -> Tensor:
        if not offsets:
            offsets.update((memory_key(placed), at) for placed, at in placements if placed.numel())
        if (at := offsets.get(memory_key(tensor))) is None:
            return tensor
        flat: Tensor = _torch.in_use().frombuffer(data, dtype=tensor.dtype, count=tensor.numel(), offset=at)
        return flat.view(tensor.shape)

    return copy_of


class Versions:
    """Any thread may use it."""

    def __init__(self, stager: Stager, keep: int) -> None:
        self.stager = stager
        self.keep = keep
        self.snapshots: tuple[Snapshot, ...] = ()
        """Oldest first. It is replaced and never changed, so reading it takes no lock."""
        self.history = History()
        self._lock = threading.Lock()
        self._publishing = threading.Lock()

    def publish(
        self,
        state: object,
        step: int,
        streams: Streams,
        advance: Callable[[], object] = lambda: None,
        verify: Verify | None = None,
    ) -> Snapshot:
        """Copy the state and make it current. Blocks for the copy. A state that is refused changes nothing."""
        head, bounds, placed = manifest.draft(state)
        snapshot = Snapshot(step, head, bounds, placed.dtypes())
        self.stager.check_readable((tensor.device for tensor in placed.tensors.tensors if tensor.is_cuda), streams)
        with self._publishing:
            earlier = self.snapshots
            victims = self._victims()
            self.stager.check_room(bounds[-1], freeing=sum(victim.bounds[-1] for victim in victims))
            try:
                # Evicting first lets the new version reuse the old one's memory. A peer that asks meanwhile
                # is given the new version, and waits for its copy.
                self.remove(victims.__contains__, adding=snapshot)
                data = self._copy(placed, snapshot, streams, advance)
                if verify is not None:
                    verify(_copies_in(data, placed.tensors))
                snapshot.fill(in_memory(data))
            except BaseException:
                if earlier and earlier[-1] not in self.snapshots:  # or followers would be rolled back
                    for old in earlier:
                        old.superseded = True
                self.discard(snapshot)
                raise
        return snapshot

    def discard(self, snapshot: Snapshot) -> None:
        self.remove(lambda other: other is snapshot)

    def remove(self, doomed: Callable[[Snapshot], bool], *, adding: Snapshot | None = None) -> None:
        with self._lock:
            removed = [snapshot for snapshot in self.snapshots if doomed(snapshot)]
            self.snapshots = tuple(one for one in (*self.snapshots, adding) if one and one not in removed)
        heir = next((snapshot for snapshot in reversed(self.snapshots) if snapshot.version), None)
        for snapshot in removed:
            if heir is not None and heir.created > snapshot.created:
                heir.leases.inherit(snapshot.leases)
            snapshot.retire()

    def _victims(self) -> list[Snapshot]:
        kept, victims, now = list(self.snapshots), [], time.monotonic()
        while len(kept) >= self.keep:
            victims.append(kept.pop(choose_victim([old.leases.demand(now) for old in kept])))
        return victims

    def _copy(
        self, placed: manifest.Placed, snapshot: Snapshot, streams: Streams, advance: Callable[[], object]
    ) -> memoryview:
        data = self.stager.allocate(snapshot.bounds[-1], pin_for=first_gpu(placed.tensors))
        hide_from_forks(data)  # or the next copy into this memory would pause training many times as long
        size, runs = FIRST_WINDOW_BYTES, [(run.source, at) for run, at in placed.runs]
        while (start := snapshot.copied_bytes) < len(data):
            began = time.monotonic()
            self.stager.gather(placed.tensors, window := data[start : start + size], streams, start=start)
            self.stager.gather_bytes(runs, window, start=start)
            snapshot.copied_bytes += len(window)
            advance()
            size = max(FIRST_WINDOW_BYTES, int(size * _WINDOW_S / (time.monotonic() - began)) // ALIGNMENT * ALIGNMENT)
        return data
