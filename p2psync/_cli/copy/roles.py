"""The two halves of a copy, which are the same wherever they run."""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import threading
import time
from collections.abc import Callable
from pathlib import Path

from p2psync._checkpoints import CheckpointError
from p2psync._cli.console import allow_open_files, describe_failure
from p2psync._cli.copy.words import Done, Failed, Going, Notice, Order, Word, Wrote
from p2psync._errors import StalledError, SyncError, UnreachableError
from p2psync._mirror.copy import offer, receive, target
from p2psync._net.ssh.session import Session
from p2psync._node import api
from p2psync._node.blocking import Node
from p2psync._report import Progress
from p2psync._text import printable
from p2psync._wire.keys import KEY_BYTES
from p2psync._wire.ticket import Ticket, format_ticket

_PROGRESS_S = 0.25
# A half that takes longer to end is left to the process's exit, which is as safe as a kill.
_ENDING_S = 5.0


class Party:
    """A node, and the half that it plays on a thread. Leaving the block ends both."""

    def __init__(self, rate: int | None, listen: str | None = ":0") -> None:
        """The node's key is its own, whatever P2PSYNC_KEY says."""
        allow_open_files()
        self._node = Node(listen=listen, key=secrets.token_bytes(KEY_BYTES), upload_limit=rate, reseed=False)
        self.core = api.of(self._node)
        self._over = threading.Event()
        self._thread: threading.Thread | None = None

    def __enter__(self) -> Party:
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        self._node.close()
        if self._thread is not None:
            self._thread.join(_ENDING_S)

    @property
    def ticket(self) -> Ticket:
        return self.core.ticket(self.core.network.keyring.swarm_key)

    def play(self, order: Order, other: Session | Ticket, say: Callable[[Word], object]) -> None:
        """Returns at once. A receiver's last word is `Done` or `Failed`. A sender goes on until it is closed."""

        def say_unless_over(word: Word) -> None:
            with contextlib.suppress(SyncError):
                if not self._over.is_set():
                    say(word)

        def run() -> None:
            try:
                (self._send if order.sends else self._receive)(order, other, say_unless_over)
            except (SyncError, CheckpointError, OSError, MemoryError) as error:
                text = describe_failure(error).removeprefix("error: ")
                say_unless_over(Failed(text, isinstance(error, UnreachableError | StalledError)))
            except BaseException:
                say_unless_over(Failed("an unexpected error ended the copy."))
                raise

        self._thread = threading.Thread(target=run, name="p2psync copy", daemon=True)
        self._thread.start()

    def _meet(self, other: Session | Ticket, key: bytes | None) -> Ticket:
        return other if isinstance(other, Ticket) else self.core.run(lambda: other.join(self.core.network, key))

    def _send(self, order: Order, other: Session | Ticket, say: Callable[[Word], None]) -> None:
        _refuse_wildcard(order.source)
        with offer(
            self._node,
            order.source,
            include=order.include,
            exclude=order.exclude,
            follow=order.follow,
            base=order.base,
            tell=lambda text: say(Notice(text)),
        ):
            self._meet(other, self.ticket.key)
            self._over.wait()

    def _receive(self, order: Order, other: Session | Ticket, say: Callable[[Word], None]) -> None:
        if order.is_one_account:
            _refuse_overlap(order)
        due = 0.0

        def show(now: Progress) -> None:
            nonlocal due
            if time.monotonic() >= due or 0 < now.total_bytes == now.done_bytes:
                due = time.monotonic() + _PROGRESS_S
                say(Going(now.phase, now.done_bytes, now.total_bytes, int(now.rate), int(now.eta or 0)))

        for written in receive(
            self._node,
            [format_ticket(self._meet(other, None))],
            order.destination,
            source=order.source,
            delete=order.delete,
            follow=order.follow,
            base=order.base,
            progress=show,
            tell=lambda text: say(Notice(text)),
        ):
            say(Wrote(written.sentence(), json.dumps(written.summary())))
        say(Done())


def _refuse_wildcard(source: str) -> None:
    if set(source) & set("*?") and not os.path.lexists(os.path.expanduser(source)):
        raise CheckpointError(
            f"nothing is named {printable(source)}, and a path takes no wildcards. "
            "Give the folder as the source, and the pattern with --include."
        )


def _refuse_overlap(order: Order) -> None:
    source, copy = Path(os.path.expanduser(order.source)).resolve(), target(order.source, order.destination).resolve()
    if source.is_relative_to(copy) or copy.is_relative_to(source):
        raise CheckpointError(
            f"the copy would be {printable(copy)}, which overlaps the source {printable(source)}. Put it elsewhere."
        )
