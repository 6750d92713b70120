"""A copy is equal to its source, and only what differs moves."""

import contextlib
import os
import random
import resource
import threading

import pytest
import safetensors.torch
import torch

from p2psync._checkpoints import CheckpointError
from p2psync._mirror.copy import offer, receive
from p2psync._mirror.receiving import Receiver
from p2psync._node import api
from p2psync._store.files.held import HeldFile
from tests.checkpoints.support import carry
from tests.checkpoints.test_watch import save_as_trainer
from tests.mirror.support import contents, grow, make, view
from tests.support import MIB, noise, wait_until


@pytest.mark.parametrize("seed", range(8))
def test_random_trees_are_made_equal_again_and_again(copy, tmp_path, seed):
    rng, source, out = random.Random(seed), tmp_path / "in", tmp_path / "out"
    for _ in range(4):
        grow(source, rng)
        copy(source, out, delete=True)
        assert view(out) == view(source)
        assert copy(source, out)["changed"] == 0 and view(out) == view(source)
        if rng.random() < 0.5:
            grow(out, rng)
    assert sorted(os.listdir(tmp_path)) == ["in", "out"]


@pytest.mark.parametrize("seed", range(4))
def test_a_trusting_fetch_is_as_faithful(tmp_path, seed):
    source = grow(tmp_path / "in", random.Random(seed))
    source.chmod(0o755)
    make(source, {"data/a.jsonl": b"{}\n", "data/alias": "a.jsonl", "more": "data", "empty": None, ".git/HEAD": b"x"})
    carry(source, tmp_path / "out", trust=True, hidden=True, unfinished=True)
    assert view(tmp_path / "out") == view(source)


def test_a_folder_of_text_is_served_and_without_trust_its_links_arrive_as_files(tmp_path):
    source = make(tmp_path / "in", {"a.jsonl": b"{}\n", "alias": "a.jsonl", "etc": "/nowhere", "empty": None})
    assert carry(source, tmp_path / "out")["skipped"] == ["etc"]
    assert contents(tmp_path / "out") == {"a.jsonl": b"{}\n", "alias": b"{}\n"} and (tmp_path / "out/empty").is_dir()


def test_links_arrive_so_that_they_work(copy, tmp_path):
    make(tmp_path, {"blobs/1": b"weights", "vae/model.pt": b"vae", "data/x": b""})
    links = {"model.bin": "../blobs/1", "near": "sub/a", "far": str(tmp_path / "in/sub"), "broken": "absent"}
    source = make(tmp_path / "in", {"sub/a": b"a", "vae": "../vae", "data": "../data", "loop": "loop", **links})
    copy(source, tmp_path / "out")
    assert contents(tmp_path / "out") == {
        "sub/a": b"a",
        "model.bin": b"weights",
        "vae/model.pt": b"vae",
        "near": "sub/a",
        "far": "sub",
        "broken": "absent",
        "data": "../data",
        "loop": "loop",
    }


def test_what_does_not_arrive_is_named(donor, joiner, tmp_path):
    source, told = make(tmp_path / "in", {"sub/a": b"", "data": "../data", "near": "sub"}), []
    os.mkfifo(source / "pipe")
    make(tmp_path, {"data/x": b""})
    with offer(donor, str(source), base=["typo"], tell=told.append):
        [written] = receive(joiner, [donor.ticket], str(tmp_path / "out"))
    assert [text.rpartition(": ")[2] for text in told[:2]] == ["pipe", "data"] and "no such path" in told[2]
    assert written.changed == 3


def test_a_tree_may_be_deeper_than_a_path_can_be_long(copy, tmp_path):
    def descend(top, create):
        fd = os.open(top, os.O_RDONLY)
        for _ in range(30):
            if create:
                os.mkdir("d" * 200, dir_fd=fd)
            fd, _ = os.open("d" * 200, os.O_RDONLY, dir_fd=fd), os.close(fd)
        with open(os.open("file", os.O_RDWR | os.O_CREAT * create, dir_fd=fd), "r+b") as file:
            os.close(fd)
            return file.write(create * b"deep") or file.read()

    descend(make(tmp_path / "in", {}), True)
    for destination in (tmp_path / "new", make(tmp_path / "old", {"d" * 200: None})):
        copy(tmp_path / "in", destination)
        assert descend(destination, False) == b"deep"
        copy(make(tmp_path / "empty", {}), destination, delete=True)
        assert os.listdir(destination) == []


def test_the_destination_names_the_copy_and_a_final_slash_puts_it_inside(copy, tmp_path):
    source = make(tmp_path / "model", {"a": b"1"})
    for what, where in (("model", "named"), ("model/", "into/"), ("model/a", "one"), ("model/a", "into")):
        copy(f"{tmp_path}/{what}", f"{tmp_path}/{where}")
    assert sorted(contents(tmp_path)) == ["into/a", "into/model/a", "model/a", "named/a", "one"]
    with pytest.raises(CheckpointError, match="one is a file, but a folder would be written"):
        copy(source, tmp_path / "one")


def test_nothing_is_deleted_unasked_nor_what_the_patterns_leave_out(copy, tmp_path):
    source = make(tmp_path / "in", {"a": b"new", "b.log": b"", "sub/c": b""})
    os.mkfifo(source / "pipe")
    mine = {"mine": b"1", "old/x.log": b"2", "old/y": b"3"}
    out = make(tmp_path / "out", {"a": b"old", **mine})
    assert copy(source, out, include=["a"])["changed"] == 1 and contents(out) == {"a": b"new", **mine}
    done = copy(source, out, exclude=["*.log"], delete=True)
    assert (done["deleted"], done["skipped"]) == (2, ["pipe"])
    assert contents(out) == {"a": b"new", "sub/c": b"", "old/x.log": b"2"}
    with pytest.raises(CheckpointError, match="take the place of the folder that holds old/x.log.*--delete"):
        copy(make(source, {"old": b""}), out)


def test_what_the_patterns_leave_out_stays_even_where_a_file_would_take_its_folders_place(copy, tmp_path):
    out = make(tmp_path / "out", {"old/x.log": b"mine"})
    with pytest.raises(CheckpointError, match="holds old/x.log. Move them away.$"):
        copy(make(tmp_path / "in", {"old": b""}), out, exclude=["*.log"], delete=True)
    assert contents(out) == {"old/x.log": b"mine"}


@pytest.mark.parametrize("new", ["model.safetensors.index.json", "pytorch_model.bin"])
def test_a_merge_is_refused_if_old_weights_would_be_loaded_in_place_of_the_new(copy, tmp_path, new):
    source, out = make(tmp_path / "in", {new: b"new"}), make(tmp_path / "out", {"model.safetensors": b"old"})
    with pytest.raises(CheckpointError, match="model.safetensors would be loaded in place of.*--delete"):
        copy(source, out)
    assert contents(out) == {"model.safetensors": b"old"}
    copy(source, out, exclude=["model.safetensors"])
    copy(source, out)  # which writes nothing
    copy(make(source, {new: b"newer"}), out, delete=True)
    assert contents(out) == {new: b"newer"}
    copy(make(tmp_path / "better", {"model.safetensors": b"", "adapter_model.bin": b""}), out)


def test_only_what_differs_travels_and_unchanged_files_are_not_read(copy, tmp_path, monkeypatch):
    rng = random.Random(0)
    source = make(
        tmp_path / "in", {f"{n % 7}/{n}": rng.randbytes(4000) for n in range(600)} | {"big": rng.randbytes(4 * MIB)}
    )
    wait_until(lambda: HeldFile.open(source / "big").identity)
    copy(source, out := tmp_path / "out")
    with monkeypatch.context() as patch:
        patch.setattr(HeldFile, "read_into", None)
        assert copy(source, out)["wire_bytes"] < 10_000
    untouched = (out / "3/10").stat().st_ino
    with (source / "big").open("ab") as file:
        file.write(b"more")
    times = (out / "3/3").stat()
    (out / "3/3").write_bytes(bytes(4000))  # which only the hashes can tell
    os.utime(out / "3/3", ns=(times.st_atime_ns, times.st_mtime_ns))
    done = copy(source, out)
    assert done["changed"] == 2 and done["wire_bytes"] < 300_000
    assert view(out) == view(source) and (out / "3/10").stat().st_ino == untouched


def test_a_tensor_keeps_its_dtype_and_is_found_again_where_it_has_moved(copy, donor, joiner, tmp_path):
    state = {"large": noise(2).view(torch.bfloat16), "small": torch.ones(9, dtype=torch.float64)}
    source = make(tmp_path / "in", {})
    for step, extra in ((1, {}), (2, {"first": torch.ones(999, dtype=torch.float64)})):
        (folder := source / f"step-{step}").mkdir()
        safetensors.torch.save_file(extra | state, folder / "model.safetensors")
        torch.save({"module": extra | {"large": noise(2, 1).view(torch.float16)}}, folder / "model.pt")
        done = copy(source, tmp_path / "out", include=[folder.name])
    assert done["wire_bytes"] < 50_000 and contents(tmp_path / "out") == contents(source)
    pieces = Receiver(joiner, api.Request(peers=[donor.ticket])).ask().pieces
    assert (2 * MIB, "bfloat16", "large") in pieces["step-2/model.safetensors"]
    assert (2 * MIB, "float16", "module.large") in pieces["step-2/model.pt"]


def test_files_that_are_written_during_a_copy_arrive_as_they_were_at_one_moment(donor, joiner, tmp_path, monkeypatch):
    monkeypatch.setattr("p2psync._mirror.sending._RESTLESS_FILE_BYTES", 1000)
    source = make(tmp_path / "in", {"log": b"line\n" * 50_000, "status": b"0" * 10, "gone": b"x"})
    stop, told = threading.Event(), []

    def write():
        with (source / "log").open("ab", 0) as log:
            while not stop.wait(0.001):
                log.write(b"line\n")
                (tmp_path / "next").write_bytes(str(log.tell() // 5 % 10).encode() * 10)
                (tmp_path / "next").replace(source / "status")

    with offer(donor, str(source), tell=told.append):
        Receiver(joiner, api.Request(peers=[donor.ticket])).ask()
        (source / "gone").unlink()
        (writer := threading.Thread(target=write)).start()
        try:
            list(receive(joiner, [donor.ticket], str(tmp_path / "out")))
        finally:
            stop.set()
            writer.join()
    got = contents(tmp_path / "out")
    assert got.keys() == {"log", "status"} and len(set(got["status"])) == 1
    assert len(got["log"]) >= 250_000 and (source / "log").read_bytes().startswith(got["log"])
    assert "Still being written, and taken as far as it has come: log" in told


def test_a_senders_failure_reaches_the_receiver(copy, tmp_path):
    with pytest.raises(CheckpointError, match="sender has given up: --include matches nothing"):
        copy(make(tmp_path / "in", {"a": b""}), tmp_path / "out", include=["b"])
    assert os.listdir(tmp_path) == ["in"]


def test_the_progress_of_a_folder_has_one_total_and_never_falls(tmp_path, monkeypatch):
    source, seen = make(tmp_path / "in", {"data": bytes(noise(1).numpy())}), []
    torch.save(noise(2, 1), source / "optimizer.pt")
    monkeypatch.setattr("p2psync._cli.fetch.show_progress", lambda: contextlib.nullcontext(seen.append))
    carry(source, tmp_path / "out")
    total = sum(map(len, contents(source).values()))
    assert {now.total_bytes for now in seen} == {0, total}
    assert (done := [now.done_bytes for now in seen]) == sorted(done) and done[-1] == total


def test_following_replaces_one_checkpoint_by_the_next_and_keeps_secrets_in_it(donor, joiner, tmp_path):
    def save(step):
        folder = make(tmp_path / f"run/checkpoint-{step}", {"prod.env": b"A=1", ".hidden": b"", f"only-{step}": b""})
        torch.save(torch.tensor(step), folder / "model.pt")
        torch.save(torch.tensor(step), folder / "rng_state.pth")
        return make(folder, {"trainer_state.json": b'{"global_step": %d}' % step})

    first = save(1)
    with offer(donor, str(tmp_path / "run"), follow=True):
        backups = receive(joiner, [donor.ticket], str(tmp_path / "backup"), follow=True)
        assert next(backups).step == 1 and view(tmp_path / "backup") == view(first)
        second = save(2)
        assert next(backups).step == 2 and view(tmp_path / "backup") == view(second)
        backups.close()


def follow_once(donor, joiner, run, out, *, exclude=(), **options):
    backups = receive(joiner, [donor.ticket], str(out), follow=True, **options)
    with offer(donor, str(run), follow=True, exclude=exclude), contextlib.closing(backups):
        return next(backups)


def test_following_with_delete_spares_what_the_patterns_leave_out(donor, joiner, tmp_path):
    source, out = save_as_trainer(tmp_path / "run", 1), make(tmp_path / "out", {"eval.log": b"mine", "junk": b""})
    follow_once(donor, joiner, tmp_path / "run", out, exclude=["*.log"], delete=True)
    assert contents(out) == contents(source) | {"eval.log": b"mine"}


def test_following_keeps_a_checkpoint_that_it_finds_in_the_destination(donor, joiner, tmp_path):
    out, told = save_as_trainer(tmp_path, 9000), []
    before, source = contents(out), save_as_trainer(tmp_path / "run", 10)
    follow_once(donor, joiner, tmp_path / "run", make(out, {"notes": b"mine"}), tell=told.append)
    assert contents(out) == contents(source) | {"notes": b"mine"}
    [kept] = tmp_path.glob("checkpoint-9000.kept/*")
    assert contents(kept) == before and str(kept) in told[-1]


def test_a_plain_copy_leaves_a_followers_record(copy, donor, joiner, make_node, tmp_path):
    source = make(save_as_trainer(tmp_path / "run", 1), {"only-1": b""})
    follow_once(make_node(), joiner, tmp_path / "run", out := tmp_path / "out")
    assert copy(source, out)["changed"] == 0
    source = save_as_trainer(tmp_path / "other", 2)
    follow_once(make_node(), joiner, tmp_path / "other", out)
    assert contents(out) == contents(source) and os.listdir(tmp_path / "out.kept") == ["1-step-1"]


def test_a_link_to_a_folder_of_weights_still_leads_there_without_trust(tmp_path):
    source = make(tmp_path / "in", {"encoder": None, "sub/encoder_2": "../sub/../encoder", "sub/top": ".."})
    safetensors.torch.save_file({"w": torch.ones(1)}, source / "encoder/model.safetensors")
    assert carry(source, tmp_path / "out")["skipped"] == ["sub/top"]
    assert os.readlink(tmp_path / "out/sub/encoder_2") == "../encoder"


def test_a_backup_has_the_weights_behind_a_link_to_another_folder_of_the_run(donor, joiner, tmp_path):
    make(run := tmp_path / "run", {"vae": None, "checkpoint-1/vae": "../vae"})
    safetensors.torch.save_file({"w": torch.ones(1)}, run / "vae/model.safetensors")
    os.utime(run / "vae/model.safetensors", (1, 1))
    save_as_trainer(run, 1)
    follow_once(donor, joiner, run, tmp_path / "out")
    assert contents(tmp_path / "out")["vae/model.safetensors"] == (run / "vae/model.safetensors").read_bytes()


@pytest.mark.heavy
def test_many_more_files_than_descriptors_travel_without_torch(cli, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))

    source = make(tmp_path / "in", {f"{n % 50}/{n}.txt": b"%d" % n * (1 + 30_000 * (n % 10 == 0)) for n in range(3000)})
    torch.save({"w": torch.ones(99_999)}, source / "model.pt")
    make(tmp_path, {"no-torch/torch.py": b"raise ModuleNotFoundError(name='torch')"})
    options = {"preexec_fn": limit, "env": {"PYTHONPATH": f"{tmp_path / 'no-torch'}:{os.getcwd()}"}}
    _, ticket = cli.serve("in", "--from-disk", **options)
    cli.run("fetch", ticket, "-o", "out", "--trust", **options)
    assert view(tmp_path / "out") == view(source)
    assert "needs PyTorch" in cli.fails("fetch", ticket, "-o", "other", **options)
