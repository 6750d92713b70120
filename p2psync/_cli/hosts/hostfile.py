"""The hosts of `--host`, and of a hostfile as DeepSpeed and Open MPI read it."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

from p2psync._cli.console import UsageError
from p2psync._net.ssh.place import parse_host, parse_place
from p2psync._text import printable

_MAX_BYTES = 1 << 20
_LINE = re.compile(r"(\S+)(?:\s+slots\s*=\s*([0-9]{1,6}))?(?:\s+max[-_]slots\s*=\s*[0-9]+)?", re.IGNORECASE)
_EXAMPLE = "Write one host to a line, as in: gpu1 slots=4"


class Host(NamedTuple):
    name: str
    """`[USER@]HOST`, as ssh takes it."""
    slots: int | None = None
    """Its ranks. None for those of `--nproc-per-node`."""
    folder: str | None = None
    """Where the job runs there. None for a folder of our own."""


def parse_option(text: str) -> Host:
    """`[USER@]HOST[:FOLDER]`."""
    try:
        if "," in text.partition(":")[0]:
            raise ValueError("give one host to each --host")
        name, folder = parse_place(text) if re.search(r":[^\]]*$", text) else (parse_host(text), None)
        if name is None:
            raise ValueError(f"'{printable(text)}' is not the name of a host")
        if folder and folder.isdecimal():
            raise ValueError(f"for a port, add -e 'ssh -p {folder}'. For a number of ranks, use --hostfile")
    except ValueError as error:
        raise UsageError(f"--host takes [USER@]HOST or [USER@]HOST:FOLDER: {error}.") from None
    return Host(name, None, None if text.endswith(":") else folder)


def read(path: Path) -> list[Host]:
    with path.open("rb") as file:
        data = file.read(_MAX_BYTES + 1)
    try:
        if len(data) > _MAX_BYTES:
            raise ValueError(f"it is too large to be one. {_EXAMPLE}")
        return parse(data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise UsageError(f"cannot use the hostfile {printable(path)}: it is not UTF-8. Save it as that.") from None
    except ValueError as error:
        raise UsageError(f"cannot use the hostfile {printable(path)}: {error}") from None


def parse(text: str) -> list[Host]:
    """Raises `ValueError`."""
    hosts: dict[str, Host] = {}
    for number, line in enumerate(text.splitlines(), 1):
        if not (entry := line.partition("#")[0].strip()):
            continue
        where = f"line {number} is '{printable(entry, 80)}'"
        try:
            name = parse_host(match[1]) if (match := _LINE.fullmatch(entry)) else None
        except ValueError:
            name = None
        if not (match and name):
            raise ValueError(f"{where}. {_EXAMPLE}")
        if name.count(":") == 1:  # a port to some, and a number of ranks to MPICH
            raise ValueError(f"{where}. Give ranks as slots=N, and a port in ~/.ssh/config or with -e 'ssh -p PORT'.")
        if name in hosts:
            raise ValueError(f"{where}, and that host came before. Name it once, with all its slots.")
        hosts[name] = Host(name, None if match[2] is None else int(match[2]))
    if not (used := [host for host in hosts.values() if host.slots != 0]):
        raise ValueError(f"it names no host with a slot. {_EXAMPLE}")
    return used
