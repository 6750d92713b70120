"""Checkpoint files and folders, taken apart into states that can travel and put together again.

`source` and `sink` are the two directions, and the `layout` is what one tells the other.
"""


class CheckpointError(Exception):
    """A checkpoint cannot be read, or cannot be written where and as it was asked for."""
