"""A hostile sender, a kill at any moment, and file systems that can do little."""

import contextlib
import dataclasses
import errno
import itertools
import os
import pathlib
import sys

import pytest

from p2psync import ProtocolError
from p2psync._checkpoints import CheckpointError
from p2psync._checkpoints.formats import torch_outline
from p2psync._mirror import listing as listings
from p2psync._mirror import moving
from p2psync._mirror.copy import receive
from p2psync._mirror.files import Files
from p2psync._mirror.layout import Layout
from p2psync._mirror.listing import FILE, FOLDER, LINK, Entry
from p2psync._mirror.offering import Offering
from p2psync._mirror.output import Output
from p2psync._store.files.held import HeldFile
from p2psync._store.files.store import FileStore
from tests.checkpoints.support import carry
from tests.mirror.support import contents, make, view
from tests.support import MIB, noise

TOP = {"": Entry(FOLDER, 0o755)}
EMPTY = Entry(FILE, 0o644)


@pytest.mark.parametrize("name", ["..", ".", "", "a/b", "/etc", ".p2psync", ".out.P2PSYNC", "x" * 256, "other"])
def test_a_name_that_could_leave_the_folder_is_refused(name):
    columns = listings.encode(TOP | {"name": EMPTY, "other": EMPTY})
    assert list(listings.decode(columns)) == ["", "name", "other"]
    with pytest.raises(ValueError, match="outside the output folder|too long|twice"):
        listings.decode([columns[0].replace(b"name", name.encode()), *columns[1:]])


@pytest.mark.parametrize(
    "change",
    [
        {"listing": TOP | {"link": Entry(LINK, 0o777, target="/etc"), "link/passwd": EMPTY}},
        {"listing": {"": Entry(LINK, 0o777, target="/etc")}},
        {"listing": TOP | {"huge": Entry(FILE, 0o644, 2**62)}},
        {"listing": TOP | {"a": Entry(FILE, 0o644, 1)}},
        {"is_folder": False},
        {"skipped": [7]},
        {"version": b""},
    ],
)
def test_a_malformed_layout_is_refused(change):
    good = Layout(version=bytes(32))
    assert Layout.decode(good.encode()).listing == good.listing
    with pytest.raises(ProtocolError, match="invalid"):
        Layout.decode(dataclasses.replace(good, **change).encode())
    with pytest.raises(ProtocolError, match="Install the same release"):
        Layout.decode(b"\3" + good.encode()[1:])


def test_nothing_is_written_through_a_link_that_is_there_or_was_sent_before(copy, tmp_path):
    outside = make(tmp_path / "outside", {"file": b"precious", "sub/x": b"precious"})
    before = view(outside)
    out = make(tmp_path / "out", {"sub": str(outside), "file": str(outside / "file"), "surplus": str(outside)})
    make(out, {".p2psync/staging/folder/new": str(outside)})  # as a copy that was killed leaves it
    source = make(tmp_path / "in", {"sub/file": b"new", "sub/sub/x": b"new", "file": b"new", "new/file": b"new"})
    copy(source, out, delete=True)
    assert view(out) == view(source) and view(outside) == before
    with pytest.raises(CheckpointError, match="is a link"):
        copy(source, f"{make(tmp_path / 'into', {'in': str(outside)})}/")


def test_a_sender_chooses_neither_the_name_of_the_copy_nor_who_runs_it(donor, joiner, tmp_path):
    held = {"authorized_keys": HeldFile.in_memory(memoryview(b"key"))}
    Offering(donor).publish(Files(TOP | {"authorized_keys": Entry(FILE, 0o6755, 3)}, held, ".ssh"))
    list(receive(joiner, [donor.ticket], f"{tmp_path}/", source="models/tuned"))
    assert (tmp_path / "tuned/authorized_keys").stat().st_mode & 0o7777 == 0o755
    with pytest.raises(CheckpointError, match="Give the copy's own path"):
        list(receive(joiner, [donor.ticket], f"{tmp_path}/", source="."))


def checkpoint(top, version):
    names = ["config.json", "model-1.safetensors", "model-2.safetensors", "optimizer.pt", "trainer_state.json"]
    return make(top, dict.fromkeys([*names, f"only-{version}/x"], b"%d" % version * 9))


def test_a_kill_at_any_step_shows_no_mix_and_the_swap_is_completed_without_the_sender(copy, tmp_path, monkeypatch):
    countdown = -1

    def mortal(real):
        def call(*arguments, **options):
            nonlocal countdown
            if (
                sys._getframe(1).f_globals["__name__"].startswith("p2psync._mirror.m")
                and (countdown := countdown - 1) == -1
            ):
                raise KeyboardInterrupt
            return real(*arguments, **options)

        return call

    for name in ("rename", "unlink", "rmdir"):
        monkeypatch.setattr(os, name, mortal(getattr(os, name)))
    old, new = contents(checkpoint(tmp_path / "1", 1)), contents(checkpoint(tmp_path / "2", 2))
    halfway = 0
    for moment in itertools.count():
        out = checkpoint(tmp_path / f"out-{moment}", 1)
        countdown = moment
        with contextlib.suppress(KeyboardInterrupt):
            copy(tmp_path / "2", out, delete=True)
        survived, countdown = countdown >= 0, -1
        seen = {path: held for path, held in contents(out).items() if "/" not in path}
        assert len({held for path, held in seen.items() if path != "config.json"}) <= 1
        assert "trainer_state.json" not in seen or (len(seen) == 5 and len(set(seen.values())) == 1)
        halfway += len(seen) < 5
        with Output(out, merge=True).claimed():
            pass
        assert contents(out) in (old, new)
        if survived:
            break
    assert halfway > 5


def test_a_stopped_copy_leaves_the_old_files_and_resumes(copy, tmp_path, monkeypatch):
    source, kept = make(tmp_path / "in", {"a": bytes(noise(4).numpy()), "b": b"small"}), itertools.count()
    out, real = make(tmp_path / "out", {"a": b"old"}), FileStore.keep

    def keep(*arguments):
        if next(kept) >= 3:
            raise CheckpointError
        real(*arguments)

    with monkeypatch.context() as patch, pytest.raises(CheckpointError):
        patch.setattr(FileStore, "keep", keep)
        copy(source, out)
    assert sorted(os.listdir(out)) == [".p2psync", "a"] and (out / "a").read_bytes() == b"old"
    assert copy(source, out)["reused_bytes"] >= 2 * MIB and view(out) == view(source)


def refuse(*_, **__):
    raise OSError(errno.EPERM, os.strerror(errno.EPERM))


@pytest.fixture
def bucket(monkeypatch):
    """It has no modes, times, hard links or renames of folders."""

    def files_only(real):
        def rename(source, target, **options):
            found = os.stat(source, dir_fd=options.get("src_dir_fd"), follow_symlinks=False)
            return (refuse if found.st_mode & 0o040000 else real)(source, target, **options)

        return rename

    for name in ("chmod", "utime", "link"):
        monkeypatch.setattr(os, name, refuse)
    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, files_only(getattr(os, name)))
    monkeypatch.setattr(moving, "exchange", lambda *_: False)


def test_a_mount_without_chmod_or_folder_renames_works(copy, tmp_path, bucket):
    for version in (1, 2):
        source = make(tmp_path / f"in-{version}", dict.fromkeys(["a.gguf", "b.gguf", "sub/deep/c"], b"%d" % version))
        copy(source, tmp_path / "copied")
        carry(source, tmp_path / "fetched", force=True)
        assert contents(tmp_path / "copied") == contents(tmp_path / "fetched") == contents(source)
        assert copy(source, tmp_path / "copied")["changed"] == 0


@pytest.mark.parametrize(("call", "says"), [("symlink", "cannot hold links, such as b"), ("rename", "or rename it")])
def test_a_mount_that_cannot_take_the_files_is_refused_before_data_moves(copy, tmp_path, monkeypatch, call, says):
    source = make(tmp_path / "in", {"a": b"a", "b": "a"})
    monkeypatch.setattr(os, call, refuse)
    monkeypatch.setattr(FileStore, "keep", None)
    with pytest.raises(CheckpointError, match=says):
        copy(source, tmp_path / "out")
    assert os.listdir(tmp_path) == ["in"]


def test_completing_a_swap_spares_a_file_that_has_taken_a_folders_place(copy, tmp_path, monkeypatch):
    source, out = make(tmp_path / "in", {"a": b"new", "b": b"new"}), make(tmp_path / "out", {"a/x": b"old"})
    with monkeypatch.context() as patch, pytest.raises(PermissionError):
        patch.setattr("pathlib.Path.unlink", lambda path, **_: path.name == "merging.json" and refuse())
        copy(source, out, delete=True)
    with Output(out, merge=True).claimed():
        pass
    assert contents(out) == contents(source)


def test_a_file_with_a_second_name_outside_keeps_its_mode_and_time_there(copy, tmp_path):
    source, outside = make(tmp_path / "in", {"a": b"same"}), make(tmp_path / "outside", {"a": b"same"})
    (outside / "a").chmod(0o600)
    os.link(outside / "a", make(tmp_path / "out", {}) / "a")
    before = view(outside)
    copy(source, tmp_path / "out")
    assert view(outside) == before and view(tmp_path / "out") == view(source)


@pytest.mark.parametrize("there", [{}, {"readme": b"old"}])
def test_names_that_the_disk_cannot_tell_apart_are_refused(copy, tmp_path, monkeypatch, there):
    source = make(tmp_path / "in", {"README": b"1", **({} if there else {"readme": b"2"})})
    real = pathlib.Path.exists

    def exists(path):
        return real(path) or (
            path.parent.name == "probe" and path.name.lower() in map(str.lower, os.listdir(path.parent))
        )

    monkeypatch.setattr(pathlib.Path, "exists", exists)
    with pytest.raises(CheckpointError, match="cannot tell the names README and readme apart"):
        copy(source, make(tmp_path / "out", there), delete=True)


def test_a_pickle_that_is_built_to_hang_its_reader_does_not():
    doubling = b"\x80\x02}K\x00" + b"2\x86" * 200 + b"K\x00s."  # a key of 2**200 numbers
    data = torch_outline.LEGACY + b"." + b"N." * 2 + doubling + b"N."
    assert len(torch_outline.read(HeldFile.in_memory(memoryview(data))).state) == 1


@pytest.mark.parametrize("name", ["null", "stdout"])
def test_a_device_or_a_pipe_is_never_replaced(copy, tmp_path, name):
    source, dev = make(tmp_path / "in", {"a": b"a"}), make(tmp_path / "dev", {"stdout": "null"})
    os.mkfifo(dev / "null")
    for write in (copy, lambda *paths: carry(*paths, force=True)):
        with pytest.raises(CheckpointError, match="neither a file nor a folder"):
            write(source / "a", dev / name)
    assert (dev / name).is_fifo() and sorted(os.listdir(dev)) == ["null", "stdout"]


def test_a_file_leaves_the_unfinished_swap_of_a_folder_with_its_stem_alone(copy, tmp_path, monkeypatch):
    source, out = checkpoint(tmp_path / "new", 2), checkpoint(tmp_path / "model", 1)
    (tmp_path / ".model.p2psync").mkdir()
    with monkeypatch.context() as patch, pytest.raises(PermissionError):
        patch.setattr("p2psync._mirror.merging._Merge._move", refuse)
        copy(source, out, delete=True)
    copy(source / "optimizer.pt", tmp_path / "model.pt")
    with Output(out, merge=True).claimed():
        pass
    assert contents(out) == contents(source) and (tmp_path / "model.pt").read_bytes() == b"2" * 9


def test_many_new_folders_on_a_bucket_cost_no_more_than_their_number(copy, tmp_path, bucket):
    def calls(count):
        def profile(frame, event, _):
            nonlocal counted
            counted += event == "c_call" and frame.f_globals["__name__"] == "p2psync._mirror.merging"

        counted, source = 0, make(tmp_path / f"in-{count}", {f"{number}/a": b"" for number in range(count)})
        sys.setprofile(profile)
        try:
            copy(source, tmp_path / f"out-{count}")
        finally:
            sys.setprofile(None)
        assert contents(tmp_path / f"out-{count}") == contents(source)
        return counted

    assert calls(200) < 5 * calls(50)
