"""Four peers and a relay on loopback, each behind a proxy. The peers are never killed, so what they leak adds up."""

import contextlib
import itertools
import socket
import tempfile
import time
import types
from pathlib import Path

from p2psync._wire.address import Address, parse_address
from tests.soak.peer import Peer, Relay
from tests.soak.process import Process
from tests.support import Proxy, rewrite

# A lane whose far end has vanished may be kept for a minute.
SETTLE_S = 75
# What the allocator may keep of buffers that were freed.
SLACK_MB = 16


class Host:
    """A lasting address, with a process behind it that may be killed and started again."""

    def __init__(self, stack, kind, **options):
        self._kind, self._options = kind, options
        (unused := stack.enter_context(socket.socket())).bind(("127.0.0.1", 0))
        self._nowhere = Address(*unused.getsockname())  # a dead process's port may go to somebody else
        nobody = types.SimpleNamespace(ticket=str(self._nowhere), addresses=[str(self._nowhere)])
        self.proxy = stack.enter_context(Proxy(nobody))
        self.process = self._address = None
        self._refuses = False
        stack.callback(lambda: self.process and self.kill())

    def start(self, **options):
        """The options are kept for the next start."""
        self._options = self._options | options
        self.process = Process(self._kind)
        self.ticket, address = self.process.call("open", **self._options)
        self._forward(address)

    def kill(self):
        self._forward(None)
        self.process.kill()

    def _forward(self, address):
        self._address = address
        self.proxy.target = address if address and not self._refuses else self._nowhere

    @contextlib.contextmanager
    def refusing(self):
        """Meanwhile nobody can dial it."""
        self._refuses = True
        self._forward(self._address)
        yield
        self._refuses = False
        self._forward(self._address)

    @contextlib.contextmanager
    def stand_in(self, **options):
        """A new process takes the place of the lasting one, and may be killed."""
        lasting = self.process, self.ticket, self._address, self._options
        try:
            self.start(**options)
            yield
        finally:
            if self.process is not lasting[0]:
                self.kill()
            self.process, self.ticket, address, self._options = lasting
            self._forward(address)


class Arena:
    def __init__(self, stack, seed):
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="p2psync-soak-")))
        self.steps = itertools.count(1)
        self.seconds, self.moments = {}, {}
        """What an undisturbed transfer of each scenario takes: in time, and in calls on a receiver's own thread."""
        self.relay = Host(stack, Relay, identity=self.folder / "relay")
        self.relay.start()
        relay = rewrite(self.relay.ticket, addresses=(parse_address(self.relay.proxy.address),))
        self.hosts = []
        for place in range(4):
            (folder := self.folder / str(place)).mkdir()
            host = Host(stack, Peer, folder=folder, gpu=(seed + place) % 2, listen="127.0.0.1:0", relay=relay)
            host.start(announce=host.proxy.address)
            self.hosts.append(host)

    def usage(self):
        return [host.process.call("usage") for host in self.hosts]

    def baseline(self):
        """The least of several looks, since a node starts a thread each second to keep house."""
        looks = []
        for _ in range(4):
            time.sleep(0.3)
            looks.append(self.usage())
        return [{what: min(look[what] for look in one) for what in one[0]} for one in zip(*looks, strict=True)]

    def settle(self, baseline):
        """The usage, once each peer is back at its baseline."""
        deadline, usage = time.monotonic() + SETTLE_S, []
        for place, (host, before) in enumerate(zip(self.hosts, baseline, strict=True)):
            while _exceeds(now := host.process.call("usage"), before):
                assert time.monotonic() < deadline, (
                    f"peer {place} leaks: it has {now}, and had {before}. Open: {host.process.descriptors()}. "
                    f"Threads:\n{host.process.call('stacks')}"
                )
                time.sleep(0.3)
            usage.append(now)
        return usage


def _exceeds(usage, baseline):
    return any(amount > baseline[what] + SLACK_MB * (what == "MB") for what, amount in usage.items())
