"""Showing at home what the launchers and their ranks print."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections import Counter, OrderedDict
from collections.abc import Iterable

from p2psync._cli.console import tell
from p2psync._cli.hosts.backlog import MAX_LINE_BYTES, OUTPUT, SAID
from p2psync._text import printable

_REMEMBERED = 256


class Screen:
    """Any thread may use it. Every launcher learns of a job's failure, and no host repeats what has been said."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._errors: OrderedDict[str, Counter[object]] = OrderedDict()

    def say(self, text: str) -> None:
        """For this machine's launcher."""
        self._is_news(None, text)
        tell(text)

    def show(self, host: str, lines: Iterable[bytes]) -> None:
        """It blocks while nobody reads our own output."""
        for line in lines:
            stream, text = line[:1], line[1:].decode(errors="backslashreplace")
            if stream != SAID:
                with contextlib.suppress(OSError, UnicodeError):
                    shown = "\t".join(printable(part, MAX_LINE_BYTES) for part in text.split("\t"))
                    file = sys.stdout if stream == OUTPUT else sys.stderr
                    print(f"[{host}] {shown}\n", end="", file=file, flush=True)
            elif text.startswith(("error: ", "warning: ")) and self._is_news(host, text):  # the rest is said here too
                tell(f"{host}: {printable(text, MAX_LINE_BYTES)}")

    def _is_news(self, speaker: object, text: str) -> bool:
        """After a restart, the same error may be news again."""
        if not text.startswith("error: "):
            return True
        with self._lock:
            counts = self._errors.setdefault(text, Counter())
            if len(self._errors) > _REMEMBERED:
                self._errors.popitem(last=False)
            shown = max(counts.values(), default=0)
            counts[speaker] += 1
            return counts[speaker] > shown
