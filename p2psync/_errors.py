"""The errors that callers see, each named for what the caller must fix."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence


class SyncError(Exception):
    """The base of every error that p2psync raises about a transfer."""


class UnreachableError(SyncError):
    """No p2psync peer answered. Fix the address, the port or the firewall."""


class NotAuthorizedError(SyncError):
    """The peer refused the key, or is not the peer that the ticket names. Get a current ticket."""


class NoStateError(SyncError):
    """The peer holds no state with that name or step."""


class StalledError(SyncError):
    """The transfer stopped moving, or ran out of time. Fetch again to resume it."""


class StateMismatchError(SyncError):
    """The peer's state does not fit the target. The message lists the differences."""


class UnsupportedValueError(SyncError):
    """The state holds a value that cannot travel. The message gives its path."""


class LimitExceededError(SyncError):
    """The state does not fit within a limit, the memory or the disk."""


class ProtocolError(SyncError):
    """The peer sent something invalid, or needs a feature that this release lacks."""


class BadTicketError(UnreachableError, ValueError):
    """The text is neither a whole ticket nor an address."""


# The further an attempt got, the more its error says about what to fix.
_MOST_TELLING_FIRST = (
    StalledError,
    StateMismatchError,
    LimitExceededError,
    NoStateError,
    ProtocolError,
    NotAuthorizedError,
    UnreachableError,
)


def combine(errors: Sequence[SyncError], heading: str) -> SyncError:
    """One error for several failed attempts, which gives the reason for each."""
    reasons = list(dict.fromkeys(map(str, errors)))
    if len(reasons) == 1:
        return errors[0]
    kind = next((k for k in _MOST_TELLING_FIRST if any(isinstance(e, k) for e in errors)), SyncError)
    return kind(f"{heading}:" + "".join("\n  - " + reason.replace("\n", "\n  ") for reason in reasons))


def naming(peer: str, error: SyncError) -> SyncError:
    """The error with this in place of its opening "the peer". Most code does not know whom it is talking to."""
    if str(error).startswith("the peer "):
        error.args = (peer + str(error).removeprefix("the peer"),)
    return error


@contextlib.contextmanager
def ungrouped() -> Iterator[None]:
    """Turn what a nursery raises back into one exception: an interrupt if there is one, else the first."""
    try:
        yield
    except BaseExceptionGroup as group:
        error: BaseException = group.subgroup((KeyboardInterrupt, SystemExit)) or group.subgroup(Exception) or group
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
    else:
        return
    raise error  # outside the handler, so that the group does not become its context
