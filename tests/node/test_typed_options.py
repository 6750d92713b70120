"""Addresses, sizes and rates work as people type them."""

import pytest

from p2psync import Node
from p2psync._options import Settings


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        *[(typed, ("", 7000)) for typed in (7000, "7000", " :7000\n", "*:7000")],
        ("tcp://0.0.0.0:7000", ("0.0.0.0", 7000)),
        ("localhost", ("localhost", 0)),
        ("::", ("::", 0)),
        ("[::1]", ("::1", 0)),
    ],
)
def test_listen_takes_a_port_or_a_host_alone(typed, meant):
    assert Settings(listen=typed).listen == meant


@pytest.mark.parametrize("host", ["203.0.113.7", "example.org", "[2001:db8::7]"])
def test_a_bare_address_is_announced_with_the_port_that_listens(host):
    with Node(listen="127.0.0.1", announce=host.strip("[]")) as node:
        announced, own = node.addresses
    assert announced == own.replace("127.0.0.1", host) and not own.endswith(":0")


def test_a_node_listens_on_the_port_that_it_announces():
    assert Settings(announce="203.0.113.7:7000,example.org").listen == ("", 7000)
    assert Settings(announce="203.0.113.7:7000", listen="0.0.0.0").listen == ("0.0.0.0", 7000)
    assert Settings(announce="203.0.113.7:41234", listen=7000).listen == ("", 7000)


def test_every_address_that_is_accepted_is_in_the_ticket():
    addresses = [f"203.0.113.{n}:7000" for n in range(1, 17)]
    with Node(listen=0, announce=addresses[:15] * 2) as node:
        assert set(addresses[:15]) < set(node.addresses)
    with pytest.raises(ValueError, match="too many addresses: a ticket has room for 15"):
        Node(announce=addresses)


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"announce": "203.0.113.7:7000", "listen": None}, "nothing listens there"),
        ({"announce": ["203.0.113.7:7000", "203.0.113.8:7001"]}, "several ports"),
        *[({"announce": text}, "leads nowhere") for text in ("7000", "0.0.0.0:7000", "::", "example.org:0")],
        *[({"announce": text}, "an IP address is written") for text in ("203.0.113.7.7000", "203.0.113", "[1:2]")],
        ({"announce": "2001:db8::7:7000"}, r"Write \[2001:db8::7\]:7000 or"),
        ({"announce": "https://example.org"}, "host:port"),
        ({"listen": 70000}, "not an address"),
        ({"listen": False}, "a port, an address or None"),
        *[({"upload_limit": text}, "80Mbit for bits") for text in ("80Mb", "80MBPS", "1,5MB", "0", "1bit", "")],
        *[({"cache_limit": text}, "number of bytes") for text in ("2Gbit", "2GB/s")],
    ],
)
def test_what_is_in_doubt_is_refused(options, says):
    with pytest.raises((TypeError, ValueError), match=says):
        Settings(**options)


@pytest.mark.parametrize(
    "rate",
    [
        "80Mbit",
        "80 Mbit/s",
        "80mbit",
        "80MBit/sec",
        "80Mbps",
        "80mbps",
        "80 Mb/s",
        "0.08Gbit",
        "80000 kbits/s",
        "10MB",
        "10 MB/s",
        "10MBps",
        "10M",
        "10mb",
        "10 MByte/s",
        "1e7",
        "10_000_000",
        10000000.0,
    ],
)
def test_a_rate_is_in_bytes_or_bits(rate):
    settings = Settings(upload_limit=rate, download_limit=rate)
    assert settings.upload_limit == settings.download_limit == 10_000_000


def test_a_size_may_be_text():
    settings = Settings(cache_limit="2GB", pinned_limit="1 GiB", max_state_size="500M")
    assert (settings.cache_limit, settings.pinned_limit, settings.max_state_size) == (2e9, 2**30, 5e8)
