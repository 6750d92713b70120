"""What p2psync knows of checkpoints: their file formats, and when a set of files is a whole one.

The mirror moves the files. Nothing here lists a folder or talks to a peer.
"""


class CheckpointError(Exception):
    """A file or a folder cannot be read, or cannot be written where and as it was asked for."""
