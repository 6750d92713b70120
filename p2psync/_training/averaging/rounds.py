"""One member's decisions about rounds, as a function of what it has heard and the time. No I/O and no clock.

Each member sends its offer to all the others, and the leader names the offers that make up the next round. The leader
counts that round only once a follower holds all of it, so a leader that is cut off takes no round with it. When the
leader is gone, or two meet, all stop, and the member whose history has the most work in it leads.
"""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Set
from typing import Any, NamedTuple

from p2psync._group import MAX_MEMBERS
from p2psync._training.averaging.history import Entry, History
from p2psync._training.averaging.messages import (
    ENDING,
    FINISHED,
    GIVEN,
    ID_BYTES,
    TRAINING,
    UNNUMBERED,
    Answer,
    Mark,
    Message,
    Offer,
    Round,
    Status,
    Want,
)
from p2psync._training.averaging.pace import IN_STEP, Pace

# What a round lacks is usually on its way from its author. After this long with nothing arriving, the leader is asked.
_ASK_AFTER_S = 1.0
# An answer has at most so many rounds and bytes, but always one round.
_ANSWER_ROUNDS, _ANSWER_BYTES = 64, 16 << 20
_CHECKS_KEPT = 8
# A difference lasts, so a member that lags can break a tie of hashes in a later round. It is given this long.
_TIE_S = 30.0
# A member that has missed so many rounds is not training just now, and leaves its share to the others.
_IDLE_ROUNDS = 8
# Offers that no round names, such as those of a member that has died, make room for newer ones.
_POOLED = MAX_MEMBERS * (IN_STEP + 2) + _ANSWER_ROUNDS * 8


class Send(NamedTuple):
    to: bytes
    message: Message
    replaces: str | None = None
    """A later `Status` or `Answer` makes it needless."""


class Rounds:
    """Call `step` after anything else, and several times a second."""

    def __init__(self, me: bytes, key: bytes, limit: int, *, is_founder: bool) -> None:
        """`limit` bounds the bytes of the history."""
        self.me, self._limit = me, limit
        self.status = Status(stage=TRAINING, member=0, key=key) if is_founder else Status(key=key)
        self.history: History | None = None
        """None while this member lacks the shared state."""
        self.why_lacking = ""
        self.pending: Offer | None = None
        """This member's, until a round names it."""
        self.peers: dict[bytes, Status] = {}
        """Those that can be heard now."""
        self.known: Set[bytes] = frozenset()
        """With those that may yet come back."""
        self._statuses: dict[bytes, Status] = {}
        self._told: dict[bytes, int] = {}
        self._offered_to: set[bytes] = set()
        self._pool: dict[bytes, Offer] = {}
        self._ahead: dict[bytes, Round] = {}  # the leader's, by their parents
        self._proposal: tuple[Round, list[Offer]] | None = None
        self._pace = Pace()
        self._ask_at = self._repeat_at = math.inf
        self._answer_ends: float = 0
        self._tied_from = self._tied_until = -math.inf
        self._out: list[Send] = []

    # This member's own doings

    def change(self, **fields: Any) -> None:
        if any(getattr(self.status, name) != value for name, value in fields.items()):
            self.status = dataclasses.replace(self.status, **fields, version=self.status.version + 1)

    def start_at(self, mark: Mark) -> None:
        """This member has that shared state: it has fetched it, or has trained alone."""
        self.history, self.pending, self._answer_ends = History(mark, self._limit), None, 0
        self._proposal, self.why_lacking = None, ""
        self.change(checks=(), applied=mark.round)

    def discard(self, reason: str) -> None:
        """What this member has is not the shared state."""
        self.history, self.pending, self._proposal, self.why_lacking = None, None, None, reason
        self.change(checks=())

    def offer(self, offer: Offer) -> None:
        self.pending = self._pool[offer.id] = offer
        self._offered_to = set()

    def note_applied(self, mark: Mark, digest: bytes | None) -> None:
        """`digest` is the hash of the shared state there."""
        if self.history is not None and mark.id in self.history and digest is not None:
            self.change(applied=mark.round, checks=(*self.status.checks, mark.id + digest)[-_CHECKS_KEPT:])

    # What it may do

    @property
    def leader(self) -> Status | None:
        return self.status if self._leads else self.peers.get(self.status.leader)

    @property
    def _leads(self) -> bool:
        return self.status.leader == self.me

    @property
    def is_in_step(self) -> bool:
        leader, history = self.leader, self.history
        if leader is None or history is None or self.status.member == UNNUMBERED:
            return False
        return leader.head in history or 0 < leader.round - history.head.round <= IN_STEP

    @property
    def is_on_its_own(self) -> bool:
        """Nobody has a shared state to give it, or any use for its rounds. Its own weights are then the state."""
        if self.history is not None:
            return not self.known
        return all(
            (peer := self.peers.get(id_)) and not peer.head and self._seniority(self.me) < self._seniority(id_)
            for id_ in self.known
        )

    def sources(self) -> list[bytes]:
        """From whom to fetch the shared state, the best first. A follower may yet learn that it has another history."""
        if (leader := self.leader) is None:
            return []
        fit = {
            id_: peer
            for id_, peer in self._in_step().items()
            if peer.head == leader.head or not set(peer.checks[-1:]).isdisjoint(leader.checks)
        }
        return sorted(fit, key=lambda id_: (-fit[id_].applied, id_ == self.status.leader, id_))

    def other_speeds(self, *, at_end: bool) -> list[float]:
        """Of those that give along with this member."""
        if at_end:
            return [peer.speed for peer in self._in_step().values() if peer.stage >= ENDING and peer.speed]
        assert self.history is not None
        return [
            peer.speed
            for id_, peer in self._in_step().items()
            if peer.stage == TRAINING and peer.speed and self.history.rounds_without(id_) < _IDLE_ROUNDS
        ]

    def at_stage(self, *stages: int) -> list[bytes]:
        """The others that are at one of these, or are silent and so may be."""
        return [id_ for id_ in self.known if id_ not in self.peers or self.peers[id_].stage in stages]

    @property
    def may_conclude(self) -> bool:
        """Whether this member's model is to be everybody's, once it has applied all rounds.

        It is the leader's, unless that has stopped stepping or another member's buffers are sounder.
        """
        if self.leader is None or self._proposal or self.at_stage(TRAINING, ENDING):
            return False
        me, others = self.status, self._in_step()
        given = {self.me: me} | {id_: peer for id_, peer in others.items() if peer.stage == GIVEN}
        best = min(given, key=lambda id_: (given[id_].flaws, id_ != me.leader, id_))
        return best == self.me and all(each.round <= me.round for each in (self.leader, *others.values()))

    def final_source(self) -> bytes | None:
        """A member that has the final model, if this one does not. Of two final models, the same one wins for all."""
        finals = {id_: peer.final for id_, peer in self.peers.items() if peer.stage == FINISHED}
        best = min(finals, key=finals.__getitem__, default=None)
        return best if best and (self.status.stage != FINISHED or finals[best] < self.status.final) else None

    @property
    def is_needed(self) -> bool:
        """Whether a member may still fetch the final model from this one."""
        statuses = [self._statuses[id_] for id_ in self.known if id_ in self._statuses]
        return any(each.stage >= ENDING and each.final != self.status.final for each in statuses)

    # What it hears

    def forget(self, peer: bytes) -> None:
        """The channel to it is new, or has ended with whatever was under way."""
        self._statuses.pop(peer, None)
        self._told.pop(peer, None)
        self._offered_to.discard(peer)

    def receive(self, sender: bytes, message: Message) -> None:
        history, is_from_leader = self.history, sender == self.status.leader
        match message:
            case Status() if sender not in self._statuses or message.version > self._statuses[sender].version:
                self._statuses[sender] = message
            case Offer() if history is not None and not history.has_merged(message):
                self._pool[message.id] = message
                if len(self._pool) > _POOLED:
                    del self._pool[next(id_ for id_, offer in self._pool.items() if offer is not self.pending)]
            case Round() if is_from_leader and history is not None and len(self._ahead) < 2 * _ANSWER_ROUNDS:
                self._ahead[message.parent] = message
            case Want():
                self._answer(sender, message)
            case Answer() if is_from_leader and history is not None and message.after == history.head.id:
                if message.last is None:
                    self.discard("the others have gone on without this member")
                else:
                    self._answer_ends = message.last

    def _answer(self, asker: bytes, want: Want) -> None:
        if not self._leads or (history := self.history) is None:
            return
        if want.after not in history:
            is_proposed = self._proposal is not None and want.after == self._proposal[0].id
            return self._out.append(Send(asker, Answer(want.after, history.head.round if is_proposed else None)))
        entries, sends, size, last = history.after(want.after), list[Message](), 0, history.head.round
        if self._proposal is not None:
            entries.append(Entry(self._proposal[0], tuple(self._proposal[1]), history.head))
        for entry in entries[:_ANSWER_ROUNDS]:
            sends += [entry.round, *(offer for offer in entry.offers if offer.id not in want.has)]
            last = entry.round.number
            if (size := size + entry.size) > _ANSWER_BYTES or len(sends) > _POOLED // 2:
                break
        self._out += [Send(asker, message, "answer") for message in (Answer(want.after, last), *sends)]

    # Deciding

    def step(self, now: float, known: Set[bytes], heard: Set[bytes], *, is_receiving: bool = False) -> list[Send]:
        """`heard` are those of the `known` members that answer. `is_receiving`: an offer of theirs is arriving."""
        self.known = known
        self.peers = {id_: status for id_, status in self._statuses.items() if id_ in heard}
        self._commit(now)
        self._note_head()
        self._elect(now)
        self._number()
        if self._leads:
            self._propose(now)
        elif self.leader is not None:
            self._follow(now, self.leader, is_receiving=is_receiving)
        self._compare_hashes(now)
        self._note_head()
        self._spread()
        out, self._out = self._out, []
        return out

    def _note_head(self) -> None:
        if (history := self.history) is None:
            return self.change(round=0, head=b"", work=0, oldest=0, **({"leader": b""} if self._leads else {}))
        self.change(round=history.head.round, head=history.head.id, work=history.head.work, oldest=history.start.round)

    def _seniority(self, id_: bytes) -> tuple[float, bytes]:
        number = self.status.member if id_ == self.me else self.peers[id_].member
        return math.inf if number == UNNUMBERED else number, id_

    def _elect(self, now: float) -> None:
        me, peers, leader = self.status, self.peers, self.status.leader
        claimants = [id_ for id_, peer in peers.items() if peer.leader == id_]
        if self._leads:
            is_outranked = any(peer.leader != self.me and peer.rank > me.rank for peer in peers.values())
            leader = b"" if claimants or is_outranked or not peers else leader
        elif leader not in claimants:
            leader = next((id_ for id_ in claimants if peers[id_].rank >= me.rank), b"")
            if me.head and peers and not any(peer.leader for peer in peers.values()):
                best = max(peer.rank for peer in (me, *peers.values()))
                equals = [id_ for id_, peer in (*peers.items(), (self.me, me)) if peer.rank == best]
                leader = self.me if min(equals, key=self._seniority) == self.me else b""
        if leader != me.leader:
            self._ahead, self._proposal, self._ask_at, self._answer_ends = {}, None, math.inf, 0
            self._pace.restart(now)
            self.change(leader=leader, admitted=(), numbers=())

    def _number(self) -> None:
        """The leader gives each member a number that none has had."""
        me = self.status
        issued = max(max(each.issued, each.member) for each in (me, *self.peers.values()))
        if self._leads:
            given = dict(zip(me.admitted, me.numbers, strict=True))
            waiting = [id_ for id_, each in ((self.me, me), *self.peers.items()) if each.member == UNNUMBERED]
            for id_ in waiting:
                if id_ not in given:
                    given[id_] = issued = issued + 1
            self.change(admitted=tuple(waiting), numbers=tuple(given[id_] for id_ in waiting))
        self.change(issued=issued)
        if me.member == UNNUMBERED and (leader := self.leader) is not None and self.me in leader.admitted:
            self.change(member=leader.numbers[leader.admitted.index(self.me)])

    def _in_step(self) -> dict[bytes, Status]:
        """The others that have this member's leader, and nearly all of its rounds."""
        leader = self.leader
        assert leader is not None
        return {
            id_: peer
            for id_, peer in self.peers.items()
            if peer.head and peer.leader == self.status.leader and abs(leader.round - peer.round) <= IN_STEP
        }

    def _append(self, round_: Round, offers: list[Offer]) -> None:
        history = self.history
        assert history is not None
        history.append(round_, offers)
        self._pool = {id_: offer for id_, offer in self._pool.items() if not history.has_merged(offer)}
        if self.pending is not None and history.has_merged(self.pending):
            self.pending = None

    def _propose(self, now: float) -> None:
        history = self.history
        assert history is not None
        self._withdraw_unless(self.pending is None or self.pending.base in history)
        followers = {id_: peer for id_, peer in self._in_step().items() if peer.head in history}
        # With nobody to confirm it, a round is safe only if nobody here could be on another history.
        is_undisputed = all(peer.leader == self.me for peer in self.peers.values())
        if self._proposal is None and (followers or is_undisputed):
            eligible = sorted(filter(history.may_merge, self._pool.values()), key=lambda offer: offer.serial)
            latest = {offer.author: offer for offer in eligible}
            ending = (id_ for id_, each in (*self.peers.items(), (self.me, self.status)) if each.stage == ENDING)
            if not all(id_ in latest and latest[id_].is_last for id_ in ending):  # those are weighed against each other
                latest = {author: offer for author, offer in latest.items() if not offer.is_last}
            awaited = {id_ for id_, each in (*followers.items(), (self.me, self.status)) if each.stage == TRAINING}
            behind = {
                id_: peer.round
                for id_, peer in self.peers.items()
                if peer.head in history and history.head.round - peer.round > IN_STEP
            }
            if not self._pace.is_due(now, latest.keys(), awaited, behind, has_followers=bool(followers)):
                return
            offers = sorted(latest.values(), key=lambda offer: (offer.member, offer.author))[:MAX_MEMBERS]
            self._proposal = Round(history.head.round + 1, history.head.id, tuple(o.id for o in offers)), offers
            self._repeat_at = now
        if self._proposal is not None and now >= self._repeat_at:  # a follower ignores it while it has lost touch
            self._out += [Send(id_, self._proposal[0]) for id_ in followers]
            self._repeat_at = now + _ASK_AFTER_S
        if not followers and is_undisputed:
            self._commit(now, is_confirmed=True)

    def _commit(self, now: float, *, is_confirmed: bool = False) -> None:
        if (proposal := self._proposal) and (is_confirmed or proposal[0].id in (p.head for p in self.peers.values())):
            self._proposal = None
            self._append(*proposal)
            self._pace.note_round(now, {offer.author for offer in proposal[1]})

    def _follow(self, now: float, leader: Status, *, is_receiving: bool) -> None:
        if (history := self.history) is None:
            return
        while (round_ := self._ahead.get(history.head.id)) and all(id_ in self._pool for id_ in round_.offers):
            self._append(round_, [self._pool[id_] for id_ in round_.offers])
            self._ask_at = now + _ASK_AFTER_S
        head = history.head
        self._ahead = {id_: each for id_, each in self._ahead.items() if each.id not in history}
        if leader.head in history and not self._ahead:
            self._ask_at = math.inf
            # A leader that has just fetched the state cannot tell whether an older offer has been merged.
            if self.pending is not None:
                base = self.pending.base
                self._withdraw_unless(base in history and head.round - len(history.after(base)) >= leader.oldest)
            return
        is_far_behind = leader.round - head.round > IN_STEP and head.round >= self._answer_ends
        if is_far_behind or (now >= self._ask_at and not is_receiving):
            self._out.append(Send(self.status.leader, Want(head.id, tuple(self._pool))))
            self._ahead = {id_: each for id_, each in self._ahead.items() if each.number > head.round}
            self._ask_at, self._answer_ends = now + _ASK_AFTER_S, math.inf
        elif is_receiving or self._ask_at == math.inf:
            self._ask_at = now + _ASK_AFTER_S

    def _withdraw_unless(self, can_count: bool) -> None:
        """What it held is still in this member's weights, and goes into the next offer."""
        if not can_count:
            self.pending = None

    def _compare_hashes(self, now: float) -> None:
        """Most votes win, and then the senior's. A vote closes when all are in, or when it is about to be forgotten."""
        own = self.status.checks
        if not own or self.leader is None:
            return
        voters = {self.me: self.status, **self._in_step()}
        order = sorted(voters, key=self._seniority)
        for index, check in enumerate(own):
            votes = [vote for id_ in order for vote in voters[id_].checks if vote[:ID_BYTES] == check[:ID_BYTES]]
            is_closed = len(votes) >= len(voters) or (not index and len(own) == _CHECKS_KEPT)
            if not is_closed:
                continue
            winner, most = Counter(votes).most_common(1)[0]
            if winner != check and not (most == votes.count(check) and self._awaits_a_vote(len(votes), now)):
                return self.discard("this member's copy of the shared state differs from the others'")

    def _awaits_a_vote(self, cast: int, now: float) -> bool:
        """Whether a tie is left to a member that has the state and has not voted."""
        if cast > sum(bool(peer.head) for peer in self.peers.values()):
            return False
        if now > self._tied_until + _TIE_S:  # the last tie was another one
            self._tied_from = now
        self._tied_until = now
        return now < self._tied_from + _TIE_S

    def _spread(self) -> None:
        for id_ in self.known:
            if self._told.get(id_) != self.status.version:
                self._told[id_] = self.status.version
                self._out.append(Send(id_, self.status, "status"))
        if self.pending is not None and self.leader is not None:
            for id_ in self._in_step().keys() - self._offered_to:
                self._offered_to.add(id_)
                self._out.append(Send(id_, self.pending))
