"""A live run that averages: the training thread's side. Of several ranks, the first is the member."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from p2psync._errors import NoStateError, ProtocolError, StalledError, StateMismatchError, SyncError, combine
from p2psync._group import Way
from p2psync._node import api
from p2psync._signals import uninterrupted
from p2psync._training.averaging.batches import Witness
from p2psync._training.averaging.member import Member, News
from p2psync._training.averaging.method_settings import Averaging
from p2psync._training.averaging.method_weights import Weights
from p2psync._training.averaging.presence import Presence
from p2psync._training.averaging.report import Accounts
from p2psync._training.averaging.subjects import Subjects
from p2psync._training.live_run import Activity, Block, LiveRun
from p2psync._training.ranks import Ranks
from p2psync._training.state import Parts
from p2psync._wire.ticket import parse_ticket, split_tickets

logger = logging.getLogger("p2psync")

_POLL_S = 0.01
_TELL_AFTER_S = 10.0
# A member's speed is the median of so many steps, which leaves out an evaluation between two of them.
_STEPS_TIMED = 15


class AveragedRun(LiveRun):
    def __init__(
        self, parts: Parts, step: int, core: api.Core, name: str, settings: Averaging | None, ranks: Ranks
    ) -> None:
        """With no settings it has the defaults, or those of the group that it joins."""
        self._subjects = Subjects(parts)
        super().__init__(parts, step)
        self._core, self._name, self._ranks, self._asked = core, name, ranks, settings
        self._weights = Weights(self._subjects.weights)
        self.accounts, self.witness = Accounts(), Witness()
        self._watched: torch.nn.Module | None = self._subjects.model
        self.member = 0
        self.ahead = 0
        self._member: Member | None = None
        self._presence: Presence | None = None
        self._is_averaging = self._was_served = False
        self._step_times: deque[float] = deque(maxlen=_STEPS_TIMED)
        self._last_step_at = time.monotonic()
        self._enter(None, settings or Averaging())

    @property
    def run_step(self) -> int:
        return self.step + self.ahead

    # Blocks

    def begin(self, block: Block) -> None:
        super().begin(block)
        if self._member is not None and block.activity is not Activity.UPDATING:
            self._member.pauses += 1

    def end(self, block: Block, error: BaseException | None) -> None:
        steps = 1 if block.final_step is None else block.final_step - self.step
        if error is None and block.activity is Activity.UPDATING and steps > 0 and self._is_averaging:
            try:
                self._after_steps(steps)
            except BaseException as failure:
                super().end(block, failure)
                raise
        super().end(block, error)
        if self._was_served and self._is_averaging:  # as this block ended, or since the last
            self._watch_batches()

    @contextlib.contextmanager
    def hold_still(self, step: int | None, patience: api.Patience) -> Iterator[api.Still | None]:
        with super().hold_still(step, patience) as still:
            self._was_served = True
            yield still

    def show_batches(self) -> None:
        """They will be given to `witness.see`, as the model's own inputs may not be the batches."""
        self._watched = None
        self._watch_batches()

    def _watch_batches(self) -> None:
        self._was_served = False
        if self._member is not None:
            self.witness.watch(self._watched)

    def _after_steps(self, steps: int) -> None:
        now, member = time.monotonic(), self._member
        self._step_times.append(max(now - self._last_step_at, 1e-6) / steps)
        self._last_step_at = now
        self._subjects.check_unchanged()
        self._apply(self.step + steps, contextlib.nullcontext)
        if member is not None:
            member.note_steps(steps, statistics.median(self._step_times))

    def _apply(self, step: int, block: Callable[[], contextlib.AbstractContextManager[object]]) -> None:
        """Bring in what has been merged, on all ranks."""
        member, news, began = self._member, News(), time.monotonic()
        if member is not None:
            member.run_step = step + self.ahead
            news = member.take_news()  # it may move `run_step` on
        ahead = member.run_step - step if member else 0
        count, resets, self.ahead = self._tell_ranks(len(news.corrections), news.resets, ahead)
        if not (count or resets):
            return
        with uninterrupted("a round"), block():
            if resets:
                if member is not None:
                    member.reset()
                self._ranks.broadcast_into(self._subjects.weights)
            else:
                changes = self._ranks.first([correction.change for correction in news.corrections])
                # On a GPU, the method's next read waits only for what the method itself has written.
                add = member.shared.method.correct if member else self._weights.add
                for change in changes:
                    add(change)
            if member is not None and not resets:
                member.note_applied(news.corrections, held := time.monotonic() - began)
                for each in news.corrections:
                    report = each.mark.round, each.members, each.sent_bytes, each.received_bytes, each.offered_at
                    self.accounts.record(*report, held / count)
            (self.ahead,) = self._tell_ranks(member.run_step - step if member else 0)

    def _tell_ranks(self, *numbers: int) -> Sequence[int]:
        if self._ranks.size == 1:
            return numbers
        tensor = torch.tensor(numbers, dtype=torch.int64, device=self._subjects.weights[0].device)
        self._ranks.broadcast_into([tensor])
        return tensor.tolist()

    def _wait_until(self, is_done: Callable[[Member], bool], timeout: float | None, what: str) -> None:
        """Rounds are applied meanwhile. The other ranks hear from the first throughout, so no collective times out."""
        began = time.monotonic()
        while True:
            with self._ranks.together():
                if self._member is not None:
                    self._member.take_news()  # for its fault
                    if timeout is not None and time.monotonic() - began > timeout:
                        raise StalledError(f"the timeout ran out while {what}")
                self._core.check_usable()
            self._apply(self.step, functools.partial(self.block, Activity.PAUSED, mends=False))
            if self._tell_ranks(self._member is not None and is_done(self._member))[0]:
                return
            time.sleep(_POLL_S)

    # Coming and going

    def _enter(self, ways: Sequence[Way] | None, settings: Averaging, progress: api.ProgressOption = False) -> None:
        self.leave()
        with self._ranks.together() if ways else contextlib.nullcontext():
            if self._ranks.rank == 0:
                member = Member(self._core, self._name, self, self._subjects.weights, settings, self.witness)
                member.run_step, member.progress = self.run_step, progress
                presence = Presence(self._core, member)
                self._core.run(functools.partial(presence.enter, ways))
                self._member, self._presence = member, presence
                terms = {"settings": dataclasses.asdict(settings), "weights": self._weights.total}
                self._core.publish(f"{self._name}.averaging", terms, 0)
        self._is_averaging = True
        self._watch_batches()

    def leave(self) -> None:
        presence, self._presence, self._member, self._is_averaging = self._presence, None, None, False
        self.witness.stop()
        if presence is not None:
            self._core.unpublish(f"{self._name}.averaging")
            self._core.run(presence.leave)

    def ask_to_join(self, peers: Sequence[str], timeout: float | None) -> Averaging:
        """Before anything is loaded: the settings of the peers' group, if this run may join it."""
        settings = None
        with self._ranks.together():
            if self._ranks.rank == 0:
                if self._member is not None and self.accounts.last is not None and self._member.rounds.known:
                    raise SyncError("this run is a member of a group already, and takes its rounds by itself.")
                settings = self._settings_of([one for text in peers for one in split_tickets(text)], timeout)
        return self._ranks.first(settings) or Averaging()

    def _settings_of(self, tickets: Sequence[str], timeout: float | None) -> Averaging:
        errors: list[SyncError] = []
        for ticket in tickets:
            try:
                request = api.Request(peers=[ticket], name=f"{self._name}.averaging", timeout=timeout)
                return self._fitting(self._core.fetch(request).state)
            except NoStateError:
                self._core.peek(api.Request(peers=[ticket], name=self._name, timeout=timeout))
                errors.append(
                    StateMismatchError(
                        "the peer does not average, or has finished. Give every member average=True, or leave it out "
                        "here to take over the peer's state and train apart."
                    )
                )
            except SyncError as error:
                errors.append(error)
        raise combine(errors, "no member could be joined")

    def _fitting(self, terms: dict[str, Any]) -> Averaging:
        try:
            settings, weights = Averaging(**terms["settings"]), int(terms["weights"])
        except (TypeError, ValueError, KeyError):
            raise ProtocolError("the peer averages with settings that are unknown here. Upgrade p2psync.") from None
        if self._asked not in (None, settings):
            raise StateMismatchError(
                f"the peer averages with {settings}, and this run asks for {self._asked}. Pass average=True to take "
                "the group's settings."
            )
        if weights != self._weights.total:
            raise StateMismatchError(
                f"the peer trains {weights:,} weights, and this run {self._weights.total:,}. Build the same model, "
                "and freeze the same parameters."
            )
        return settings

    def join(
        self, peers: Sequence[str], settings: Averaging, timeout: float | None, progress: api.ProgressOption
    ) -> None:
        """After the hand-over: enter the peers' group, take the shared state, and catch up."""
        ways = [Way(parse_ticket(one)) for text in peers for one in split_tickets(text)]
        self.ahead = 0
        try:
            with self._ranks.together():
                self._subjects.check_finite()
            self._enter(ways, settings, progress)
            self._wait_until(Member.has_joined, timeout, "catching up with the group. Load again to go on.")
        except BaseException:
            with contextlib.suppress(SyncError):
                self._enter(None, self._asked or Averaging())
            raise
        (self.member,) = self._tell_ranks(self._member.rounds.status.member if self._member else 0)
        self._last_step_at = time.monotonic()

    def finish(self, timeout: float | None) -> None:
        if not self._is_averaging:
            return
        member, buffers, tell_at = self._member, self._subjects.buffers(), time.monotonic() + _TELL_AFTER_S

        def has_finished(member: Member) -> bool:
            nonlocal tell_at
            if time.monotonic() > tell_at and self._presence and (names := self._presence.awaited()):
                tell_at = float("inf")
                logger.warning("averaging: waiting for %s to finish too.", ", ".join(names))
            return member.has_finished()

        if member is not None:
            member.run_step = self.run_step
            member.end([buffer.detach().to("cpu", copy=True) for buffer in buffers])
        self._wait_until(has_finished, timeout, "waiting for the other members to finish. Call finish again to go on.")
        with uninterrupted("the last merge"), self.block(Activity.PAUSED, mends=False):
            if member is not None and member.shared.final:
                for buffer, final in zip(buffers, member.shared.buffers, strict=True):
                    buffer.detach().copy_(final)
            elif member is not None:
                logger.warning("averaging: this member has finished alone, so its model is its own.")
            self._ranks.broadcast_into(buffers)
            self.jump(self.step)
        self.leave()
