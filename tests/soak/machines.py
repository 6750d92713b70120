"""The machines of a job that runs `train.py` with `--share`. Each is a launcher with a disk of its own."""

import contextlib
import re
import shutil
import signal
import time

import psutil
import torch

from tests.distributed.launching import Launcher
from tests.soak import train

# With no new checkpoint for this long, the job has stopped.
PATIENCE_S = 170


class Machine(Launcher):
    def __init__(self, disk, *arguments, site=None):
        self.disk = disk
        disk.mkdir()
        super().__init__(disk, *arguments, train.__file__, site=site)
        self._frozen = []

    def steps(self, word):
        return [int(step) for step in re.findall(rf"(?m)^{word} (\d+)\b.*\n", self.out)]

    @property
    def saved(self):
        return max(self.steps("saved"), default=0)

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        self._frozen = [launcher := psutil.Process(self.process.pid), *launcher.children(recursive=True)]
        self.stay_frozen()

    def stay_frozen(self):
        """`fg` wakes the whole process group."""
        self._signal(signal.SIGSTOP)

    def thaw(self):
        self._signal(signal.SIGCONT)
        self._frozen = []

    def _signal(self, number):
        for process in self._frozen:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)


class Fleet:
    """Every machine that is in it must go on running, and must never go back behind a checkpoint that has spread."""

    def __init__(self, folder, stall_timeout):
        self._folder, self._options = folder, ("--stall-timeout", stall_timeout)
        self.machines, self.count, self.saved, self.ticket = [], 0, 0, None
        self._starts, self._frozen_at = {}, {}

    def add(self, *arguments, site=None):
        """Each but the first gets one command, with the first one's ticket."""
        place = ("--join", self.ticket) if self.ticket else ("--share", train.OUTPUT)
        machine = Machine(self._folder / str(self.count), *self._options, *place, *arguments, site=site)
        self.machines.append(machine)
        self.count, self.ticket = self.count + 1, self.ticket or machine.ticket
        return machine

    def kill(self, machine):
        """With its disk."""
        machine.close()
        self.check(machine)
        self.machines.remove(machine)
        for path in machine.disk.glob(f"*{train.OUTPUT}*"):  # its logs stay
            shutil.rmtree(path, ignore_errors=True)

    def freeze(self, machine):
        self.check()
        self._frozen_at.setdefault(machine, self.saved)
        machine.freeze()

    def check(self, *ending):
        # What was saved before a start is seen no later than the start is, and a rank reports a start before any save.
        # Only one that was frozen as it started reports that late.
        for machine in self.machines:
            assert machine in ending or machine.process.poll() is None, f"{machine.disk} has exited:\n{machine.err}"
            starts = machine.steps("resumed")
            for step in starts[self._starts.get(machine, 0) :]:
                saved = self._frozen_at.pop(machine, self.saved)
                assert step >= saved, f"{machine.disk} went back from {saved} to {step}:\n{machine.err}"
            self._starts[machine] = len(starts)
        self.saved = max([self.saved, *(machine.saved for machine in self.machines)])

    def wait(self, condition, ending=()):
        """Time in which this process was suspended does not count."""
        waited = 0
        while self.check(*ending) or not condition():
            logs = (f"--- {machine.disk}\n{machine.err[-3000:]}" for machine in self.machines)
            assert waited < PATIENCE_S, "the job has stopped:\n" + "\n".join(logs)
            before = time.monotonic()
            time.sleep(0.1)
            waited += min(time.monotonic() - before, 1)
            for machine in self.machines:
                machine.stay_frozen()

    def wait_for_exit(self, *machines):
        self.wait(lambda: all(machine.process.poll() is not None for machine in machines), machines)

    def wait_for_progress(self, *machines):
        """On these machines, or else on any."""
        self.check()
        before = self.saved
        self.wait(lambda: self.saved > before and all(machine.saved > before for machine in machines))

    def finish(self, members):
        """Returns the last step, once these have exited with 0 and an undisturbed run's bits."""
        saved = self.saved
        for machine in members:
            (machine.disk / "stop").touch()
        self.wait_for_exit(*members)
        for machine in members:
            final = torch.load(machine.finish().disk / train.OUTPUT / "final.pt")
            assert final["step"] >= saved and torch.equal(final["weights"], train.undisturbed(final["step"]))
        return final["step"]

    def close(self):
        for machine in self.machines:
            machine.close()
