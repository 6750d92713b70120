"""`cache_dir`: fetches that survive their process, and states that need not fit in memory."""

import errno
import fcntl
import gc
import os
import subprocess
import sys
import textwrap

import psutil
import pytest
import torch
from blake3 import blake3

import p2psync
from p2psync._errors import Blame
from p2psync._store.disk_cache import DiskCache
from p2psync._store.disk_store import DiskStore
from tests.support import MIB, assert_same, noise, wait_until


def entries(directory):
    return sorted(directory.glob("chunks-v1/*.chunks"))


def run_joiner(ticket, directory, body):
    prologue = "import os, sys, p2psync\nticket = input()\nnode = p2psync.Node(listen=None, cache_dir=sys.argv[1])\n"
    process = subprocess.Popen(
        [sys.executable, "-c", prologue + textwrap.dedent(body), directory],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    print(ticket, file=process.stdin, flush=True)
    return process


def test_a_file_system_without_locks_will_do(donor, make_node, tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", flock)
    donor.publish(noise(2))
    assert_same(make_node(cache_dir=tmp_path).fetch(donor.ticket).state, noise(2))


def test_a_clean_up_that_is_interrupted_leaves_no_file_open(donor, make_node, tmp_path, monkeypatch):
    def interrupted(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr("p2psync._store.disk_cache.DiskCache.close", interrupted)
    donor.publish(noise(2))
    with pytest.raises(KeyboardInterrupt):
        make_node(cache_dir=tmp_path).fetch(donor.ticket)

    def is_closed():
        gc.collect()
        return not [file for file in psutil.Process().open_files() if str(tmp_path) in file.path]

    wait_until(is_closed, 20)


def test_a_killed_receiver_resumes_from_a_new_donor_with_a_new_ticket(make_node, make_proxy, tmp_path):
    first, second = make_node(), make_node()
    for node in (first, second):
        node.publish(state := {"w": noise(48)})
    body = "node.fetch(ticket, progress=lambda p: p.done_bytes >= 16 << 20 and os.kill(os.getpid(), 9))"
    with run_joiner(make_proxy(first, freeze_at=40 * MIB).ticket, tmp_path, body) as process:
        assert process.wait() == -9
    got = make_node(listen=None, cache_dir=tmp_path).fetch(second.ticket)
    assert_same(got.state, state)
    assert 16 * MIB <= got.report.reused_bytes < 48 * MIB
    assert len(entries(tmp_path)) == 1


def test_the_state_is_held_by_the_file_and_not_by_the_process(donor, tmp_path):
    donor.publish(state := noise(512))
    body = """
        def private_bytes():
            return next(int(line.split()[1]) for line in open("/proc/self/status") if "RssAnon" in line) * 1024
        import torch  # which the fetch would otherwise do, at over 100 MB
        before, seen = private_bytes(), []
        state = node.fetch(ticket, progress=lambda _: seen.append(private_bytes())).state
        print(int(state.numpy().view("u8").sum()), max(*seen, private_bytes()) - before)
    """
    with run_joiner(donor.ticket, tmp_path, body) as process:
        checksum, grown = map(int, process.communicate()[0].split())
    assert checksum == int(state.numpy().view("u8").sum())
    assert grown < 256 * MIB


def test_a_state_larger_than_memory_needs_the_cache(donor, joiner, make_node, tmp_path, monkeypatch):
    monkeypatch.setattr("p2psync._limits.memory_limit", lambda: MIB)
    donor.publish(state := noise(2))
    with pytest.raises(p2psync.LimitExceededError, match="Set cache_dir"):
        joiner.fetch(donor.ticket)
    assert_same(make_node(listen=None, cache_dir=tmp_path).fetch(donor.ticket).state, state)


def test_changing_a_fetched_tensor_leaves_the_cache_alone(donor, make_node, tmp_path):
    donor.publish(state := noise(3))
    joiner = make_node(listen=None, cache_dir=tmp_path)
    first = joiner.fetch(donor.ticket).state.zero_()
    again = joiner.fetch(donor.ticket)
    assert_same(again.state, state)
    assert again.report.reused_bytes == 3 * MIB and not first.any()


def test_a_new_version_takes_the_chunks_it_shares_with_an_old_one(donor, make_node, tmp_path):
    joiner = make_node(listen=None, cache_dir=tmp_path)
    donor.publish(old := [noise(3), noise(2, 1)])
    kept = joiner.fetch(donor.ticket).state
    donor.publish(new := [noise(1, 2), noise(3)])
    got = joiner.fetch(donor.ticket)
    assert got.report.reused_bytes == 3 * MIB
    assert_same([got.state, kept], [new, old])


def _flip(position):
    def damage(file):
        file.seek(position, os.SEEK_SET if position >= 0 else os.SEEK_END)
        byte = file.read(1)
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte[0] ^ 1]))

    return damage


@pytest.mark.parametrize(
    ("damage", "reused"),
    [
        (_flip(-5), 3),
        (lambda file: file.truncate(3 * MIB), 2),
        (_flip(50), 0),
        (_flip(17), 0),
        (lambda f: f.truncate(), 0),
    ],
    ids=["a chunk", "cut short", "a hash", "the count", "emptied"],
)
def test_damage_is_found_and_fetched_again(donor, make_node, tmp_path, damage, reused):
    donor.publish(state := noise(4))
    joiner = make_node(listen=None, cache_dir=tmp_path)
    joiner.fetch(donor.ticket)
    with entries(tmp_path)[0].open("r+b") as file:
        damage(file)
    got = joiner.fetch(donor.ticket)
    assert_same(got.state, state)
    assert got.report.reused_bytes == reused * MIB
    assert len(entries(tmp_path)) == 1


def test_the_cache_stays_within_its_limit_and_evicts_only_its_own_files(donor, make_node, tmp_path):
    joiner = make_node(listen=None, cache_dir=tmp_path, cache_limit=7 * MIB)
    (tmp_path / "chunks-v1" / "notes.txt").write_text("mine")
    fetched = []
    for seed in range(4):
        donor.publish(noise(3, seed))
        fetched.append(joiner.fetch(donor.ticket).state)
        assert sum(path.stat().st_size for path in entries(tmp_path)) <= 7 * MIB
    assert_same(fetched, [noise(3, seed) for seed in range(4)])
    assert joiner.fetch(donor.ticket).report.reused_bytes == 3 * MIB
    assert (tmp_path / "chunks-v1" / "notes.txt").exists()
    donor.publish(noise(8))
    with pytest.raises(p2psync.LimitExceededError, match="cache_limit is 7.3 MB"):
        joiner.fetch(donor.ticket)


def test_two_processes_share_a_cache_without_waiting_for_each_other(donor, make_node, make_proxy, tmp_path):
    donor.publish(state := noise(32))
    proxy = make_proxy(donor, freeze_at=24 * MIB)
    body = """
        said = []
        def progress(p):
            if p.done_bytes and not said:
                said.append(print("part way", flush=True))
        print(int(node.fetch(ticket, progress=progress).state.sum()))
    """
    with run_joiner(proxy.ticket, tmp_path, body) as process:
        assert process.stdout.readline() == "part way\n"
        got = make_node(listen=None, cache_dir=tmp_path).fetch(donor.ticket)
        proxy.thaw()
        assert int(process.communicate()[0]) == int(state.sum())
    assert_same(got.state, state)
    assert got.report.reused_bytes > 0


@pytest.fixture
def small_disk(tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", tmp_path], capture_output=True).returncode:
        pytest.skip("needs root, to mount a small file system")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_a_full_disk_is_named_before_the_transfer(donor, make_node, small_disk):
    joiner = make_node(listen=None, cache_dir=small_disk)
    donor.publish(noise(16))
    target = torch.zeros(16 * MIB, dtype=torch.uint8)
    with pytest.raises(p2psync.LimitExceededError, match=f"disk is full: the cache in {small_disk}.* needs 16.8 MB"):
        joiner.fetch(donor.ticket, into=target)
    assert not entries(small_disk) and not target.any()


def test_many_versions_do_not_take_many_descriptors(donor, make_node, tmp_path, monkeypatch):
    joiner, lenders = make_node(listen=None, cache_dir=tmp_path), []
    cache = joiner._engine._resources.cache
    open_ = cache.open
    monkeypatch.setattr(cache, "open", lambda *a: (lenders.append(len((found := open_(*a))[1])), found)[1])
    for seed in range(12):
        donor.publish(noise(1 / 16, seed))
        joiner.fetch(donor.ticket)
    assert len(entries(tmp_path)) == 12 and max(lenders) == 4


def test_old_entries_give_way_on_a_full_disk(donor, make_node, small_disk):
    joiner = make_node(listen=None, cache_dir=small_disk)
    for seed in range(3):
        donor.publish(noise(5, seed))
        joiner.fetch(donor.ticket, into=(target := torch.zeros(5 * MIB, dtype=torch.uint8)))
        assert_same(target, noise(5, seed))


def test_an_unusable_folder_is_named_at_once(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(p2psync.SyncError, match="cannot use the cache in"):
        p2psync.Node(listen=None, cache_dir=tmp_path / "file")


def test_the_file_format_is_the_documented_one(donor, make_node, tmp_path):
    donor.publish(torch.arange(3, dtype=torch.uint8))
    make_node(listen=None, cache_dir=tmp_path).fetch(donor.ticket)
    chunk = bytes([0, 1, 2]).ljust(64, b"\0")
    header = b"p2psync chunks 1" + (1).to_bytes(8, "big") + (64).to_bytes(4, "big") + blake3(chunk).digest()
    (path,) = entries(tmp_path)
    assert path.read_bytes() == (header + b"\1").ljust(1 << 16, b"\0") + chunk
    assert path.name.startswith(blake3(header).hexdigest()[:32] + "-")
    assert path.stat().st_mode & 0o077 == 0


def test_a_small_fetch_does_not_evict_a_large_one(donor, make_node, tmp_path, monkeypatch):
    monkeypatch.setattr("p2psync._store.disk_cache.DEFAULT_LIMIT", 2 * MIB)
    donor.publish({"large": noise(8), "small": noise(0.5, seed=1)})
    joiner = make_node(cache_dir=tmp_path)
    joiner.fetch(donor.ticket)
    joiner.fetch(donor.ticket, include="small")
    assert joiner.fetch(donor.ticket).report.reused_bytes > 8 * MIB


def test_a_disk_that_fills_during_the_transfer_is_not_blamed_on_a_peer(make_node, small_disk, monkeypatch):
    monkeypatch.setattr("p2psync._store.disk_store.DiskStore.reserve", lambda _: None)  # as on NFS
    donors, joiner = [make_node(), make_node()], make_node(listen=None, cache_dir=small_disk)
    for donor in donors:
        donor.publish(noise(6))
    make_room = DiskCache._make_room
    monkeypatch.setattr(
        DiskCache, "_make_room", lambda *a: (make_room(*a), (small_disk / "x").write_bytes(bytes(6 * MIB)))
    )
    with pytest.raises(p2psync.LimitExceededError, match="^the disk is full") as caught:
        joiner.fetch([donor.ticket for donor in donors])
    assert "peer" not in str(caught.value).replace(str(small_disk), "") and caught.value.blame is Blame.LOCAL


def test_following_keeps_one_version_on_disk(donor, make_node, tmp_path):
    joiner, fetched = make_node(listen=None, cache_dir=tmp_path), []
    donor.publish(noise(1, 99), name="other")
    joiner.fetch(donor.ticket, name="other")
    versions = joiner.follow(donor.ticket)
    for step in range(5):
        donor.publish([noise(1), noise(1, step + 1)], step=step)
        fetched.append(next(versions))
        assert len(entries(tmp_path)) == 2
    assert fetched[-1].report.reused_bytes == MIB
    assert_same([got.state[1] for got in fetched], [noise(1, step + 1) for step in range(5)])


def test_dropping_an_old_version_never_waits_for_another_process(donor, make_node, tmp_path):
    donor.publish(noise(1))
    make_node(listen=None, cache_dir=tmp_path).fetch(donor.ticket)
    cache, store = DiskCache(tmp_path, None), DiskStore.load(entries(tmp_path)[0])
    with (tmp_path / "chunks-v1/lock").open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        cache.discard(store, keeping=[])
    assert entries(tmp_path)
    cache.discard(store, keeping=[])
    assert not entries(tmp_path)
