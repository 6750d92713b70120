"""A relay on a thread, and fetches whose course a test can follow."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import trio

from p2psync._net.relay.limits import Limits
from p2psync._net.relay.server import Relay
from p2psync._node.portal import Portal
from p2psync._wire.address import parse_address
from p2psync._wire.ticket import format_ticket
from tests.support import wait_until


class RunningRelay:
    """Its thread stays in the network namespace in which it was made."""

    def __init__(self, listen="127.0.0.1:0", *, announce=(), identity=None, **limits):
        announced = [parse_address(text) for text in announce]
        self.relay = Relay(parse_address(listen, listening=True), announced, identity, Limits(**limits))
        self.ticket = format_ticket(self.relay.ticket)
        self.addresses = [str(address) for address in self.relay.ticket.addresses]
        self.close = Portal(self._running).close

    @contextlib.asynccontextmanager
    async def _running(self):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.relay.run)
            yield
            nursery.cancel_scope.cancel()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


class Transfer:
    """A fetch in the background."""

    def __init__(self, joiner, ticket):
        self.done_bytes = 0
        pool = ThreadPoolExecutor(1)
        self._future = pool.submit(joiner.fetch, ticket, progress=self._note)
        pool.shutdown(wait=False)

    def _note(self, progress):
        self.done_bytes = progress.done_bytes

    def reach(self, done_bytes):
        """Wait until it has come this far, and is still running."""
        wait_until(lambda: self.done_bytes >= done_bytes or self._future.done(), 60)
        assert not self._future.done(), self._future.result()

    def result(self):
        return self._future.result(90)


def path_of(fetched):
    (source,) = fetched.report.sources
    return source.path
