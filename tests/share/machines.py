"""Launchers with a disk each."""

import itertools
import os
import shutil
from pathlib import Path

from tests.distributed.beside_gloo import ENVIRONMENT
from tests.distributed.launching import Launcher
from tests.support import wait_until

HERE = Path(__file__).parent


class Machine(Launcher):
    def __init__(self, disk, *arguments, pauses="", stall=10, **options):
        self.disk, self.output = disk, disk / "output"
        super().__init__(
            disk, "--stall-timeout", stall, *arguments, environment={**ENVIRONMENT, "PAUSES": pauses}, **options
        )

    def vanish(self):
        self.close()
        shutil.rmtree(self.output, ignore_errors=True)

    def wait_to_say(self, text, count=1):
        wait_until(lambda: self.process.poll() is not None or self.err.count(text) >= count, 170)
        assert self.err.count(text) >= count, self.err

    def wait_to_have(self, *paths):
        wait_until(lambda: self.process.poll() is not None or all((self.output / it).exists() for it in paths), 170)
        assert self.process.poll() is None, self.err

    def lines(self, word):
        """The numbers that follow that word at the start of a line."""
        return [[int(it) for it in line.split()[1:]] for line in self.out.splitlines() if line.startswith(f"{word} ")]


class Fleet:
    def __init__(self, folder, stack):
        self._folder, self._stack, self._numbers = folder, stack, itertools.count()

    def start(self, *arguments, files=None, **options):
        (disk := self._folder / f"machine{next(self._numbers)}").mkdir()
        for path, data in (files or {}).items():
            (disk / path).parent.mkdir(parents=True, exist_ok=True)
            (disk / path).write_bytes(data)
        self._stack.callback((machine := Machine(disk, *arguments, **options)).close)
        return machine


def tree(folder):
    """Each path with its bytes, its link's target, or None for a folder."""
    return {
        str(path.relative_to(folder)): os.readlink(path)
        if path.is_symlink()
        else path.read_bytes()
        if path.is_file()
        else None
        for path in folder.rglob("*")
    }
