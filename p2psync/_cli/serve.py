"""`p2psync serve`."""

from __future__ import annotations

import contextlib
import json
import threading
from pathlib import Path
from typing import Any

from p2psync import Node
from p2psync._cli import exchange
from p2psync._cli.console import Interrupted, checking_options, tell
from p2psync._state.checkpoints.names import listed
from p2psync._state.checkpoints.read import read_checkpoint
from p2psync._text import printable


def run(
    path: Path,
    *,
    listen: str | None,
    announce: list[str] | None,
    identity: Path | None,
    upload_limit: int | None,
    as_json: bool,
) -> None:
    checkpoint = read_checkpoint(path)
    skipped = checkpoint.layout.skipped if checkpoint.layout else []
    with contextlib.ExitStack() as stack:
        with checking_options():
            where: dict[str, Any] = {} if listen is None else {"listen": listen}
            node = Node(**where, announce=announce, identity=identity, upload_limit=upload_limit)
            stack.enter_context(node)
        exchange.publish(node, checkpoint)
        del checkpoint  # the node has its own copy, and the files are free to change
        notes = [f"Left out, as neither weights nor plain data: {listed(skipped)}"] if skipped else []
        notes.append(
            f"Serving {printable(path)} at {', '.join(node.addresses)}. The ticket is a secret. "
            "On the other machine, run: p2psync fetch TICKET -o PATH"
        )
        hand_out_ticket(node, notes, as_json=as_json)


def hand_out_ticket(node: Node, notes: list[str], *, as_json: bool) -> None:
    """Print the ticket, then the notes, and wait to be stopped, which is no failure."""
    with contextlib.suppress(Interrupted):
        line = json.dumps({"ticket": node.ticket, "addresses": node.addresses}) if as_json else node.ticket
        print(line, flush=True)
        for note in notes:
            tell(note)
        threading.Event().wait()
