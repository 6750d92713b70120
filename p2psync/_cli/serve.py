"""`p2psync serve`."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Sequence
from pathlib import Path

import trio

from p2psync import Node
from p2psync._checkpoints.names import listed
from p2psync._checkpoints.read import read_checkpoint
from p2psync._cli import exchange, handover
from p2psync._cli.console import Interrupted, checking_options, tell
from p2psync._options import NodeOptions
from p2psync._text import printable


def run(path: Path, options: NodeOptions, *, receivers: list[str], as_json: bool) -> None:
    checkpoint = read_checkpoint(path)
    skipped = checkpoint.layout.skipped if checkpoint.layout else []
    with contextlib.ExitStack() as stack:
        with checking_options():
            node = stack.enter_context(Node(**options))
        exchange.publish(node, checkpoint)
        del checkpoint  # the node has its own copy, and the files are free to change
        notes = [f"Left out, as neither weights nor plain data: {listed(skipped)}"] if skipped else []
        finished = [handover.offer_to(node, receiver) for receiver in dict.fromkeys(receivers)]
        notes.append(
            f"Connected. Serving {printable(path)} until the other side has written it."
            if receivers
            else f"Serving {printable(path)} at {', '.join(node.addresses)}. The ticket is a secret. "
            "On the other machine, run: p2psync fetch TICKET -o PATH"
        )
        hand_out_ticket(node, notes, as_json=as_json, until=finished)


def print_ticket(node: Node, *, as_json: bool) -> None:
    print(json.dumps({"ticket": node.ticket, "addresses": node.addresses}) if as_json else node.ticket, flush=True)


def hand_out_ticket(node: Node, notes: list[str], *, as_json: bool, until: Sequence[trio.Event] = ()) -> None:
    """Print the ticket, then the notes, and wait for these receivers or to be stopped, which is no failure."""
    with contextlib.suppress(Interrupted):
        print_ticket(node, as_json=as_json)
        for note in notes:
            tell(note)
        handover.wait_until_finished(node, until)
