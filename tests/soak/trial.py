"""One run of a scenario under faults, and the verdict on each receiver's transfer."""

import collections
import contextlib
import signal
import time

import p2psync
from tests.soak.faults import FAULTS
from tests.soak.interrupts import RAISED
from tests.soak.peer import STALL_S
from tests.soak.process import finish
from tests.soak.scenarios import SCENARIOS
from tests.support import rewrite

# A receiver that has no excuse is given a stall timeout that a busy machine cannot reach.
PATIENT_S = 10
BRIEF_S = (0.05, 0.4)
EXCUSES = (p2psync.StalledError, p2psync.UnreachableError, p2psync.LimitExceededError, *RAISED.values())


class Trial:
    def __init__(self, arena, name, faults, rng):
        self.arena, self.name, self.faults, self.rng = arena, name, faults, rng
        self.scenario = scenario = SCENARIOS[name]
        self.hosts = arena.hosts[: scenario.peers]
        self.donors, self.receivers = self.hosts[: scenario.donors], self.hosts[-scenario.receivers :]
        self.proxies = [host.proxy for host in (*self.hosts, arena.relay)]
        self.on_disk = rng.random() < 0.3
        self.harmed, self.frozen, self.relayed = set(), set(), False
        self.options = collections.defaultdict(dict)
        self.mend = contextlib.ExitStack()
        """What is undone once the transfer has ended."""
        self.hit = False
        """Whether the first fault came in time."""
        self._is_timed = False
        self._duration = rng.choice([*BRIEF_S, 1.3 * STALL_S, None])  # None: until the transfer has ended
        self._events, self._stand_ins, self._killed = [], {}, set()
        self._steps, self._published = [next(arena.steps)], 0

    # What faults plan with

    def at(self, seconds, action):
        """Before the start, if `seconds` is negative."""
        self._events.append((seconds, action))

    def outage(self, at, begin, end, victims, harmless_if_brief=False):
        self.at(at, begin)
        if self._duration is None:
            self.mend.callback(end)
        else:
            self.at(max(at, 0) + self._duration, end)
        if not (harmless_if_brief and self._duration in BRIEF_S):
            self.harmed.update(victims)

    def replace(self, host, **options):
        self._stand_ins.setdefault(host, {}).update(options)

    def publish_at(self, seconds):
        self._steps.append(next(self.arena.steps))
        self.at(seconds, self._publish_next)

    def kill(self, host):
        host.kill()
        self._killed.add(host)

    def revive(self, host):
        if host.process.is_dead:
            host.start()
            self._cast(host)
            if host in self.donors:
                host.process.begin("offer", self._steps[self._published])

    # Running

    def run(self):
        """How it ended for each receiver."""
        seconds = self.arena.seconds[self.name]
        for _ in range(self.scenario.later_versions):
            self.publish_at(self.rng.uniform(0, 0.2))
        times = sorted(self.rng.uniform(0, seconds) for _ in self.faults)
        for fault, at in zip(self.faults, times, strict=True):
            planned = len(self._events)
            FAULTS[fault](self, at)
            if fault == self.faults[0] and len(self._events) > planned:
                self._events.insert(planned, (max(self._events[planned][0], 0), self._note_hit))
        with contextlib.ExitStack() as stack:
            for host, options in self._stand_ins.items():
                identity = self.arena.folder / f"identity-{self._steps[0]}-{self.hosts.index(host)}"
                stack.enter_context(host.stand_in(identity=identity, **options))
            before = self._prepare()
            endings = self._transfer()
            outcomes = [self._judge(host, before[host], endings.get(host)) for host in self.receivers]
            if failed := [host for host, outcome in zip(self.receivers, outcomes, strict=True) if outcome != "exact"]:
                self._recover(failed if self.scenario.needs else self.receivers)
        if self._is_timed:  # so faults come as late as they can, and one in ten too late
            self.arena.seconds[self.name] = min(seconds * (1.03 if self.hit else 0.75), 0.5)
        self.hit |= self.faults[:1] in (["timeout"], ["raising_handler"]) and set(outcomes) != {"exact"}
        return outcomes

    def _note_hit(self):
        self._is_timed = True
        self.hit = any(host.process.is_busy for host in self.receivers)

    def _publish_next(self):
        self._published += 1
        for donor in self.donors:
            donor.process.begin("offer", self._steps[self._published])

    def _is_excused(self, host):
        if self.scenario.needs is None:
            return bool(self.harmed)
        return host in self.harmed or not self.scenario.needs(donor not in self.harmed for donor in self.donors)

    def _cast(self, host):
        stall_timeout = STALL_S if self._is_excused(host) else PATIENT_S
        host.process.call("cast", self.name, self.hosts.index(host), stall_timeout=stall_timeout, on_disk=self.on_disk)

    def _prepare(self):
        for host in self.hosts:
            self._cast(host)
        for donor in self.donors:
            donor.process.call("offer", self._steps[0])
        return {host: host.process.call("holds") for host in self.receivers}

    def _begin(self):
        self._began = time.monotonic()
        tickets = [donor.ticket if self.relayed else rewrite(donor.ticket, relays=()) for donor in self.donors]
        for host in self.receivers:
            host.process.begin("receive", tickets, self.rng.random(), self._steps[-1], **self.options[host])

    def _transfer(self):
        self._began = None
        with self.mend:
            for seconds, action in sorted([(0, self._begin), *self._events], key=lambda event: event[0]):
                time.sleep(max(self._began + seconds - time.monotonic(), 0) if self._began else 0)
                action()
            endings = self._finish(set(self.receivers) - self.frozen)
        return endings | self._finish(self.hosts)

    def _finish(self, hosts):
        results = finish(host.process for host in hosts)
        return {host: ending for host in hosts for ending in results[host.process] if ending}

    def _judge(self, host, before, ending):
        after = host.process.call("holds")
        if host in self._killed:
            assert after in (0, before, *self._steps)  # what it had on its disk
            return "killed"
        error, details, steps, _ = ending
        assert set(steps) <= set(self._steps), f"it got steps {steps}, and not of {self._steps}"
        if error in RAISED.values():  # which may come during the final copy, or after it
            assert after in (before, *self._steps), f"the target holds step {after}. {details}"
            return "interrupted"
        assert after == [before, *steps][-1], f"the target holds step {after}, after {before} and {steps}. {details}"
        if error is None:
            return "exact"
        excuses = EXCUSES + (p2psync.NoStateError,) * bool(self._killed)  # it is back, and has yet to publish
        if self.scenario.needs is None or "File too large" in details:  # these have no finer class
            excuses = p2psync.SyncError
        assert issubclass(error, excuses) and self._is_excused(host), details
        return error.__name__

    def _recover(self, receivers):
        """With the faults gone, the next transfer must succeed."""
        self.harmed.clear()
        self.options.clear()
        self.receivers = receivers
        for host in self.hosts:
            self._cast(host)
        if self.relayed:  # the outage is not over until they have found that the relay is back
            self.arena.relay.process.call("await_peers", [donor.ticket for donor in self.donors])
        self._begin()
        endings = self._finish(self.receivers).values()
        failed = [f"{each.steps} {each.details}" for each in endings if each.error or each.steps[-1] != self._steps[-1]]
        assert not failed, "\n".join(["the next one failed too:", *failed])

    def measure(self):
        """A transfer with no fault, which tells when faults have to strike."""
        for host in self.receivers:
            self.options[host]["aim"] = (signal.SIGTERM, 0)
        for number in range(self.scenario.later_versions):
            self.publish_at(0.1 * (number + 1))
        before = self._prepare()
        endings = self._transfer()
        self.arena.seconds[self.name] = min((time.monotonic() - self._began) / 2, 0.5)  # the first is slow
        self.arena.moments[self.name] = max(endings[host].moments for host in self.receivers)
        for host in self.receivers:
            self._judge(host, before[host], endings[host])
