"""The errors that callers see, each named for what the caller must fix."""

from __future__ import annotations

import enum
import errno
from collections.abc import Sequence

RESUMABLE = "What has arrived is kept: fetch again to resume."


class Blame(enum.Enum):
    """Where a failure lies."""

    PEER = enum.auto()
    """With one peer, or the way to it. Another peer may do better."""
    LOCAL = enum.auto()
    """With this machine: its disk, memory, threads or descriptors. No peer is at fault, and none can help."""


class SyncError(Exception):
    """The base of every error that p2psync raises about a transfer."""

    # Code acts on these fields and on the class, never on the text. The text is made from them, last.
    peer: str | None = None
    """The label of the peer concerned. It replaces an opening "the peer" in the text."""
    blame = Blame.PEER
    transient = False
    """The same attempt may work in a moment, as with a relay that is full or restarting."""
    resumable = False
    """Chunks have arrived, and the next fetch will find them."""

    def __init__(
        self,
        *args: object,
        peer: str | None = None,
        blame: Blame = Blame.PEER,
        transient: bool = False,
        resumable: bool = False,
    ) -> None:
        super().__init__(*args)
        self.peer, self.blame, self.transient, self.resumable = peer, blame, transient, resumable

    def __str__(self) -> str:
        text = super().__str__()
        if self.peer is not None and text.startswith("the peer "):
            text = f"peer {self.peer}{text.removeprefix('the peer')}"
        return f"{text} {RESUMABLE}" if self.resumable else text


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
    """The state does not fit within a limit, or this machine lacks memory, disk, threads or descriptors."""


class ProtocolError(SyncError):
    """The peer sent something invalid, or runs a release with another protocol."""


class BadTicketError(UnreachableError, ValueError):
    """The text is neither a whole ticket nor an address."""


class Gone(Exception):
    """What was asked for is no longer held: a version was evicted, or a round is over. Callers never see this."""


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
    return kind(
        f"{heading}:" + "".join("\n  - " + reason.replace("\n", "\n  ") for reason in reasons),
        blame=Blame.LOCAL if all(error.blame is Blame.LOCAL for error in errors) else Blame.PEER,
        transient=any(error.transient for error in errors),
    )


_SHORTAGES = {
    errno.EMFILE: "this process has run out of file descriptors. Raise its limit, as in `ulimit -n 4096`.",
    errno.ENFILE: "this machine has run out of file descriptors. Close some programs, or raise fs.file-max.",
    errno.ENOSPC: "this machine's disk is full. Free some space, or put the cache and the output on another disk.",
    errno.EDQUOT: "the disk quota is used up. Free some space, or put the cache and the output on another disk.",
    errno.ENOMEM: "this machine has run out of memory. Free some, or raise the container's limit.",
}


def shortage(error: BaseException) -> LimitExceededError | None:
    """The error to raise in its place, if it says that this machine has run out of something."""
    if isinstance(error, OSError) and error.errno in _SHORTAGES:
        return LimitExceededError(_SHORTAGES[error.errno], blame=Blame.LOCAL, transient=True)
    return None


def out_of_threads() -> LimitExceededError:
    return LimitExceededError(
        "this process cannot start another thread. Raise its limit (`ulimit -u`, or the container's --pids-limit), "
        "or run fewer threads beside it, such as data loader workers.",
        blame=Blame.LOCAL,
        transient=True,
    )


def naming(peer: str, error: SyncError) -> SyncError:
    """The error with this in place of its opening "the peer". Where a label will do, set `error.peer` instead."""
    if str(error).startswith("the peer "):
        error.args = (peer + str(error.args[0]).removeprefix("the peer"),)
    return error


class ungrouped:
    """Turn what a nursery raises back into one exception: an interrupt if there is one, else the first."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, traceback: object) -> None:
        if not isinstance(error, BaseExceptionGroup):
            return
        error = error.subgroup((KeyboardInterrupt, SystemExit)) or error.subgroup(Exception) or error
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        assert error is not None
        context = error.__context__
        try:
            raise error
        finally:
            # The group holds the error, and the error's traceback this frame. A cycle through either would keep every
            # frame on the way, with its buffers, until the next garbage collection.
            error.__context__ = context
            del error, context, traceback
