"""A failed rank's traceback, as it travels and as it is shown. No I/O."""

from __future__ import annotations

from p2psync._text import printable

# Enough for a chain of exceptions through a training framework, and for CUDA's advice on running out of memory.
_FIRST_LINES, _LAST_LINES, _WIDTH = 30, 120, 1000


def shortened(text: str) -> list[str]:
    """Its printable lines. A long one keeps its beginning, where the first cause is, and its end."""
    lines = text.rstrip().split("\n")
    if (left_out := len(lines) - _FIRST_LINES - _LAST_LINES) > 1:
        lines[_FIRST_LINES:-_LAST_LINES] = [f"... {left_out:,} more lines ..."]
    return [printable(line.expandtabs(), _WIDTH) for line in lines]


def quoted(text: str) -> str:
    """Each line is marked, so that none can pass for a message of ours."""
    return "\n".join(f"  | {line}".rstrip() for line in shortened(text))
