"""A member's state: which rounds it has merged, what it offers next, and what its training has yet to apply.

Three kinds of thread meet here. The node's loop decides and sends, a worker does the arithmetic and the fetching, and
the training thread calls the methods under its heading. `Shared.lock` is taken before `_lock`, and never by the loop.
"""

from __future__ import annotations

import functools
import logging
import secrets
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from p2psync._channel.health import BUSY_TIMEOUTS
from p2psync._delivery.destinations import InPlace
from p2psync._errors import SyncError
from p2psync._net.dial.dialer import Dialer
from p2psync._node import api
from p2psync._staging import Streams
from p2psync._threads import Stop, Stopped
from p2psync._training.averaging import pace
from p2psync._training.averaging.batches import Witness
from p2psync._training.averaging.history import Entry
from p2psync._training.averaging.mesh import Link
from p2psync._training.averaging.messages import (
    ENDING,
    FINISHED,
    GIVEN,
    ID_BYTES,
    JOINING,
    TRAINING,
    UNNUMBERED,
    Mark,
    Message,
    Offer,
)
from p2psync._training.averaging.method import Diverged
from p2psync._training.averaging.method_settings import Averaging
from p2psync._training.averaging.rounds import Rounds, Send
from p2psync._training.averaging.shared import Correction, Shared, mark_in
from p2psync._training.live_run import LiveRun

logger = logging.getLogger("p2psync")

# Rounds are kept, and corrections wait, up to the size of the shared state but at least this much.
_LEAST_KEPT_BYTES = 64 << 20
# Offers are spaced so that applying rounds holds training for about this share of the time.
_HELD_SHARE = 0.02
# No offer is put off for longer than this, or else the others' rounds could keep a member from ever making one.
_SPACING_S = 2.0
# A training thread that hangs cannot be told from one that evaluates. After so many stall timeouts with no step, and so
# many of its usual steps, the others finish without it.
_IDLE_TIMEOUTS, _IDLE_STEPS = BUSY_TIMEOUTS, 4


class News(NamedTuple):
    """For the training thread."""

    corrections: Sequence[Correction] = ()
    resets: bool = False
    """Its weights are to be set to the shared ones, by `reset`."""


class Member:
    def __init__(
        self,
        core: api.Core,
        name: str,
        run: LiveRun,
        weights: Sequence[torch.Tensor],
        settings: Averaging,
        witness: Witness,
    ) -> None:
        self._core, self.name, self._run, self._device = core, f"{name}.shared", run, weights[0].device
        self.shared = Shared(weights, settings, self._pin_for_a_fetch)
        self.witness = witness
        self._limit = max(_LEAST_KEPT_BYTES, 2 * self.shared.method.shared.nbytes)
        self._lock = threading.Lock()
        self._corrections: list[Correction] = []
        self._waiting_bytes = 0
        self._must_reset = self._was_reset = False
        self._is_adrift = False  # its own weights are the shared state, and are copied only when somebody wants that
        self._steps = 0  # since its last offer
        self._step_time = self._work_time = self._proposing_time = 0.0
        self._stepped_at = time.monotonic()
        self._deliveries: Sequence[pace.Delivery] = ()
        self._offer_at = self._offer_by = 0.0
        self._is_fresh = False  # a step has ended since the last offer, with every correction applied
        self._offered: dict[int, tuple[float, int]] = {}  # when, and to how many, by serial
        self._serial = 0
        self._has_given = self._has_diverged = False
        self._streams = Streams.capture()
        self.run_step = self.pauses = 0
        self.progress: api.ProgressOption = False
        self.fault: Exception | None = None

    # In the node's loop

    def begin(self, me: bytes, key: bytes, wake: Callable[[], None], *, is_founder: bool) -> None:
        """`key` opens the shared state. `wake` has the loop call `review` soon, and is for any thread."""
        self.rounds, self._wake = Rounds(me, key, self._limit, is_founder=is_founder), wake
        if is_founder:
            self._drift()

    def review(self, members: set[bytes], heard: Mapping[bytes, Link]) -> list[Send]:
        is_receiving = any(link.arriving for link in heard.values())
        patience = max(_IDLE_TIMEOUTS * self._core.settings.stall_timeout, _IDLE_STEPS * self._step_time)
        with self._lock:
            if self.rounds.status.stage == TRAINING and time.monotonic() - self._stepped_at > patience:
                self.rounds.change(stage=JOINING)
            self._deliveries = [link.delivery for link in heard.values() if link.delivery]
            return self.rounds.step(time.monotonic(), members, heard.keys(), is_receiving=is_receiving)

    def forget(self, member: bytes) -> None:
        with self._lock:
            self.rounds.forget(member)

    def next_work(self) -> tuple[list[bytes], bool, Callable[[Stop], object] | None]:
        """The members to `fetch` from, and whether that is the final state. Or else a job for a worker, if any."""
        with self._lock:
            sources, is_final = self._sources()
            return sources, is_final, None if sources else self._next_job()

    def _sources(self) -> tuple[list[bytes], bool]:
        rounds = self.rounds
        if rounds.status.stage >= ENDING and (source := rounds.final_source()):
            return [source], True
        return rounds.sources() if rounds.history is None and not self.shared.final else [], False

    def _next_job(self) -> Callable[[Stop], object] | None:
        rounds, history, mark = self.rounds, self.rounds.history, self.shared.mark
        if history is None or mark is None or self.shared.final:
            return None
        if mark.id not in history:
            rounds.discard("this member has not kept up with the rounds")
            return None
        stage, is_settled = rounds.status.stage, not (self._corrections or self._must_reset)
        if is_settled and rounds.pending is None and rounds.is_in_step:
            entries = history.after(mark.id)
            if any(offer.author == rounds.me for entry in entries for offer in entry.offers):
                return self._merge
            if stage == TRAINING and self._is_fresh and len(entries) <= pace.IN_STEP and not self._run.is_paused:
                return functools.partial(self._propose, is_last=False)
            if stage == ENDING and not (self._has_given or entries or rounds.at_stage(TRAINING)):
                return functools.partial(self._propose, is_last=True)
        return self._merge if mark != history.head else None

    # On other threads

    def receive(self, sender: bytes, message: Message) -> None:
        if isinstance(message, Offer):
            self.shared.method.read(message.payload)  # so that no round names what cannot be merged
            message.id  # noqa: B018 (it hashes, which is not for under the lock)
        with self._lock:
            self.rounds.receive(sender, message)
        self._wake()

    def fetch(self, source: bytes, dialer: Dialer, is_final: bool, stop: Stop) -> None:
        shared = self.shared

        def check(*_: object) -> None:
            stop.check()
            if source not in self.rounds.known:
                raise Stopped

        with shared.lock:
            if self.rounds.history is None:
                shared.move_to(None)
        target = {"weights": shared.method.shared, **({"buffers": shared.buffers} if is_final else {})}
        into = InPlace(target, None if is_final else ["weights", "mark"])
        request = api.Request(peers=[dialer], destination=into, name=self.name, progress=self.progress, watch=check)
        with self._core.prepare(request) as prepared, shared.lock:
            if not is_final and self.rounds.history is not None:  # it has gone on alone meanwhile
                return
            state = prepared.commit().state
            with self._lock:
                shared.move_to(mark := mark_in(state))
                self.rounds.start_at(mark)
                self._is_adrift, self._must_reset, self._corrections, self._offered = False, True, [], {}
                if is_final:
                    shared.final = state["final"]
                    self.rounds.change(stage=FINISHED, final=shared.final)

    def _merge(self, stop: Stop) -> None:
        shared, began = self.shared, time.monotonic()
        with self._lock:
            history, mark = self.rounds.history, shared.mark
            entries = history.after(mark.id) if history is not None and mark and mark.id in history else []
        for entry in entries:
            stop.check()
            with shared.lock:
                if shared.mark is None or shared.mark.id != entry.round.parent or shared.final:
                    return
                self._merge_one(entry)
                if entries[-1].mark.round - (number := entry.mark.round) <= pace.IN_STEP:
                    self._work_time = (time.monotonic() - began) / len(entries)
                    digest = shared.hash() if number % shared.hashed_every == 0 else None
                    with self._lock:
                        self.rounds.note_applied(entry.mark, digest)

    def _merge_one(self, entry: Entry) -> None:
        offers, me = entry.offers, self.rounds.me
        mine = next((at for at, each in enumerate(offers) if each.author == me and each.serial in self._offered), None)
        change = self.shared.merge(entry, mine)
        sizes = [len(offer.payload) for offer in offers]
        offered_at, receivers = (None, 0) if mine is None else self._offered[offers[mine].serial]
        own = 0 if mine is None else sizes[mine]
        members = tuple(offer.member for offer in offers)
        with self._lock:
            self._corrections.append(
                Correction(change, entry.mark, members, own * receivers, sum(sizes) - own, offered_at)
            )
            self._waiting_bytes = self._corrections[-1].size + (self._waiting_bytes if self._corrections[1:] else 0)
            if self._must_reset or (self._waiting_bytes > self._limit and len(self._corrections) > 2):
                self._must_reset, self._corrections = True, []

    def _propose(self, _: Stop, *, is_last: bool) -> None:
        rounds, method, began, pauses = self.rounds, self.shared.method, time.monotonic(), self.pauses
        with self.shared.lock:
            with self._lock:
                if (mark := self.shared.mark) is None or not rounds.is_in_step or self._must_reset:
                    return
                if self._run.is_paused and not is_last:
                    return
                steps, run_step, self._is_fresh = self._steps, self.run_step, False
                speed, others = rounds.status.speed, rounds.other_speeds(at_end=is_last)
            try:
                with self._streams.activate(self._device):
                    if is_last:
                        payload = method.propose_last(speed, others)
                    else:
                        size = pace.budget(self._deliveries, self._step_time, self._work_time + self._proposing_time)
                        payload = method.propose(size, speed, others)
            except Diverged:
                return self._note_divergence(is_last=is_last)
        self._serial, self._proposing_time = self._serial + 1, time.monotonic() - began
        offer = Offer(rounds.me, rounds.status.member, self._serial, mark.id, steps, run_step, is_last, payload)
        offer.id  # noqa: B018
        with self._lock:
            # A paused block may have swapped other weights in.
            if self.shared.mark == mark and rounds.history is not None and (is_last or pauses == self.pauses):
                self._steps, self._has_given, self._has_diverged = self._steps - steps, is_last, False
                self._offered = {offer.serial: (began, len(rounds.peers))}
                rounds.offer(offer)

    def _note_divergence(self, *, is_last: bool) -> None:
        if not self._has_diverged:
            logger.warning(
                "averaging: this member's weights are not finite, so it gives nothing and goes back to the shared "
                "ones. If its optimizer's state is spoilt too, start it again with another member's ticket."
            )
        with self._lock:
            self._has_diverged, self._has_given, self._must_reset, self._corrections = True, is_last, True, []

    def _drift(self) -> None:
        """Hold both locks, unless nothing runs yet."""
        history, rounds = self.rounds.history, self.rounds
        number, work = (history.head.round, history.head.work) if history is not None else (0, self.run_step)
        rounds.start_at(Mark(number + 1, secrets.token_bytes(ID_BYTES), work + self._steps, self.run_step))
        self.shared.move_to(None)
        self._is_adrift, self._steps, self._offered = True, 0, {}
        if rounds.status.member == UNNUMBERED:
            rounds.change(member=rounds.status.issued + 1)

    def _pin_for_a_fetch(self, patience: api.Patience) -> None:
        if self._is_adrift:
            with self._run.hold_still(None, patience) as still, self.shared.lock:
                assert still is not None
                with still.streams.activate(self._device):
                    self._pin(functools.partial(still.verify or bool, None))  # type: ignore[arg-type]

    def _pin(self, verify: Callable[[], object]) -> None:
        """Make the shared state out of this member's weights, which are not changing."""
        if not self._is_adrift or self.rounds.history is None:
            return
        is_finite = self.shared.rebase()
        verify()
        with self._lock:
            self._drift()
            self._is_adrift = False
            if is_finite and self.rounds.history is not None:
                self.shared.move_to(self.rounds.history.head)
            else:
                self.rounds.discard("this member's weights are not finite")
        self._wake()

    # In the training thread

    def take_news(self) -> News:
        if (fault := self.fault) is not None:
            raise SyncError(f"averaging has stopped on this member: {fault}") from fault
        with self._lock:
            self.run_step = max([self.run_step, *(peer.run_step for peer in self.rounds.peers.values())])
            return News(self._corrections.copy(), self._must_reset and self.shared.mark is not None)

    def reset(self) -> None:
        with self.shared.lock:
            if (mark := self.shared.mark) is not None:
                self.shared.method.reset()
                with self._lock:
                    self._must_reset, self._corrections, self._offered, self._steps = False, [], {}, 0
                    self.run_step, self._was_reset, self._is_fresh = max(self.run_step, mark.run_step), True, False

    def note_applied(self, corrections: Sequence[Correction], held: float) -> None:
        with self._lock:
            if self._corrections and self._corrections[0] is corrections[0]:
                del self._corrections[: len(corrections)]
            self.run_step = max(self.run_step, corrections[-1].mark.run_step)
            now = time.monotonic()
            if any(each.offered_at is not None for each in corrections):
                self._offer_by = now + _SPACING_S
            self._offer_at = min(max(self._offer_at, now - _SPACING_S) + held / _HELD_SHARE, self._offer_by)

    def note_steps(self, steps: int, step_time: float) -> None:
        """An `updating` block is ending."""
        self._streams = Streams.capture()
        with self._lock:
            self._steps, self._step_time, self._stepped_at = self._steps + steps, step_time, time.monotonic()
            if self.rounds.status.stage == JOINING:
                self.rounds.change(stage=TRAINING)
            if not 0.9 < self.rounds.status.speed * step_time < 1.1:
                self.rounds.change(speed=1 / step_time)
            is_alone = self.rounds.is_on_its_own
            is_due = self.rounds.pending is None and time.monotonic() >= self._offer_at and not self._was_reset
            self._is_fresh, self._was_reset = is_due and not is_alone, False
        if is_alone:
            self._go_on_alone()
        elif is_due:
            self._wake()

    def _go_on_alone(self) -> bool:
        with self.shared.lock, self._lock:
            is_behind = self.shared.mark is not None and (self._corrections or self._must_reset)
            if not is_behind and self.rounds.is_on_its_own:
                self._must_reset, self._corrections = False, []
                self._drift()
                return True
            return False

    def has_joined(self) -> bool:
        """Ask until it has. It has then caught up, or there is nobody left to catch up with."""
        rounds = self.rounds
        if rounds.status.stage == JOINING and not (rounds.is_on_its_own and self._go_on_alone()):
            with self._lock:
                if not rounds.is_in_step or self._must_reset or self.shared.mark is None:
                    return False
        with self._lock:
            self._stepped_at = time.monotonic()
            rounds.change(stage=TRAINING)
        self.progress = False
        self._wake()
        return True

    def end(self, buffers: list[torch.Tensor]) -> None:
        """It has taken its last step. The buffers are copies on the host, and will hold the final ones."""
        reals = (each for each in buffers if each.is_floating_point() and each.layout == torch.strided)
        flaws = sum(each.numel() - int(each.float().isfinite().sum()) for each in reals)
        with self._lock:
            if self.rounds.status.stage < ENDING:
                self.shared.buffers = buffers
                self.rounds.change(stage=ENDING, run_step=self.run_step, flaws=flaws)
        self._wake()

    def has_finished(self) -> bool:
        """Ask until it has. The weights are then the final ones."""
        rounds, shared = self.rounds, self.shared
        with self._lock:
            status, history = rounds.status, rounds.history
            if status.stage == FINISHED:
                return not (self._must_reset or rounds.is_needed or rounds.final_source())
            has_nothing = history is None or self._is_adrift or not status.speed
            if status.stage == ENDING and (has_nothing or (self._has_given and rounds.pending is None)):
                rounds.change(stage=GIVEN)
            is_merged = self._is_adrift or (history is not None and shared.mark == history.head)
            concludes = status.stage == GIVEN and rounds.may_conclude and is_merged and not rounds.final_source()
        if rounds.is_on_its_own and self._go_on_alone() and not rounds.known:
            return True
        if concludes:
            with shared.lock:
                self._pin(bool)
                with self._lock:
                    if shared.mark is not None:
                        shared.move_to(shared.mark)
                        shared.final, self._must_reset, self._corrections = rounds.me, True, []
                        rounds.change(stage=FINISHED, final=rounds.me)
        self._wake()
        return False

    def awaited(self) -> list[bytes]:
        """The members that are still training."""
        with self._lock:
            return self.rounds.at_stage(TRAINING)
