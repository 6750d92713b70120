"""What `serve` and `fetch` read from checkpoints, from peers and from their own files. It adds to the targets."""

import contextlib
import functools
import itertools
import json
import os
import pickle
import types
import zipfile
from io import BytesIO
from pathlib import Path
from unittest import mock

import safetensors.torch
import torch

from p2psync import SyncError
from p2psync._checkpoints import CheckpointError
from p2psync._checkpoints.formats import pieces, safetensors_file, sniff, torch_file
from p2psync._checkpoints.layout import Entry, Kind, Layout, Origin
from p2psync._checkpoints.sink import keeping
from p2psync._checkpoints.sink.choice import Wanted, Wish, choose
from p2psync._checkpoints.sink.output import Output
from p2psync._checkpoints.sink.targets import Target
from p2psync._checkpoints.source import memory
from p2psync._checkpoints.source.lookout import Lookout, Memory
from p2psync._checkpoints.source.read import read_checkpoint
from p2psync._checkpoints.source.saves import Stamp, find_saves
from p2psync._checkpoints.source.suspicion import judge
from p2psync._cli.receiving import Contents
from p2psync._format import manifest
from p2psync._packing import pack, unpack_map
from p2psync._store.files import hash_cache
from tests.fuzz.targets import FOLDER, KEY, TARGETS, _manifest_of, target
from tests.fuzz.targets import Target as FuzzTarget

REFUSALS = (SyncError, CheckpointError)


def _saved(state):
    torch.save(state, file := BytesIO())
    return file.getvalue()


_SAFETENSORS = safetensors.torch.save({"w": torch.eye(3), "e": torch.ones(0)}, {"format": "pt"})
_ZERO = "global_step1/zero_pp_rank_0_mp_rank_00_"
# For each file that is fuzzed: what it holds at first, and the files beside it.
_FOLDERS = {
    "model.safetensors": (_SAFETENSORS, {}),
    "model.pt": (_saved({"w": torch.eye(3), "step": 1}), {}),
    "config.json": (b'{"auto_map": {"a": ["m.A"]}}', {"model.safetensors": _SAFETENSORS, "m.py": b"from .m import A"}),
    "model.safetensors.index.json": (
        b'{"weight_map": {"w": "model-00001-of-00001.safetensors", "e": "model-00001-of-00001.safetensors"}}',
        {"model-00001-of-00001.safetensors": _SAFETENSORS},
    ),
    ".metadata": (pickle.dumps(["__0_0.distcp"]), {"__0_0.distcp": _saved(torch.ones(1))}),
    "latest": (b"global_step1", {f"{_ZERO}{kind}_states.pt": _saved(torch.ones(1)) for kind in ("model", "optim")}),
    f"{_ZERO}model_states.pt": (
        _saved({"w": torch.ones(1), "dp_world_size": 1}),
        {"latest": b"global_step1", f"{_ZERO}optim_states.pt": _saved(torch.ones(1))},
    ),
}


def _read(name, data):
    folder = Path(FOLDER.name, f"checkpoint{list(_FOLDERS).index(name)}")
    for path, contents in {name: data, **({} if folder.exists() else _FOLDERS[name][1])}.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(contents)
    return read_checkpoint(folder)


for _name, (_seed, _) in _FOLDERS.items():
    TARGETS[f"file:{Path(_name).name}"] = FuzzTarget(functools.partial(_read, _name), [_seed], REFUSALS)


@target(_saved(torch.eye(3)), errors=(zipfile.BadZipFile,))
def archive_directories(data):
    """As read from an earlier output, and from a file that travels as its bytes."""
    assert b"".join(data[span.start : span.stop] for span in pieces.cut(BytesIO(data), len(data))) == data
    torch_file.records(BytesIO(data))


def _as_lists(value):
    if isinstance(value, dict):
        return {key: _as_lists(item) for key, item in value.items()}
    return [_as_lists(item) for item in value] if isinstance(value, tuple) else value


@target(
    pack(Layout(folder=True, files={"d/e": Entry(Kind.CODE, 1)}, origin=Origin(only_file="d/e")).to_state()),
    pack({**_read("config.json", b"{}").layout.to_state(), "versions": {"default": KEY}, "mark": KEY}),
)
def checkpoint_layouts(data):
    try:
        fields = _as_lists(unpack_map(data))
    except ValueError:
        return
    layout = Contents.of(types.SimpleNamespace(state=fields, step=0)).layout
    paths = list(layout.files)
    for name, trust in itertools.product(["out", "out.pt", "out.safetensors"], [False, True]):
        with contextlib.suppress(CheckpointError):
            paths += choose(layout, Wish(Path(name), trust)).paths
    assert all(Path("/out", path).resolve().is_relative_to("/out") for path in paths)


@target(b'{"__metadata__":{"a":"b"},"w":{"dtype":"F32","shape":[3,3],"data_offsets":[0,36]}}')
def safetensors_headers(data):
    safetensors_file.metadata(data)
    safetensors_file.lay_out({"w": torch.eye(3)}, data)


@target(pickle.dumps([Path("a")], 0), pickle.dumps({"a": b"b"}, 4), b"PK\x05\x06".ljust(22, b"\0"))
def sniffed_files(data):
    assert sniff.kind_of("data", BytesIO(data)) in Kind


@target(*map(_manifest_of, [{"w": torch.eye(3), "b": torch.ones(2).half()}, [torch.ones(5).byte(), torch.ones(2)]]))
def states_as_files(data):
    skeleton = manifest.parse(data).skeleton
    for kind in Kind:
        with contextlib.suppress(*REFUSALS):
            Target("file", Wanted(kind, lambda whole: whole), skeleton)


@target(bytes(hash_cache.KEY_BYTES) + KEY)
def hash_caches(data):
    """Behind a valid digest."""
    data = hash_cache._MAGIC + data
    with mock.patch.dict(os.environ, XDG_CACHE_HOME=FOLDER.name):
        (path := hash_cache.HashCache(Path("served"))._path).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data + manifest.digest(data))
        found = hash_cache.HashCache(Path("served")).get(bytes(hash_cache.KEY_BYTES))
    assert found is None or len(found) == manifest.HASH_BYTES


_followed = Path(FOLDER.name, "followed.pt")
_followed.touch()


_stamps = [["", 0, _followed.stat().st_mtime_ns]]
_copy = [Origin(), "contents", _stamps, "1-step-5.pt"]


@target(
    json.dumps({"version": 1, "step": 5, "files": _stamps}).encode(),
    json.dumps({"version": 2, "written": [_copy], "kept": [_copy]}).encode(),
    errors=REFUSALS,
)
def records_of_a_follow(data):
    (output := Output(_followed, replace=False, follow=True))._record.parent.mkdir(exist_ok=True)
    output._record.write_bytes(data)
    keeping.worth_keeping(output.kept)
    output.check([""])


def _look(lookout, paths):
    saves = find_saves({path: Stamp(1, number * 10**10) for number, path in enumerate(paths)}, {"latest": "a"})
    return [list(lookout.candidates(saves, now)) for now in (1e9, 2e9)]


[_save] = find_saves({"model.pt": Stamp(1, 5), "optimizer.pt": Stamp(1, 6)}, {})


@target(memory.encode(Memory("source", habits={"": judge(_save, None)[1]})))
def memories_of_a_watch(data):
    _look(Lookout(memory.decode(data)), ["model.pt", "optimizer.pt"])


@target(
    b"model_1.pt ema_0.5.pt best.pt checkpoint-2/model.safetensors latest a/x_model_states.pt e=1.ckpt s-3/m/.metadata"
)
def names_in_a_watched_folder(data):
    _look(Lookout(Memory()), [path for path in os.fsdecode(data).split() if all(path.split("/"))])
