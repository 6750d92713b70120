"""`python -m tests.soak.job`: a job whose machines are killed, frozen and added. It must never stop, or lose work."""

import argparse
import collections
import contextlib
import random
import shutil
import tempfile
import time
from pathlib import Path

from tests.net.support import RunningRelay
from tests.soak.machines import Fleet

LEAST, MOST, STALL_TIMEOUT_S = 2, 3, 5


class Campaign:
    def __init__(self, fleet, seed):
        self._fleet, self._random = fleet, random.Random(seed)

    def strike(self):
        """Half of the faults come while the job is still dealing with the last."""
        fleet, chance = self._fleet, self._random
        if chance.random() < 0.5:
            fleet.wait_for_progress()
        self._pass(chance.uniform(0, 1.5 * STALL_TIMEOUT_S) * chance.random())
        faults = [self.kill, self.kill, self.preempt, self.pause, self.sleep]
        fault = chance.choice(faults + [self.join] * 3 * (len(fleet.machines) <= MOST))
        fault(chance.choice(self._dispensable()))
        while len(fleet.machines) < LEAST:
            fleet.add()
        return fault.__name__

    def _dispensable(self):
        """The job needs one machine that has its last checkpoint."""
        fleet = self._fleet
        holders = [machine for machine in fleet.machines if machine.saved >= fleet.saved]
        return [machine for machine in fleet.machines if holders != [machine]]

    def _pass(self, seconds):
        end = time.monotonic() + seconds
        self._fleet.wait(lambda: time.monotonic() >= end)

    def join(self, _):
        self._fleet.add()

    def kill(self, machine):
        self._fleet.kill(machine)

    def preempt(self, machine):
        machine.process.terminate()
        self._fleet.wait_for_exit(machine)
        self._fleet.kill(machine)

    def pause(self, machine):
        """For about the stall timeout, or less."""
        self._fleet.freeze(machine)
        self._pass(self._random.uniform(0, 1.2 * STALL_TIMEOUT_S))
        machine.thaw()

    def sleep(self, machine):
        """Until the job has gone on without it."""
        self._fleet.freeze(machine)
        if len(self._fleet.machines) <= LEAST:
            self._fleet.add()
        self._pass(STALL_TIMEOUT_S)
        self._fleet.wait_for_progress()
        machine.thaw()


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak.job", description=__doc__)
    parser.add_argument("--faults", type=int, default=200, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    args, began, counts = parser.parse_args(), time.monotonic(), collections.Counter()
    folder = Path(tempfile.mkdtemp(prefix="p2psync-soak-"))
    print(f"After a failure, the machines' disks and logs stay in {folder}.", flush=True)
    with RunningRelay("127.0.0.1:0") as relay, contextlib.closing(Fleet(folder, STALL_TIMEOUT_S)) as fleet:
        fleet.add("--nnodes", f"{LEAST}:{MOST}", "--relay", relay.ticket)
        for _ in range(MOST - 1):
            fleet.add()
        fleet.wait_for_progress()
        campaign = Campaign(fleet, args.seed)
        for number in range(args.faults):
            counts[name := campaign.strike()] += 1
            print(f"{number + 1}: {name}, at step {fleet.saved} and {time.monotonic() - began:.0f} s", flush=True)
        fleet.wait_for_progress()
        while len(fleet.machines) > MOST:
            fleet.kill(min(fleet.machines, key=lambda machine: machine.saved))
        fleet.wait_for_progress(*fleet.machines)
        steps = fleet.finish(fleet.machines)
    shutil.rmtree(folder)
    print(", ".join(f"{count} {name}" for name, count in counts.most_common()))
    print(f"{fleet.count} machines made {steps} steps, and ended with an undisturbed run's bits.")


if __name__ == "__main__":
    main()
