"""`written.json` in an output's hidden folder: which files a follower wrote, and which earlier ones it keeps."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from p2psync._checkpoints import CheckpointError
from p2psync._checkpoints.contents import Origin
from p2psync._checkpoints.keeping import Copy
from p2psync._mirror.listing import is_name
from p2psync._text import printable

_VERSION = 2
# Version 1 has a number that may have been a step, a loss or a count of saves. It compares with no other.
_UNKNOWN_UNIT = "number"


@dataclass
class Record:
    written: list[Copy] = field(default_factory=list)
    """What the output holds. During a swap there are two, since a kill may come on either side of it."""
    kept: list[Copy] = field(default_factory=list)

    @classmethod
    def read(cls, path: Path) -> Record:
        """With a damaged one no file counts as a follower's, so none is replaced or deleted."""
        try:
            fields = json.loads(path.read_bytes())
            if fields["version"] == 1:
                return cls(
                    [Copy(Origin(unit=_UNKNOWN_UNIT, reached=int(fields["step"])), "", _stamps(fields["files"]))]
                )
            if fields["version"] > _VERSION:
                raise CheckpointError(f"{printable(path)} was written by a later release of p2psync. Upgrade p2psync.")
            record = cls(list(map(_copy, fields["written"])), list(map(_copy, fields["kept"])))
            return record if all(is_name(copy.place) for copy in record.kept) else cls()
        except (OSError, ValueError, LookupError, TypeError, OverflowError, RecursionError):
            return cls()

    def write(self, path: Path) -> None:
        with path.with_suffix(".new").open("w") as file:
            json.dump({"version": _VERSION, "written": self.written, "kept": self.kept}, file, default=sorted)
            file.flush()
            os.fsync(file.fileno())
        path.with_suffix(".new").replace(path)


def _copy(fields: Any) -> Copy:
    origin, contents, stamps, place = fields
    return Copy(Origin.parse(origin), str(contents), _stamps(stamps), str(place))


def _stamps(fields: Any) -> frozenset[tuple[str, int, int]]:
    return frozenset((str(path), int(size), int(modified)) for path, size, modified in fields)
