"""Nodes and relays at sites of the lab. They run in this process, on threads that stay in their namespaces."""

import contextlib
import json
import os
import shutil

import pytest

from netlab import Link
from p2psync import Node
from tests.net.support import RunningRelay
from tests.support import assert_same, noise

# Punching needs some delay, and a slow link keeps a small transfer going while paths change.
ACCESS = Link(up_mbit=40, down_mbit=40, delay_ms=10)


class Internet:
    def __init__(self, lab, stack):
        self.lab = lab
        self._stack = stack

    def site(self, *nat, link=ACCESS, **options):
        return self.lab.host(f"site{len(self.lab.hosts)}", nat=nat, link=link, **options)

    def node(self, site, **options):
        with site.entered():
            return self._stack.enter_context(Node(**options))

    def donor(self, site, mebibytes, **options):
        node = self.node(site, **options)
        self._published = noise(mebibytes)
        node.publish(self._published)
        return node

    def relay(self, site=None, **options):
        site = site or self.site(link=None)
        with site.entered():
            relay = self._stack.enter_context(RunningRelay("0.0.0.0:7100", **options))
        relay.site = site
        return relay

    def path_of(self, fetched):
        """Once the state has been checked."""
        assert_same(fetched.state, self._published)
        (source,) = fetched.report.sources
        return source.path


def bytes_sent(site):
    return json.loads(site.run("ip", "-j", "-s", "link", "show", "wan"))[0]["stats64"]["tx"]["bytes"]


@contextlib.contextmanager
def separated(one, other, above_bytes=0):
    """Silently drop the packets between two sites, and leave the rest alone."""
    directions = [(one.port, other.port), (other.port, one.port)]
    rules = "".join(f'iifname "{a}" oifname "{b}" meta length > {above_bytes} drop;' for a, b in directions)
    router = one.lab.internet
    router.nft(f"table inet apart {{\nchain hole {{ type filter hook forward priority 0; {rules} }}\n}}")
    yield
    router.nft("delete table inet apart")


def require(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        stop = pytest.fail if os.environ.get("P2PSYNC_REQUIRE_LAB") == "1" else pytest.skip
        stop(f"this test needs {', '.join(missing)}")
