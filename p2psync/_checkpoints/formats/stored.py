"""A tensor as it lies in a file."""

from __future__ import annotations

from typing import NamedTuple


class Stored(NamedTuple):
    name: str
    dtype: str
    """As torch names it."""
    shape: tuple[int, ...]
    span: range
    """Its bytes in the file. They are in row-major order, unless it is `strided`."""
    strided: bool = False
