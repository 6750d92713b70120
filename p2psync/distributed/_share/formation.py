"""Whose folder counts when a generation begins. Every member works that out from the same claims. No I/O."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from p2psync.distributed._share.messages import Status


class Formation(NamedTuple):
    keeper: int
    """The place of the machine that gathers the heirs' files and goes back to a whole checkpoint. All then take its."""
    heirs: tuple[int, ...]
    """The places of those that have the job's history. What only the others have is set aside."""
    is_first: bool
    """There is no history, so the folder is all that any machine has."""
    unfinished_since: int


def form(claims: Sequence[Status]) -> Formation:
    """They go by place. The sides of a partition have different lines, so their files are never mixed."""
    places = range(len(claims))
    eldest = max(places, key=lambda it: (bool(claims[it].had_line), claims[it].standing, claims[it].had_number, -it))
    heirs = tuple(place for place in places if claims[place].had_line == claims[eldest].had_line)
    is_first = not claims[eldest].had_line

    def fitness(place: int) -> tuple[int, ...]:
        claim = claims[place]
        return (claim.had_bytes, -place) if is_first else (claim.had_whole, claim.standing, -place)

    since = min((it.unfinished_since for it in claims if it.unfinished_since), default=0) if is_first else 0
    return Formation(max(heirs, key=fitness), heirs, is_first, since)
