"""Serving from the files themselves, and fetching straight into them."""

import errno
import filecmp
import gc
import json
import os
import shutil
import subprocess

import pytest
import safetensors.torch
import torch

import p2psync
from p2psync._mirror.offering import Offering
from p2psync._store.files.held import HeldFile
from p2psync._store.files.store import FileStore
from p2psync._store.snapshot import Snapshot
from tests.checkpoints.support import assert_equal, carry, files, read, run_fetch
from tests.support import MIB, assert_same, noise, wait_until


@pytest.fixture
def source(tmp_path):
    (folder := tmp_path / "in").mkdir()
    safetensors.torch.save_file({"w": noise(4), "b": torch.ones(3)}, folder / "model.safetensors")
    torch.save({"m": noise(3, 1), "v": noise(3, 2), "step": 1}, folder / "optimizer.pt")
    (folder / "tokens.dat").write_bytes(b"\0" + noise(2, 3).numpy().tobytes())
    return folder


def assert_same_checkpoint(copy, original):
    assert_same(torch.load(copy / "optimizer.pt"), torch.load(original / "optimizer.pt"))
    assert files(copy) | {"optimizer.pt": 0} == files(original) | {"optimizer.pt": 0}


def test_only_a_checkpoint_that_fits_easily_is_copied(source, donor, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("p2psync._limits.memory_available", lambda: 20 * MIB)
        assert read(source).is_on_disk
    Offering(donor).publish(read(source))
    original = shutil.copytree(source, tmp_path / "original")
    for path in source.iterdir():
        path.write_bytes(b"overwritten")
    run_fetch([donor.ticket], tmp_path / "out")
    assert_same_checkpoint(tmp_path / "out", original)


def test_files_may_be_renamed_and_deleted(source, donor, joiner, tmp_path):
    (offering := Offering(donor)).publish(read(source, share=0))
    original = shutil.copytree(source, tmp_path / "original")
    (source / "tokens.dat").rename(tmp_path / "moved")
    shutil.rmtree(source)
    assert offering.overwritten() == []
    run_fetch([donor.ticket], tmp_path / "out", trust=True)
    assert files(tmp_path / "out") == files(original)
    assert_equal(joiner.fetch(donor.ticket).state, safetensors.torch.load_file(original / "model.safetensors"))


def test_an_overwritten_file_ends_both_commands_with_its_name(cli, source, tmp_path):
    server, ticket = cli.serve(source, "--from-disk", "--upload-limit", "1MB")
    fetching = cli.start("fetch", ticket, "-o", "out")
    wait_until(lambda: list(tmp_path.glob(".out.p2psync/staging/*/*")), 100)
    with (source / "model.safetensors").open("r+b") as file:
        file.truncate(1000)
    for process in (fetching, server):
        message = process.communicate()[1].partition("error: ")[2]
        assert process.returncode == 1 and "model.safetensors was overwritten" in message
    assert not (tmp_path / "out").exists()


def test_a_receiver_that_finds_the_checkpoint_withdrawn_can_learn_why(source, donor, tmp_path, monkeypatch):
    (offering := Offering(donor)).publish(read(source, share=0))
    (source / "tokens.dat").write_bytes(b"overwritten")
    dropped, drop = [], offering._drop

    def fetch_at_once(offered):
        dropped.append(drop(offered))
        with pytest.raises(Exception, match="it is being saved"):
            run_fetch([donor.ticket], tmp_path / "out")

    monkeypatch.setattr(offering, "_drop", fetch_at_once)
    assert offering.overwritten() == ["tokens.dat"]
    offering.announce_absence("it is being saved")
    assert dropped


def test_a_restart_hashes_only_the_files_that_changed(source, make_node, tmp_path, monkeypatch):
    hashed, real = [], Snapshot._hash
    monkeypatch.setattr(Snapshot, "_hash", lambda self, chunk: (hashed.append(chunk), real(self, chunk)))

    def restart():
        wait_until(lambda: all(HeldFile.open(path).identity for path in source.iterdir()))
        hashed.clear()
        Offering(donor := make_node(), source).publish(read(source, share=0))
        return donor, len(hashed)

    assert [restart()[1], restart()[1]] == [18, 0]
    times = (source / "tokens.dat").stat()
    (source / "tokens.dat").write_bytes(b"\0" + noise(2, 4).numpy().tobytes())
    os.utime(source / "tokens.dat", ns=(times.st_atime_ns, times.st_mtime_ns))  # as `cp -p` does
    donor, count = restart()
    assert count == 3
    run_fetch([donor.ticket], tmp_path / "out")
    assert_same_checkpoint(tmp_path / "out", source)


@pytest.mark.parametrize("trust", [False, True])
@pytest.mark.parametrize("made_by", ["a fetch", "a copy"])
def test_what_the_output_holds_does_not_travel_again(source, tmp_path, trust, made_by):
    carry(source, tmp_path / "out") if made_by == "a fetch" else shutil.copytree(source, tmp_path / "out")
    safetensors.torch.save_file({"w": noise(4), "a": torch.ones(9)}, source / "model.safetensors", {"longer": "x" * 99})
    torch.save({"note": "x" * 999, "m": noise(3, 1), "v": noise(3, 5)}, source / "optimizer.pt")
    got = carry(source, tmp_path / "out", force=True, trust=trust)
    assert got["wire_bytes"] < 3.1 * MIB and got["reused_bytes"] >= 9 * MIB
    assert_same_checkpoint(tmp_path / "out", source)


def test_a_stopped_fetch_of_a_folder_resumes_and_mends_damage(source, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("p2psync._mirror.output.Output.commit", lambda *_: exec("raise KeyboardInterrupt"))
        carry(source, tmp_path / "out")
    [staged] = tmp_path.glob(".out.p2psync/**/optimizer.pt")
    with staged.open("r+b") as file:
        file.seek(2 * MIB)
        file.write(b"damage")
    (staged.parent / "stale").touch()
    got = carry(source, tmp_path / "out")
    assert got["total_bytes"] - got["reused_bytes"] == MIB
    assert_same_checkpoint(tmp_path / "out", source)


def test_the_chunks_of_an_earlier_releases_unfinished_fetch_are_used(source, donor, make_node, tmp_path):
    Offering(donor).publish(read(source / "model.safetensors"))
    make_node(listen=None, cache_dir=tmp_path / ".out.p2psync/cache").fetch(donor.ticket)
    got = run_fetch([donor.ticket], tmp_path / "out.safetensors")
    assert got["reused_bytes"] >= 4 * MIB and not (tmp_path / ".out.p2psync").exists()


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=13m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("needs root, to mount a small file system")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_the_receiver_needs_the_disk_once(source, small_disk, monkeypatch):
    carry(source, small_disk / "out")
    assert_same_checkpoint(small_disk / "out", source)
    monkeypatch.setattr(FileStore, "keep", None)
    with pytest.raises(p2psync.LimitExceededError, match="the disk is full: the output needs 12.6 MB"):
        carry(source, small_disk / "second")
    assert os.listdir(small_disk) == ["out"]


@pytest.mark.heavy
def test_neither_side_holds_the_checkpoint_in_memory(cli, tmp_path):
    def peak(process):
        with open(f"/proc/{process.pid}/status") as status:
            return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))

    (tmp_path / "in").mkdir()
    block = noise(32).view(torch.int32)
    safetensors.torch.save_file({f"w{i}": block + i for i in range(8)}, tmp_path / "in/model.safetensors")
    torch.save([(block - i).reshape(2048, -1).T for i in range(1, 9)], tmp_path / "in/optimizer.pt")
    torch.save(torch.ones(1), tmp_path / "tiny.pt")
    server, ticket = cli.serve("tiny.pt")
    run_fetch([ticket], tmp_path / "tiny-out.pt")  # for which it imports torch
    idle = peak(server)
    server, ticket = cli.serve("in", "--from-disk")
    fetching = cli.start("fetch", ticket, "-o", "out", "--follow", "--json")
    assert json.loads(fetching.stdout.readline())["total_bytes"] // MIB == 512
    assert max(peak(server), peak(fetching)) - idle < 200e6
    assert filecmp.cmp(tmp_path / "in/model.safetensors", tmp_path / "out/model.safetensors", shallow=False)
    assert torch.equal(torch.load(tmp_path / "out/optimizer.pt", mmap=True)[7], (block - 8).reshape(2048, -1).T)


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_disk_that_fills_while_a_torch_file_is_finished_gives_one_error(tmp_path, monkeypatch):
    def fill(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    torch.save({"w": noise(1)}, tmp_path / "in.pt")
    monkeypatch.setattr("p2psync._checkpoints.formats.torch_file._add", fill)
    with pytest.raises(p2psync.SyncError, match="No space left|disk is full"):
        carry(tmp_path / "in.pt", tmp_path / "out.pt")
    gc.collect()
    assert not (tmp_path / "out.pt").exists()
