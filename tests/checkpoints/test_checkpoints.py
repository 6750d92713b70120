"""Checkpoints taken apart and put together again. tests/cli has the same between processes."""

import os
import pickle
import shutil
import struct
import zipfile
from collections import OrderedDict

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch

from p2psync._checkpoints import CheckpointError
from p2psync._checkpoints.formats import safetensors_file
from p2psync._checkpoints.source.completeness import Completeness
from p2psync._mirror import moving
from p2psync._mirror.offering import Offering
from p2psync._mirror.output import Output
from tests.checkpoints.support import WEIGHTS, RunsCode, assert_equal, carry, claim, files, read, run_fetch

# Reading and writing


def test_safetensors_of_every_dtype_comes_back_byte_for_byte(tmp_path):
    dtypes = {name: getattr(torch, name) for name in safetensors_file._DTYPES if hasattr(torch, name)}
    tensors = {n: torch.randint(2, (2, 16), dtype=torch.uint8).view(dtype) for n, dtype in dtypes.items()}
    for name in dtypes:
        try:
            safetensors.torch.save({name: tensors[name]})
        except KeyError:  # an older release of the library lacks that dtype
            del tensors[name]
    assert len(tensors) >= 12
    tensors |= {"scalar": torch.tensor(3.5), "empty": torch.empty(0, 4), "größe": torch.ones(1)}
    safetensors.torch.save_file(tensors, tmp_path / "in.safetensors", dict.fromkeys("zyxabc", "é"))
    carry(tmp_path / "in.safetensors", tmp_path / "out.safetensors")
    assert (tmp_path / "out.safetensors").read_bytes() == (tmp_path / "in.safetensors").read_bytes()


@pytest.mark.parametrize("space", [b" ", b"\n\t\r ", b" " * 1000], ids=len)
def test_a_safetensors_header_may_begin_with_white_space(tmp_path, space):
    plain = safetensors.torch.save(WEIGHTS)
    spaced = struct.pack("<Q", struct.unpack_from("<Q", plain)[0] + len(space)) + space + plain[8:]
    assert_equal(dict(sorted(safetensors.torch.load(spaced).items())), dict(sorted(WEIGHTS.items())))
    (tmp_path / "in.safetensors").write_bytes(spaced)
    carry(tmp_path / "in.safetensors", tmp_path / "out.safetensors")
    assert (tmp_path / "out.safetensors").read_bytes() == spaced

    (tmp_path / "in.safetensors").write_bytes(struct.pack("<Q", len(space) + 1) + space + b"7")
    with pytest.raises(CheckpointError, match="its header is invalid"):
        carry(tmp_path / "in.safetensors", tmp_path / "other.safetensors")


@pytest.mark.parametrize("suffix", [".pt", ".pth", ".bin", ".CKPT"])
@pytest.mark.parametrize("zipped", [True, False])
def test_a_torch_file_keeps_its_values_and_ties(tmp_path, suffix, zipped):
    model = torch.nn.BatchNorm1d(3).state_dict()
    state = {
        "model": model,
        "tied": model["weight"],
        "epoch": 7,
        "rng": np.random.get_state(),
        "loss": np.float32(2),
    }
    torch.save(state, tmp_path / f"in{suffix}", _use_new_zipfile_serialization=zipped)
    carry(tmp_path / f"in{suffix}", tmp_path / "out.pt")
    got = torch.load(tmp_path / "out.pt", weights_only=False, mmap=zipped)
    assert zipfile.ZipFile(tmp_path / "out.pt").testzip() is None
    assert_equal(got["model"], model)
    assert type(got["model"]) is OrderedDict and got["model"]._metadata == model._metadata
    assert got["tied"].data_ptr() == got["model"]["weight"].data_ptr()
    assert (got["epoch"], got["loss"]) == (7, 2)
    assert np.array_equal(got["rng"][1], state["rng"][1])


def test_a_pickle_that_runs_code_is_refused_unrun(tmp_path):
    torch.save({"x": RunsCode(tmp_path / "ran")}, tmp_path / "evil.pt")
    with pytest.raises(CheckpointError, match="pickles or code.*evil.pt.*--trust"):
        carry(tmp_path / "evil.pt", tmp_path / "out.pt")
    carry(tmp_path / "evil.pt", tmp_path / "out.pt", trust=True)
    assert (tmp_path / "out.pt").read_bytes() == (tmp_path / "evil.pt").read_bytes()
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["x.pt", "x.safetensors"])
@pytest.mark.parametrize("kept", [0, 0.02, 0.5, 0.99])
def test_a_cut_file_is_called_cut(tmp_path, name, kept):
    path = tmp_path / name
    (torch.save if name == "x.pt" else safetensors.torch.save_file)(WEIGHTS, path)
    os.truncate(path, int(path.stat().st_size * kept))
    with pytest.raises(CheckpointError, match="cut short"):
        read(path)


def test_what_is_no_checkpoint_is_named(tmp_path):
    with pytest.raises(CheckpointError, match="Check the path"):
        read(tmp_path / "absent.pt")
    (tmp_path / "x.bin").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(CheckpointError, match="git lfs pull"):
        read(tmp_path / "x.bin")


# Folders


def test_shards_merge_into_a_state_dict_and_split_again(sharded, tmp_path, donor, joiner):
    (sharded / "config.json").write_text("{}")
    (sharded / "merges.txt").touch()
    Offering(donor).publish(read(sharded))
    assert_equal(joiner.fetch(donor.ticket).state, WEIGHTS)
    assert carry(sharded, tmp_path / "out")["skipped"] == []
    assert files(tmp_path / "out") == files(sharded)


def test_bin_shards_are_saved_anew_from_their_tensors(tmp_path):
    for name, tensor in WEIGHTS.items():
        torch.save({name: tensor}, tmp_path / f"{name}.bin", _use_new_zipfile_serialization=False)
        with (tmp_path / f"{name}.bin").open("ab") as file:
            file.write(b"stowaway")
    (tmp_path / "pytorch_model.bin.index.json").write_text('{"weight_map": {"a": "a.bin", "b": "b.bin"}}')
    carry(tmp_path, tmp_path / "out")
    for name, tensor in WEIGHTS.items():
        assert_equal(torch.load(tmp_path / f"out/{name}.bin"), {name: tensor})
        assert b"stowaway" not in (tmp_path / f"out/{name}.bin").read_bytes()


def test_a_trainers_folder_travels_without_its_code(sharded, tmp_path):
    torch.save({"state": {0: {"exp_avg": torch.ones(2)}}}, sharded / "optimizer.pt")
    torch.save(RunsCode(tmp_path / "ran"), sharded / "training_args.bin")
    (sharded / "modeling.py").write_text("import os")
    (sharded / "tokenizer.model").write_bytes(pickle.dumps({}))
    (sharded / ".git").mkdir()
    (sharded / "loop").symlink_to(sharded)
    skipped = carry(sharded, tmp_path / "out")["skipped"]
    assert skipped == [".git/", "loop", "modeling.py", "tokenizer.model", "training_args.bin"]
    assert "optimizer.pt" in os.listdir(tmp_path / "out")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("content", [b"", b"(raw weights", b"\x00raw weights"])
def test_another_runtimes_weights_travel_as_data(sharded, tmp_path, content):
    (sharded / "openvino_model.bin").write_bytes(content)
    carry(sharded, tmp_path / "out")
    assert files(tmp_path / "out") == files(sharded)


def test_a_pipeline_of_several_models_keeps_its_subfolders(sharded, tmp_path):
    for part in ("unet", "vae"):
        shutil.copytree(sharded, tmp_path / "pipeline" / part)
    carry(tmp_path / "pipeline", tmp_path / "out")
    assert files(tmp_path / "out") == files(tmp_path / "pipeline")


def test_an_unfinished_folder_is_not_served(sharded):
    shard = sharded / "model-00002-of-00002.safetensors"
    shard.unlink()
    with pytest.raises(CheckpointError, match=f"lacks: {shard.name}"):
        read(sharded)
    shard.symlink_to("absent")
    with pytest.raises(CheckpointError, match="broken link"):
        read(sharded)
    shard.unlink()
    safetensors.torch.save_file(WEIGHTS, shard)
    with pytest.raises(CheckpointError, match="repeats tensors of another shard: a"):
        read(sharded)


# Converting


def test_a_flat_state_converts_both_ways_with_ties_and_mixed_widths(tmp_path):
    state = {"odd": torch.ones(3, dtype=torch.int8), **WEIGHTS, "tied": WEIGHTS["a"]}
    torch.save(state, tmp_path / "1.pt")
    carry(tmp_path / "1.pt", tmp_path / "2.safetensors")
    assert_equal(safetensors.torch.load_file(tmp_path / "2.safetensors"), state)
    carry(tmp_path / "2.safetensors", tmp_path / "3.pt")
    assert_equal(torch.load(tmp_path / "3.pt"), state)


def test_bare_shards_merge_into_one_file(sharded, tmp_path):
    carry(sharded, tmp_path / "one.safetensors")
    assert_equal(safetensors.torch.load_file(tmp_path / "one.safetensors"), WEIGHTS)


def test_a_conversion_that_would_lose_something_is_refused(sharded, tmp_path):
    (sharded / "config.json").write_text("{}")
    torch.save({"model": WEIGHTS}, tmp_path / "nested.pt")
    safetensors.torch.save_file(WEIGHTS, tmp_path / "noted.safetensors", {"license": "MIT"})
    for source, wanted, message in (
        ("sharded", "x.safetensors", "would lose config.json"),
        ("nested.pt", "x.safetensors", "ends in .pt"),
        ("noted.safetensors", "x.pt", "lose the metadata license"),
        ("noted.safetensors", "x", "not a folder.*ends in .safetensors"),
    ):
        with pytest.raises(CheckpointError, match=message):
            carry(tmp_path / source, tmp_path / wanted)


@pytest.mark.parametrize(
    ("state", "obstacle"),
    [
        ([], "it is a list"),
        ({0: torch.ones(1)}, "the key 0"),
        ({"step": 3}, "'step' is of type int"),
        ({"x": torch.eye(2).to_sparse()}, "'x' is sparse"),
        ({"x": torch.ones(1, dtype=torch.complex128)}, "complex128"),
    ],
)
def test_what_safetensors_cannot_hold_is_named(donor, tmp_path, state, obstacle):
    donor.publish(state)
    with pytest.raises(CheckpointError, match=obstacle):
        run_fetch([donor.ticket], tmp_path / "out.safetensors")


# What a peer may claim


def test_the_receiver_writes_no_code_and_no_pickle(donor, tmp_path):
    evil = pickle.dumps(RunsCode(tmp_path / "ran"))
    code = ["modeling.py", "x.so", "x.pkl", ".vscode/tasks.json", "\x1b[2J.json", "..\\x.json"]
    claim(donor, dict.fromkeys(code, b"text") | {"config.json": evil, "vocab.txt": b"hello"}, skipped=["run.py"])
    skipped = run_fetch([donor.ticket], tmp_path / "out")["skipped"]
    assert skipped == sorted([*code, ".vscode", "config.json", "run.py"])
    assert os.listdir(tmp_path / "out") == ["vocab.txt"] and not (tmp_path / "ran").exists()


def test_a_safetensors_file_whose_length_looks_like_a_pickle_is_still_data(tmp_path):
    plain = safetensors.torch.save(WEIGHTS)
    length = struct.unpack_from("<Q", plain)[0]
    padded = struct.pack("<Q", 0x630280) + plain[8 : 8 + length].ljust(0x630280 - 2) + b"\n\n" + plain[8 + length :]
    (tmp_path / "in.safetensors").write_bytes(padded)
    carry(tmp_path / "in.safetensors", tmp_path / "out.safetensors")
    assert (tmp_path / "out.safetensors").read_bytes() == padded


# The output


def fill(folder, **contents):
    folder.mkdir(parents=True, exist_ok=True)
    for name, value in contents.items():
        torch.save(torch.tensor(value), folder / f"{name}.pt")
    return folder


def test_an_output_that_appears_during_the_fetch_is_not_replaced(tmp_path, monkeypatch):
    real = Output.commit
    monkeypatch.setattr(Output, "commit", lambda *args: ((tmp_path / "x.pt").write_text("old"), real(*args)))
    with pytest.raises(CheckpointError, match="--force"):
        carry(fill(tmp_path / "in", a=1) / "a.pt", tmp_path / "x.pt")
    assert files(tmp_path)["x.pt"] == b"old"


def test_replacing_a_link_leaves_what_it_pointed_at(tmp_path):
    (tmp_path / "blob").write_text("old")
    (tmp_path / "blob").chmod(0o600)
    (tmp_path / "x.pt").symlink_to("blob")
    carry(fill(tmp_path / "in", a=1) / "a.pt", tmp_path / "x.pt", force=True)
    assert (tmp_path / "blob").read_text() == "old" and torch.load(tmp_path / "x.pt") == 1
    assert (tmp_path / "x.pt").lstat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_folder_is_replaced_whole_and_keeps_the_files_that_were_right(tmp_path, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(moving, "exchange", lambda *_: False)
    carry(fill(tmp_path / "in", a=1, same=1), tmp_path / "out", trust=True)
    inode = (tmp_path / "out/same.pt").stat().st_ino
    carry(fill(tmp_path / "in", a=2, b=2), tmp_path / "out", trust=True, force=True)
    assert files(tmp_path / "out") == files(tmp_path / "in") and sorted(os.listdir(tmp_path)) == ["in", "out"]
    assert (tmp_path / "out/same.pt").stat().st_ino == inode


def test_even_force_loses_no_file_that_has_no_replacement(tmp_path):
    before = files(fill(tmp_path / "out", a=1, notes=1))
    with pytest.raises(CheckpointError, match="would lose.*notes"):
        carry(fill(tmp_path / "in", a=2), tmp_path / "out", force=True)
    assert files(tmp_path / "out") == before


@pytest.mark.parametrize("trust", [False, True])
@pytest.mark.parametrize("output", ["out", "out.pt", "out.safetensors"])
def test_a_repeated_fetch_succeeds_while_its_output_is_right(tmp_path, trust, output):
    (source := tmp_path / "in").mkdir()
    if output == "out":
        (source / "config.json").write_text("{}")
        (source / "run.py").write_text("pass")

    def save(size, value):
        torch.save({"large": torch.full([size], value), "small": torch.ones(3)}, source / "model.pt")

    for size in (9, 1 << 20):
        save(size, 1.0)
        carry(source, tmp_path / output, trust=trust, force=True)
        before = moving.stamps_of(tmp_path / output)
        again = carry(source, tmp_path / output, trust=trust)
        assert again["changed"] == 0 and again["wire_bytes"] < 5000
        save(size, 2.0)
        with pytest.raises(CheckpointError, match="exists.*--force"):
            carry(source, tmp_path / output, trust=trust)
        assert moving.stamps_of(tmp_path / output) == before


def test_an_output_of_the_wrong_kind_is_refused(tmp_path):
    source = fill(tmp_path / "in", a=1)
    (tmp_path / "x.pt").mkdir()
    (tmp_path / "plain").touch()
    for name, message in (("x.pt", "is a folder"), ("plain", "is a file"), ("plain/x.pt", "cannot write in .*plain")):
        with pytest.raises(CheckpointError, match=message):
            carry(source, tmp_path / name, force=True)


def test_the_current_folder_can_be_the_output(tmp_path, monkeypatch):
    monkeypatch.chdir(fill(tmp_path / "out"))
    for value in (1, 2):
        carry(fill(tmp_path / "in", a=value, b=value), tmp_path / "out", force=True, trust=True)
        assert sorted(os.listdir()) == ["a.pt", "b.pt"] and torch.load("b.pt") == value


def test_two_fetches_cannot_share_an_output(tmp_path):
    with Output(tmp_path / "x.pt").claimed(), pytest.raises(CheckpointError, match="another p2psync command"):
        carry(fill(tmp_path / "in", a=1) / "a.pt", tmp_path / "x.pt")


def test_a_numbered_set_is_checked_once_and_not_for_each_of_its_files(tmp_path, monkeypatch):
    for number in range(50):
        safetensors.torch.save_file(WEIGHTS, tmp_path / f"part-{number:05}-of-00050.safetensors")
    checked = []
    monkeypatch.setattr(Completeness, "_require", lambda _, by, paths, verb: checked.extend(paths))
    read(tmp_path)
    assert sorted(checked) == sorted(files(tmp_path))


def test_an_index_that_is_not_json_is_called_that(sharded):
    (sharded / "model.safetensors.index.json").write_text('{"weight_map": {},}')
    with pytest.raises(CheckpointError, match="not JSON"):
        read(sharded)
