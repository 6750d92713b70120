"""The ways to run `p2psync bench`: on one machine, as either end of a ticket, and as either end of SSH."""

from __future__ import annotations

import contextlib
import json
import time
from typing import NamedTuple

from p2psync._cli.bench import report
from p2psync._cli.bench.findings import Record, examine
from p2psync._cli.bench.forecast import forecast
from p2psync._cli.bench.probe import Probe
from p2psync._cli.bench.process import Remote
from p2psync._cli.bench.responder import Responder
from p2psync._cli.bench.words import BOTH, DOWN, UP, Load
from p2psync._cli.console import checking_options, tell
from p2psync._cli.copy.roles import Party
from p2psync._cli.handover import hand_out_ticket
from p2psync._errors import SyncError, UnreachableError
from p2psync._net.ssh.client import Client, Process
from p2psync._net.ssh.far import FarEnd, take_standard_streams
from p2psync._net.ssh.near import NearEnd
from p2psync._node import api
from p2psync._node.blocking import Node
from p2psync._options import NodeOptions
from p2psync._wire.ticket import Ticket, format_ticket, parse_ticket

_LEGS = {DOWN: "the download", UP: "the upload", BOTH: "both at once"}


class Order(NamedTuple):
    load: Load | None
    as_json: bool
    began: float
    """When the command did, by `time.monotonic`."""


class _SecondProcess:
    def __init__(self) -> None:
        self._party = Party(None, "127.0.0.1:0")
        Responder(self._party.core)

    def ticket(self) -> str:
        return format_ticket(self._party.ticket)


def run_locally(order: Order) -> None:
    tell("Starting the other end in a second process.")
    began = time.monotonic()
    with Remote(_SecondProcess) as other:
        ticket = other.call("ticket")
        call(ticket, [], order._replace(began=order.began + time.monotonic() - began))


def wait(options: NodeOptions, order: Order) -> None:
    with checking_options():
        node = Node(**options)
    with node:
        Responder(api.of(node), order.load)
        hand_out_ticket(node, ["On the other machine, run: p2psync bench TICKET"], as_json=order.as_json)


def call(ticket: str, relays: list[str], order: Order) -> None:
    """It listens only if there is a relay, over which the other end can be asked to connect back."""
    peer = parse_ticket(ticket)
    with checking_options():
        node = Node(listen=":0" if relays or peer.relays else None, relay=relays)
    with node:
        try:
            _measure(api.of(node), peer, order)
        except UnreachableError as error:
            raise UnreachableError(report.with_own_remedies(str(error))) from None


def call_over_ssh(client: Client, login: Process, order: Order) -> None:
    session = NearEnd(client, login, lambda line: tell(f"{client.host}: {line.removeprefix('p2psync: ')}"))
    with Party(None) as party:
        core = party.core
        core.spawn(session.run)
        _measure(core, core.run(lambda: session.join(core.network, None)), order)


def answer_over_ssh() -> None:
    """It lives no longer than its session."""
    session = FarEnd(*take_standard_streams())
    with Party(None) as party, contextlib.suppress(SyncError):  # nobody is left to tell
        Responder(core := party.core)
        core.spawn(session.run)
        core.run(lambda: session.join(core.network, party.ticket.key))
        core.run(session.receive)


def _measure(core: api.Core, peer: Ticket, order: Order) -> None:
    async def probe() -> Record:
        return await Probe(core, peer, order.load, lambda leg: tell(f"Measuring {_LEGS[leg]}.")).run(order.began)

    record = core.run(probe)
    found = examine(record)
    result = record, found, forecast(record, found)
    print(json.dumps(report.as_json(*result)) if order.as_json else report.as_text(*result), flush=True)
