"""Scenarios times faults, dealt to arenas that run side by side."""

import collections
import contextlib
import itertools
import random
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

from tests.soak.arena import Arena
from tests.soak.faults import FAULTS
from tests.soak.scenarios import SCENARIOS
from tests.soak.trial import Trial
from tests.staging.fake_cuda import driver

# A fault that misses the transfer this often is broken.
TRIES = 30
# Each failure may take a minute, and so many say enough.
MOST_FAILURES = 10


def deal(seed, transfers, scenarios, faults):
    """Each trial's scenario and first fault. Every pair has its turn before any has another."""
    rng = random.Random(seed)
    while True:
        order = rng.sample(faults, len(faults))
        for turn, (index, name) in itertools.product(range(len(order)), enumerate(scenarios)):
            if transfers <= 0:
                return
            if (fault := order[(turn + 2 * index) % len(order)]) not in SCENARIOS[name].immune:
                transfers -= SCENARIOS[name].receivers
                yield name, fault


class Campaign:
    def __init__(self, seed, transfers, scenarios, faults):
        self.outcomes = collections.Counter()
        """The transfers, by scenario, first fault and outcome."""
        self.usage = []
        """Each lasting peer's, before and after."""
        self.trials = self.failures = 0
        self._seed, self._scenarios = seed, scenarios
        self._left = collections.deque(enumerate(deal(seed, transfers, scenarios, faults)))
        self._lock = threading.Lock()

    def run(self, arenas):
        driver.build()
        with ThreadPoolExecutor(arenas) as pool:
            try:
                list(pool.map(self._keep_playing, range(arenas)))
            finally:
                self._left.clear()

    def _keep_playing(self, index):
        """After a failure the peers are in doubt, so new ones go on."""
        while self._left and self.failures < MOST_FAILURES:
            try:
                with contextlib.ExitStack() as stack:
                    self._play(Arena(stack, self._seed + index))
            except Exception:
                with self._lock:
                    self.failures += 1
                    print(f"FAILED: {traceback.format_exc(-1)}", file=sys.stderr, flush=True)

    def _play(self, arena):
        for name in self._scenarios:  # the first use of each part also allocates for good
            Trial(arena, name, [], random.Random(self._seed)).measure()
        baseline = arena.baseline()
        while self.failures < MOST_FAILURES:
            try:
                number, (name, first) = self._left.popleft()
            except IndexError:
                break
            outcomes = self._strike(arena, number, name, first)
            with self._lock:
                self.trials += 1
                self.outcomes.update((name, first, outcome) for outcome in outcomes)
        self.usage += zip(baseline, arena.settle(baseline), strict=True)

    def _strike(self, arena, number, name, first):
        """Half the time with a second fault. A trial whose first came too late is judged too, but does not count."""
        rng = random.Random(f"{self._seed} {number}")
        others = [fault for fault in FAULTS if fault != first and fault not in SCENARIOS[name].immune]
        faults = [first, *rng.sample(others, rng.randrange(2))]
        try:
            for _ in range(TRIES):
                outcomes = (trial := Trial(arena, name, faults, rng)).run()
                if trial.hit:
                    return outcomes
            raise AssertionError("the first fault never came in time")
        except Exception as error:
            error.add_note(f"In trial {number} of seed {self._seed}: {name}, with {' and '.join(faults)}")
            raise
