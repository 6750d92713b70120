"""`p2psync doctor`."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import logging
import textwrap
from collections.abc import AsyncIterator

import trio

from p2psync._cli.console import checking_options
from p2psync._errors import NotAuthorizedError
from p2psync._net.connection import DIRECT, PUNCHED, RELAYED, REVERSED
from p2psync._net.dial.diagnosis import HIVEMIND_REMEDY, OPEN_PORT_REMEDY
from p2psync._net.doctor import Finding, examine
from p2psync._net.interfaces import own_addresses
from p2psync._net.lane import Lane
from p2psync._net.network import Network
from p2psync._node.portal import Portal
from p2psync._options import NodeOptions, Settings
from p2psync._wire.ticket import Ticket

# For each connection attempt. It allows for two lost packets, and somebody is waiting for the report.
_TIMEOUT_S = 4.0
_INDENT = 27
_PATHS = (DIRECT, REVERSED, PUNCHED, RELAYED)


def run(peer: Ticket | None, options: NodeOptions, *, as_json: bool) -> bool:
    """Print the report. False if the peer cannot be reached, or if none of the relays works."""
    logging.getLogger("p2psync").setLevel(logging.ERROR)  # the report says what the warnings would
    options = {**options, "stall_timeout": _TIMEOUT_S}
    with checking_options():
        settings = Settings(**options)
    findings = check_network(settings, peer)
    findings += [*check_hivemind(findings), *check_cuda()]
    relays = [finding.status for finding in findings if finding.check == "relay"]
    reached = any(finding.check in _PATHS and finding.status == "yes" for finding in findings)
    ok = set(relays) != {"no"} and (peer is None or reached)
    print(_as_json(findings, ok) if as_json else "\n".join(map(_as_text, findings)))
    return ok


def check_network(settings: Settings, peer: Ticket | None) -> list[Finding]:
    async def hang_up(_: Lane) -> None:
        """This node holds no state."""

    @contextlib.asynccontextmanager
    async def running() -> AsyncIterator[None]:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(network.run, network.listener(hang_up))
            with contextlib.suppress(NotAuthorizedError):
                await network.ready()
            yield
            nursery.cancel_scope.cancel()

    with contextlib.closing(Network(settings)) as network, contextlib.closing(Portal(running)) as portal:
        return portal.call(lambda _: examine(network, peer, has_key=settings.key is not None))


def check_hivemind(network: list[Finding]) -> list[Finding]:
    """Nothing where hivemind is not installed."""
    if importlib.util.find_spec("hivemind") is None:
        return []
    if any(address.ip and address.ip.is_global for address in own_addresses(0)):
        return [Finding("hivemind", "yes", "This host has a public address, so it can run `p2psync relay --hivemind`.")]
    if any(finding.check in ("port mapping", "reachable") and finding.status == "yes" for finding in network):
        return [Finding("hivemind", "yes", "A port leads here. Give `p2psync relay --hivemind` the same options.")]
    detail = "This host has no public address. By default, peers elsewhere fail to reach it with 'routing: not found'."
    return [Finding("hivemind", "no", detail, f"{HIVEMIND_REMEDY} {OPEN_PORT_REMEDY}")]


def check_cuda() -> list[Finding]:
    try:
        from p2psync._cli import doctor_cuda
    except ImportError as error:
        return [Finding("cuda", "not checked", f"It cannot be loaded: {error}.", "Files move without it.")]
    return doctor_cuda.check_cuda()


def _as_text(finding: Finding) -> str:
    lines = [finding.detail, *([f"Remedy: {finding.remedy}"] if finding.remedy else [])]
    body = textwrap.indent("\n".join(lines), " " * _INDENT).lstrip()
    return f"{finding.check:<14}{finding.status}".ljust(_INDENT) + body


def _as_json(findings: list[Finding], ok: bool) -> str:
    checks = [
        {"check": f.check, "status": f.status, "detail": f.detail, "remedy": f.remedy, **f.facts} for f in findings
    ]
    return json.dumps({"version": 1, "ok": ok, "checks": checks})
