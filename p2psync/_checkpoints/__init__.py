"""Checkpoint files and folders, taken apart into states that can travel and put together again.

`read` and `write` are the two directions, `layout` is what one tells the other, and `output` puts the result
in its place.
"""


class CheckpointError(Exception):
    """A checkpoint cannot be read, or cannot be written where and as it was asked for."""
