"""`p2psync relay`. It imports torch only for `--hivemind`."""

from __future__ import annotations

import json
import resource
import signal
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

import trio

from p2psync._cli.console import UsageError, checking_options, tell
from p2psync._errors import SyncError, ungrouped
from p2psync._net.relay.limits import Limits
from p2psync._net.relay.server import Relay
from p2psync._options import Settings
from p2psync._wire.ticket import format_ticket

if TYPE_CHECKING:
    from p2psync.hivemind._libp2p.bootstrap import Bootstrap

# A service manager stops the daemon and this process together, and that is no failure.
_SAME_SIGNAL_S = 1.0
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

    async def serve(bootstrap: Bootstrap | None) -> None:
        initial_peers = bootstrap and bootstrap.initial_peers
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
                if bootstrap is not None:
                    nursery.start_soon(_watch, bootstrap)
                await anext(signals)
                nursery.cancel_scope.cancel()

    running = bootstrapping(relay, settings.listen, settings.announce, limits) if bootstrapping else nullcontext()
    with running as started, ungrouped():
        trio.run(serve, started)


async def _watch(bootstrap: Bootstrap) -> None:
    await trio.to_thread.run_sync(bootstrap.ended.wait, abandon_on_cancel=True)
    await trio.sleep(_SAME_SIGNAL_S)
    raise SyncError("hivemind's daemon has died, perhaps for lack of memory. Start the relay again.")


def _import_bootstrapping() -> Callable[..., AbstractContextManager[Bootstrap]]:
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
