"""Showing a copy to the user, and with --follow starting it again whenever the network has ended it."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import time
from collections.abc import Callable

from p2psync._backoff import Backoff
from p2psync._cli.console import Interrupted, tell
from p2psync._cli.copy.attempt import Attempt, Logins
from p2psync._cli.copy.words import Going, Notice, Order, Wrote
from p2psync._display import show_progress
from p2psync._errors import NotAuthorizedError, ProtocolError, SyncError
from p2psync._report import Progress
from p2psync._text import printable

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.5, 30.0
# The far end of a lost connection holds the destination until it has noticed, which takes half a minute.
_AFTERMATH_S = 45.0
# A copy that is over sooner shows no progress.
_QUIET_S = 0.5
_MAX_TEXT = 4000


def run(order: Order, logins: Logins, log_in: Callable[[], Logins], rate: int | None, *, as_json: bool) -> None:
    """`logins` are under way already, and `log_in` starts more."""
    source, destination = (login and login[0].account for login in logins)
    order = dataclasses.replace(order, is_one_account=source == destination)
    display = _Display(as_json)
    try:
        _keep_trying(order, logins, log_in, rate, display)
    except Interrupted:
        if not (order.follow and display.has_written):
            raise


def _keep_trying(
    order: Order, logins: Logins, log_in: Callable[[], Logins], rate: int | None, display: _Display
) -> None:
    backoff, lost_at = Backoff(_FIRST_PAUSE_S, _LONGEST_PAUSE_S), None
    while True:
        attempt, began = Attempt(order, logins, rate), time.monotonic()
        try:
            return display.show(attempt)
        except SyncError as error:
            is_aftermath = lost_at is not None and time.monotonic() - lost_at < _AFTERMATH_S
            may_pass = error.transient or (is_aftermath and not isinstance(error, NotAuthorizedError | ProtocolError))
            if not (order.follow and may_pass and (attempt.has_connected or lost_at is not None)):
                if error.transient and attempt.has_connected and "resume" not in str(error):
                    error.add_note("What has arrived is kept: run the same command again to resume.")
                raise
            if attempt.has_connected and error.transient:
                lost_at = time.monotonic()
                if lost_at - began > _LONGEST_PAUSE_S:
                    backoff.reset()
            tell(f"{error} Trying again.")
        time.sleep(backoff.next())
        logins = log_in()


class _Display:
    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self.has_written = False

    def show(self, attempt: Attempt) -> None:
        with contextlib.ExitStack() as bar, contextlib.closing(attempt.words()) as words:
            update, due = None, math.inf
            for word in words:
                if isinstance(word, Going) and word.total_bytes:
                    if time.monotonic() >= (due := min(due, time.monotonic() + _QUIET_S)):
                        update = update or bar.enter_context(show_progress())
                        update(_progress(word))
                elif isinstance(word, Notice | Wrote):
                    bar.close()
                    update, due = None, math.inf
                    self._report(word)

    def _report(self, word: Notice | Wrote) -> None:
        if isinstance(word, Notice):
            return tell(printable(word.text, _MAX_TEXT))
        try:
            line = json.dumps(json.loads(word.summary)) if self._as_json else printable(word.sentence, _MAX_TEXT)
        except (ValueError, RecursionError):
            raise ProtocolError("the far end sent an invalid summary.") from None
        self.has_written = True
        print(line, flush=True)


def _progress(now: Going) -> Progress:
    return Progress(
        phase=now.phase,
        done_bytes=now.done_bytes,
        total_bytes=now.total_bytes,
        rate=now.rate,
        eta=now.eta or None,
        peers=("the source",) if now.rate else (),
    )
