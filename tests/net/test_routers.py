"""Port mapping against a slow PCP server and a UPnP device that is no router, both on loopback."""

import contextlib
import http.server
import itertools
import socket
import struct
import threading

import pytest
import trio

from p2psync._net.local_addresses import LocalAddresses
from p2psync._net.nat import pcp, port_mapping, upnp
from p2psync._net.nat.mapping import MappingError
from tests.support import wait_until

OUTSIDE = "11.99.0.2"


@pytest.fixture
def router(monkeypatch):
    """A UDP socket that PCP takes for the router."""
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.bind(("127.0.0.1", 0))
        sock.settimeout(60)
        monkeypatch.setattr(pcp, "default_gateway", lambda: "127.0.0.1")
        monkeypatch.setattr(pcp, "_PORT", sock.getsockname()[1])
        monkeypatch.setattr(pcp, "_WAITS_S", (0.01,))
        monkeypatch.setattr(port_mapping, "PROTOCOLS", [pcp.Pcp])
        yield sock


def grant(router, request, client, lifetime=600):
    head = struct.pack(">BBxBII12x", 2, 0x81, 0, lifetime, 1)
    mapped = socket.inet_pton(socket.AF_INET6, f"::ffff:{OUTSIDE}")
    router.sendto(head + request[24:42] + struct.pack(">H", 7000) + mapped, client)


def lifetime_in(request):
    return struct.unpack_from(">I", request, 4)[0]


def while_keeping(work):
    """Call it on a thread, with the node's addresses, once a node's start would have stopped waiting."""

    async def main():
        keeper = port_mapping.MappingKeeper(local := LocalAddresses(None, ()), b"")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(keeper.run)
            await keeper.tried.wait()
            await trio.to_thread.run_sync(work, local)
            nursery.cancel_scope.cancel()

    trio.run(main)


def test_a_node_starts_without_an_answer_and_takes_one_that_comes_late(router):
    def answer_late(local):
        assert local.mapped is None
        grant(router, *router.recvfrom(1100))
        wait_until(lambda: local.mapped == (OUTSIDE, 7000), port_mapping.RENEW_S / 2)

    while_keeping(answer_late)


def test_a_lost_request_is_repeated_and_an_unanswered_one_is_withdrawn(router, monkeypatch):
    monkeypatch.setattr(pcp, "_FIRST_PAUSE_S", 0.05)
    router.settimeout(port_mapping.RENEW_S / 2)
    requests = []
    while_keeping(lambda _: requests.extend(router.recvfrom(1100) for _ in range(3)))
    assert len(set(requests)) == 1 and lifetime_in(requests[0][0]) == port_mapping.LIFETIME_S
    while lifetime_in(router.recv(1100)):  # which times out unless one has none
        pass


class Clock:
    now = 1000.0

    def monotonic(self):
        self.now += 0.001
        return self.now


def requests_made(router, client, clock, seconds):
    """When a client that is asked four times a second, and gets no answer, sends."""
    times = []
    router.setblocking(False)
    for _ in range(4 * seconds):
        clock.now += 0.25
        with pytest.raises(MappingError, match="has not answered"):
            client.request(600)
        with contextlib.suppress(BlockingIOError):
            router.recv(1100)
            times.append(clock.now)
    return times


def gaps(times):
    return [later - earlier for earlier, later in itertools.pairwise(times)]


@pytest.fixture
def clock(router, monkeypatch):
    monkeypatch.setattr(pcp, "time", clock := Clock())
    monkeypatch.setattr(pcp, "_WAITS_S", (0.0015,))
    return clock


def test_unanswered_requests_are_repeated_after_three_seconds_and_ever_more_rarely(router, clock):
    first, *rest = pauses = gaps(requests_made(router, client := pcp.Pcp(7000, b""), clock, 35))
    client.remove()
    assert 2.7 <= first <= 3.6 and len(rest) >= 2
    assert all(1.6 < later / earlier < 2.4 for earlier, later in itertools.pairwise(pauses))


def test_renewals_are_at_least_four_seconds_apart(router, clock):
    client = pcp.Pcp(7000, b"")
    with pytest.raises(MappingError):
        client.request(600)
    first = clock.now
    grant(router, *router.recvfrom(1100), lifetime=30)
    wait_until(client.pursue)
    assert client.request(600)[1] == 30
    pauses = gaps([first, *requests_made(router, client, clock, 30)])
    client.remove()
    assert len(pauses) >= 3 and min(pauses) >= 4


class Television(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        kind = "urn:schemas-upnp-org:service:AVTransport:1"
        service = f"<service><serviceType>{kind}</serviceType><controlURL>/play</controlURL></service>"
        self.send_response(200)
        self.end_headers()
        self.wfile.write(f"<root><device><serviceList>{service}</serviceList></device></root>".encode())

    def log_message(self, *_):
        pass


def test_a_upnp_device_that_is_no_gateway_is_not_called_a_router(monkeypatch, stack):
    miniupnpc = pytest.importorskip("miniupnpc")
    server = stack.enter_context(http.server.HTTPServer(("127.0.0.1", 0), Television))
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    stack.callback(server.shutdown)
    real = miniupnpc.UPnP()

    class Found:
        """The real client, which is told of the device in place of searching the network."""

        def discover(self):
            return 1

        def selectigd(self):
            return real.selectigd(f"http://127.0.0.1:{server.server_port}/root.xml")

        def __getattr__(self, name):
            return getattr(real, name)

    monkeypatch.setattr(miniupnpc, "UPnP", Found)
    with pytest.raises(MappingError, match=r"no router answered, only 127\.0\.0\.1, which is no gateway"):
        upnp.Upnp(7000, b"").request(600)
