"""The parts of the network that need no sockets."""

import pytest
import trio
import trio.testing
from hypothesis import given
from hypothesis import strategies as st

from p2psync import ProtocolError, UnreachableError
from p2psync._net.dial.redial import redial
from p2psync._net.interfaces import may_dial
from p2psync._net.nat.providers import forwarded_addresses
from p2psync._net.nat.punch import targets_among
from p2psync._options import Settings
from p2psync._packing import pack
from p2psync._wire import control
from p2psync._wire.address import Address
from p2psync._wire.control import Envelope
from p2psync._wire.ticket import MAX_RELAYS, Ticket, format_ticket, parse_ticket

HERE = Address("203.0.113.7", 41234)


@pytest.mark.parametrize(
    ("environment", "port", "expected"),
    [
        ({"PUBLIC_IPADDR": "203.0.113.7\n", "VAST_TCP_PORT_7000": "41234", "VAST_TCP_PORT_22": "41022"}, 7000, [HERE]),
        ({"PUBLIC_IPADDR": "203.0.113.7", "VAST_TCP_PORT_70000": "41234"}, 41234, [HERE]),
        ({"RUNPOD_PUBLIC_IP": "203.0.113.7", "RUNPOD_TCP_PORT_7000": "41234"}, 7000, [HERE]),
        ({"RUNPOD_PUBLIC_IP": "203.0.113.7", "RUNPOD_TCP_PORT_70001": "41234"}, 41234, [HERE]),
        ({"RUNPOD_PUBLIC_IP": "203.0.113.7", "RUNPOD_TCP_PORT_22": "41234"}, 41234, []),
        ({"RUNPOD_PUBLIC_IP": "203.0.113.7", "RUNPOD_TCP_PORT_7000": "none"}, 7000, []),
        ({"VAST_TCP_PORT_7000": "41234"}, 7000, []),
    ],
)
def test_a_providers_variables_name_the_forward_to_our_port(environment, port, expected):
    assert forwarded_addresses(environment, port) == expected


@pytest.mark.parametrize(
    "host", ["169.254.1.1", "::ffff:169.254.1.1", "fe80::1", "224.0.0.1", "127.0.0.2", "::", "name"]
)
def test_a_distant_peer_cannot_name_these_hosts(host):
    assert not may_dial(Address(host, 80), same_host=False)
    assert targets_among([Address(host, 80), HERE]) == [HERE]


def test_a_ticket_keeps_a_bounded_list_of_relays():
    relays = tuple(Ticket((HERE,), bytes([n]) * 32, bytes(32), bytes(8)) for n in range(MAX_RELAYS + 1))
    parsed = parse_ticket(format_ticket(Ticket((), bytes(32), relays=relays)))
    assert parsed.relays == relays[:MAX_RELAYS] and not parsed.is_relay


@pytest.mark.parametrize(
    ("options", "error", "match"),
    [
        ({"port_mapping": "yes"}, TypeError, "True or False"),
        ({"port_mapping": True, "listen": None}, ValueError, "a port that the router can reach"),
        ({"port_mapping": True, "listen": "127.0.0.1:0"}, ValueError, "a port that the router can reach"),
        ({"relay": 7}, TypeError, "str or a list"),
        ({"relay": ""}, ValueError, "neither a ticket"),
    ],
)
def test_bad_options_are_explained(options, error, match):
    with pytest.raises(error, match=match):
        Settings(**options)


def test_control_messages_keep_their_bytes():
    envelope = Envelope(control.Punch((HERE,), small_segments=True), 3, is_answer=True)
    data = b"\x84\xa4type\xa5punch\xa2re\x03\xa9addresses\x91\xb1203.0.113.7:41234\xaesmall_segments\xc3"
    assert control.encode(envelope) == data
    assert control.decode(data) == envelope


def test_later_releases_may_add_messages_and_fields():
    assert control.decode(pack({"type": "teleport", "id": 1})).message == control.Unknown()
    assert control.decode(pack({"type": "dial", "id": 1, "colour": "red"})).message == control.Dial()


@given(
    st.sampled_from(["hello", "observed", "probe", "punch", "incoming", "refusal"]),
    st.dictionaries(
        st.sampled_from(["id", "re", "addresses", "address", "port", "peer", "call", "text", "host"]),
        st.integers(-5, 70000) | st.binary() | st.text() | st.just("a:1") | st.lists(st.just("a:1") | st.none()),
    ),
)
def test_a_malformed_message_is_a_protocol_error_and_nothing_else(kind, fields):
    try:
        envelope = control.decode(pack({"type": kind, **fields}))
    except ProtocolError:
        return
    assert control.decode(control.encode(envelope)) == envelope


@pytest.mark.parametrize(("outage", "most_late", "most_attempts"), [(5, 1, 9), (25, 2.5, 29), (3600, 10, 520)])
def test_redialling_is_prompt_after_a_short_outage_and_cheap_in_a_long_one(outage, most_late, most_attempts):
    attempts = 0

    async def main():
        began = trio.current_time()

        async def open_():
            nonlocal attempts
            attempts += 1
            if trio.current_time() - began < outage:
                await trio.sleep(10)
                raise UnreachableError
            return trio.current_time() - began

        return await redial(open_, lambda error: None)

    assert outage <= trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0)) <= outage + most_late
    assert attempts <= most_attempts
