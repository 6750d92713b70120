"""Home's hold on the launcher of one host, through however many logins."""

from __future__ import annotations

import contextlib
import functools
import secrets
from collections.abc import Sequence

import trio

from p2psync._backoff import Backoff
from p2psync._cli.hosts import FAR_END
from p2psync._cli.hosts.screen import Screen
from p2psync._cli.hosts.words import WORDS, Ask, News, Order, Word
from p2psync._errors import SyncError
from p2psync._net.network import Network
from p2psync._net.ssh.client import Client
from p2psync._net.ssh.near import NearEnd
from p2psync._tasks import until
from p2psync._threads import run_sync

# The longest is well within a stall timeout, which is how long the job outlasts a lost connection.
_FIRST_PAUSE_S, _URGENT_PAUSE_S, _LONGEST_PAUSE_S = 0.2, 3.0, 60.0
# A launcher that is lost so often before it is ready may be crashing.
_STARTS = 3


class Remote:
    """Use it in the trio thread."""

    def __init__(
        self, client: Client, arguments: Sequence[str], order: Order, network: Network, key: bytes, screen: Screen
    ) -> None:
        """`arguments` are for the far end's command line, which other users can read. `key` opens the folder."""
        self._client, self._network, self._key, self._screen = client, network, key, screen
        self._arguments = (FAR_END, secrets.token_hex(16), *arguments)
        self.name = client.host
        self._words: list[Word] = [order]
        self._session: NearEnd | None = None
        self._launcher, self._shown = b"", 0
        self.has_answered = self.is_ready = False
        self.status: int | None = None
        self.error: SyncError | None = None
        """Why the last login has failed or ended."""
        self.has_ended = False

    @property
    def is_connected(self) -> bool:
        return self._session is not None

    def tell(self, word: Word) -> None:
        """Now, and after every later login."""
        self._words.append(word)
        if self._session is not None:
            self._session.send(WORDS.encode(word))

    async def run(self) -> None:
        """Until its launcher has ended, or a login has failed in a way that another would."""
        backoff, lost_at, failures = Backoff(_FIRST_PAUSE_S, _LONGEST_PAUSE_S), trio.current_time(), 0
        try:
            while True:
                was_connected = await self._log_in()
                if self.status is not None or not (self.error and self.error.transient):
                    break
                if was_connected and not self.is_ready and (failures := failures + 1) == _STARTS:
                    break
                if was_connected:
                    self._screen.say(f"The SSH connection to {self.name} was lost. Logging in again.")
                    lost_at = trio.current_time()
                    backoff.reset()
                await trio.sleep(backoff.next(at_most=max(_URGENT_PAUSE_S, (trio.current_time() - lost_at) / 10)))
            if self.is_ready and self.status is None:
                self._screen.say(f"warning: giving up SSH to {self.name}: {self.error}")
        finally:
            self.has_ended = True

    async def _log_in(self) -> bool:
        """Returns whether it got through."""
        is_first = self.error is None

        def pass_on(line: str) -> None:
            if is_first:  # or an outage would fill the screen
                self._screen.say(f"{self.name}: {line}")

        try:
            session = NearEnd(self._client, self._client.start(*self._arguments), pass_on)
        except SyncError as error:
            self.error = error
            return False
        failure, over = None, trio.Event()

        async def talk() -> None:
            nonlocal failure
            try:
                await self._talk(session)
            except SyncError as error:
                failure = error
            finally:
                self._session = None
            over.set()

        await until(over, talk, session.run)
        self.error = failure if self.status is None else None
        return session.has_answered

    async def _talk(self, session: NearEnd) -> None:
        """Until the session ends. A launcher ends it once its exit status has been taken."""
        await session.join(self._network, self._key)
        self._session, self.has_answered = session, True
        for word in self._words:
            session.send(WORDS.encode(word))
        while True:
            session.send(WORDS.encode(Ask(self._launcher, self._shown)))
            if isinstance(news := WORDS.decode(await session.receive()), News):
                await self._take(news)

    async def _take(self, news: News) -> None:
        if news.launcher != self._launcher:
            if self._launcher:
                self._screen.say(f"The launcher on {self.name} had vanished, and has been started again.")
            self._launcher, self._shown = news.launcher, 0
        if (lost := news.first - self._shown) > 0:
            self._screen.say(f"warning: {lost:,} lines from {self.name} could not be kept until now.")
        self._shown = news.first + len(news.lines)
        with contextlib.suppress(SyncError):  # no thread
            await run_sync(functools.partial(self._screen.show, self.name, news.lines))
        self.is_ready, self.status = self.is_ready or news.is_ready, news.status
