"""Tickets survive pasting, and say what is wrong with them when they do not."""

import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from p2psync import SyncError
from p2psync._wire.address import Address
from p2psync._wire.ticket import Ticket, format_ticket, parse_ticket

TICKET = Ticket((Address("203.0.113.7", 7000), Address("2001:db8::7", 7000)), bytes([1]) * 32, bytes([2]) * 32)
TEXT = (
    "p2ps1abyihilbskydembtfyyc4mjrgmxdoorxgaydbms3giydamj2mrrdqor2g5otunzqgaykc4geeaaqcaibaeaqcaibaeaqcai"
    "baeaqcaibaeaqcaibaeaqcaibaeaqdillyqqaeaqcaibaeaqcaibaeaqcaibaeaqcaibaeaqcaibaeaqcaibaeatkdam7g"
)


def test_format_1_reads_and_is_written_as_released():
    assert parse_ticket(TEXT) == TICKET
    assert format_ticket(TICKET) == TEXT


@pytest.mark.parametrize(
    "pasted",
    [
        f'  "{TEXT}"\r\n',
        f"\u201c{TEXT}\u201d",
        f"`{TEXT}`.",
        f"\ufeff<{TEXT}>",
        TEXT.upper(),
        "\n> ".join(textwrap.wrap(TEXT, 60)),
        " \\\n  ".join(textwrap.wrap(TEXT, 70)),
        "\u200b".join(textwrap.wrap(TEXT, 9)),
    ],
    ids=range(8),
)
def test_pasting_does_no_harm(pasted):
    assert parse_ticket(pasted) == TICKET


def test_a_ticket_cut_anywhere_is_called_cut():
    for length in range(5, len(TEXT)):
        with pytest.raises(SyncError, match="cut short"):
            parse_ticket(TEXT[:length])


def test_any_changed_character_is_caught_and_the_error_keeps_the_secret():
    for position, character in enumerate(TEXT):
        with pytest.raises(SyncError) as caught:
            parse_ticket(TEXT[:position] + ("a" if character != "a" else "b") + TEXT[position + 1 :])
        assert TEXT[-20:] not in str(caught.value)


def test_a_later_format_asks_for_an_upgrade():
    with pytest.raises(SyncError, match="later release"):
        parse_ticket("p2ps2" + TEXT[5:])


@pytest.mark.parametrize(
    ("text", "host"), [("'203.0.113.7:7000' ", "203.0.113.7"), ("[::1]:7000", "::1"), ("p2ps1.lan:7000", "p2ps1.lan")]
)
def test_an_address_is_a_ticket_without_keys(text, host):
    assert parse_ticket(text) == Ticket((Address(host, 7000),))


@given(st.text(alphabet=st.characters(exclude_characters=":")).flatmap(lambda s: st.sampled_from([s, "p2ps1" + s])))
def test_any_other_text_is_a_clear_error(text):
    with pytest.raises(SyncError, match="ticket"):
        parse_ticket(text)
