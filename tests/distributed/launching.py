"""Running `p2psync run`, on this machine or at a site of the lab."""

import os
import subprocess
import sys
from pathlib import Path

from tests.support import wait_until

ROOT = Path(__file__).parents[2]


class Launcher:
    """What it and its ranks print goes to two files."""

    def __init__(self, folder, *arguments, site=None, environment=None, cwd=None):
        number = len(list(folder.glob("*.out")))
        self._out, self._err = folder / f"{number}.out", folder / f"{number}.err"
        listen = () if site else ("--listen", "127.0.0.1:0")
        command = [sys.executable, "-m", "p2psync", "run", *listen, *map(str, arguments)]
        variables = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT), **(environment or {})}
        with self._out.open("w") as out, self._err.open("w") as err:
            options = {"stdout": out, "stderr": err, "env": variables, "cwd": cwd or folder}
            self.process = site.spawn(*command, **options) if site else subprocess.Popen(command, **options)

    @property
    def out(self):
        return self._out.read_text()

    @property
    def err(self):
        return self._err.read_text()

    @property
    def ticket(self):
        self.wait_for("\n")
        return self.out.splitlines()[0]

    def wait_for(self, text, count=1):
        wait_until(lambda: self.process.poll() is not None or self.out.count(text) >= count, 170)
        assert self.out.count(text) >= count, self.err

    def finish(self, status=0):
        assert self.process.wait() == status, self.err
        return self

    def close(self):
        self.process.kill()  # its ranks end with it
        self.process.wait()
        print(f"--- {self._out}", self.out[-3000:], self.err[-6000:], sep="\n")  # pytest shows it if the test fails
