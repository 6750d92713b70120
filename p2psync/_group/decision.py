"""What a member is to do, as a function of what it knows and the time. No I/O and no clock.

Views differ while news travels, so two leaders may each form a generation. That is safe: a generation names each
member's turn, and a member enters one generation in a turn. One that some member has not entered is given up.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import NamedTuple

from p2psync._group.member import ENDED, FOUNDER, UNARRIVED, Member, names
from p2psync._group.view import View, seniority

# The first generation waits this long for one more member, if it has enough but could have more.
LAST_CALL_S = 5.0
# Whoever starts a machine just after another has fallen silent knows more than we do. So the newcomer waits only this
# long for that place, and not for all of our patience.
REPLACE_AFTER_S = 2.0
# A silence is noticed about this long after it began.
_NOTICE_S = 3.0


class Verdict(enum.Enum):
    # For a member that waits:
    WAIT = enum.auto()
    STAND_BY = enum.auto()
    """The members work without it."""
    ENTER = enum.auto()
    """The generation of these members, which it may just have formed itself."""
    REFUSED = enum.auto()
    ENDED = enum.auto()
    """The group's work is over, as the member says."""
    # For a member that works:
    WORK = enum.auto()
    GROW = enum.auto()
    """The members could enter if the generation ended."""
    INCOMPLETE = enum.auto()
    """The members have left, or have entered another generation in place of this one."""
    OUTDATED = enum.auto()
    """The members have gone on from this generation, or have been replaced."""
    YIELD = enum.auto()
    """The members work in another generation, which goes first."""


class Decision(NamedTuple):
    verdict: Verdict
    reason: str = ""
    """For people. It is empty if there is nothing to say."""
    members: tuple[Member, ...] = ()
    number: int = 0
    leader: bytes = b""
    """These two go with `ENTER`."""


def leader(view: View) -> Member:
    return min(view.present, key=seniority)


def decide(view: View, now: float) -> Decision:
    if view.me.arrival == UNARRIVED or view.me.has_left:
        return Decision(Verdict.WAIT)
    if view.me.is_working:
        return _while_working(view, now)
    return _invited(view) or _ended(view, now) or _refused(view) or _left_out(view) or _gather(view, now)


def step(view: View, now: float) -> Decision:
    """Decide, and note what state this member has. It is for the caller to enter a generation, or to end one."""
    me = view.me
    if me.is_caught_up or me.standing or 0 < me.number == view.standing:  # none begins before all have the state
        view.change(has_state=True)
    if (decision := decide(view, now)).verdict in (Verdict.STAND_BY, Verdict.YIELD):
        view.fall_behind()
    return decision


# A member that waits


def _invited(view: View) -> Decision | None:
    me = view.me
    for other in sorted(view.present, key=lambda each: (-each.number, each.leader)):
        if other.is_working and (me.id, me.turn) in (listed := list(zip(other.members, other.turns, strict=True))):
            members = tuple(member for id_, turn in listed if (member := view.get(id_)) and member.turn == turn)
            if len(members) == len(listed):
                return Decision(Verdict.ENTER, _parting(view, members), members, other.number, other.leader)
    return None


def _ended(view: View, now: float) -> Decision | None:
    standing = view.standing
    for member in view.others.values():
        if member.stage == ENDED and member.standing == standing:
            return Decision(Verdict.ENDED, f"the {view.noun} has ended without this machine.", (member,))
    founders = [member for member in view.everyone if member.arrival == FOUNDER]
    if founders and not standing:
        if all(member.has_left for member in founders):
            return Decision(Verdict.ENDED, "the first machine has stopped waiting for the others.")
        if not view.is_lasting and all(view.is_lost(member.id, now) for member in founders):
            return Decision(Verdict.ENDED, f"the first machine has not answered for {view.patience:g} s.")
    return None


def _refused(view: View) -> Decision | None:
    me, noun, size = view.me, view.noun, leader(view).size
    if me.size != size:
        reason = f"this machine was told that the {noun} has {me.size} machines, but the first says {size}."
    elif me.asks is not None and me.asks >= size.most:
        reason = f"this machine asks for the number {me.asks}, and the {noun}'s machines have 0 to {size.most - 1}."
    elif _is_outbid(me, view.present) and not (view.standing and view.is_lasting):
        reason = f"another machine has already asked for the number {me.asks}."
    elif not view.is_lasting and (others := _generations_without_me(view, begun=False)):
        reason = f"the {noun} already has its {len(others[0])} machines."
    else:
        return None
    return Decision(Verdict.REFUSED, reason)


def _is_outbid(member: Member, others: Sequence[Member]) -> bool:
    return member.asks is not None and any(o.asks == member.asks and seniority(o) < seniority(member) for o in others)


def _left_out(view: View) -> Decision | None:
    """One that has nothing to lose catches up even with a generation that lacks a member, which it may replace."""
    me = view.me
    busy = tuple(member for member in view.present if member.has_begun and me.id not in member.members)
    if not (members := next(iter(_generations_without_me(view)), () if me.standing else busy)):
        return None
    if len(members) >= me.most:
        reason = f"The {view.noun} has its {me.most} machines. This one stands by until one of them goes."
    elif _is_outbid(me, members):
        reason = f"Another machine has the number {me.asks}. This one stands by until that one goes."
    else:
        reason = f"The {view.noun} is at work on {names(members)}. This machine waits to be taken in."
    return Decision(Verdict.STAND_BY, reason, members)


def _gather(view: View, now: float) -> Decision:
    """Every member works this out, so that all can say what they wait for. Only the leader acts on it."""
    me, present, standing = view.me, view.present, view.standing
    if any(member.is_working for member in present):
        return Decision(Verdict.WAIT)
    replaced = _replaced(view, now)
    awaited = [
        member
        for member in view.absent
        if (member.is_working or member.standing or (member.arrival == FOUNDER and not standing))
        and not (member.has_left or view.is_lost(member.id, now) or member in replaced)
    ]
    chosen = _choose(view)
    if (missing := me.least - len(chosen)) > 0:
        wanted = f"{missing} more of {'at least ' * (me.least < me.most)}{me.least} machines"
        return Decision(Verdict.WAIT, f"Waiting for {wanted}. Here: {names(chosen)}.")
    if awaited:
        return Decision(Verdict.WAIT, f"Waiting up to {view.patience:g} s for {names(awaited)} to come back.")
    is_new = not standing and any(member.arrival == FOUNDER for member in view.everyone)  # the lost are not told of
    if not is_new and not any(member.has_state for member in chosen):
        return Decision(Verdict.WAIT, f"Waiting for a machine that has taken part in the {view.noun}, for its state.")
    if not standing and len(chosen) < me.most and now < LAST_CALL_S + max(view.met.get(m.id, 0.0) for m in chosen):
        return Decision(Verdict.WAIT, f"Here: {names(chosen)}. Beginning in {LAST_CALL_S:g} s, unless more come.")
    if chosen[0] is not me:
        return Decision(Verdict.WAIT)
    members, number = _order(chosen), 1 + max(member.number for member in view.everyone)
    return Decision(Verdict.ENTER, _parting(view, members), members, number, me.id)


def _choose(view: View) -> list[Member]:
    """By seniority. Those that have yet to catch up would hold the others up, so they enter only if they are needed."""
    me, standing = view.me, view.standing
    fitting = [member for member in view.present if member.size == me.size and (member.asks or 0) < me.most]
    chosen: list[Member] = []
    for member in sorted(fitting, key=seniority):
        room = me.most if member.standing or member.is_caught_up or not standing else me.least
        if len(chosen) < room and not _is_outbid(member, chosen):
            chosen.append(member)
    return chosen


def _order(chosen: Sequence[Member]) -> tuple[Member, ...]:
    """Each has the place that it asks for, or else its last. The rest go by name, so that a rerun has the same."""

    def last_place(member: Member) -> int | None:
        return member.members.index(member.id) if member.id in member.members else None

    places: dict[int, Member] = {}
    for wish in (lambda member: member.asks, last_place):
        for member in chosen:
            place = wish(member)
            if place is not None and place < len(chosen) and member not in places.values():
                places.setdefault(place, member)
    rest = [member for member in chosen if member not in places.values()]
    rest.sort(key=lambda m: (m.asks or 0, m.arrival != FOUNDER, m.name, m.brings, m.arrival, m.id))
    return tuple(places.get(place) or rest.pop(0) for place in range(len(chosen)))


def _parting(view: View, members: Sequence[Member]) -> str:
    """What this member says as it goes on without some of its last generation."""
    keys = {member.public_key for member in members}
    silent = [m for m in view.absent if m.id in view.me.members and not m.has_left and m.public_key not in keys]
    if not silent:
        return ""
    reason = f"Going on without {names(silent)}, which cannot be reached."
    if len(silent) < view.me.least:
        return reason
    return (
        f"{reason} If only the network between us is down, the {view.noun} goes on there too, separately. When the "
        "two sides meet again, the smaller one stops and joins the other."
    )


# A member that works


def _while_working(view: View, now: float) -> Decision:
    me, replaced = view.me, _replaced(view, now)
    listed = [(member, turn) for id_, turn in zip(me.members, me.turns, strict=True) if (member := view.get(id_))]
    members = tuple(member for member, _ in listed)
    moved = tuple(member for member, turn in listed if member.turn > turn)
    astray = tuple(m for m in members if m.has_left or (m.is_working and m.generation != me.generation))
    for rivals in _generations_without_me(view):
        if moved or astray or not me.has_begun or _weight(rivals) > _weight(members):
            reason = f"the {view.noun} has gone on separately on {names(rivals)}. This side stops, and joins that one."
            return Decision(Verdict.YIELD, reason, rivals)
    if moved:
        return Decision(Verdict.OUTDATED, "has given this machine up, or has begun again.", moved)
    if gone := tuple(member for member in members if member in replaced):
        return Decision(Verdict.OUTDATED, "does not answer, and another machine has come in its place.", gone)
    if astray:
        return Decision(Verdict.INCOMPLETE, "has left.", astray)
    outside = [member for member in view.present if member.id not in me.members]
    if apart := [member for member in outside if member.has_begun and set(member.members).isdisjoint(me.members)]:
        reason = (
            f"The {view.noun} has gone on separately on {names(apart)}. The smaller side stops, and joins the other."
        )
        return Decision(Verdict.WORK, reason)
    ready = [m for m in outside if m.is_caught_up and m.size == me.size and not _is_outbid(m, members)]
    if ready and len(members) < me.most and all(m.has_begun and m.id not in view.absent_since for m in members):
        return Decision(Verdict.GROW, members=tuple(ready[: me.most - len(members)]))
    return Decision(Verdict.WORK)


def _weight(members: Sequence[Member]) -> tuple[int, int, int, bytes]:
    """Of two generations that work side by side, the heavier goes on."""
    return len(members), max(m.number for m in members), -min(m.arrival for m in members), min(m.id for m in members)


# Both


def _generations_without_me(view: View, *, begun: bool = True) -> list[tuple[Member, ...]]:
    """Those of which every member is present and at work."""
    found: dict[bytes, list[Member]] = {}
    for member in view.present:
        if (member.has_begun if begun else member.is_working) and view.me.id not in member.members:
            found.setdefault(member.generation, []).append(member)
    return [tuple(members) for members in found.values() if len(members) == len(members[0].members)]


def _replaced(view: View, now: float) -> list[Member]:
    """The absent ones that have been started afresh with the same keys, or for each of which a newcomer has come."""
    present = view.present
    keys, absent = {member.public_key for member in present}, [each for each in view.absent if not each.has_left]
    reborn = [member for member in absent if member.public_key in keys]
    silent = [member for member in absent if member.id in view.me.members and member not in reborn]
    if not (silent and view.is_lasting):
        return reborn
    since, old_keys = max(view.absent_since[member.id] for member in silent), {each.public_key for each in reborn}
    newcomers = [
        member
        for member in present[1:]
        if not member.number and view.met[member.id] > since - _NOTICE_S and member.public_key not in old_keys
    ]
    return reborn + silent if now - since >= REPLACE_AFTER_S and len(newcomers) >= len(silent) else reborn
