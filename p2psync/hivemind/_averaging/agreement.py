"""How a group agrees to average over lanes, at no cost in round trips.

In matchmaking each member submits `[bandwidth, mode, user data]`, and all receive the same list of these. Ours add
their terms as a fourth item. A stock member zips the entries with its own, and so never sees that item.
"""

from __future__ import annotations

import dataclasses
from typing import Any

from hivemind.averaging.group_info import GroupInfo
from hivemind.compression import NoCompression

from p2psync._wire.handshake import VERSION
from p2psync.hivemind._log import logger

_STOCK_ITEMS = 3
# What hivemind passes to an all-reduce. Anything more is a subclass's, and means something only to hivemind's own.
OPTIONS = {
    "weight",
    "peer_fractions",
    "tensor_infos",
    "compression",
    "part_size_bytes",
    "sender_timeout",
    "reducer_timeout",
}


@dataclasses.dataclass(frozen=True)
class LaneGroup(GroupInfo):
    """A group whose members all average over lanes."""


def is_exact(compression: object) -> bool:
    return type(compression) is NoCompression


class Negotiator:
    """Stands in for an averager's `look_for_group`, in its child process."""

    def __init__(self, averager: Any) -> None:
        self._look_for_group = averager._matchmaking.look_for_group
        self._serializer = averager.serializer
        self._options = averager.allreduce_kwargs
        # These may run hivemind's all-reduce whatever is agreed, which is safe only if every member has them.
        methods = (averager._aggregate_with_group, averager._run_allreduce_inplace_)
        self._overrides = [m.__qualname__ for m in methods if not m.__qualname__.startswith("DecentralizedAverager.")]
        self._warned = False
        self.groups: dict[int, bytes] = {}
        """The latest group of each step, by the step's `id`."""

    async def __call__(self, step: Any) -> GroupInfo | None:
        options = self._options
        terms = {
            "protocol": VERSION,
            "exact": is_exact(options["compression"]),
            "part_size": options["part_size_bytes"],
            "custom": " ".join([*sorted(options.keys() - {*OPTIONS, "min_vector_size"}), *self._overrides]),
        }
        own = self._serializer.loads(step.data_for_gather)[:_STOCK_ITEMS]
        step._data_for_gather = self._serializer.dumps([*own, terms])
        group = await self._look_for_group(step)
        if group is None:
            return None
        self.groups[id(step)] = group.group_id
        if step.cancelled():  # just now: hivemind would average gradients that this peer has used already
            return None
        try:
            entries = [list(self._serializer.loads(data)) for data in group.gathered]
        except Exception:  # hivemind meets the same fault where it knows to retry
            return group
        outsiders = [peer for peer, entry in zip(group.peer_ids, entries, strict=True) if not _agrees(entry, terms)]
        if outsiders and not self._warned:
            self._warned = True
            logger.warning(
                "Peer %s runs stock hivemind or another release of p2psync, or has other averaging options, so "
                "groups with it average on the slow path",
                outsiders[0],
            )
        gathered = tuple(self._serializer.dumps(entry[:_STOCK_ITEMS]) for entry in entries)
        return (GroupInfo if outsiders else LaneGroup)(group.group_id, group.peer_ids, gathered)


def _agrees(entry: list[Any], ours: dict[str, Any]) -> bool:
    return entry[_STOCK_ITEMS:] == [ours]
