"""Transfers under random faults. Each must end in the exact state, or in a typed error with the target untouched."""

import collections
import contextlib
import dataclasses
import random
import resource
import shutil
import signal
import tempfile
import time
import types
from pathlib import Path

import p2psync
from p2psync._wire.address import parse_address
from p2psync._wire.ticket import parse_ticket
from tests.soak.peers import STALL_S, Donor, Joiner, Process, Relay, digest_at
from tests.support import MIB, Proxy, rewrite

# About as long as an undisturbed transfer, so that faults fall before, in and after every phase of one.
TRANSFER_S = 0.2
# A fetch has to get over these by itself. It is then given a stall timeout that a busy machine cannot reach.
HEALING = {"reset", "corruption", "new_versions", "freeze_joiner"}
PATIENT_S = 10
EXCUSES = (p2psync.StalledError, p2psync.UnreachableError, p2psync.LimitExceededError, KeyboardInterrupt)
# A fault that misses the fetch this often is broken.
TRIES = 30
# trio keeps an idle worker thread for ten seconds.
SETTLE_S = 25
# What the allocator may keep of buffers that were freed.
SLACK_MB = 24


class Trial:
    """One fetch. Each `fault_` method befalls it while it runs, and may leave `mend` to be done after it."""

    def __init__(self, arena, faults, stack):
        self.arena, self.rng, self.stack = arena, arena.rng, stack
        self.faults = faults
        self.mend = contextlib.ExitStack()
        self.donor, self.joiner = arena.donor, arena.joiner
        self.steps = [arena.next_step()]
        self.options = {"timeout": self.rng.uniform(0, TRANSFER_S)} if "timeout" in faults else {}
        self.options["in_place"] = self.rng.random() < 0.7
        self.outage = self.rng.choice([0.05, 0.4, 1.3 * STALL_S, None])  # None: until the fetch has ended
        brief = {"black_hole", "freeze_donor"} if self.outage in (0.05, 0.4) else set()
        self.must_heal = set(faults) <= HEALING | brief
        self.joiner_killed = self.hit = False
        relayed = "restart_relay" in faults
        if relayed or "kill_donor" in faults:
            self.donor_options = {"listen": None, "relay": arena.relay_ticket} if relayed else {"listen": "127.0.0.1:0"}
            self.donor_options["identity"] = arena.folder / f"donor{self.steps[0]}"
            addresses = self._new_donor()
        else:
            self.donor.call("publish", self.steps[0])
            self.direct_ticket, addresses = arena.offer
        behind = types.SimpleNamespace(ticket=self.direct_ticket, addresses=addresses or [arena.relay_address])
        self.proxy = stack.enter_context(Proxy(behind))
        proxied = (parse_address(self.proxy.address),)
        relays = tuple(dataclasses.replace(r, addresses=proxied) for r in parse_ticket(self.direct_ticket).relays)
        self.ticket = rewrite(self.direct_ticket, relays=relays) if relayed else rewrite(self.proxy.ticket, relays=())
        on_disk = self.rng.random() < 0.3 or {"full_disk", "kill_joiner"} & set(faults)
        self.cache = arena.folder / "cache" if on_disk else None
        if "kill_joiner" in faults:
            self._new_joiner()
        patient = self.must_heal or (faults == ["restart_relay"] and brief)  # registering again takes a second
        self.joiner.call("configure", self.cache, PATIENT_S if patient else STALL_S)

    def _spawn(self, kind):
        return self.stack.enter_context(contextlib.closing(Process(kind)))

    def _new_donor(self):
        self.donor = self._spawn(Donor)
        # The ticket is new if another arena took the port meanwhile.
        self.direct_ticket, addresses = self.donor.call("open", self.steps[-1], **self.donor_options)
        return addresses

    def _new_joiner(self):
        self.joiner = self._spawn(Joiner)
        self.joiner.call("open")

    def run(self):
        before = self.joiner.call("contents")
        self.joiner.begin("fetch", self.ticket, **self.options)
        with self.mend:
            for fault in self.faults:
                time.sleep(self.rng.uniform(0, TRANSFER_S / len(self.faults)))
                self.hit |= fault == self.faults[0] and self.joiner.is_busy
                getattr(self, f"fault_{fault}")()
            outcome = "killed" if self.joiner_killed else self._judge(before, *self.joiner.finish())
        if outcome != "exact":
            self._recover()
        if self.faults[:1] == ["timeout"]:
            self.hit = outcome != "exact"
        return outcome

    def _judge(self, before, result, details):
        after = self.joiner.call("contents")
        if isinstance(result, int):
            assert result in self.steps and after == digest_at(result), f"it is not the state of step {result}"
            if "restart_relay" in self.faults:
                assert details.sources[0].path == "relayed"
            return "exact"
        if result is KeyboardInterrupt and after in map(digest_at, self.steps):
            return "exact"  # Ctrl-C came during the final copy or after it
        assert after == before, f"{result.__name__} left the target changed: {details}"
        excuses = EXCUSES + (p2psync.NoStateError,) * ("kill_donor" in self.faults)  # back, and yet to publish
        assert result in excuses and not self.must_heal, f"{result.__name__}: {details}"
        return result.__name__

    def _recover(self):
        """With the faults gone, the next fetch must succeed."""
        if self.joiner_killed:
            self._new_joiner()
        self.joiner.call("configure", self.cache, PATIENT_S)
        result, details = self.joiner.call("fetch", self.direct_ticket)
        assert result == self.steps[-1], f"the next fetch failed too: {details}"
        assert self.joiner.call("contents") == digest_at(result)

    def _for_a_while(self, undo):
        """Briefly, or for longer than a peer is waited for, or until the fetch has ended."""
        if self.outage is None:
            self.mend.callback(undo)
        else:
            time.sleep(self.outage)
            undo()

    def fault_kill_donor(self):
        if self.donor is not None:
            self.donor.close()
            self.donor = None
            self._for_a_while(self._new_donor)

    def fault_kill_joiner(self):
        self.joiner.signal(signal.SIGKILL)
        self.joiner_killed = True

    def fault_freeze_donor(self):
        if (donor := self.donor) is not None:
            donor.signal(signal.SIGSTOP)
            self.donor = None
            self._for_a_while(lambda: (donor.signal(signal.SIGCONT), setattr(self, "donor", donor)))

    def fault_freeze_joiner(self):
        self.joiner.signal(signal.SIGSTOP)
        time.sleep(self.rng.choice([0.05, 1.5 * STALL_S]))
        self.joiner.signal(signal.SIGCONT)

    def fault_reset(self):
        self.proxy.reset()

    def fault_black_hole(self):
        self.proxy.freeze_at = 0
        self._for_a_while(self.proxy.thaw)

    def fault_corruption(self):
        direction = self.rng.randrange(2)
        reach = self.rng.choice([50, 600, 2 * MIB if direction else 2000])
        self.proxy.flip(direction, [self.rng.randrange(reach) for _ in range(self.rng.randint(1, 2))])

    def fault_restart_relay(self):
        self.arena.relay.close()
        self._for_a_while(self.arena.start_relay)

    def fault_full_disk(self):
        self.joiner.limit_file_size(self.rng.randrange(4 * MIB))
        self.mend.callback(self.joiner.limit_file_size, resource.RLIM_INFINITY)

    def fault_clock_jump(self):
        for process in self.rng.choice([[self.donor], [self.joiner], [self.donor, self.joiner]]):
            if process is not None:
                process.signal(signal.SIGUSR1)

    def fault_ctrl_c(self):
        self.joiner.signal(signal.SIGINT)

    def fault_timeout(self):
        """It is an option of the fetch."""

    def fault_new_versions(self):
        if self.donor is not None:
            self.steps += (steps := [self.arena.next_step() for _ in range(self.rng.randint(1, 3))])
            self.donor.call("publish", *steps)


FAULTS = sorted(name.removeprefix("fault_") for name in vars(Trial) if name.startswith("fault_"))


class Arena:
    """A donor and a joiner that are never killed, so that whatever they leak adds up. Others are killed for them."""

    def __init__(self, seed, stack):
        self.rng = random.Random(seed)
        self.folder = Path(tempfile.mkdtemp(prefix="p2psync-soak-"))
        stack.callback(shutil.rmtree, self.folder)
        self._step = 0
        self.relay_address = "127.0.0.1:0"
        self.start_relay()
        stack.callback(lambda: self.relay.close())
        self.donor, self.joiner = (stack.enter_context(contextlib.closing(Process(kind))) for kind in (Donor, Joiner))
        for side in (self.donor, self.joiner) if seed % 2 else ():
            side.call("use_gpu")
        self.offer = self.donor.call("open", 0, listen="127.0.0.1:0", relay=self.relay_ticket)
        self.joiner.call("open")

    def start_relay(self):
        self.relay = Process(Relay)
        options = {"listen": self.relay_address, "identity": self.folder / "relay"}
        self.relay_ticket, self.relay_address = self.relay.call("open", **options)

    def next_step(self):
        self._step += 1
        return self._step

    def trial(self, faults):
        """How it ended. None if the first fault came too late for the fetch, which is checked all the same."""
        with contextlib.ExitStack() as stack:
            outcome = (trial := Trial(self, faults, stack)).run()
        if self.rng.random() < 0.2:
            shutil.rmtree(self.folder / "cache", ignore_errors=True)
        return outcome if trial.hit else None

    def usage(self, goal=None):
        """It waits until the two have no worker threads left, and are no higher than the goal."""
        self.joiner.call("configure", None)
        deadline = time.monotonic() + SETTLE_S
        time.sleep(0 if goal else 11)
        while True:
            usage = {side: getattr(self, side).call("usage") for side in ("donor", "joiner")}
            if not goal or not excess(usage, goal) or time.monotonic() > deadline:
                return usage
            time.sleep(0.5)


def excess(usage, baseline):
    return [
        f"the {side} has {amount} {what}, and had {baseline[side][what]}"
        for side, amounts in usage.items()
        for what, amount in amounts.items()
        if amount > baseline[side][what] + SLACK_MB * (what == "resident MB")
    ]


def run(seed, trials):
    """The outcomes by fault, and the usage before and after. Each fault has its turn, half the time with another."""
    outcomes = collections.Counter()
    with contextlib.ExitStack() as stack:
        arena = Arena(seed, stack)
        for faults in ([], ["timeout"], ["restart_relay"], []):  # the first use of each part allocates for good
            arena.trial(faults)
        baseline = arena.usage()
        for number in range(trials):
            first = FAULTS[number % len(FAULTS)]
            faults = [first, *arena.rng.sample([f for f in FAULTS if f != first], arena.rng.randrange(2))]
            try:
                outcomes[first, next(filter(None, (arena.trial(faults) for _ in range(TRIES))))] += 1
            except BaseException as error:
                error.add_note(f"In trial {number} of seed {seed}, with {faults}")
                raise
        usage = arena.usage(baseline)
    assert not excess(usage, baseline), excess(usage, baseline)
    return outcomes, baseline, usage
