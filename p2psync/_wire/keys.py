"""Swarm keys and node keys, and the names derived from them."""

from __future__ import annotations

import re

from blake3 import blake3

KEY_BYTES = 32
SELECTOR_BYTES = 16


def parse_key(key: str | bytes, *, origin: str = "key") -> bytes:
    """A swarm key from its text or its bytes. The error never repeats the key."""
    if isinstance(key, bytes) and len(key) == KEY_BYTES:
        return key
    if isinstance(key, str) and re.fullmatch(r"[0-9a-fA-F]{64}", text := key.strip().strip("'\"")):
        return bytes.fromhex(text)
    raise ValueError(
        f"{origin} must be 256 random bits, written as 64 hex digits; a password will not do. "
        'Make one with: python -c "import secrets; print(secrets.token_hex(32))"'
    )


def selector(key: bytes) -> bytes:
    """Tells a responder which of its keys the initiator holds, without giving that key away."""
    return blake3(key, derive_key_context="p2psync 1 key selector").digest(SELECTOR_BYTES)


def relay_secret(seed: bytes) -> bytes:
    """Derived, so that it is no swarm key even if a relay and a node share an identity file."""
    return blake3(seed, derive_key_context="p2psync 1 relay secret").digest(KEY_BYTES)


def dial_token(secret: bytes, public_key: bytes) -> bytes:
    """The key for dialling this one node through the relay with this secret, which it does not give away."""
    return blake3(secret + public_key, derive_key_context="p2psync 1 dial token").digest(KEY_BYTES)


def peer_name(public_key: bytes) -> str:
    """A short name for reports and errors. It is too short to authenticate anything."""
    return public_key[:3].hex()
