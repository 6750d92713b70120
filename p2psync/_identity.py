"""A node's keys, and the file that lets them survive a restart."""

from __future__ import annotations

import json
import os
import secrets
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from p2psync._errors import SyncError
from p2psync._wire.keys import KEY_BYTES, parse_key

_FORMAT = 1


@dataclass(frozen=True)
class Identity:
    static: X25519PrivateKey = field(default_factory=X25519PrivateKey.generate)
    swarm_key: bytes = field(default_factory=lambda: secrets.token_bytes(KEY_BYTES), repr=False)
    """Used when no key is configured. A configured key is never written to the file."""
    port: int = 0
    """The port of the first run that listened. It is in the tickets, so it is preferred to any other free one."""


def load_identity(path: Path) -> Identity | None:
    """None if there is no such file yet."""
    try:
        with path.open("rb") as file:
            mode = os.fstat(file.fileno()).st_mode
            data = file.read(1 << 16)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise SyncError(f"cannot read the identity file {path}: {error.strerror}.") from None
    try:
        fields = json.loads(data)
        if fields["p2psync-identity"] > _FORMAT:
            raise SyncError(f"{path} was written by a later release of p2psync. Upgrade p2psync.")
        identity = Identity(
            X25519PrivateKey.from_private_bytes(parse_key(fields["node_key"])),
            parse_key(fields["swarm_key"]),
            int(fields["port"]) & 0xFFFF,
        )
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        raise SyncError(
            f"{path} is not a p2psync identity file, or is damaged. It was left as it is. "
            "Name another file, or delete it to get new keys and a new ticket."
        ) from None
    if mode & 0o077:
        raise SyncError(
            f"{path} holds secret keys, but other users can open it. Run: chmod 600 {path}. On a file system that "
            "ignores that, such as a Windows drive under WSL2, move the file to your home folder."
        )
    return identity


def save_identity(path: Path, identity: Identity, *, replace: bool = False) -> Identity:
    """Write the file, whole or not at all. If another process has created it first, its identity is returned."""
    fields = {
        "p2psync-identity": _FORMAT,
        "node_key": identity.static.private_bytes_raw().hex(),
        "swarm_key": identity.swarm_key.hex(),
        "port": identity.port,
    }
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, prefix=f".{path.name}.") as file:  # mode 0600
            file.write(json.dumps(fields, indent=2) + "\n")
            file.flush()
            os.fsync(file.fileno())
            if replace:
                os.link(file.name, f"{file.name}.new")
                os.replace(f"{file.name}.new", path.resolve())
            else:
                os.link(file.name, path)
    except FileExistsError:
        if winner := load_identity(path):
            return winner
        raise SyncError(f"cannot write the identity file {path}: it is a broken link.") from None
    except OSError as error:
        raise SyncError(f"cannot write the identity file {path}: {error.strerror}. Name another.") from None
    return identity
