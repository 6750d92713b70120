"""What `serve` and `fetch` read from checkpoints, from peers and from their own files. It adds to the targets."""

import contextlib
import functools
import itertools
import json
import os
import pickle
from io import BytesIO
from pathlib import Path
from unittest import mock

import safetensors.torch
import torch
import zstandard

from p2psync import SyncError
from p2psync._checkpoints import CheckpointError, keeping
from p2psync._checkpoints.contents import Contents, Kind, Origin
from p2psync._checkpoints.formats import sniff, tensors, torch_outline
from p2psync._checkpoints.formats.pieces import Piece
from p2psync._checkpoints.formats.targets import Target, Wanted
from p2psync._checkpoints.source import memory
from p2psync._checkpoints.source.lookout import Lookout, Memory
from p2psync._checkpoints.source.saves import Stamp, find_saves
from p2psync._checkpoints.source.suspicion import judge
from p2psync._format import manifest
from p2psync._format.dtypes import BY_NAME
from p2psync._mirror import base_names, base_table
from p2psync._mirror.choice import Wish, choose
from p2psync._mirror.layout import Layout
from p2psync._mirror.listing import FILE, LINK, Entry, parent
from p2psync._mirror.listing import FOLDER as DIRECTORY
from p2psync._mirror.output import Output
from p2psync._mirror.source import read_source
from p2psync._mirror.work import read_journal
from p2psync._packing import pack, unpack_map
from p2psync._store.files import hash_cache
from p2psync._store.files.held import HeldFile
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
    return read_source(folder)


for _name, (_seed, _) in _FOLDERS.items():
    TARGETS[f"file:{Path(_name).name}"] = FuzzTarget(functools.partial(_read, _name), [_seed], REFUSALS)


def _legacy(state):
    torch.save(state, file := BytesIO(), _use_new_zipfile_serialization=False)
    return file.getvalue()


_STATE = {"w": torch.eye(3), "t": [torch.ones(2, 3).T, torch.nn.Parameter(torch.ones(2).half())], "p": Path("a")}


@target(_saved(_STATE), _SAFETENSORS)
def pieces_of_files(data):
    for name in ("model.pt", "model.safetensors"):
        cut = tensors.pieces_of(name, HeldFile.in_memory(memoryview(bytearray(data))))
        assert sum(piece.size for piece in cut) == len(data)
        assert all(piece.size > 0 and not piece.size % BY_NAME[piece.dtype].itemsize for piece in cut)


@target(_legacy(_STATE).removeprefix(torch_outline.LEGACY), errors=(ValueError,))
def outlines_of_pickles(data):
    """In the older format, where no checksum keeps a damaged pickle from being read."""
    list(
        tensors.named(torch_outline.read(HeldFile.in_memory(memoryview(bytearray(torch_outline.LEGACY + data)))).state)
    )


def _unpacked(**fields):
    listing = {"": Entry(DIRECTORY, 0o755), "d": Entry(DIRECTORY, 0o700), "d/e.py": Entry(FILE, 0o644, 1)}
    listing |= {"l": Entry(LINK, 0o777, target="d"), "model.pt": Entry(FILE, 0o600, 1 << 16, 5, "d/e.py")}
    cut = {"model.pt": [Piece(1 << 15), Piece(1 << 15, "float32", "w")]}
    layout = Layout(listing=listing, pieces=cut, digests=[KEY, KEY], version=KEY, **fields)
    return zstandard.decompress(layout.encode()[1:])


@target(
    _unpacked(origin=Origin(only_file="model.pt")),
    _unpacked(contents=Contents({"model.pt": Kind.TORCH}, frozenset(["model.pt"]), ("model.pt",), ("a",))),
)
def layouts(data):
    layout = Layout.decode(Layout().encode()[:1] + zstandard.compress(data))
    listings = [layout.listing]
    for name, trust in itertools.product(["out", "out.pt", "out.safetensors"], [False, True]):
        with contextlib.suppress(CheckpointError):
            listings.append(choose(layout, Wish(Path(name), trust)).listing)
    for listing in listings:
        assert all(os.path.normpath(f"/out/{path}") == f"/out/{path}" for path in listing if path)
        assert all(listing[parent(path)].kind is DIRECTORY for path in listing if "" in listing)


@target(Layout(unavailable="later").encode())
def compressed_layouts(data):
    Layout.decode(data)


@target(b'{"version": 1, "remove": ["a/b", "c"]}', errors=REFUSALS)
def journals_of_a_merge(data):
    assert all(os.path.normpath(f"/out/{path}") == f"/out/{path}" for path in read_journal(data, Path("journal")))


@target(pickle.dumps([Path("a")], 0), pickle.dumps({"a": b"b"}, 4), b"PK\x05\x06".ljust(22, b"\0"))
def sniffed_files(data):
    assert sniff.kind_of("data", BytesIO(data)) in Kind


@target(*map(_manifest_of, [{"w": torch.eye(3), "b": torch.ones(2).half()}, [torch.ones(5).byte(), torch.ones(2)]]))
def states_as_files(data):
    skeleton = manifest.parse(data).skeleton
    for kind in (Kind.SAFETENSORS, Kind.TORCH):
        with contextlib.suppress(*REFUSALS):
            Target(Wanted(kind, lambda whole: whole), skeleton)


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
    (output := Output(_followed, replace=False, follow=True)).work.record.parent.mkdir(exist_ok=True)
    output.work.record.write_bytes(data)
    keeping.worth_keeping(output.kept)
    output.check(listing := {_followed.name: Entry(FILE, 0)}, output.look(listing), list(listing), ())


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
    paths = os.fsdecode(data).split()  # the kernel allows no empty name, and none that is longer
    _look(Lookout(Memory()), [path for path in paths if all(0 < len(name) <= 255 for name in path.split("/"))])


@target(pack({"base": base_table.encode(["a/b"], [base_table.Row(0, 4, bytes(8), "float32", bytes(12))])}))
def tables_of_bases(data):
    try:
        told = unpack_map(data).get("base")
    except ValueError:
        return
    names, _ = base_table.decode(told)
    for name in filter(None, map(base_names.name_in, names)):
        assert name.count("/") <= 1 and os.path.normpath(f"/hub/{name}") == f"/hub/{name}"


@target(b'{"_name_or_path": "/hub/models--a--b/snapshots/c"}', b"---\nbase_model:\n- a/b\n---\n")
def names_of_bases(data):
    files = dict.fromkeys(["config.json", "README.md"], HeldFile.in_memory(memoryview(data)))
    assert all(base_names.name_in(name) == name for name in base_names.named_by(files, ["model.safetensors"]))
