"""What is secret stays at the donor, and what is private stays private. Every key here is made up."""

import argparse
import base64
import itertools
import json
import os
import re
from random import Random

import pytest
import torch
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

import p2psync
from p2psync._checkpoints import CheckpointError, names
from tests.checkpoints.support import carry, files, read, run_fetch
from tests.checkpoints.test_usable_copies import SAFE, TORCH, make, saved

TOKEN = "hf_" + "aB" * 17
KEY, BINARY_KEY = (
    Ed25519PrivateKey.generate().private_bytes(form, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    for form in (serialization.Encoding.PEM, serialization.Encoding.DER)
)


@pytest.fixture(autouse=True)
def _usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def test_secrets_are_withheld_by_name_or_by_contents_unless_they_are_asked_for(tmp_path):
    secret = {"id_rsa": b"x", "hf_token.txt": b"x", "prod.env": b"x", "deploy/notes": KEY}
    secret |= {"account.json": {"private_key": KEY.decode()}, "train.log": b"line\n" * 500_000 + TOKEN.encode()}
    secret |= {"training_args.bin": saved(torch.save, argparse.Namespace(hub_token=TOKEN))}
    secret |= {"server.der": BINARY_KEY, "hydra.yaml": b"wandb:\n  api_key: " + b"a1" * 20}
    secret |= {"setup.txt": b"wandb login " + b"a1" * 20, "calls.json": {"text": "key:\nsk-" + "aB1" * 16}}
    harmless = {"tokenizer.json": {TOKEN: 1}, "tokenizer_config.json": {"eos_token": "</s>"}, "tokens.txt": b"a"}
    harmless |= {"special_tokens_map.json": {}, "id_rsa.pub": b"x", "README.md": b"hf_" + b"x" * 34 + b" p2ps1..."}
    harmless |= {"config.json": {"_name_or_path": "multitask-proj-Llama-3-8B-Instruct-lr-3e-4-batch-256-warmup"}}
    harmless |= {
        "ids.csv": b"task-" + b"a1" * 32,
        "images.jsonl": base64.urlsafe_b64encode(Random(0).randbytes(3 << 20)),
    }
    harmless |= {"run.yaml": b"logger: wandb\ncommit: " + b"a1" * 20}
    source = make(tmp_path / "in", {"model.safetensors": SAFE, ".env": b"A=1", **secret, **harmless})
    with p2psync.Node(listen="127.0.0.1:0", identity=source / "relay.json") as node:
        (source / "serve.out").write_text(f"{node.ticket}\n")
    assert read(source).checkpoint.withheld.keys() == {*secret, "relay.json", "serve.out"}
    carry(source, tmp_path / "out", trust=True)
    assert files(tmp_path / "out").keys() == {"model.safetensors", *harmless}
    carry(source, tmp_path / "more", trust=True, secrets=["notes", str(source / "id_rsa"), ".env", "*"])
    assert files(tmp_path / "more").keys() - files(tmp_path / "out").keys() == {"deploy/notes", "id_rsa", ".env"}


@pytest.mark.parametrize("name", ["config.json", "last.ckpt"])
def test_a_secret_in_a_file_that_is_needed_refuses_the_folder(tmp_path, name):
    held = {"token": TOKEN} if name.endswith(".json") else saved(torch.save, {"w": torch.ones(1), "token": TOKEN})
    source = make(tmp_path, {"model.safetensors": SAFE, name: held})
    with pytest.raises(CheckpointError, match=f"holds an access token.*--share-secret {name}") as caught:
        read(source)
    assert TOKEN not in str(caught.value) and name in read(source, secrets=[name]).held


def test_serve_says_what_it_withholds_and_accounts_for_the_rest(cli, tmp_path):
    results = {f"eval_{number}.json": {} for number in range(30)}
    make(tmp_path / "in", {"model.safetensors": SAFE, "zebra.txt": b"", "id_rsa": KEY, "a.key": KEY, **results})
    server, ticket = cli.serve("in", "--share-secret", "in/a.key")
    shared, withheld = itertools.islice(server.stderr, 2)
    assert shared.endswith(": a.key, eval_*.json (30 files), model.safetensors, zebra.txt\n")
    assert "Withheld as secret: id_rsa (a private key)." in withheld
    run_fetch([ticket], tmp_path / "out")
    assert [path for path, held in files(tmp_path / "out").items() if held == KEY] == ["a.key"]


def test_asking_for_one_save_with_a_secret_asks_for_the_next_too(backup):
    backup.restart(secrets=["epoch=1-loss=0.52.ckpt"])
    for name in ("epoch=1-loss=0.52.ckpt", "epoch=2-loss=0.4.ckpt"):
        torch.save({"w": torch.rand(1), "token": TOKEN}, backup.run / name)
        assert backup.look() == name


def test_a_summary_of_many_files_counts_each_once():
    paths = [f"{folder}/{a}{b}.png" for folder in "xy" for a in "abcdefg" for b in "hijklmn"] + list("abcdefghij")
    groups = names.accounted(paths).split(", ")
    assert len(groups) == 12 and sum(int((re.findall(r"(\d+) files", it) or [1])[0]) for it in groups) == len(paths)


def modes(top):
    return {str(path.relative_to(top)): path.stat().st_mode & 0o7777 for path in [top, *top.rglob("*")]}


def test_a_copy_is_no_more_open_than_its_original_and_gains_no_rights(tmp_path):
    source = make(tmp_path / "in", {"model.safetensors": SAFE, "optimizer.pt": TORCH, "a/b": b"", "c": b"", "d": b""})
    given = {".": 0o750, "model.safetensors": 0o600, "optimizer.pt": 0o640, "a": 0o700, "a/b": 0o444, "c": 0o6777}
    for path, mode in given.items():
        (source / path).chmod(mode)
    carry(source, tmp_path / "out")
    assert modes(tmp_path / "out") == given | {"a/b": 0o644, "c": 0o644, "d": 0o644}
    (tmp_path / "out/d").chmod(0o600)
    (tmp_path / "out").chmod(0o755)
    carry(source, tmp_path / "out", force=True)
    assert modes(tmp_path / "out") == given | {"a/b": 0o644, "c": 0o644, "d": 0o600}


@pytest.mark.parametrize("private", [".", "model.safetensors"])
def test_a_single_output_is_as_private_as_what_it_was_made_from(tmp_path, private):
    source = make(tmp_path / "in", {"model.safetensors": SAFE})
    (source / private).chmod(0o700)
    (tmp_path / "old.pt").touch()
    for output in ("new.safetensors", "old.pt"):
        carry(source, tmp_path / output, force=True)
        assert modes(tmp_path / output) == {".": 0o600}


def test_a_backup_of_a_private_run_is_private_and_so_is_all_that_is_beside_it(backup):
    backup.run.chmod(0o700)
    for step in (2, 1):
        make(backup.run, {f"step_{step}/model.pt": saved(torch.save, {"w": torch.tensor(step)})})
        backup.look()
    for name in ("backup", "backup.kept", "backup.kept/1-step-2", ".backup.p2psync"):
        assert modes(backup.path.parent / name)["."] == 0o700


def test_a_disk_that_refuses_modes_takes_the_files_and_is_named(tmp_path, monkeypatch, caplog):
    def refuse(*_, **__):
        raise PermissionError

    source = make(tmp_path / "in", {"model.safetensors": SAFE, "config.json": json.dumps({}).encode()})
    (source / "config.json").chmod(0o600)
    (tmp_path / "out").mkdir(0o700)
    monkeypatch.setattr(os, "chmod", refuse)
    for force in (False, True):
        carry(source, tmp_path / "out", force=force)
    assert files(tmp_path / "out") == files(source) and "keeps from them: config.json" in caplog.text
