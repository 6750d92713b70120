"""`p2psync relay`. It imports torch only for `--hivemind`."""

from __future__ import annotations

import json
import resource
import signal
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import trio

from p2psync._cli.console import UsageError, checking_options, tell
from p2psync._net.relay.limits import Limits
from p2psync._net.relay.server import Relay
from p2psync._options import Settings
from p2psync._wire.ticket import format_ticket

_HIVEMIND_NOTE = (
    "hivemind peers need only initial_peers, and p2psync.hivemind.install(behind_nat=True). Open both TCP ports. "
    "Whoever can reach the one in initial_peers may join the DHT and use the relay."
)


def run(
    *, listen: str, announce: list[str] | None, identity: Path | None, limits: Limits, hivemind: bool, as_json: bool
) -> None:
    with checking_options():
        settings = Settings(listen=listen, announce=announce, identity=identity)
    assert settings.listen is not None
    _allow_open_files(limits.descriptors)
    bootstrapping = _import_bootstrapping() if hivemind else None
    relay = Relay(settings.listen, settings.announce, settings.identity, limits)
    ticket, addresses = format_ticket(relay.ticket), [str(address) for address in relay.ticket.addresses]

    async def serve(initial_peers: list[str] | None) -> None:
        with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
            facts = {"ticket": ticket, "addresses": addresses, **({"initial_peers": initial_peers} if hivemind else {})}
            print(json.dumps(facts) if as_json else ticket, flush=True)
            tell(f"Relaying at {', '.join(addresses)}. The ticket is a secret. Give it to nodes as relay= or --relay.")
            if hivemind:
                tell(f"initial_peers={json.dumps(initial_peers)}")
                tell(_HIVEMIND_NOTE)
            if identity is None:
                tell("The ticket ends with this process. With --identity FILE it survives a restart.")
            async with trio.open_nursery() as nursery:
                nursery.start_soon(relay.run)
                await anext(signals)
                nursery.cancel_scope.cancel()

    with bootstrapping(relay, settings.listen, settings.announce, limits) if bootstrapping else nullcontext() as peers:
        trio.run(serve, peers)


def _import_bootstrapping() -> Callable[..., AbstractContextManager[list[str]]]:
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
