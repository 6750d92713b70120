"""Whether parts are of one save does not depend on when a scan finds them."""

import os

import pytest

from p2psync._threads import Stop
from p2psync.distributed._share.ledger import Ledger
from p2psync.distributed._share.steps import Reductions, Steps
from tests.share.test_replica import pair, pull  # noqa: F401

SECOND = 10**9
BEGAN = 10**18 + 1


def until(step):
    """Each has taken ten seconds."""
    return Steps(0, [[(BEGAN + 10 * SECOND * count, count) for count in range(step + 1)]])


def save(replica, name, *, step, found_at):
    (replica.root / name).write_bytes(b"weights")
    os.utime(replica.root / name, ns=(BEGAN + (10 * step + 5) * SECOND,) * 2)
    replica.commit(replica.changes(), until(found_at), Stop())


def remains(replica, other):
    pull(replica, other)
    (ledger := Ledger(2, lambda _: "")).begin({})
    ledger.review(replica.index.view, 0, 0)
    return set(ledger.rollback(lambda _: True).remains)


@pytest.mark.parametrize(
    ("steps", "found_at", "expected"),
    [((4, 4), (6, 5), set()), ((4, 8), (8, 8), {"model.pt", "optimizer.pt"})],
    ids=["one save, found at two steps", "two saves, found at one step"],
)
def test_parts_are_dated_by_when_they_were_written(pair, steps, found_at, expected):  # noqa: F811
    for replica, name, step, found in zip(pair, ("model.pt", "optimizer.pt"), steps, found_at, strict=True):
        save(replica, name, step=step, found_at=found)
    assert remains(*pair) == expected


def test_a_part_that_another_machine_renames_keeps_its_step(pair):  # noqa: F811
    first, second = pair
    save(second, "optimizer.tmp", step=4, found_at=4)
    pull(first, second)
    (first.root / "optimizer.tmp").rename(first.root / "optimizer.pt")
    (first.root / "model.pt").write_bytes(b"weights")
    os.utime(first.root / "model.pt", ns=(BEGAN + 1045 * SECOND,) * 2)
    ahead = Steps(0, [[(time + 1000 * SECOND, count) for time, count in until(4).ranks[0]]])
    first.commit(first.changes(), ahead, Stop())
    assert not remains(first, second)


def test_a_files_time_is_placed_among_the_slowest_ranks_reductions(tmp_path):
    reductions = Reductions([2, 3])
    for rank in [2, 3] * 5000 + [2]:
        reductions.note(rank)
    (tmp_path / "file").touch()
    steps = reductions.after(10)
    low, high = steps.around((tmp_path / "file").stat().st_mtime_ns)
    assert (reductions.count, steps.now) == (5000, 5010)
    assert 10 < low <= high == 5010
    assert Steps().around(BEGAN) == (-1, -1)
