"""A progress bar on a terminal."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from p2psync._report import Progress

# Drawing holds the GIL, which the transfer and the training loop need more.
REDRAWS_PER_S = 4


def new_bar(describe: Callable[[Progress], str]) -> Bar | None:
    """On standard error. None if that terminal cannot redraw a line."""
    console = Console(stderr=True, force_jupyter=False)
    return Bar(console, describe) if console.is_interactive else None


class Bar:
    """Redraws on a thread of its own, so that a slow terminal never holds up the caller."""

    def __init__(self, console: Console, describe: Callable[[Progress], str]) -> None:
        self._describe = describe
        self._latest: Progress | None = None
        self._live = Live(
            console=console,
            get_renderable=self._render,
            refresh_per_second=REDRAWS_PER_S,
            redirect_stdout=False,  # the streams belong to the program that we run in
            redirect_stderr=False,
        )
        self._live.start()
        console.show_cursor()  # a hidden cursor would stay hidden if the process were killed

    def update(self, progress: Progress) -> None:
        self._latest = progress

    def close(self) -> None:
        with contextlib.suppress(OSError):  # the terminal may be gone
            self._live.stop()

    def _render(self) -> Group:
        if (progress := self._latest) is None:
            return Group()
        bar = ProgressBar(total=progress.total_bytes or None, completed=progress.done_bytes)
        return Group(Text(self._describe(progress), no_wrap=True, overflow="ellipsis"), bar)
