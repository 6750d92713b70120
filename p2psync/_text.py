"""Wording shared by errors, logs and the terminal."""

from __future__ import annotations


def printable(text: object, limit: int = 200) -> str:
    """Text from a peer, made safe for a terminal or a log: one bounded line with no control characters."""
    whole = str(text)
    shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in whole[:limit])
    return shown + "..." if len(whole) > limit else shown


def format_bytes(count: float) -> str:
    """A size in decimal units, such as `6.1 GB`."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"
