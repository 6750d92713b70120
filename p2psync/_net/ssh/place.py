"""`[USER@]HOST:PATH`, as scp and rsync read it."""

from __future__ import annotations

import re
from typing import NamedTuple

from p2psync._text import printable

_REMOTE = re.compile(r"(?P<user>[^/:\[]*@)?(?:\[(?P<v6>[^/\]]*:[^/\]]*)\]|(?P<host>[^/:]+)):(?P<path>.*)", re.DOTALL)
# ssh puts both into a ProxyCommand, which a shell runs. A leading hyphen would make either an option.
_HOST = re.compile(r"(?:\w[\w.+@$-]*@)?[\w:][\w.:%+-]*")


class Place(NamedTuple):
    host: str | None
    """`[USER@]HOST`, as ssh takes it. None for this machine."""
    path: str

    def __str__(self) -> str:
        if self.host is None:
            return self.path
        user, at, host = self.host.rpartition("@")
        return f"{user}{at}[{host}]:{self.path}" if ":" in host else f"{self.host}:{self.path}"


def parse_place(text: str) -> Place:
    """A colon before any slash ends a host's name. Raises `ValueError`."""
    if not text:
        raise ValueError("a path is empty. For the working folder, write a dot")
    if not (match := _REMOTE.fullmatch(text)):
        return Place(None, text)
    if match["path"].startswith("//"):
        raise ValueError(f"'{printable(text)}' is a URL. Write HOST:PATH, and for another port add -e 'ssh -p PORT'")
    try:
        return Place(parse_host((match["user"] or "") + (match["v6"] or match["host"])), match["path"] or "./")
    except ValueError as error:
        raise ValueError(f"{error}. If a local name has a colon in it, put ./ in front") from None


def parse_host(text: str) -> str:
    """`[USER@]HOST`, with or without brackets around an IPv6 address. Raises `ValueError`."""
    host = re.sub(r"\[(.*)\]$", r"\1", text)
    if not _HOST.fullmatch(host):
        raise ValueError(f"'{printable(text)}' is not the name of a host")
    return host
