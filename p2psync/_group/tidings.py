"""What a member's user is told of the others, each thing once."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from p2psync._group.links import Links
from p2psync._group.member import Member


class Tidings:
    def __init__(self, say: Callable[[str], object], links: Links, is_lost: Callable[[bytes], bool]) -> None:
        self._say, self._links, self._is_lost = say, links, is_lost
        self._known: dict[bytes, Member] = {}
        self._entered: set[bytes] = set()  # of those. Their loss ends a generation, and is told then.
        self._said = ""

    def tell(self, text: str) -> None:
        if text and text != self._said:
            self._said = text
            self._say(text)

    def allow_repeat(self) -> None:
        self._said = ""

    def tell_of_comings(self, present: Sequence[Member]) -> None:
        """This member comes first."""
        me, *others = present
        for member in others:
            if member.id not in self._known and member.arrival >= me.arrival:
                path = f", by the {link.channel.path} path" if (link := self._links.to(member.id)) else ""
                self._say(f"{member.label} has joined{f' with {member.brings}' * bool(member.brings)}{path}.")
        known = {id_: member for id_, member in self._known.items() if not self._is_lost(id_)}
        self._entered.update(me.members)
        for id_ in self._known.keys() - known.keys() - self._entered:
            self._say(f"{self._known[id_].label} has left again.")
        self._known = known | {member.id: member for member in others}
        self._entered.intersection_update(self._known)
