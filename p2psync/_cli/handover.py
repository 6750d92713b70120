"""How `serve --to` and `fetch --listen` find each other, and how the donor learns what became of its checkpoint."""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Callable, Iterator, Sequence

import trio

from p2psync import Node, NotAuthorizedError, StalledError, SyncError
from p2psync._checkpoints import CheckpointError
from p2psync._cli.console import Interrupted, describe_failure, tell
from p2psync._errors import combine
from p2psync._net.control.standing_link import StandingLink
from p2psync._net.dial.redial import COMEBACK_S
from p2psync._node import api
from p2psync._text import printable
from p2psync._wire.control import MAX_TEXT, Receipt

# A receiver has no lane open for a moment between two states of a checkpoint.
_IDLE_S = 1.0
_LINGER_S = 10.0
# How often a donor tends to its files.
_TEND_S = 0.3
# Time enough for somebody to start the receiver again, in stall timeouts.
_ABSENCE_TIMEOUTS = 20


class Delivery:
    """The donor's end: a receiver that waits, and has been handed this node's ticket."""

    def __init__(self, node: Node, link: StandingLink, patience: float) -> None:
        self._catalog, self._link, self._patience = api.of(node).catalog, link, patience
        self._told = link.receipt
        self.failure: SyncError | None = None

    def is_over(self, now: float) -> bool:
        link, receipt, error = self._link, self._link.receipt, self._link.error
        if receipt.problem and receipt is not self._told and not receipt.last:
            tell(f"{self._complaint(receipt)} Waiting for it to be started again.")
            self._told = receipt
        if receipt.last:
            self.failure = None if self.is_complete else SyncError(self._complaint(receipt))
        elif isinstance(error, NotAuthorizedError):
            self.failure = NotAuthorizedError(
                f"receiver {link.label} has started again, with a new ticket. Serve again, and give that one."
            )
        elif link.lost_at is not None and now - link.lost_at > self._patience:
            self.failure = StalledError(
                f"receiver {link.label} has been gone for {self._patience:g} s, and never confirmed its "
                "output. Start it again, and then this command: the transfer goes on where it stopped."
            )
        return receipt.last or self.failure is not None

    @property
    def is_complete(self) -> bool:
        """Whether the receiver has written all that it asked for, or if it follows, what is on offer now."""
        receipt, catalog = self._link.receipt, self._catalog
        current = {snapshot.version for name in catalog.names() for snapshot in catalog.snapshots(name)[-1:]}
        return bool(receipt.versions) and (not receipt.follows or current.issuperset(receipt.versions))

    def _complaint(self, receipt: Receipt) -> str:
        problem = printable(receipt.problem.removeprefix("error: "), MAX_TEXT)
        return f"receiver {self._link.label} has not taken the checkpoint. It says: {problem}"


def offer_to(node: Node, receiver: str, *, patient: bool = False) -> Delivery:
    """A `patient` donor waits out an outage of any length."""
    core = api.of(node)
    patience = float("inf") if patient else _ABSENCE_TIMEOUTS * core.settings.stall_timeout
    return Delivery(node, core.run(lambda: core.connect(receiver, offer_ticket=True)), patience)


def print_ticket(node: Node, *, as_json: bool) -> None:
    print(json.dumps({"ticket": node.ticket, "addresses": node.addresses}) if as_json else node.ticket, flush=True)


def hand_out_ticket(
    node: Node,
    notes: list[str],
    *,
    as_json: bool,
    until: Sequence[Delivery] = (),
    tend: Callable[[], object] = lambda: None,
) -> None:
    """Print the ticket, then the notes, and serve. Being stopped is a failure only while a delivery is owed."""
    due = 0.0

    def tick() -> None:
        nonlocal due
        if time.monotonic() >= due:
            tend()
            due = time.monotonic() + _TEND_S

    try:
        print_ticket(node, as_json=as_json)
        for note in notes:
            tell(note)
        wait_until_finished(node, until, tick)
    except Interrupted as interrupt:
        if not all(delivery.is_complete for delivery in until):
            interrupt.add_note("A receiver has not confirmed the checkpoint. The same commands go on from here.")
            raise


def wait_until_finished(node: Node, deliveries: Sequence[Delivery], tick: Callable[[], object] | None = None) -> None:
    """Those who came with the printed ticket are waited for too. With no deliveries, wait until interrupted.

    A delivery that fails holds up no other, and its error is raised at the end.
    """

    async def wait() -> None:
        while not deliveries or False in [delivery.is_over(trio.current_time()) for delivery in deliveries]:
            await trio.sleep(api.TICK_S)
        await _until_idle(node)

    api.of(node).run(wait, tick)
    if failures := [delivery.failure for delivery in deliveries if delivery.failure]:
        raise combine(failures, "the checkpoint was not delivered")


def wait_for_offer(node: Node) -> str:
    """The ticket of the first donor to connect."""
    return api.of(node).run(api.of(node).first_offer)


@contextlib.contextmanager
def receipts(node: Node, donor: str | None, *, follow: bool) -> Iterator[Callable[[bytes], None]]:
    """The receiver's end. Call what it gives with the version of each output. The donor also hears of a failure.

    `donor` is what `wait_for_offer` gave, or None if there is nobody to tell.
    """
    core, versions = api.of(node), list[bytes]()

    def send(problem: str, last: bool) -> None:
        async def say() -> None:
            with trio.move_on_after(COMEBACK_S):  # a donor that does not hear it never reports success
                if donor is not None:
                    await core.send_receipt(donor, Receipt(tuple(versions), follow, problem[:MAX_TEXT], last))

        core.run(say)

    def confirm(version: bytes) -> None:
        versions[:] = [version]
        send("", last=not follow)

    try:
        yield confirm
    except BaseException as error:
        # With an identity the same ticket works again, and all but a refusal may go better next time.
        send(describe_failure(error), last=core.settings.identity is None or isinstance(error, CheckpointError))
        raise
    if follow:
        send("It was stopped.", last=core.settings.identity is None)


def linger(node: Node) -> None:
    """Give those who are fetching the time to hear why it has ended."""

    async def wait() -> None:
        with trio.move_on_after(_LINGER_S):
            await _until_idle(node)

    api.of(node).run(wait)


async def _until_idle(node: Node) -> None:
    idle_since = trio.current_time()
    while trio.current_time() < idle_since + _IDLE_S:
        await trio.sleep(_IDLE_S / 50)
        if not api.of(node).is_idle:
            idle_since = trio.current_time()
