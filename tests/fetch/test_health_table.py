"""Whatever its peers do, a fetch ends. No sockets and no sleeps."""

import itertools

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from p2psync import StalledError, UnreachableError
from p2psync._channel import health
from p2psync._channel.health import Busy, PeerHealth, Stall
from p2psync._errors import out_of_threads
from p2psync._fetch.health_table import HealthTable

TICK, CHUNKS = 0.5, 3
ALL = (1 << CHUNKS) - 1
FAULTS = {"is full": Busy("full"), "hangs up": EOFError(), "is down": UnreachableError("down")}
ACTS = [*FAULTS, "is silent", "drips", "delivers", "works", "counts for ever", "counts to two", "renames", "returns"]
# A number is the set of chunks that a neighbour now claims.
scripts = st.lists(st.sampled_from(ACTS) | st.integers(0, ALL), min_size=1, max_size=6)


class Peer:
    """It repeats its script for ever, an act for each tick."""

    def __init__(self, table, named, script):
        self.table, self.row, self.acts = table, table.add(named=named), itertools.cycle(script)
        self.heard = self.dripped = 0
        table.answered(self.row, 1)
        table.supplies(self.row, ALL)

    def act(self, tick, missing):
        """Returns the chunks that are missing afterwards."""
        act, row, owed = next(self.acts), self.row, missing & self.row.chunks
        if row.failure is not None:
            if act == "returns" and row.named and self.table.pardon(row, CHUNKS - missing.bit_count()):
                row.health.begin(tick * TICK, self.heard)
                self.table.supplies(row, ALL)
            return missing
        if isinstance(act, int) and not row.named:
            self.table.supplies(row, act)
        elif act in FAULTS:
            self.heard, self.dripped = self.heard + 1000 * (act != "is down"), 0
            row.health.note_fault(FAULTS[act])
        elif act in ("works", "counts for ever", "counts to two", "renames"):
            self.heard += 40
            count = {"works": 0, "counts to two": tick % 2}.get(act, tick)
            row.health.note_working(str(tick) if act == "renames" else "hashing", count)
        elif act in ("drips", "delivers") and owed:
            self.heard, self.dripped = self.heard + 300, self.dripped + 1
            if act == "delivers" or self.dripped == 10:  # a chunk has only so many bytes
                missing, self.dripped = missing & ~(owed & -owed), 0
                row.health.note_progress()
        if stall := row.health.check(tick * TICK, self.heard, owed=bool(missing & row.chunks)):
            self.table.give_up(row, row.health.error(stall, "It", "here"))
        return missing


def download(cast):
    """Whether it finished."""
    table, missing = HealthTable(stall_timeout=2), ALL
    peers = [Peer(table, named, script) for named, script in cast]
    for tick in range(1, 20_000):
        for peer in peers:
            missing = peer.act(tick, missing)
            if not (missing and table.can_finish(missing)):
                return not missing
    raise AssertionError("it never ends")


@pytest.fixture(scope="module", autouse=True)
def _less_patience():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(health, "BUSY_TIMEOUTS", 3)
        yield


@settings(max_examples=300)
@given(st.lists(st.tuples(st.booleans(), scripts), min_size=1, max_size=4))
@example([(True, ["returns"]), (True, ["works", "returns", "is silent"])])
@example([(False, [ALL, ALL, ALL, 0]), (False, [ALL, 0, ALL, ALL])])
@example([(True, ["is full", "drips"])])
def test_a_download_ends_whatever_its_peers_do(cast):
    download(cast)


@given(st.lists(st.tuples(st.booleans(), scripts), max_size=3), st.sampled_from(["drips", "delivers"]))
def test_a_download_finishes_while_one_peer_keeps_sending(cast, pace):
    assert download([*cast, (True, [pace, "is silent"])])


def test_a_peer_that_was_given_up_is_pardoned_once_for_each_advance():
    table = HealthTable(1)
    row, pardons = table.add(named=True), []
    for done in (0, 0, 5, 5):
        table.give_up(row, StalledError())
        pardons.append(table.pardon(row, done))
    assert pardons == [True, False, True, False]


def seconds_until_given_up(peer, count):
    for tick in itertools.count(1):
        peer.note_working("copying", count(tick))
        if stall := peer.check(tick * TICK, tick, owed=True):
            assert stall is Stall.STUCK
            return tick * TICK


def test_work_that_advances_is_waited_for_longer_than_work_that_only_changes():
    assert seconds_until_given_up(PeerHealth(2), lambda tick: tick % 2) == 2 * 3
    assert seconds_until_given_up(PeerHealth(2), lambda tick: tick) == 2 * 3 * 3


def test_a_stall_for_want_of_our_own_threads_is_not_put_down_to_the_peer():
    peer = PeerHealth(2)
    peer.note_fault(ours := out_of_threads())
    assert peer.error(Stall.SILENT, "It", "here") is ours
