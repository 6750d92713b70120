"""Where the samples of the drift check meet: on the first machine, and not in the store.

They show weights and command lines, and any user of a machine can read the store on its loopback.
"""

from __future__ import annotations

import collections
import threading

from p2psync._collectives.job.messages import Compare

# Hundreds of samples of the largest models. Ranks that reduce together are never that far apart.
MAX_BYTES = 32 << 20
# What Python needs for an entry, beside its name and data.
_ENTRY_BYTES = 200


class FirstSamples:
    """Any thread may use it. No I/O."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept: collections.OrderedDict[str, bytes] = collections.OrderedDict()
        self._bytes = 0

    def earlier(self, sample: Compare) -> bytes:
        """The first sample of this name. Empty if this is the first."""
        with self._lock:
            if sample.name in self._kept:
                return self._kept[sample.name]
            self._kept[sample.name] = sample.data
            self._bytes += _ENTRY_BYTES + len(sample.name) + len(sample.data)
            while self._bytes > MAX_BYTES:
                name, data = self._kept.popitem(last=False)
                self._bytes -= _ENTRY_BYTES + len(name) + len(data)
            return b""
