"""The sender of a live backup: it keeps the newest whole checkpoint on offer, and says what it does."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from p2psync._checkpoints.contents import SAVES
from p2psync._checkpoints.names import MAX_LISTED, listed
from p2psync._checkpoints.source.lookout import SETTLE_S
from p2psync._checkpoints.source.naming import role
from p2psync._mirror.files import Files
from p2psync._mirror.offering import Offering
from p2psync._mirror.source import Rules
from p2psync._mirror.watch import Watcher
from p2psync._text import printable

# A folder with very many files is looked at less often, so that the looking takes only this share of the time.
_BUSY_SHARE, _MAX_PAUSE_S = 0.2, 10.0


class Backup:
    def __init__(
        self,
        offering: Offering,
        path: Path,
        rules: Rules,
        tell: Callable[[str], object],
        describe: Callable[[Files], Sequence[str]] = lambda _: (),
        include: Sequence[str] = (),
    ) -> None:
        """`describe` gives notes on a checkpoint, which are told whenever it has other files than the last."""
        # The next one is read while the last is still held.
        self._watcher = Watcher(path, dataclasses.replace(rules, memory_share=rules.memory_share / 2))
        self._offering, self._path, self._tell, self._describe, self._include = offering, path, tell, describe, include
        self._exclude = rules.exclude
        self._told: list[str] = []
        self._shared: set[str] = set()
        self._due = 0.0

    def start(self) -> None:
        """Then call `tend` from time to time."""
        if not self._look():
            time.sleep(SETTLE_S)
            if not self._look():
                self._wait("has no complete checkpoint yet")

    def _wait(self, why: str) -> None:
        self._offering.announce_absence(f"its folder {why}. Try again later, or wait with --follow")
        self._offering.name_newer(self._told)
        self._tell(f"{printable(self._path)} {why}. Waiting for the next.")

    def tend(self) -> None:
        if changed := self._offering.overwritten():
            self._wait(f"is having {listed(changed)} overwritten")
            self._watcher.withdraw()
        self._offering.sweep()
        if (began := time.monotonic()) >= self._due and not self._look():
            self._due = began + min((time.monotonic() - began) / _BUSY_SHARE, _MAX_PAUSE_S)

    def _look(self) -> bool:
        if (files := self._watcher.poll(time.time, self._publish)) is not None:
            assert files.origin is not None and files.checkpoint is not None
            self._tell(f"Offering {printable(files.origin.name or self._path)} as {files.origin}.")
            shared = {*map(role, files.held), *files.checkpoint.withheld}
            for note in self._describe(files) if shared != self._shared else ():
                self._tell(note)
            self._shared = shared
        newer = self._watcher.newer[:MAX_LISTED]
        for sentence in newer:
            if sentence not in self._told:
                self._tell(f"Newer, and not offered: {sentence}")
        self._told = newer
        self._offering.name_newer(newer)
        return files is not None

    def _publish(self, files: Files) -> None:
        origin, files.include, files.exclude = files.origin, self._include, self._exclude
        self._offering.publish(files, origin.reached if origin and origin.unit != SAVES else None)
