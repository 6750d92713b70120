"""Where torchft is. It needs an older protobuf than hivemind does, so `make setup` installs it apart."""

from __future__ import annotations

import importlib.util
import sys
from pathlib import Path


def torchft_path() -> list[str] | None:
    """What to put in front of a process's path so that it can import torchft. None if that cannot be done."""
    if (folder := Path(sys.prefix, "torchft")).is_dir():
        return [str(folder)]
    return [] if importlib.util.find_spec("torchft") else None
