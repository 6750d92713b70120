"""Members with the real views and decisions, and a network and a clock that are made up."""

import itertools
import random

from p2psync._group.decision import Verdict, leader, step
from p2psync._group.member import ENDED, FOUNDER, LEFT, UNARRIVED, Member, Size
from p2psync._group.view import View

TICK_S, PATIENCE_S, NOTICE_S = 0.5, 12.0, 2.0


class Machine:
    """It works as a job does: only with every member of its generation, and until one of them fails it."""

    def __init__(self, world, name, seed, **fields):
        self.world, self.name, self.seed = world, name, seed
        me = Member(world.random.randbytes(8), name, **{"public_key": name.encode(), "is_lasting": True, **fields})
        self.view, self.id = View(me, PATIENCE_S), me.id
        self.now, self.side, self.is_frozen = 0.0, seed.side if seed else 0, False
        self.heard, self.told, self.inbox, self.is_downloading = {}, {}, [], False
        self.generation, self.entered, self.said, self.refusal = None, [], [], None
        self.wait()

    @property
    def me(self):
        return self.view.me

    def wait(self):
        self.generation = None
        self.view.wait(self.world.random.randbytes(4))

    def reaches(self, other):
        return other in self.world.machines and other.side == self.side and not (self.is_frozen or other.is_frozen)

    def tick(self):
        self.now += TICK_S
        self._hear()
        decision = step(self.view, self.now)
        if decision.reason and decision.reason not in self.said[-1:]:
            self.said.append(decision.reason)
        self._act(decision)
        self.spread()

    def _hear(self):
        machines, view, chance = self.world.machines, self.view, self.world.random.random
        absent = {member.public_key for member in view.absent}
        wanted = [self.seed] if view.me.arrival == UNARRIVED else [m for m in machines if m.me.public_key in absent]
        for other in [*self.heard, *(other for other in wanted if other is not self and chance() < 0.7)]:
            if self.reaches(other):
                self.heard[other], other.heard[self] = self.now, other.now
            elif other in self.heard and self.now - self.heard[other] >= NOTICE_S:
                del self.heard[other]
                self.told.pop(other, None)
        arrived, self.inbox = self.inbox, []
        for member in arrived:  # late, and out of order
            view.learn(member, self.now) if chance() < 0.7 else self.inbox.append(member)
        view.note_links({other.id for other in self.heard}, self.now)

    def spread(self):
        news = self.view.news(self.now)
        for other in filter(self.reaches, self.heard):
            told = self.told.get(other, {})
            other.inbox += [member for member in news if told.get(member.id) != member.version]
            self.told[other] = {member.id: member.version for member in news}

    def _act(self, decision):
        verdict, view = decision.verdict, self.view
        if verdict is Verdict.ENTER:
            self.generation = view.enter(decision.number, decision.leader, decision.members)
            self.entered.append(self.generation)
            self.world.note_entry(self)
        elif verdict is Verdict.STAND_BY and self.world.random.random() < 0.3:
            view.change(is_caught_up=True)
        elif verdict in (Verdict.REFUSED, Verdict.ENDED):
            self.refusal = decision.reason
            self.world.leave(self)
        elif verdict in (Verdict.YIELD, Verdict.OUTDATED, Verdict.INCOMPLETE):
            self.wait()
        elif self.generation:
            known = [view.get(member.id) for member in self.generation.members]
            if verdict is Verdict.GROW or any(view.is_lost(member.id, self.now) for member in known):
                self.wait()
            elif not self.is_downloading and all(member.generation == self.generation.id for member in known):
                view.begin(is_lasting=self.me.is_lasting)


class World:
    def __init__(self, least, most, seed=0, **fields):
        self.random, self.size, self._names = random.Random(seed), Size(least, most), map(str, itertools.count())
        self.machines, self.generations = [], {}
        self.first = self.found(**fields)

    def found(self, **fields):
        return self._add(Machine(self, next(self._names), None, arrival=FOUNDER, **self.size._asdict(), **fields))

    def join(self, seed=None, **fields):
        return self._add(Machine(self, next(self._names), seed or self.machines[0], **fields))

    def _add(self, machine):
        self.machines.append(machine)
        return machine

    def kill(self, machine):
        self.machines.remove(machine)

    def leave(self, machine, *, is_over=False):
        machine.view.change(stage=ENDED if is_over else LEFT)
        machine.spread()
        self.kill(machine)

    def run(self, seconds):
        for _ in range(int(seconds / TICK_S)):
            for machine in self.random.sample(self.machines, len(self.machines)):
                if not machine.is_frozen:
                    machine.tick()
        return self

    def note_entry(self, machine):
        """What must hold whatever happens."""
        generation, before = machine.generation, machine.entered[:-1]
        listed = [(member.id, member.turn, member.note) for member in generation.members]
        assert self.generations.setdefault(generation.id, listed) == listed
        assert listed[generation.place] == (machine.id, machine.me.turn, machine.me.note)
        assert self.size.least <= len(listed) <= self.size.most
        assert all(earlier.number < generation.number for earlier in before)
        assert machine.me.asks in (None, generation.place) or machine.me.asks >= len(listed)

    @property
    def at_work(self):
        """The machines of each generation that works, by place."""
        generations = {machine.generation.id: machine.generation for machine in self.machines if machine.me.has_begun}
        by_id = {machine.id: machine for machine in self.machines}
        return [[by_id.get(member.id) for member in generation.members] for generation in generations.values()]

    @property
    def leaders(self):
        return {leader(machine.view).id for machine in self.machines}
