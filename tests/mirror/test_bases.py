"""Given a model that both sides have, only the differences from it travel."""

import contextlib
import functools
import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from p2psync._errors import ProtocolError
from p2psync._mirror import base_names, base_table
from p2psync._mirror.base import Bases
from p2psync._mirror.copy import offer, receive
from tests.support import assert_same, without_torch

NAME = "maker/model"
# Of their size. Alone, these weights take 0.67.
AS_DIFFERENCES, ALONE = 0.36, 0.6


@functools.cache
def pretrained(seed=0):
    generator = torch.Generator().manual_seed(seed)
    shapes = {"embed.weight": (3000, 256)}
    for layer in range(3):
        shapes |= {f"layers.{layer}.{name}": shape for name, shape in [("up", (600, 256)), ("small", (256, 100))]}
        shapes[f"layers.{layer}.norm.weight"] = (256,)
    return {name: torch.randn(shape, generator=generator) / 50 for name, shape in shapes.items()}


def tuned(weights, dtype=torch.bfloat16, seed=1):
    generator = torch.Generator().manual_seed(seed)
    return {name: (it + torch.randn(it.shape, generator=generator) / 5000).to(dtype) for name, it in weights.items()}


def save(folder, weights, *, shards=1, prefix="", dtype=None, suffix="safetensors"):
    folder.mkdir(parents=True, exist_ok=True)
    for shard in range(shards):
        part = {prefix + name: it.to(dtype or it.dtype) for name, it in list(weights.items())[shard::shards]}
        path = folder / f"{'model' if shards == 1 else shard}.{suffix}"
        save_file(part, path) if suffix == "safetensors" else torch.save(part, path)
    return folder


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def add(weights, name=NAME, revision="abc", is_main=True):
        model = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
        blob = save(model / "blobs" / revision, weights) / "model.safetensors"
        (snapshot := model / "snapshots" / revision).mkdir(parents=True)
        (snapshot / blob.name).symlink_to(os.path.relpath(blob, snapshot))
        if is_main:
            (model / "refs").mkdir(exist_ok=True)
            (model / "refs" / "main").write_text(revision)
        return snapshot

    return add


@pytest.fixture
def copy(make_node, tmp_path):
    """Gives the share of the source's size that travelled. The copy must be exact."""

    def run(source, at_sender=(), at_receiver=(), *, meanwhile=lambda: None, to=tmp_path / "copy"):
        sender, receiver = make_node(compression="on"), make_node(listen=None)
        with offer(sender, str(source), base=list(map(str, at_sender)), tell=run.told.append):
            receiver.fetch(sender.ticket, name="p2psync.layout")
            meanwhile()
            [_] = receive(receiver, [sender.ticket], str(to), base=list(map(str, at_receiver)), tell=run.told.append)
            moved = max(it.wire_bytes for it in sender.receivers("p2psync.files"))
        files = [path for path in source.rglob("*") if path.is_file()]
        assert all((to / path.relative_to(source)).read_bytes() == path.read_bytes() for path in files)
        return moved / sum(path.stat().st_size for path in files)

    run.told = []
    return run


@pytest.mark.parametrize(
    ("as_tuned", "at_sender", "at_receiver"),
    [
        pytest.param({}, {}, {}, id="a float32 base"),
        pytest.param({"shards": 2}, {"shards": 3}, {"dtype": torch.bfloat16}, id="other shards and dtypes"),
        pytest.param({"prefix": "_orig_mod.bert."}, {}, {"prefix": "any."}, id="a head's prefix"),
        pytest.param({}, {"prefix": "model."}, {}, id="a prefix in the base"),
        pytest.param({"suffix": "bin"}, {"suffix": "pt"}, {}, id="torch's files"),
    ],
)
def test_tensors_are_matched_by_name(copy, tmp_path, as_tuned, at_sender, at_receiver):
    source = save(tmp_path / "tuned", tuned(pretrained()), **as_tuned)
    here, there = save(tmp_path / "a", pretrained(), **at_sender), save(tmp_path / "b", pretrained(), **at_receiver)
    assert copy(source, [here], [there]) < AS_DIFFERENCES


def test_frozen_tensors_added_tokens_and_a_new_head(copy, tmp_path):
    weights = {name: it.half() for name, it in pretrained().items()}
    weights["embed.weight"] = torch.cat([weights["embed.weight"], torch.randn(3, 256).half()])
    weights["head.weight"] = torch.randn(2, 77).half()
    base = save(tmp_path / "base", pretrained())
    assert copy(save(tmp_path / "tuned", weights), [base], [base]) < 0.01


def test_the_parts_of_a_pipeline_keep_to_their_own_folders(copy, tmp_path):
    for seed, part in enumerate(["text_encoder", "text_encoder_2"]):
        save(tmp_path / "base" / part, pretrained(seed))
        save(tmp_path / "tuned" / part, tuned(pretrained(seed)))
    assert copy(tmp_path / "tuned", [tmp_path / "base"], [tmp_path / "base"]) < AS_DIFFERENCES


@pytest.mark.parametrize("fault", ["another model", "one element", "gone meanwhile", "none"])
@pytest.mark.parametrize("side", [0, 1])
def test_a_base_that_differs_costs_only_bytes(copy, tmp_path, fault, side):
    bases = [save(tmp_path / name, pretrained()) for name in "ab"]
    remove = functools.partial(shutil.rmtree, bases[side], ignore_errors=True)
    if fault == "another model":
        save(bases[side], pretrained(7))
    elif fault == "one element":
        (weights := {name: it.clone() for name, it in pretrained().items()})["layers.0.up"][0, 0] = 1
        save(bases[side], weights)
    elif fault == "none":
        remove()
    source = save(tmp_path / "tuned", tuned(pretrained()))
    share = copy(source, bases[:1], bases[1:], meanwhile=remove if fault == "gone meanwhile" else tuple)
    assert AS_DIFFERENCES / 2 < share < 0.45 if fault == "one element" else ALONE < share < 0.7
    assert fault != "none" or any("whole" in sentence for sentence in copy.told)


def test_a_stale_copy_that_the_sender_lacks_does_not_hide_the_base(copy, tmp_path):
    base = save(tmp_path / "base", pretrained())
    save(tmp_path / "copy", tuned(pretrained(), seed=2))
    assert copy(save(tmp_path / "tuned", tuned(pretrained())), [base], [base]) < AS_DIFFERENCES


def test_an_earlier_checkpoint_that_both_have_is_the_nearer_base(copy, tmp_path):
    base, first = save(tmp_path / "base", pretrained()), tuned(pretrained())
    for run in ("run", "copy"):
        save(tmp_path / run / "checkpoint-100", first)
    for weights in first.values():
        weights.view(-1).view(torch.int16)[::100] += 1
    save(tmp_path / "run" / "checkpoint-200", first)
    assert copy(tmp_path / "run", [base], [base]) < 0.02


def test_a_name_stands_for_the_main_branch_and_the_receiver_needs_no_option(copy, hub, tmp_path):
    hub(pretrained())
    hub(pretrained(7), revision="newer", is_main=False)
    assert copy(save(tmp_path / "tuned", tuned(pretrained())), [NAME]) < AS_DIFFERENCES
    assert copy.told == [f"The sender's base is {NAME}.", f"Moving the differences from {NAME}."]


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("config.json", json.dumps({"_name_or_path": NAME})),
        ("config.json", json.dumps({"_name_or_path": "model"})),
        ("config.json", json.dumps({"_name_or_path": "/elsewhere/hub/models--maker--model/snapshots/f00/"})),
        ("README.md", f"---\nlicense: mit\nbase_model:\n- other/one\n- {NAME}\ntags:\n- x\n---\n"),
        ("README.md", f"---\r\nbase_model: '{NAME}'\r\n---\r\n"),
    ],
)
def test_a_base_that_the_checkpoint_names_is_found_unasked(copy, hub, tmp_path, file, text):
    hub(pretrained())
    (save(tmp_path / "tuned", tuned(pretrained())) / file).write_text(text)
    assert copy(tmp_path / "tuned") < AS_DIFFERENCES


@pytest.mark.parametrize(
    ("variables", "folder"),
    [
        ({"HF_HUB_CACHE": "/a", "HF_HOME": "/b"}, "/a"),
        ({"HUGGINGFACE_HUB_CACHE": "/a"}, "/a"),
        ({"HF_HOME": "~/b", "HOME": "/home"}, "/home/b/hub"),
        ({"XDG_CACHE_HOME": "/c"}, "/c/huggingface/hub"),
        ({"HOME": "/home"}, "/home/.cache/huggingface/hub"),
    ],
)
def test_the_cache_is_where_the_hub_library_has_it(monkeypatch, variables, folder):
    for name in ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert str(base_names.cache_folder()) == folder


@pytest.mark.parametrize("said", ["{folder}", "private", "../private", "x/../../../private", "*", "maker/*"])
def test_neither_a_checkpoint_nor_a_peer_can_name_a_path(copy, hub, tmp_path, monkeypatch, said):
    """The receiver is told the name by a sender that does have the weights."""
    monkeypatch.chdir(tmp_path)
    hub(pretrained())
    said = said.format(folder=save(tmp_path / "private", pretrained()))
    source = save(tmp_path / "tuned", tuned(pretrained()))
    (source / "config.json").write_text(json.dumps({"_name_or_path": said}))
    assert copy(source) > ALONE and not copy.told

    encode = base_table.encode
    monkeypatch.setattr(base_table, "encode", lambda _, rows: encode([said], rows))
    assert copy(source, [NAME], to=tmp_path / "again") > ALONE


def test_a_checkpoint_cannot_make_its_sender_mention_an_unrelated_model(copy, hub, tmp_path):
    hub(pretrained())
    (save(tmp_path / "planted", tuned(pretrained(7))) / "config.json").write_text(json.dumps({"_name_or_path": NAME}))
    assert copy(tmp_path / "planted") > ALONE and not copy.told


def test_tags_that_another_sender_made_open_no_model(copy, hub, tmp_path, monkeypatch):
    hub(pretrained())
    honest = Bases.offer
    monkeypatch.setattr(Bases, "offer", lambda self, files, stream, key: honest(self, files, stream, bytes(32)))
    assert copy(save(tmp_path / "tuned", tuned(pretrained())), [NAME]) > ALONE
    assert not any("Moving" in sentence for sentence in copy.told)


@pytest.mark.parametrize("told", [1, [[], [], b"x"], [[1], [], b""], [[], ["no"], b""], [[], [], bytes(37)]])
def test_a_malformed_table_is_refused(told):
    with pytest.raises(ProtocolError, match="its base is malformed"):
        base_table.decode(told)


def test_a_follower_gets_its_first_checkpoint_by_the_base(make_node, tmp_path):
    base, sender = [str(save(tmp_path / "base", pretrained()))], make_node(compression="on")
    source = save(tmp_path / "run" / "checkpoint-1", tuned(pretrained())) / "model.safetensors"
    os.utime(source, (0, 0))
    with offer(sender, str(tmp_path / "run"), follow=True, base=base):
        versions = receive(make_node(listen=None), [sender.ticket], str(tmp_path / "copy"), follow=True, base=base)
        with contextlib.closing(versions):
            assert next(versions).summary()["wire_bytes"] < AS_DIFFERENCES * source.stat().st_size
    assert (tmp_path / "copy" / source.name).read_bytes() == source.read_bytes()


@pytest.mark.heavy
def test_serve_and_fetch_need_no_torch_to_cast_a_base(cli, hub, tmp_path):
    source, env = save(tmp_path / "tuned", tuned(pretrained())), without_torch(tmp_path / "modules")
    hub(pretrained())
    save(tmp_path / "base", pretrained(), shards=2)
    _, ticket = cli.serve("tuned", "--base", "base", "--compression", "on", env=env)
    report = json.loads(cli.run("fetch", ticket, "-o", "got", "--base", NAME, "--trust", "--json", env=env).stdout)
    assert report["wire_bytes"] < AS_DIFFERENCES * report["total_bytes"]
    assert (tmp_path / "got" / "model.safetensors").read_bytes() == (source / "model.safetensors").read_bytes()


@pytest.mark.heavy
@pytest.mark.parametrize(("suffix", "output"), [("safetensors", "got.pt"), ("bin", "got"), ("bin", "got.safetensors")])
def test_weights_that_are_saved_anew_come_as_differences_too(cli, hub, tmp_path, suffix, output):
    hub(pretrained())
    save(tmp_path / "tuned", weights := tuned(pretrained()), suffix=suffix)
    _, ticket = cli.serve("tuned", "--base", NAME, "--compression", "on")
    report = json.loads(cli.run("fetch", ticket, "-o", output, "--json").stdout)
    assert report["wire_bytes"] < AS_DIFFERENCES * report["total_bytes"]
    path = tmp_path / output if "." in output else tmp_path / output / "model.bin"
    got = load_file(path) if output.endswith("safetensors") else torch.load(path)
    assert_same(dict(sorted(got.items())), dict(sorted(weights.items())))


@pytest.mark.heavy
def test_serve_and_fetch_refuse_a_base_that_is_not_there(cli, donor, tmp_path):
    save(tmp_path / "tuned", {"w": torch.ones(1)})
    (tmp_path / "empty").mkdir()
    assert "no model in" in cli.fails("serve", "tuned", "--base", "maker/typo", "--listen", "127.0.0.1:0")
    assert "holds no weights" in cli.fails("fetch", donor.ticket, "-o", "got", "--base", "empty")
    assert not list(tmp_path.glob("*got*"))
