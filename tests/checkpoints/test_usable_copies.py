"""A fetch that succeeds has written a usable copy. What would not be one is refused, by the donor or the receiver."""

import io
import json
import os
import pathlib
import pickle
import zipfile

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch

import p2psync
from p2psync._checkpoints import CheckpointError
from p2psync._checkpoints.contents import Kind
from p2psync._checkpoints.formats import sniff
from tests.checkpoints.support import WEIGHTS, RunsCode, assert_equal, carry, claim, files, read, run_fetch
from tests.support import assert_same, noise

pytestmark = pytest.mark.filterwarnings("ignore:.*(Sparse|quantize|TypedStorage|torch.jit).*")

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n"
GGUF = b"GGUF\3\0\0\0" + noise(0.3).numpy().tobytes()


def saved(save, state):
    save(state, file := io.BytesIO())
    return file.getvalue()


TORCH, SAFE = saved(torch.save, WEIGHTS), safetensors.torch.save(WEIGHTS)
NEEDS_A_CLASS = saved(torch.save, {"state": WEIGHTS, "where": pathlib.PurePosixPath("/data")})


def make(folder, contents):
    for name, data in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())
    return folder


def index(*shards):
    return {"weight_map": dict(zip("ab", shards, strict=True))}


def test_data_travels_byte_for_byte_whatever_its_name(tmp_path):
    data = {"model.gguf": GGUF, "tokenizer.model.v3": b"\n\0\1", "LICENCE": b"(c) us", "LICENSE-MODEL": b"lorem"}
    data |= {"model_config.yaml": b"n: 1", "empty.log": b"", "a/b/vocab": b"cat\ndog\nbird\n", "ü ber.x": b"."}
    data |= {"arrays.npz": saved(lambda state, file: np.savez(file, **state), {"a": np.ones(3)})}
    source = make(tmp_path / "in", {"model.safetensors": SAFE, **data})
    assert carry(source, tmp_path / "out")["skipped"] == []
    assert files(tmp_path / "out") == files(source)


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize("padding", [0, 3_000_000])
def test_a_pickle_is_known_by_its_contents(protocol, padding):
    data = pickle.dumps(["x" * padding, RunsCode("never")], protocol)
    for content in (data, data + b"stowaway", data[:-1]):
        assert sniff.kind_of("notes.txt", io.BytesIO(content)) is Kind.PICKLE


def test_random_bytes_are_hardly_ever_taken_for_a_pickle():
    rows = noise(1).numpy().reshape(-1, 256)
    assert sum(sniff.kind_of("weights.raw", io.BytesIO(row.tobytes())) is not Kind.DATA for row in rows) <= 2


def test_code_and_training_arguments_are_a_notice_and_trust_writes_everything(tmp_path):
    extras = {
        "modeling.py": b"import os",
        "run": b"#!/bin/sh\n",
        "traced.pt": saved(torch.jit.save, torch.jit.trace(torch.nn.Linear(1, 1), torch.ones(1))),
    }
    extras |= {"training_args.bin": saved(torch.save, RunsCode(tmp_path / "ran"))}
    source = make(tmp_path / "in", {"model.safetensors": SAFE, "optimizer.pt": TORCH + b"", **extras})
    assert carry(source, tmp_path / "out")["skipped"] == sorted(extras)
    assert sorted(files(tmp_path / "out")) == ["model.safetensors", "optimizer.pt"]
    assert carry(source, tmp_path / "all", trust=True)["skipped"] == []
    assert files(tmp_path / "all") == files(source) and not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["optimizer.pt", "last.ckpt", "sub/weights.pkl"])
def test_a_pickle_with_tensors_is_never_left_out_in_silence(tmp_path, name):
    source = make(tmp_path / "in", {"model.safetensors": SAFE, name: NEEDS_A_CLASS})
    with pytest.raises(CheckpointError, match=f"{name}.*fetch with --trust"):
        carry(source, tmp_path / "out")
    assert os.listdir(tmp_path) == ["in"]
    assert carry(source, tmp_path / "out", include=["*.safetensors"])["skipped"] == []
    assert list(files(tmp_path / "out")) == ["model.safetensors"]


def test_torch_files_under_any_name_are_saved_anew(tmp_path):
    state = {
        "sparse": torch.eye(3).to_sparse(),
        "quantized": torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint8),
        "strided": torch.arange(12.0).reshape(3, 4).T,
        "parameter": torch.nn.Parameter(torch.ones(2)),
        "others": [np.arange(2000), b"x" * 5000, torch.empty(0, 2), torch.tensor(1), noise(2)],
    }
    source = make(tmp_path / "in", {"lit_model.pth.lora": saved(torch.save, state), "random_states_0.pkl": TORCH})
    carry(source, tmp_path / "out", from_disk=True)
    assert_same(torch.load(tmp_path / "out/lit_model.pth.lora", weights_only=False), state)
    assert_equal(torch.load(tmp_path / "out/random_states_0.pkl", mmap=True), WEIGHTS)


def test_a_single_file_of_any_format_keeps_its_suffix(tmp_path):
    make(tmp_path, {"model.gguf": GGUF})
    with pytest.raises(CheckpointError, match="output that ends in .gguf"):
        carry(tmp_path / "model.gguf", tmp_path / "copy")
    carry(tmp_path / "model.gguf", tmp_path / "copy.gguf")
    assert carry(tmp_path / "model.gguf", tmp_path / "copy.gguf", force=True)["reused_bytes"] == len(GGUF)
    assert files(tmp_path) == {"model.gguf": GGUF, "copy.gguf": GGUF}


STRAYS = {
    "a pointer to another format": {"pytorch_model.bin": POINTER, "original/consolidated.00.pth": POINTER},
    "another format's index": {"pytorch_model.bin.index.json": index("1.bin", "2.bin")},
    "a temporary file": {"model.pt.tmp": TORCH[:100]},
    "no weights at all": {"notes.safetensors": b"this is some text"},
    "a name that cannot travel": {"line\nbreak": b""},
}


@pytest.mark.parametrize("stray", STRAYS.values(), ids=STRAYS)
def test_a_stray_file_beside_good_weights_does_not_refuse_the_folder(tmp_path, stray):
    source = make(tmp_path / "in", {"consolidated.safetensors": SAFE, **stray})
    os.mkfifo(source / "pipe")
    (source / "broken").symlink_to("absent")
    assert {"pipe", "broken"} <= set(carry(source, tmp_path / "out")["skipped"])
    assert files(tmp_path / "out")["consolidated.safetensors"] == SAFE


INCOMPLETE = {
    "lacks: unet/2.bin": {"unet/1.bin": TORCH, "unet/model.bin.index.json": index("1.bin", "2.bin")},
    "lacks: 2.fp16.bin": {"1.fp16.bin": TORCH, "model.bin.index.fp16.json": index("1.fp16.bin", "2.fp16.bin")},
    "lacks: q-00002-of-00002.gguf": {"q-00001-of-00002.gguf": GGUF},
    "vae/model.safetensors is only a Git LFS": {"vae/model.safetensors": POINTER, "vae/config.json": {}},
    "tokenizer.json is only a Git LFS": {"tokenizer.json": POINTER},
    "optimizer.pt is cut short": {"optimizer.pt": TORCH[:500]},
    "ema.safetensors is cut short": {"ema.safetensors": b""},
    "config.json is cut short": {"config.json": b'{"a": 1, '},
    "lacks: .metadata": {"__0_0.distcp": TORCH},
    r"lacks: global_step5/\*_model_states.pt": {"latest": b"global_step5"},
}


@pytest.mark.parametrize("says", INCOMPLETE)
def test_an_incomplete_folder_is_refused_by_name_and_the_remedy_works(tmp_path, says):
    source = make(tmp_path / "in", {"model.safetensors": SAFE, **INCOMPLETE[says]})
    with pytest.raises(CheckpointError, match=f"{says}.*--unfinished"):
        read(source)
    carry(source, tmp_path / "out", unfinished=True, trust=True)
    assert files(tmp_path / "out") == files(source)


def test_hidden_and_excluded_files_stay_at_the_donor(tmp_path):
    private = {".env": b"TOKEN=1", ".git/config": b"", "logs/a.txt": b"", "sub/half.pt": TORCH[:9], "sub/x.log": b""}
    source = make(tmp_path / "in", {"model.safetensors": SAFE, "sub/kept": b"1", **private})
    got = carry(source, tmp_path / "out", exclude=["logs/", "*.log", "sub/half.pt"], trust=True)
    assert got["skipped"] == [".env", ".git/", "logs/", "sub/half.pt", "sub/x.log"]
    assert sorted(files(tmp_path / "out")) == ["model.safetensors", "sub/kept"]


def test_a_link_to_a_folder_of_weights_is_followed(tmp_path):
    make(tmp_path, {"in/unet/model.safetensors": SAFE, "vae/model.safetensors": SAFE, "data/secret": b""})
    for name in ("vae", "data"):
        (tmp_path / "in" / name).symlink_to(tmp_path / name)
    assert carry(tmp_path / "in", tmp_path / "out")["skipped"] == ["data"]
    assert files(tmp_path / "out")["vae/model.safetensors"] == SAFE


CUSTOM = {
    "model.safetensors": SAFE,
    "config.json": {"auto_map": {"AutoModel": "modeling.Mine", "AutoConfig": "them/theirs--elsewhere.Config"}},
    "tokenizer_config.json": {"auto_map": {"AutoTokenizer": ["words.Slow", None]}},
    "modeling.py": b"from .layers import Block",
    "layers.py": b"",
    "words.py": b"",
    "elsewhere.py": b"",
}


def test_a_model_never_arrives_without_the_code_that_its_auto_map_names(tmp_path):
    source = make(tmp_path / "in", CUSTOM)
    with pytest.raises(CheckpointError, match=": layers.py, modeling.py, words.py. .*fetch with --trust"):
        carry(source, tmp_path / "out")
    with pytest.raises(CheckpointError, match="auto_map of .*config.json needs layers.py.*Exclude less"):
        read(source, exclude=["layers.py"])
    carry(source, tmp_path / "out", trust=True, exclude=["elsewhere.py"])
    assert files(tmp_path / "out").keys() == CUSTOM.keys() - {"elsewhere.py"}


def test_code_that_the_donor_lacks_is_done_without_only_on_request_or_in_a_backup(backup):
    source = make(backup.run, {path: held for path, held in CUSTOM.items() if path != "words.py"})
    with pytest.raises(CheckpointError, match="needs words.py, but the folder lacks it.*--exclude words.py"):
        read(source)
    assert "modeling.py" in read(source, exclude=["words.py"]).held and backup.look() == ""


def test_a_donor_cannot_pass_a_pickle_off_as_data(donor, tmp_path):
    claim(donor, {"model.pt": saved(torch.save, RunsCode(tmp_path / "ran"))})
    with pytest.raises(CheckpointError, match="as if it were data: model.pt"):
        run_fetch([donor.ticket], tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_include_writes_the_model_of_a_live_run_as_safetensors(donor, tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(300, 300), torch.nn.BatchNorm1d(300))
    optimizer = torch.optim.AdamW(model.parameters())
    sync = p2psync.TrainingSync(donor, model=model, optimizer=optimizer)
    model(torch.randn(4, 300)).square().sum().backward()
    with sync.updating():
        optimizer.step()
    with pytest.raises(CheckpointError, match="--include model"):
        run_fetch([donor.ticket], tmp_path / "model.safetensors")
    with pytest.raises(p2psync.StateMismatchError, match="--include 'modle'"):
        run_fetch([donor.ticket], tmp_path / "model.safetensors", include=["modle"])
    got = run_fetch([donor.ticket], tmp_path / "model.safetensors", include=["model"])
    assert (got["step"], got["total_bytes"]) == (1, sum(t.nbytes for t in model.state_dict().values()))
    assert_equal(safetensors.torch.load_file(tmp_path / "model.safetensors"), model.state_dict())
    with safetensors.safe_open(tmp_path / "model.safetensors", "pt") as file:
        assert file.metadata() == {"format": "pt"}


def test_a_torch_file_beyond_the_reach_of_32_bit_offsets_is_a_valid_archive(tmp_path, monkeypatch):
    make(tmp_path, {"in.pt": saved(torch.save, state := [noise(1), noise(1, 1)])})
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 1000)
    carry(tmp_path / "in.pt", tmp_path / "out.pt")
    assert_equal(torch.load(tmp_path / "out.pt", mmap=True), state)
    assert zipfile.ZipFile(tmp_path / "out.pt").testzip() is None


def test_pickles_in_a_row_and_odd_module_names_are_pickles_too():
    torch.save(WEIGHTS, file := io.BytesIO(), pickle_protocol=1, _use_new_zipfile_serialization=False)
    for data in (file.getvalue(), b"ca-module\nname\n)R."):
        assert sniff.kind_of("notes", io.BytesIO(data)) is Kind.PICKLE


def test_a_safetensors_file_is_not_written_under_a_pickles_name(donor, tmp_path):
    claim(donor, {"model.bin": SAFE}, {"model.bin": Kind.SAFETENSORS})
    for output in ("out", "out.bin"):
        with pytest.raises(CheckpointError, match="model.bin.*--trust"):
            run_fetch([donor.ticket], tmp_path / output)
