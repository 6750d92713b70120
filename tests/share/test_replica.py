"""Real folders that pass their indexes and files to each other by hand."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

import hypothesis
import pytest
from hypothesis import strategies as st

from p2psync import SyncError
from p2psync._threads import Stop
from p2psync.distributed._share.places import Places
from p2psync.distributed._share.replica import Replica
from p2psync.distributed._share.share import problem_with
from p2psync.distributed._share.steps import Steps
from tests.share.machines import tree

LARGE = os.urandom(2 << 20)


@contextlib.contextmanager
def replicas(folder, count=2):
    with contextlib.ExitStack() as stack:
        places = [Places(folder / str(number) / "output") for number in range(count)]
        for each in places:
            each.root.mkdir()
            stack.callback(each.close, is_sound=True)
        yield [Replica(each, lambda _: None) for each in places]


@pytest.fixture
def pair(tmp_path):
    with replicas(tmp_path) as made:
        yield made


def commit(replica):
    replica.commit(replica.changes(), Steps(), Stop())
    replica.keep_only(())


def pull(replica, source, *, adopt=False):
    """Returns the bytes that have had to travel."""
    goal, moved = source.index if adopt else replica.index.merged(source.index), 0
    while lacking := replica.lacks(goal, Stop()):
        files = {it: Path(shutil.copy(source.vault.twin(it)[1], replica.vault.new_name())) for it in lacking}
        replica.keep_all(files, Stop())
        moved += sum(version.size for version in lacking)
    replica.take(goal, lambda version: adopt and not goal.has_seen(version))
    replica.keep_only(())
    return moved


def write(replica, path, data):
    (replica.root / path).parent.mkdir(parents=True, exist_ok=True)
    (replica.root / path).write_bytes(data)


def contents(root):
    return {data for data in tree(root).values() if isinstance(data, bytes)}


PATHS = st.sampled_from(["a", "b", "a/x", "b/x", "b/y/z"])
KINDS = st.sampled_from(["write", "write", "mkdir", "link", "delete", "rename", "commit", "commit", "pull", "pull"])


@hypothesis.settings(max_examples=80)
@hypothesis.given(st.lists(st.tuples(KINDS, st.integers(0, 1), PATHS, PATHS), min_size=8, max_size=30))
def test_folders_end_equal_and_nothing_is_lost_that_no_rank_has_replaced(actions):
    with tempfile.TemporaryDirectory() as folder, replicas(Path(folder)) as machines:
        (outside := Path(folder, "outside")).mkdir()
        alive = set()
        for number, (kind, machine, name, other) in enumerate(actions):
            replica = machines[machine]
            path, target, before = replica.root / name, replica.root / other, contents(replica.root)
            if kind == "commit":
                commit(replica)
            elif kind == "pull":
                pull(replica, machines[1 - machine])
            elif path.resolve() == path and target.resolve() == target:
                with contextlib.suppress(OSError):
                    if kind == "write":
                        write(replica, name, data := b"%d" % number)
                        os.utime(path, (number, number))
                        alive.add(data)
                    elif kind == "delete":
                        shutil.rmtree(path) if path.is_dir() else path.unlink()
                    elif kind == "rename":
                        path.rename(target)
                    else:
                        path.mkdir(parents=True) if kind == "mkdir" else path.symlink_to(outside)
                alive -= before - contents(replica.root)
        for _ in range(3):
            for replica, source in (machines, machines[::-1]):
                commit(source)
                pull(replica, source)
        assert tree(machines[0].root) == tree(machines[1].root)
        assert alive <= contents(machines[0].root)
        assert not tree(outside)


def test_a_rename_and_a_copy_move_no_bytes_and_share_no_file(pair):
    one, other = pair
    write(one, "tmp/model.dat", LARGE)
    commit(one)
    assert pull(other, one) == len(LARGE)
    (one.root / "tmp").rename(one.root / "checkpoint-1")
    write(one, "best.dat", LARGE)
    commit(one)
    assert pull(other, one) == 0
    write(other, "best.dat", b"another")
    assert tree(other.root) == {"checkpoint-1": None, "checkpoint-1/model.dat": LARGE, "best.dat": b"another"}


def test_a_file_spreads_only_once_it_is_closed_and_is_never_replaced_while_open(pair):
    one, other = pair
    with (one.root / "model.pt").open("wb", buffering=0) as file:
        file.write(b"half")
        write(other, "model.pt", b"the other's")
        commit(one), commit(other), pull(one, other), pull(other, one)
        assert one.is_saving and tree(other.root) == {"model.pt": b"the other's"}
        file.write(b" and half")
    commit(one), pull(other, one)
    assert contents(one.root) == contents(other.root) == {b"half and half", b"the other's"}


def test_a_late_part_neither_makes_its_checkpoint_newer_nor_brings_it_back(pair):
    one, other = pair
    for step in (1, 2):
        write(one, f"checkpoint-{step}/model.pt", b"%d" % step)
        os.utime(one.root / f"checkpoint-{step}", (step, step))
    commit(one), pull(other, one)
    for step in (1, 2):
        write(other, f"checkpoint-{step}/rng_state_1.pth", b"late")
    shutil.rmtree(one.root / "checkpoint-1")
    commit(other), pull(one, other), commit(one), pull(other, one)
    assert os.listdir(one.root) == os.listdir(other.root) == ["checkpoint-2"]
    assert (one.root / "checkpoint-2").stat().st_mtime == 2


def test_the_side_of_a_partition_that_comes_back_keeps_its_work_aside(pair):
    one, other = pair
    write(one, "checkpoint-1/model.pt", b"common")
    commit(one), pull(other, one)
    shutil.rmtree(one.root / "checkpoint-1")
    for replica, data in ((one, b"larger side"), (other, b"smaller side")):
        write(replica, "checkpoint-2/model.pt", data)
        write(replica, f"checkpoint-2/{data.decode()}", data)
        commit(replica)
    pull(other, one, adopt=True)
    assert tree(other.root) == tree(one.root)
    assert contents(one.root) == {b"larger side"}
    aside = (other.root.parent / "output.aside").glob("*/checkpoint-2/*")
    assert {path.name: path.read_bytes() for path in aside} == dict.fromkeys(
        ["model.pt", "smaller side"], b"smaller side"
    )


def test_what_cannot_be_shared_is_refused(pair, tmp_path):
    with pytest.raises(SyncError, match="another launcher shares .* already"):
        Places(pair[0].root)
    (tmp_path / "file").touch()
    assert "is not one" in problem_with([str(tmp_path / "file")])
    assert "has" in problem_with([str(tmp_path), str(tmp_path / "inner")])
