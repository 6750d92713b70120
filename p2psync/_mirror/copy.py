"""The two ends of `p2psync copy`."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from p2psync._checkpoints import CheckpointError
from p2psync._errors import SyncError
from p2psync._mirror.base import Bases
from p2psync._mirror.choice import Choice, Wish, as_it_is, one_file
from p2psync._mirror.layout import Layout
from p2psync._mirror.listing import is_name
from p2psync._mirror.offering import Offering
from p2psync._mirror.output import Output
from p2psync._mirror.receiving import Receiver
from p2psync._mirror.sending import Copy
from p2psync._mirror.updating import Updater, Written, available
from p2psync._net.dial.dialer import Dialer
from p2psync._node import api
from p2psync._node.blocking import Node
from p2psync._report import Progress
from p2psync._text import printable
from p2psync._threads import Stop, Stopped

Tell = Callable[[str], object]
_TEND_S = 0.2


class Sender:
    failure: Exception | None = None
    """Why it has stopped offering, if it has. Receivers are told."""


@contextlib.contextmanager
def offer(
    node: Node,
    source: str,
    *,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    follow: bool = False,
    base: Sequence[str] | None = None,
    tell: Tell = lambda _: None,
) -> Iterator[Sender]:
    """Keep a file or a folder on offer, or with `follow` its newest checkpoint. Receivers wait while it is read."""
    if not (path := Path(os.path.expanduser(source))).exists():
        raise CheckpointError(f"{printable(path)} is not a file or a folder. Check the path.")
    offering, sender, stop = Offering(node, path, bases=Bases(base or (), tell)), Sender(), Stop()
    preparation = contextlib.ExitStack()
    preparation.enter_context(offering.preparing("reading its files"))

    def start() -> Callable[[], object]:
        if not follow:
            (copy := Copy(offering, path, include, exclude, stop, tell)).start()
            return copy.tend
        from p2psync._mirror.backup import Backup
        from p2psync._mirror.source import Rules

        rules = Rules(exclude=exclude, secrets=None, hidden=True)
        (backup := Backup(offering, path, rules, tell, include=include)).start()
        return backup.tend

    def run() -> None:
        with preparation:
            try:
                tend = start()
                preparation.close()
                while not stop.wait(_TEND_S):
                    tend()
            except Stopped:
                pass
            except Exception as error:  # a receiver must not wait for ever, whatever it is
                sender.failure = error
                with contextlib.suppress(SyncError):
                    offering.announce_absence(str(error) or type(error).__name__, for_good=True)

    (thread := threading.Thread(target=run, name="p2psync sender", daemon=True)).start()
    try:
        yield sender
    finally:
        stop.set()
        thread.join()


def receive(
    node: Node,
    peers: Sequence[str | Dialer],
    destination: str,
    *,
    source: str = "",
    delete: bool = False,
    follow: bool = False,
    base: Sequence[str] | None = None,
    progress: Callable[[Progress], object] | None = None,
    tell: Tell = lambda _: None,
) -> Iterator[Written]:
    """Make the destination equal to the peer's offer: once, or with `follow` for each checkpoint.

    `source` is the path at the sender, as the user gave it.
    """
    request = api.Request(peers=peers, keep_base=follow, progress=progress)
    receiver = Receiver(node, request, bases=Bases(base or (), tell), tell=tell)
    if (layout := receiver.ask()).has_ended or not follow:
        available(layout)
    path = _place(destination, source, layout)
    output = Output(path, merge=True, follow=follow, is_folder=None if follow else layout.is_folder)
    with output.claimed():
        wish = Wish(output.path, trust=True)
        if follow:
            yield from Updater(node, receiver, output, wish, delete=delete).follow()
        written = Updater(node, receiver, output, wish, choose=_everything, delete=delete).once(layout)
    yield written


def _everything(layout: Layout, wish: Wish) -> Choice:
    return as_it_is(layout) if layout.is_folder else one_file(layout, list(layout.listing)[1], wish.output.name)


def target(source: str, destination: str) -> Path:
    """Where the copy goes, if both are on this machine."""
    path = Path(os.path.expanduser(source))
    return _place(destination, source, Layout(name=path.resolve().name, is_folder=path.is_dir()))


def _place(destination: str, source: str, layout: Layout) -> Path:
    """The destination names the copy. With a final slash the copy goes inside, as a file does where a folder is."""
    path = Path(os.path.expanduser(destination))
    goes_inside = destination.rpartition("/")[2] in ("", ".", "..") or destination == "~"
    if not (goes_inside or (not layout.is_folder and path.is_dir())):
        return path
    # The sender chooses the name only if the user has given none, and then no hidden one, such as `.ssh`.
    name = os.path.basename(os.path.normpath(source))
    if name in (".", "..", "") or (source.rstrip("/") == name and name.startswith("~")):
        name = "" if layout.name.startswith(".") else layout.name
    if not is_name(name):
        raise CheckpointError(f"the source has no name to take in {printable(path)}. Give the copy's own path.")
    if (path / name).is_symlink() and (path / name).is_dir():
        raise CheckpointError(f"{printable(path / name)} is a link. To copy to where it leads, give that path.")
    return path / name
