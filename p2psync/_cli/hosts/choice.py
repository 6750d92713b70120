"""Which machines a job's flags name, and what each is told to run."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from blake3 import blake3

from p2psync._cli.console import UsageError, checking_options
from p2psync._cli.hosts import hostfile
from p2psync._cli.hosts.hostfile import Host
from p2psync._net.interfaces import interface_addresses
from p2psync._net.ssh.client import Client
from p2psync._wire.address import Address

_JOBS = "~/p2psync-jobs"


class Far(NamedTuple):
    client: Client
    processes: str
    folder: str


def choose(
    options: Sequence[str],
    path: Path | None,
    processes: str,
    ssh: str | None,
    remote_command: str | None,
    stack: contextlib.ExitStack,
) -> tuple[str, list[Far]]:
    """This machine's `--nproc-per-node`, and the others. A hostfile may name this machine too."""

    def connect(host: Host) -> Client:
        with checking_options():
            return stack.enter_context(Client(host.name, ssh=ssh, remote_command=remote_command))

    named = [(host, connect(host)) for host in map(hostfile.parse_option, options)]
    listed = [(host, connect(host)) for host in (hostfile.read(path) if path else ())]
    own = [host for host, client in listed if _is_this_machine(client)]
    if len(own) > 1:
        raise UsageError(f"{own[0].name} and {own[1].name} in the hostfile are both this machine. Name it once.")
    others: list[Far] = []
    for host, client in [*(pair for pair in listed if pair[0] not in own), *named]:
        earlier = [far for far in others if far.client.host == host.name]
        folder = host.folder or _own_folder(host.name, len(earlier))
        if any(far.folder == folder for far in earlier):
            raise UsageError(f"--host names {host.name} twice with one folder. For more ranks, use --nproc-per-node.")
        others.append(Far(client, str(host.slots or processes), folder))
    return str(own[0].slots or processes) if own else processes, others


def _is_this_machine(client: Client) -> bool:
    """Another port on our own address is a tunnel or a container."""
    if client.config.get("port", "22") != "22" or not (name := client.hostname if client.config else client.host):
        return False
    if name.casefold() == socket.gethostname().casefold():
        return True
    with contextlib.suppress(OSError, UnicodeError):
        own = {address.ip for address in interface_addresses(0)}
        found = [Address(str(entry[4][0]), 0).ip for entry in socket.getaddrinfo(name, 0)]
        return any(ip and (ip.is_loopback or ip in own) for ip in found)
    return False


def _own_folder(host: str, repeat: int) -> str:
    """The same for each run from here. No other project has it, nor a host that has the same disk."""
    here = Path.cwd()
    mark = blake3(os.fsencode(repr((socket.gethostname(), str(here), host, repeat)))).hexdigest(4)
    return f"{_JOBS}/{here.name[:40]}-{mark}"
