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

from p2psync import ProtocolError
from p2psync._checkpoints import CheckpointError
from p2psync._checkpoints.formats import safetensors_file
from p2psync._checkpoints.layout import Entry, Kind, Layout
from p2psync._checkpoints.sink import moving
from p2psync._checkpoints.sink.choice import Wish, choose
from p2psync._checkpoints.sink.output import Output
from p2psync._checkpoints.source.read import Checkpoint, read_checkpoint
from p2psync._cli.offering import Offering
from tests.checkpoints.support import WEIGHTS, RunsCode, assert_equal, carry, claim, files, run_fetch


def as_array(data):
    return np.frombuffer(data, dtype=np.uint8)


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
        read_checkpoint(path)


def test_what_is_no_checkpoint_is_named(tmp_path):
    (tmp_path / "x.txt").write_text("notes")
    for path, message in (
        ("absent.pt", "Check the path"),
        ("x.txt", "not a checkpoint"),
        (".", "holds no weights"),
    ):
        with pytest.raises(CheckpointError, match=message):
            read_checkpoint(tmp_path / path)
    (tmp_path / "x.bin").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(CheckpointError, match="git lfs pull"):
        read_checkpoint(tmp_path / "x.bin")


# Folders


def test_shards_merge_into_a_state_dict_and_split_again(sharded, tmp_path):
    (sharded / "config.json").write_text("{}")
    (sharded / "merges.txt").touch()
    assert_equal(read_checkpoint(sharded).weights, WEIGHTS)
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
    checkpoint = read_checkpoint(sharded)
    assert checkpoint.layout.skipped == [".git/", "loop/"]
    assert list(checkpoint.raw) == ["modeling.py", "optimizer.pt", "tokenizer.model", "training_args.bin"]
    assert list(checkpoint.others) == ["model.safetensors.index.json", "optimizer.pt"]
    assert_equal(checkpoint.weights, WEIGHTS)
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
        read_checkpoint(sharded)
    shard.symlink_to("absent")
    with pytest.raises(CheckpointError, match="broken link"):
        read_checkpoint(sharded)
    shard.unlink()
    safetensors.torch.save_file(WEIGHTS, shard)
    with pytest.raises(CheckpointError, match="repeats tensors of another shard: a"):
        read_checkpoint(sharded)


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


def test_the_layout_alone_shows_what_a_conversion_would_lose(sharded, tmp_path):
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
            choose(read_checkpoint(tmp_path / source).layout, Wish(tmp_path / wanted))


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

FILES = {"model.bin": ["torch", 1, True, 0o644], "config.json": ["data", 2, False, 0o644]}
LAYOUT = {
    "version": 3,
    "folder": True,
    "files": FILES,
    "shards": {"model.bin": None},
    "headers": {},
    "modes": {"": 0o755},
    "skipped": ["run.py"],
    "fits_safetensors": True,
    "origin": ["checkpoint-5", "source", "run", 1.5, "step", 5, ""],
    "newer": [],
    "unavailable": "",
}


def test_a_layout_is_as_specified_and_another_version_is_refused():
    assert Layout.from_state(LAYOUT).to_state() == LAYOUT
    with pytest.raises(ProtocolError, match="Install the same release"):
        Layout.from_state(LAYOUT | {"version": 2})


@pytest.mark.parametrize(
    "name",
    [
        "../x.json",
        "/x.json",
        "a/../../x.json",
        "a//x.json",
        "..\\x.json",
        "x\0.json",
        "\x1b[2J.json",
        "",
        "x" * 300,
    ],
)
def test_a_name_that_could_leave_the_folder_is_refused(name):
    with pytest.raises(ProtocolError, match="outside the output folder") as caught:
        Layout.from_state(LAYOUT | {"files": FILES | {name: FILES["config.json"]}})
    assert str(caught.value).isprintable()


@pytest.mark.parametrize(
    "change",
    [
        *({field: 7} for field in LAYOUT if field != "version"),
        {"version": None},
        *({"files": FILES | {name: FILES["config.json"]}} for name in (b"x.json", "model.bin/x.json")),
        {"shards": {"x.py": None}},
        {"shards": {"x.bin": [0]}},
        {"headers": {"x": "text"}},
        {"folder": False},
        {"files": {}},
        {"files": {"model.bin": ["torch", -1, True, 0o644]}},
        {"files": {"model.bin": ["torch", 1, True, 0o4755]}},
        {"modes": {"": 0o2777}},
        {"origin": ["", "", "", 1.5, "../..", 5, ""]},
        {"origin": ["", "", "", float("nan"), "step", 5, ""]},
    ],
)
def test_a_malformed_layout_is_refused(change):
    with pytest.raises(ProtocolError, match="invalid"):
        Layout.from_state(LAYOUT | change)


def test_the_receiver_writes_no_code_and_no_pickle(donor, tmp_path):
    evil = pickle.dumps(RunsCode(tmp_path / "ran"))
    code = ["modeling.py", "x.so", "x.pkl", ".vscode/tasks.json"]
    others = {name: as_array(b"text") for name in code}
    others |= {"config.json": as_array(evil), "raw.bin": as_array(evil), "vocab.txt": as_array(b"hello")}
    entries = {path: Entry(Kind.TORCH if path.endswith(".bin") else Kind.DATA, 0) for path in ["model.bin", *others]}
    claim(donor, WEIGHTS, others, files=entries, skipped=["run.py"])
    assert run_fetch([donor.ticket], tmp_path / "out")["skipped"] == sorted([*code, "config.json", "run.py"])
    assert sorted(files(tmp_path / "out")) == ["model.bin", "raw.bin", "vocab.txt"]
    assert torch.load(tmp_path / "out/raw.bin", weights_only=False).tobytes() == evil
    assert not (tmp_path / "ran").exists()


def test_contents_that_contradict_the_layout_are_refused(donor, tmp_path):
    cases = [
        ({}, {"other.json": as_array(b"{}")}),
        ({}, {"config.json": "text"}),
        ({"shards": {"model.bin": ["absent"]}}, {"config.json": as_array(b"{}")}),
    ]
    for number, (change, others) in enumerate(cases):
        Offering(donor).publish(Checkpoint(Layout.from_state(LAYOUT | change), WEIGHTS, others))
        with pytest.raises(ProtocolError, match="invalid"):
            run_fetch([donor.ticket], tmp_path / str(number))


def test_a_header_must_describe_its_tensors():
    whole = safetensors.torch.save(WEIGHTS)
    header = whole[8 : 8 + struct.unpack_from("<Q", whole)[0]]
    for bad in (
        header.replace(b"F32", b"I32"),
        header.replace(b'"b"', b'"c"'),
        b'{"a":1}',
        b"[]",
        b"\x80\x02",
    ):
        with pytest.raises(ProtocolError, match="safetensors header"):
            safetensors_file.lay_out(WEIGHTS, bad)


# The output


def stage(place, text):
    place.begin([""], is_folder=False)
    place.staged("").write_text(text)


def fill(folder, **contents):
    folder.mkdir(parents=True)
    for name, text in contents.items():
        (folder / name).write_text(text)


def test_an_output_that_appears_during_the_fetch_is_not_replaced(tmp_path):
    place = Output(tmp_path / "x.pt", replace=False)
    with pytest.raises(CheckpointError, match="--force"), place.claimed():
        stage(place, "new")
        (tmp_path / "x.pt").write_text("old")
        place.commit()
    assert files(tmp_path)["x.pt"] == b"old"


def test_replacing_a_link_leaves_what_it_pointed_at(tmp_path):
    (tmp_path / "blob").write_text("old")
    (tmp_path / "blob").chmod(0o600)
    (tmp_path / "x.pt").symlink_to("blob")
    place = Output(tmp_path / "x.pt", replace=True)
    with place.claimed():
        stage(place, "new")
        place.commit()
    assert files(tmp_path) == {"blob": b"old", "x.pt": b"new"}
    assert (tmp_path / "x.pt").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_folder_is_replaced_whole(tmp_path, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(moving, "exchange", lambda *_: False)
    fill(tmp_path / "out", a="old")
    place = Output(tmp_path / "out", replace=True)
    with place.claimed():
        fill(place.staged(""), a="new", b="new")
        assert files(tmp_path / "out") == {"a": b"old"}
        place.commit()
    assert files(tmp_path) == {"out/a": b"new", "out/b": b"new"}


def test_even_force_loses_no_file_that_has_no_replacement(tmp_path):
    fill(tmp_path / "out", a="old", notes="mine")
    place = Output(tmp_path / "out", replace=True)
    with pytest.raises(CheckpointError, match="would lose.*notes"), place.claimed():
        fill(place.staged(""), a="new")
        place.commit()
    assert files(tmp_path / "out") == {"a": b"old", "notes": b"mine"}


def test_an_output_of_the_wrong_kind_is_refused(tmp_path, monkeypatch):
    (tmp_path / "x.pt").mkdir()
    (tmp_path / "plain").touch()
    monkeypatch.chdir(tmp_path)
    for name, message in (("x.pt", "is a folder"), ("plain", "is a file"), (".", "current folder")):
        with pytest.raises(CheckpointError, match=message):
            Output(tmp_path / name, replace=True).begin([], is_folder=name != "x.pt")
    with pytest.raises(CheckpointError, match="cannot write in .*plain"):
        Output(tmp_path / "plain/x.pt", replace=True).claimed().__enter__()


def test_two_fetches_cannot_share_an_output(tmp_path):
    first = Output(tmp_path / "x.pt", replace=False)
    with first.claimed():
        stage(first, "first")
        with pytest.raises(CheckpointError, match="another p2psync fetch"):
            Output(tmp_path / "x.pt", replace=False).claimed().__enter__()
        first.commit()
    assert files(tmp_path) == {"x.pt": b"first"}
