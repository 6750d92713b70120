"""What a follower keeps of the checkpoints that it replaces. These are decisions, with no I/O."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from p2psync._checkpoints.contents import SAVES, Origin

# Beside the furthest. One would be gone as soon as a job that went wrong has saved twice.
RECENT = 2


class Copy(NamedTuple):
    """A checkpoint that a follower has written."""

    origin: Origin
    contents: str
    """Equal only for equal files. Empty if it is not known."""
    stamps: frozenset[tuple[str, int, int]] = frozenset()
    """Each file's path, size and time."""
    place: str = ""
    """Its name in the folder of those that are kept."""


def is_behind(held: Origin, new: Origin) -> bool:
    """Whether the same folder offers an earlier save, as when its newest was spoilt and `serve` started again."""
    return bool(new.source) and new.source == held.source and new.finished < held.finished


def must_keep(held: Copy, new: Copy) -> bool:
    if new.contents and new.contents == held.contents:
        return False
    return not (new.origin.run and new.origin.run == held.origin.run and new.origin.finished >= held.origin.finished)


def as_far_as_known(held: Copy | None, new: Copy) -> Copy:
    """A `serve` that has started again offers the same files, and has forgotten how many saves led to them."""
    if held is None or (held.contents, held.origin.unit) != (new.contents, new.origin.unit):
        return new
    return new._replace(origin=new.origin._replace(reached=max(held.origin.reached, new.origin.reached)))


def furthest(kept: Sequence[Copy]) -> list[Copy]:
    """For each unit, since steps and epochs do not compare: of all, and of those with an optimizer's file."""
    resumable = [copy for copy in kept if any("optim" in path for path, _, _ in copy.stamps)]
    groups = ([c for c in among if c.origin.unit == one.origin.unit] for among in (kept, resumable) for one in among)
    return list(dict.fromkeys(max(group, key=lambda copy: copy.origin.reached) for group in groups))


def worth_keeping(kept: Sequence[Copy]) -> list[Copy]:
    """They are in the order in which they were replaced."""
    wanted = [*furthest(kept), *kept[-RECENT:]]
    return [copy for copy in kept if copy in wanted or (copy.origin.unit == SAVES and _is_milestone(copy, kept[-1]))]


def _is_milestone(copy: Copy, newest: Copy) -> bool:
    """A job that tells no step may have started over unseen. So copies stay, the older the further apart."""
    number, last = (int(re.findall(r"^[0-9]+|$", one.place)[0] or 0) for one in (copy, newest))
    return last - number < 2 * (number & -number)
