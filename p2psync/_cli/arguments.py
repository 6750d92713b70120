"""Sizes and tickets, as people type, paste and save them."""

from __future__ import annotations

import codecs
import json
import os
import re
import select
import sys
from collections.abc import Sequence
from io import BufferedReader
from typing import cast

from p2psync import _units
from p2psync._cli.console import UsageError, checking_options
from p2psync._errors import BadTicketError
from p2psync._text import printable
from p2psync._wire.ticket import parse_ticket

TICKET_VARIABLE = "P2PSYNC_TICKET"
# Room for hundreds of tickets, while a checkpoint given by mistake is not read into memory.
MAX_TICKET_FILE_BYTES = 1 << 16
# The lines of one paste, or the tickets of one `cat`, come closer together than this.
_PAUSE_S = 0.5

_VARIABLE = re.compile(r"env:([A-Za-z_]\w*)", re.ASCII)
_TICKET_START = re.compile(r"(?<![\w.-])(?=p2ps1)", re.IGNORECASE)


def parse_size(text: str, option: str) -> int:
    with checking_options():
        return _units.parse_size(text, option)


def parse_rate(text: str | None, option: str = "--upload-limit") -> int | None:
    with checking_options():
        return None if text is None else _units.parse_rate(text, option)


def read_if_given(words: Sequence[str] | None) -> list[str]:
    """For a command that also works with no ticket."""
    return read_tickets(words or ()) if words or os.environ.get(TICKET_VARIABLE) else []


def read_each(words: Sequence[str] | None) -> list[str]:
    """The tickets of an option that may be repeated."""
    return [ticket for word in words or () for ticket in read_tickets([word])]


def read_tickets(words: Sequence[str]) -> list[str]:
    """The peers that the arguments name: outright, in a file, on standard input or in the environment."""
    if len(words) > 1 and any(":" in word or os.path.isfile(word) for word in words):  # no ticket's part is
        return read_each(words)
    if not words:
        text = os.environ.get(TICKET_VARIABLE, "")
    elif len(words) == 1 and (variable := _VARIABLE.fullmatch(words[0])):
        if not (text := os.environ.get(variable[1], "")).strip():
            raise UsageError(f"the variable {variable[1]} is empty or not exported. Run: export {variable[1]}=TICKET")
    elif list(words) == ["-"]:
        text = _read(cast(BufferedReader, sys.stdin.buffer), "standard input")
    elif len(words) == 1 and os.path.exists(words[0]):
        with open(words[0], "rb") as file:
            text = _read(file, printable(words[0]))
    else:
        text = " ".join(words)  # the shell splits a ticket that was pasted with spaces in it
    if not text.strip():
        raise UsageError(
            "no ticket was given. Pass the line that `p2psync serve` prints, a file that holds it, "
            f"or - for standard input, or set {TICKET_VARIABLE}."
        )

    try:
        return _split(text)
    except BadTicketError as error:
        if list(words) == [text] and not _TICKET_START.search(text):
            error.add_note("No file has that name either.")
        raise


def _read(file: BufferedReader, source: str) -> str:
    """A pipe from `serve` and a terminal stay open, so a whole ticket and then a pause also end the input."""
    data = b""
    while more := file.read1(MAX_TICKET_FILE_BYTES):
        data += more
        if len(data) > MAX_TICKET_FILE_BYTES:
            raise UsageError(f"{source} is too large to be a ticket. Give the line that `p2psync serve` prints.")
        may_be_all = not file.seekable() and data.endswith(b"\n") and _is_whole(_text(data))
        if may_be_all and not select.select([file], [], [], _PAUSE_S)[0]:
            break
    if not (text := _text(data)).strip():
        raise UsageError(f"{source} is empty. If `p2psync serve` is to fill it, wait until that has started.")
    return text


def _is_whole(text: str) -> bool:
    try:
        return bool(_split(text))
    except BadTicketError:
        return False


def _split(text: str) -> list[str]:
    before, *tickets = _TICKET_START.split(_outside_json(text))
    for ticket in tickets or [before]:
        parse_ticket(ticket)
    return tickets or [before]


def _text(data: bytes) -> str:
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # what PowerShell's > writes
    text = data.decode("utf-16" if wide else "utf-8-sig", errors="replace")
    # `p2psync serve >log 2>&1` puts messages around the ticket.
    return "\n".join(line for line in text.splitlines() if not line.startswith("p2psync: "))


def _outside_json(text: str) -> str:
    """The ticket in what `serve --json` prints. Other text is returned as it is."""
    try:
        return str(json.loads(text)["ticket"])
    except (ValueError, KeyError, TypeError, RecursionError):
        return text
