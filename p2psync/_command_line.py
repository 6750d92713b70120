"""Keeping tickets out of `ps`, where every user of the machine can read a command line."""

from __future__ import annotations

import ctypes
import os
import re
import sys

# The rest of an argument, and the arguments into which a shell has split a ticket that was pasted with spaces in it.
_TICKET = re.compile(rb"""p2ps1[^\0]*(?:\0[a-z2-7][a-z2-7\s"']*(?=\0))*""", re.IGNORECASE)


def hide_tickets() -> None:
    """Overwrite them in the memory that the kernel shows. `sys.argv` is a copy, and stays as it is."""
    start = ctypes.c_void_p.in_dll(ctypes.CDLL(None), "program_invocation_name").value  # libc's pointer to argv[0]
    assert start is not None
    line = ctypes.string_at(start, sum(len(os.fsencode(word)) + 1 for word in sys.orig_argv))
    for ticket in _TICKET.finditer(line):
        ctypes.memset(start + ticket.start(), ord("*"), len(ticket[0]))
