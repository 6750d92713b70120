"""Members' decisions about rounds, with no sockets, threads or tensors. A shared state is the list of its offers."""

import itertools
import random

from p2psync._training.averaging import messages
from p2psync._training.averaging.messages import JOINING, TRAINING, Mark, Offer
from p2psync._training.averaging.rounds import Rounds

TICK, NOTICE, PATIENCE = 0.05, 2.0, 10.0


class Machine:
    def __init__(self, world, *, is_founder, limit):
        self.world, self.id = world, world.random.randbytes(8)
        self.rounds = Rounds(self.id, bytes(32), limit, is_founder=is_founder)
        self.state, self.mark, self.is_adrift = (), None, False
        self.steps = self.fetches = 0
        self.serials, self.step_time, self.next_step, self.delay = itertools.count(), 0.1, 0.0, TICK
        self.is_frozen, self.side, self.fetched = False, 0, None
        self.silence = {}
        if is_founder:
            self.drift()

    def drift(self):
        head = self.rounds.history.head if self.rounds.history else Mark(0, b"", 0, 0)
        self.mark = Mark(head.round + 1, self.world.random.randbytes(16), head.work + self.steps, 0)
        self.rounds.start_at(self.mark)
        self.state, self.steps, self.is_adrift = (*self.state, self.mark.id), 0, True
        if self.rounds.status.member < 0:
            self.rounds.change(member=self.rounds.status.issued + 1, stage=TRAINING)

    def work(self, now):
        rounds = self.rounds
        if rounds.history is None:
            self.fetch(now)
        elif self.mark.id not in rounds.history:
            rounds.discard("behind")
        else:
            for entry in rounds.history.after(self.mark.id):
                assert not self.is_adrift
                self.state += tuple((offer.author, offer.serial) for offer in entry.offers)
                self.mark = entry.mark
                rounds.note_applied(entry.mark, hash(self.state).to_bytes(16, signed=True))
        if rounds.is_in_step and rounds.status.stage == JOINING:
            rounds.change(stage=TRAINING)
        if now >= self.next_step:
            self.steps, self.next_step = self.steps + 1, now + self.step_time
            if rounds.is_on_its_own:
                self.drift()
            elif rounds.is_in_step and rounds.pending is None and not self.is_adrift:
                member, steps, self.steps = rounds.status.member, self.steps, 0
                rounds.offer(Offer(self.id, member, next(self.serials), self.mark.id, steps, 0))

    def fetch(self, now):
        if self.fetched is None and (sources := self.rounds.sources()):
            donor = self.world.machines.get(sources[0])
            if donor and self.world.connects(self, donor) and donor.rounds.history is not None:
                if donor.is_adrift:
                    donor.drift()
                    donor.is_adrift = False
                self.fetched = now + self.world.fetch_time, donor.mark, donor.state
        if self.fetched and now >= self.fetched[0]:
            (_, self.mark, self.state), self.fetched, self.is_adrift = self.fetched, None, False
            self.rounds.start_at(self.mark)
            self.fetches += 1


class World:
    """Messages are late and out of order. They wait while a link is down, and are lost if that lasts."""

    def __init__(self, seed, members, *, limit=1 << 30):
        self.random, self.now, self.limit, self.fetch_time = random.Random(seed), 0.0, limit, 0.5
        self.machines, self.flying = {}, []
        for _ in range(members):
            self.add()

    @property
    def all(self):
        return list(self.machines.values())

    @property
    def leader(self):
        (leader,) = (each for each in self.all if each.rounds.status.leader == each.id and not each.is_frozen)
        return leader

    def add(self):
        machine = Machine(self, is_founder=not self.machines, limit=self.limit)
        for other in self.all:
            machine.silence[other.id] = other.silence[machine.id] = 0.0
        self.machines[machine.id] = machine
        return machine

    def kill(self, machine):
        del self.machines[machine.id]

    def connects(self, one, other):
        return one.side == other.side and not (one.is_frozen or other.is_frozen)

    def run(self, seconds):
        for _ in range(round(seconds / TICK)):
            self.now += TICK
            self.deliver()
            for machine in self.all:
                if not machine.is_frozen:
                    self.tick(machine)
        return self

    def deliver(self):
        flying, self.flying = self.flying, []
        self.random.shuffle(flying)
        for each in flying:
            due, sender, to, data = each
            if sender.id in self.machines and to.id in self.machines:
                if due <= self.now and self.connects(sender, to):
                    to.rounds.receive(sender.id, messages.decode(data))
                else:
                    self.flying.append(each)

    def tick(self, machine):
        for id_, before in machine.silence.items():
            other = self.machines.get(id_)
            machine.silence[id_] = silence = 0.0 if other and self.connects(machine, other) else before + TICK
            if other and before >= PATIENCE > silence:  # a new channel
                self.flying = [each for each in self.flying if {each[1], each[2]} != {machine, other}]
                machine.rounds.forget(id_), other.rounds.forget(machine.id)
        known, heard = ({id_ for id_, s in machine.silence.items() if s < most} for most in (PATIENCE, NOTICE))
        for _ in range(2):
            for to, message, _ in machine.rounds.step(self.now, known, heard):
                if other := self.machines.get(to):
                    due = self.now + self.random.uniform(0, 2 * max(machine.delay, other.delay))
                    data = message.head if isinstance(message, Offer) else messages.encode(message)
                    self.flying.append((due, machine, other, data))
            machine.work(self.now)

    def check(self):
        """Now that all is calm: one history, in which nothing counts twice, and to which all give."""
        before = len(self.all[0].state)
        self.run(4)
        states = sorted((each.state for each in self.all), key=len)
        assert all(state == states[-1][: len(state)] for state in states)
        assert len(set(states[-1])) == len(states[-1])
        assert {item[0] for item in states[0][before:]} >= set(self.machines)
