"""The keys that a node honours, and what each of them opens."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Collection

from p2psync._wire.keys import KEY_BYTES, selector


class Keyring:
    """The swarm key opens every state. A grant opens a few, until it is revoked. Any thread may use it."""

    def __init__(self, swarm_key: bytes) -> None:
        self.swarm_key = swarm_key
        self._keys: dict[bytes, tuple[bytes, Collection[str] | None]] = {selector(swarm_key): (swarm_key, None)}
        self.on_revoke: Callable[[bytes], None] = lambda _: None
        """Called with each key that is revoked, in the thread that revokes it."""

    def find(self, key_selector: bytes) -> bytes | None:
        entry = self._keys.get(key_selector)
        return entry[0] if entry else None

    def honours(self, key: bytes) -> bool:
        return selector(key) in self._keys

    def may_read(self, key: bytes, name: str) -> bool:
        entry = self._keys.get(selector(key))
        return entry is not None and (entry[1] is None or name in entry[1])

    def grant(self, names: str | Collection[str], key: bytes | None = None) -> bytes:
        key = key or secrets.token_bytes(KEY_BYTES)
        self._keys[selector(key)] = (key, [names] if isinstance(names, str) else names)
        return key

    def revoke(self, key: bytes) -> None:
        """The lanes that are open under it are closed."""
        self._keys.pop(selector(key), None)
        self.on_revoke(key)
