"""`p2psync relay`. It imports torch only for `--hivemind`."""

from __future__ import annotations

import json
import logging
import resource
import signal
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

import trio

from p2psync._cli.console import UsageError, checking_options, tell
from p2psync._errors import SyncError, ungrouped
from p2psync._net.dial.diagnosis import OPEN_PORT_REMEDY
from p2psync._net.nat.port_mapping import MappingKeeper
from p2psync._net.relay.limits import Limits
from p2psync._net.relay.server import Relay
from p2psync._options import NodeOptions, Settings
from p2psync._wire.ticket import format_ticket

if TYPE_CHECKING:
    from p2psync.hivemind._libp2p.bootstrap import Bootstrap

# A service manager stops the daemon and this process together, and that is no failure.
_SAME_SIGNAL_S = 1.0
# After the first try, a slow router has this long to answer after all.
_LATE_ANSWER_S = 3.0
_LOOK_S = 0.25
_HIVEMIND_NOTE = (
    "Give that whole list to every peer, also to one on this machine, and have each call "
    "p2psync.hivemind.install(behind_nat=True). Whoever can reach the port may join the DHT and use the relay."
)


def run(options: NodeOptions, limits: Limits, *, hivemind: bool, as_json: bool) -> None:
    with checking_options():
        settings = Settings(**options)
    assert settings.listen is not None
    _allow_open_files(limits.descriptors)
    bootstrapping = _import_bootstrapping() if hivemind else None
    relay = Relay(settings.listen, settings.announce, settings.identity, limits, maps=settings.port_mapping)

    async def serve() -> None:
        async with trio.open_nursery() as outer:
            if relay.mapping is not None:
                outer.start_soon(relay.mapping.run)
                await _await_mapping(relay, relay.mapping)
                outer.start_soon(_follow_mapping, relay)
            with bootstrapping(relay, limits) if bootstrapping else nullcontext() as bootstrap:
                _introduce(relay, bootstrap, as_json=as_json)
                if settings.identity is None:
                    tell("The ticket ends with this process. With --identity FILE it survives a restart.")
                if bootstrap is not None:
                    outer.start_soon(_watch, bootstrap)
                await relay.run(bootstrap and bootstrap.libp2p)

    async def until_stopped() -> None:
        with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(serve)
                await anext(signals)
                nursery.cancel_scope.cancel()

    with ungrouped():
        trio.run(until_stopped)


def _introduce(relay: Relay, bootstrap: Bootstrap | None, *, as_json: bool) -> None:
    ticket, addresses = format_ticket(relay.ticket), [str(address) for address in relay.ticket.addresses]
    more = {"initial_peers": bootstrap.initial_peers} if bootstrap else {}
    print(json.dumps({"ticket": ticket, "addresses": addresses, **more}) if as_json else ticket, flush=True)
    tell(f"Relaying at {', '.join(addresses)}. The ticket is a secret. Give it to nodes as relay= or --relay.")
    if bootstrap:
        tell(f"initial_peers={json.dumps(bootstrap.initial_peers)}")
        tell(_HIVEMIND_NOTE)
    if not relay.local.may_be_reachable and not all(address.is_loopback for address in relay.local.addresses):
        tell(f"This relay knows no public address, so only its own network can reach it. {OPEN_PORT_REMEDY}")


async def _await_mapping(relay: Relay, mapping: MappingKeeper) -> None:
    """What a relay prints is handed out once, so it does not start with addresses that serve nobody."""
    logger = logging.getLogger("p2psync")
    level = logger.level
    logger.setLevel(logging.ERROR)  # the keeper would promise to keep trying
    await mapping.tried.wait()
    with trio.move_on_after(_LATE_ANSWER_S):
        while mapping.address is None:
            await trio.sleep(_LOOK_S)
    logger.setLevel(level)
    mapped = mapping.address
    if mapped and mapped.ip and mapped.ip.is_global:
        return
    problem = f"the router's own address, {mapped.host}, is behind another NAT." if mapped else mapping.problem
    if not relay.local.may_be_reachable:
        raise SyncError(f"no port could be opened to the internet: {problem} {OPEN_PORT_REMEDY}")
    tell(f"Port mapping gave no public address: {problem} The relay goes on with its other addresses.")


async def _follow_mapping(relay: Relay) -> None:
    known = relay.local.mapped
    while True:
        await trio.sleep(_LOOK_S)
        if relay.local.mapped not in (known, None):
            known = relay.local.mapped
            tell(f"The router now forwards {known}. Start the relay again, and hand out what it prints.")


async def _watch(bootstrap: Bootstrap) -> None:
    await trio.to_thread.run_sync(bootstrap.ended.wait, abandon_on_cancel=True)
    await trio.sleep(_SAME_SIGNAL_S)
    raise SyncError("hivemind's daemon has died, perhaps for lack of memory. Start the relay again.")


def _import_bootstrapping() -> Callable[[Relay, Limits], AbstractContextManager[Bootstrap]]:
    try:
        from p2psync.hivemind._libp2p.bootstrap import bootstrapping
    except ImportError as error:
        raise UsageError(f"--hivemind cannot be used: {error}") from None
    return bootstrapping


def _allow_open_files(needed: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < needed:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
        except (ValueError, OSError, OverflowError):
            raise UsageError(
                f"these limits need {needed:,} open files, which is more than this process may have. "
                "Raise `ulimit -Hn`, or lower --max-peers or --max-connections."
            ) from None
