"""Starting the launchers of the other machines, and ending them with the job."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

import trio

from p2psync._cli.console import UsageError
from p2psync._cli.hosts import folder
from p2psync._cli.hosts.choice import Far
from p2psync._cli.hosts.far import WINDING_UP_S
from p2psync._cli.hosts.remote import Remote
from p2psync._cli.hosts.screen import Screen
from p2psync._cli.hosts.words import Go, Order, Stop, Word
from p2psync._collectives.job.roster import Terms
from p2psync._errors import SyncError
from p2psync._group import Group
from p2psync._node import api
from p2psync._node.blocking import Node
from p2psync._text import printable

_POLL_S = 0.05
# At the end, a connection that is down gets this long to come back.
_LAST_LOGIN_S = 5.0


class Hosts:
    """Its async methods and `show` are for the trio thread. Any thread may `say`."""

    def __init__(
        self,
        node: Node,
        hosts: Sequence[Far],
        terms: Terms,
        command: Sequence[str],
        allow_drift: bool,
        show: Callable[[str, bool], object],
    ) -> None:
        """`show` is given the tickets that a user may need."""
        assert terms.size is not None
        if problem := problem_with_paths(hosts, terms.note.shared, command):
            raise UsageError(problem)
        self._node, self._core, self._size, self._show = node, api.of(node), terms.size, show
        screen, network, settings = Screen(), self._core.network, self._core.settings
        self.say = screen.say
        self._order = Order("", _portable(command), "", None, terms.note.restarts, allow_drift, terms.note.shared)
        key = network.keyring.grant(folder.STATES)
        arguments = [f"--stall-timeout={settings.stall_timeout}", f"--compression={settings.compression}"]
        self._needed = min(len(hosts), terms.size.least - 1)
        self._remotes = []
        for place, host in enumerate(hosts, 1):
            order = dataclasses.replace(self._order, folder=host.folder, processes=host.processes, place=place)
            self._remotes.append(Remote(host.client, arguments, order, network, key, screen))

    def __enter__(self) -> Hosts:
        return self

    def start(self) -> None:
        """Returns once each is ready to join or has failed. One may fail only if the job can begin without it."""
        folder.offer(self._node, self._order, self.say)
        for remote in self._remotes:
            self._core.spawn(remote.run)
        self._core.run(self._await_ready)

    async def _await_ready(self) -> None:
        def has_failed(remote: Remote) -> bool:
            return not remote.is_ready and (remote.has_ended or not (remote.error is None or remote.has_answered))

        def why(remote: Remote) -> str:
            return str(remote.error or f"the launcher on {remote.name} could not start.")

        while not all(remote.is_ready or has_failed(remote) for remote in self._remotes):
            if len(self._remotes) - sum(map(has_failed, self._remotes)) < self._needed:
                break
            await trio.sleep(_POLL_S)
        failed = list(filter(has_failed, self._remotes))
        if len(self._remotes) - len(failed) < self._needed:
            raise SyncError("\n".join(map(why, failed)))
        for remote in failed:
            later = "" if remote.has_ended else " It joins if it comes up."
            self.say(f"warning: starting without {remote.name}.{later} For now, {why(remote)}")

    async def watch(self, group: Group) -> NoReturn:
        """Once the job has begun, a machine can be replaced. Before that, nothing is gained by waiting for one."""
        while not group.me.standing:
            ended = [remote.name for remote in self._remotes if remote.has_ended]
            if len(self._remotes) - len(ended) < self._needed:
                raise SyncError(f"the launcher on {', '.join(ended)} has ended before the job began.")
            await trio.sleep(_POLL_S)
        await trio.sleep_forever()

    def show(self, ticket: str, is_first: bool) -> None:
        """In the trio thread. The first ticket goes to the hosts, and may be needed by no other."""
        if is_first:
            self._tell(Go(ticket))
        if not is_first or self._size.most > len(self._remotes) + 1:
            self._show(ticket, is_first)

    def _tell(self, word: Word) -> None:
        for remote in self._remotes:
            remote.tell(word)

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(SyncError):
            self._core.run(self._stop)

    async def _stop(self) -> None:
        """One that is out of reach ends by itself, as it does when this machine vanishes."""
        self._tell(Stop())
        began, stall_timeout = trio.current_time(), self._core.settings.stall_timeout

        def is_awaited(remote: Remote) -> bool:
            patience = 2 * WINDING_UP_S if remote.is_connected else min(stall_timeout, _LAST_LOGIN_S) * remote.is_ready
            return not remote.has_ended and trio.current_time() - began < patience

        while any(map(is_awaited, self._remotes)):
            await trio.sleep(_POLL_S)
        for remote in self._remotes:
            if remote.is_ready and remote.status is None:
                self.say(f"warning: cannot tell whether the launcher on {remote.name} has ended.")


def problem_with_paths(hosts: Sequence[Far], shared: Sequence[str], command: Sequence[str]) -> str | None:
    """A relative and an absolute path that name one folder here name two on a host, of which only one is shared."""
    here, values = Path.cwd(), (word.rpartition("=")[2] for word in command[1:])
    if all(Path(host.folder) == here for host in hosts):
        return None
    named = [Path(os.path.realpath(value)) for value in values if os.path.isabs(value)]
    for path in shared:
        root = Path(os.path.realpath(path))
        if os.path.isabs(path) and not root.is_relative_to(here):
            continue
        if os.path.isabs(path) != any(it.is_relative_to(root) for it in named):
            return (
                "the working folder has another path on each host, so the script there might not write to the "
                f"--share folder {printable(path, 4096)}. Name it by a relative path, both to --share and to the "
                "script. Or give the hosts this machine's path, as in --host HOST:$PWD."
            )
    return None


def _portable(command: Sequence[str]) -> tuple[str, ...]:
    """A script in the working folder is named from there, since that folder has another path on each machine."""
    script = Path(command[0]).parent.resolve() / Path(command[0]).name
    if Path(command[0]).is_absolute() and script.is_relative_to(Path.cwd()):
        return (os.path.join(".", script.relative_to(Path.cwd())), *command[1:])
    return tuple(command)
