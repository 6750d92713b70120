"""Sizes and tickets, as people type, paste and save them."""

from __future__ import annotations

import codecs
import json
import os
import re
import sys
from collections.abc import Sequence
from typing import BinaryIO

from p2psync._cli.console import UsageError
from p2psync._errors import BadTicketError
from p2psync._text import printable
from p2psync._wire.ticket import parse_ticket

TICKET_VARIABLE = "P2PSYNC_TICKET"
# Room for hundreds of tickets, while a checkpoint given by mistake is not read into memory.
MAX_TICKET_FILE_BYTES = 1 << 16

_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?(b?)", re.IGNORECASE)
_TICKET_START = re.compile(r"(?<![\w.-])(?=p2ps1)", re.IGNORECASE)


def parse_size(text: str, option: str) -> int:
    """Bytes in `2GB`, `1.5 GiB`, `500M` or `4096`."""
    if match := _SIZE.fullmatch(text.strip()):
        number, prefix, binary, unit = match.groups()
        scale = (1024 if binary else 1000) ** ("kmgt".index(prefix.lower()) + 1) if prefix else 1
        in_bits = unit == "b" and prefix is not None and prefix.isupper()  # Mb, as line speeds are written
        if not in_bits and (size := round(float(number) * scale)) > 0:
            return size
    raise UsageError(f"{option} takes a number of bytes, such as 500MB or 2GB, not '{printable(text)}'.")


def parse_rate(text: str | None) -> int | None:
    return None if text is None else parse_size(text.removesuffix("/s"), "--upload-limit")


def read_each(words: Sequence[str] | None) -> list[str]:
    """The tickets of an option that may be repeated."""
    return [ticket for word in words or () for ticket in read_tickets([word])]


def read_tickets(words: Sequence[str]) -> list[str]:
    """The peers that the arguments name: outright, in a file, on standard input or in the environment."""
    if len(words) > 1 and any(":" in word or os.path.isfile(word) for word in words):  # no ticket's part is
        return read_each(words)
    if not words:
        text = os.environ.get(TICKET_VARIABLE, "")
    elif list(words) == ["-"]:
        text = _read(sys.stdin.buffer, "standard input")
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

    before, *tickets = _TICKET_START.split(_outside_json(text))
    tickets = tickets or [before]
    try:
        for ticket in tickets:
            parse_ticket(ticket)
    except BadTicketError as error:
        if len(words) == 1 and text == words[0] == before:
            error.add_note("No file has that name either.")
        raise
    return tickets


def _read(file: BinaryIO, source: str) -> str:
    data = file.read(MAX_TICKET_FILE_BYTES + 1)
    if len(data) > MAX_TICKET_FILE_BYTES:
        raise UsageError(f"{source} is too large to be a ticket. Give the line that `p2psync serve` prints.")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # what PowerShell's > writes
    text = data.decode("utf-16" if wide else "utf-8-sig", errors="replace")
    if not text.strip():
        raise UsageError(f"{source} is empty. If `p2psync serve` is to fill it, wait until that has started.")
    # `p2psync serve >log 2>&1` puts messages around the ticket.
    return "\n".join(line for line in text.splitlines() if not line.startswith("p2psync: "))


def _outside_json(text: str) -> str:
    """The ticket in what `serve --json` prints. Other text is returned as it is."""
    try:
        return str(json.loads(text)["ticket"])
    except (ValueError, KeyError, TypeError, RecursionError):
        return text
