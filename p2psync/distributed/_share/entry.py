"""Stopping the ranks just after a checkpoint, so that a newcomer can enter with no step lost."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import trio

from p2psync._collectives.job.job import Job
from p2psync._collectives.job.messages import Call
from p2psync._tasks import race
from p2psync.distributed._share.folder import SharedFolder
from p2psync.distributed._share.index import covers
from p2psync.distributed._share.ledger import QUIET_S, Checkpoint
from p2psync.distributed._share.steps import Reductions

_REDUCTIONS = ("all_reduce", "reduce_scatter")
# Ranks have had their signal this long after a notice.
_SIGNAL_S = 0.5
# A script that seldom reduces gets this long for the rest of a save, such as Lightning's last.ckpt after its best.
_REST_OF_A_SAVE_S = 60.0


class Entry:
    """For one generation. Use it in the trio thread, but for `passes`."""

    def __init__(self, folders: Sequence[SharedFolder], ranks: Iterable[int]) -> None:
        self._folders, self._states = folders, [folder.state for folder in folders]
        self.reductions = Reductions(ranks)
        self._before: list[Checkpoint] | None = None  # while a newcomer waits: the saves that it does not enter after
        self.held_ranks = 0

    def passes(self, call: Call) -> bool:
        if call.kind not in _REDUCTIONS or not (call.inputs and "float" in call.inputs[0]):
            return True
        if any(state.is_awaited for state in self._states):
            return False
        self.reductions.note(call.rank)
        return True

    async def detain(self, job: Job, call: Call) -> None:
        """A step's gradients are about to be reduced. If a checkpoint has come since the last, that is not to be."""
        try:
            await self._look()
        finally:
            self.reductions.note(call.rank)
        self.held_ranks += 1
        try:
            still_since = trio.current_time()
            while self._before is not None and (new := self._new(self._saves())):
                if job.notice:  # a script that ends its step when it gets the signal needs this call for that
                    return await trio.sleep(_SIGNAL_S)
                if any(state.is_moving for state in self._states):
                    still_since = trio.current_time()
                elif trio.current_time() > still_since + 3 * QUIET_S:  # it was no whole checkpoint after all
                    self._before += new
                await self._changed()
        finally:
            self.held_ranks -= 1

    async def next_checkpoint(self, on_watching: Callable[[], object]) -> None:
        """Returns once it is whole and on every machine. The ranks here are then held, until they are ended."""
        self._announce(is_awaiting=True)
        try:
            await self._look()
            self._before, deadline = self._saves(), float("inf")
            on_watching()
            while True:
                if self._is_there():
                    deadline = min(deadline, trio.current_time() + _REST_OF_A_SAVE_S)
                    if self.held_ranks or not self.reductions.count or trio.current_time() > deadline:
                        return
                await self._changed()
        except BaseException:
            self._before = None
            self._announce(is_awaiting=False)
            raise

    def _is_there(self) -> bool:
        states = self._states
        return (
            bool(self._new(it for state in states for it in state.whole))
            and not self._new(it for state in states for it in state.unsettled)
            and not any(status.is_saving for state in states for status in (state.status, *state.in_line))
            and all(covers(state.heard(it).seen, state.index.seen) for state in states for it in state.fellows)
        )

    def _saves(self) -> list[Checkpoint]:
        return [it for state in self._states for it in (*state.whole, *state.unsettled)]

    def _new(self, saves: Iterable[Checkpoint]) -> list[Checkpoint]:
        """No script resumes from an export that is far smaller than its checkpoints."""
        known = {it.moment for it in self._before or ()}
        own = (it for it in self._before or () if it.step >= 0)
        largest = max(own, key=lambda it: it.size, default=None)
        return [it for it in saves if it.moment not in known and (largest is None or it.is_like(largest))]

    def _announce(self, *, is_awaiting: bool) -> None:
        for state in self._states:
            state.tell(is_awaiting=is_awaiting)

    async def _look(self) -> None:
        for folder in self._folders:
            await folder.look()

    async def _changed(self) -> None:
        await race(*(state.changed for state in self._states))
