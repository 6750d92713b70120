"""Merging the indexes of a shared folder, with no disk and no socket."""

import functools

from hypothesis import given
from hypothesis import strategies as st

from p2psync.distributed._share.formation import form
from p2psync.distributed._share.index import FILE, FOLDER, Index, Version, parents
from p2psync.distributed._share.messages import Status

MACHINES = st.integers(0, 2)
PATHS = st.sampled_from(["a", "b", "a/x", "b/x", "b/x/y"])
ACTIONS = st.lists(
    st.tuples(st.sampled_from(["write", "write", "folder", "delete"]), MACHINES, PATHS, st.integers(0, 9))
    | st.tuples(st.just("merge"), MACHINES, MACHINES, st.none()),
    max_size=25,
)


def play(actions):
    """Returns each machine's index, and the files that were written and that nobody saw and then replaced."""
    indexes, alive = [Index()] * 3, set()
    for number, (action, machine, subject, clock) in enumerate(actions):
        index, writer = indexes[machine], bytes([machine]) * 8
        if action == "merge":
            indexes[machine] = index.merged(indexes[subject])
            continue
        removed = [index.view[subject]] if subject in index.view else []
        digest = bytes([number]) * (action == "write")
        added = (
            [] if action == "delete" else [Version(subject, FILE if digest else FOLDER, modified=clock, digest=digest)]
        )
        alive = (alive | {digest}) - {b"", *(version.digest for version in removed)}
        indexes[machine] = index.changed(writer, removed, index.in_order(added))
    return indexes, alive


@given(ACTIONS, st.permutations(range(3)))
def test_machines_come_to_one_folder_that_has_lost_no_write(actions, order):
    indexes, alive = play(actions)
    one = functools.reduce(Index.merged, indexes)
    other = functools.reduce(Index.merged, [indexes[machine] for machine in [*order, *order]])
    assert one == other
    assert one.view == other.view
    assert {version.digest for version in one.view.values() if version.kind == FILE} == alive
    assert all(one.view[above].kind == FOLDER for path in one.view for above in parents(path) if above in one.view)


@given(ACTIONS, MACHINES, PATHS)
def test_a_write_has_its_path_whatever_the_clocks_say(actions, machine, path):
    index = play([*actions, ("write", machine, path, -5)])[0][machine]
    has_folder = any(it.kind == FOLDER and it.path == path for it in index.versions.values())
    if not (has_folder or any(path in parents(other) for other in index.view)):
        assert index.view[path].digest == bytes([len(actions)])


def test_equal_files_from_two_machines_are_one():
    one, other = (Index().changed(writer * 8, [], [Version("config", FILE, digest=b"1")]) for writer in (b"a", b"b"))
    both = one.merged(other)
    assert list(both.view) == ["config"]
    assert not both.changed(b"a" * 8, [both.view["config"]], []).merged(other).view


CLAIMS = st.lists(st.tuples(st.sampled_from([b"", b"x", b"y", b"z"]), st.integers(0, 2), st.integers(0, 3)), min_size=1)


@given(CLAIMS)
def test_the_sides_of_a_partition_are_never_mixed(rows):
    standings = [standing * bool(line) for line, standing, _ in rows]
    claims = [Status(had_line=row[0], had_whole=row[2], standing=it) for row, it in zip(rows, standings, strict=True)]
    formation = form(claims)
    [line] = {claims[place].had_line for place in formation.heirs}
    assert formation.is_first == (not any(claim.had_line for claim in claims)) == (not line)
    assert max(standings[place] for place in formation.heirs) == max(standings)
    assert formation.keeper in formation.heirs
    if line:
        assert claims[formation.keeper].had_whole == max(it.had_whole for it in claims if it.had_line == line)
