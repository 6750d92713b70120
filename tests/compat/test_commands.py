"""The commands of both builds work together, and keep their flags and their JSON."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import assert_same, noise

pytestmark = pytest.mark.heavy

LOOPBACK = ("--listen", "127.0.0.1:0")
WEIGHTS = {"a": noise(3), "b": torch.arange(6.0).reshape(2, 3)}


@pytest.fixture
def sides(pair, builds):
    return [builds[name].environment() for name in pair]


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_folder_arrives_byte_for_byte(cli, sides):
    (model := cli.folder / "model").mkdir()
    shards = {f"model-0000{number}-of-00002.safetensors": name for number, name in enumerate(WEIGHTS, 1)}
    for file, name in shards.items():
        save_file({name: WEIGHTS[name]}, model / file, {"format": "pt"})
    index = {"metadata": {}, "weight_map": {name: file for file, name in shards.items()}}
    (model / "model.safetensors.index.json").write_text(json.dumps(index))
    (model / "config.json").write_text('{"model_type": "gpt2"}')
    _, ticket = cli.serve("model", env=sides[0])
    cli.run("fetch", ticket, "-o", "copy", env=sides[1])
    assert contents(cli.folder / "copy") == contents(model)


def test_a_torch_file_is_handed_to_a_listening_fetch(cli, sides):
    torch.save(state := {"model": WEIGHTS, "step": 4}, cli.folder / "run.pt")
    fetch, ticket = cli.serve("-o", "copy.pt", command="fetch", env=sides[1])
    cli.run("serve", "run.pt", "--to", ticket, *LOOPBACK, env=sides[0])
    assert fetch.wait() == 0
    assert_same(torch.load(cli.folder / "copy.pt"), state)


def test_a_program_fetches_a_served_file_and_the_command_a_published_state(cli, sides, peers):
    save_file(WEIGHTS, cli.folder / "model.safetensors")
    _, ticket = cli.serve("model.safetensors", env=sides[0])
    peers[1].open_node()
    assert_same(dict(sorted(peers[1].fetch(ticket)["state"].items())), WEIGHTS)

    ticket = peers[0].open_node()
    peers[0].call("publish", WEIGHTS)
    cli.run("fetch", ticket, "-o", "copy.safetensors", env=sides[1])
    assert_same(dict(sorted(load_file(cli.folder / "copy.safetensors").items())), WEIGHTS)


def test_a_link_is_measured_between_the_two(cli, sides):
    _, ticket = cli.serve("--size", "4MB", command="bench", env=sides[0])
    result = json.loads(cli.run("bench", ticket, "--json", env=sides[1]).stdout)
    assert result["total_bytes"] == 4_000_000 and result["p2psync_rate"] > 0 and result["plain_tcp_rate"] > 0


@pytest.mark.parametrize("command", ["serve", "fetch", "bench", "relay", "doctor"])
def test_every_flag_is_still_there(cli, builds, command):
    def flags(build):
        """Each with whether it takes a value."""
        text = cli.run(command, "--help", env=builds[build].environment()).stdout.partition("Options:")[2]
        lines = re.findall(r"^  ((?:-[\w-]+,? ?)+)( ?[A-Z\[<])?", text, re.MULTILINE)
        return {(flag, bool(value)) for names, value in lines for flag in re.findall(r"-[\w-]+", names)}

    assert ("--json", False) in flags("old") and ("--listen", True) in flags("old")
    assert flags("old") <= flags("new")


def fields(value, path=""):
    """Each field's path and type. The checks of the doctor go by their names."""
    if isinstance(value, dict):
        path += str(value.get("check", ""))
        return {found for key, item in value.items() for found in fields(item, f"{path}.{key}")}
    if isinstance(value, list):
        return {(path, list)} | {found for item in value for found in fields(item, f"{path}[]")}
    return {(path, str if value is None else type(value))}


def test_every_json_field_is_still_there(cli, builds):
    save_file(WEIGHTS, cli.folder / "model.safetensors")

    def printed(build):
        env = builds[build].environment()
        relay = json.loads(cli.serve("--json", command="relay", env=env)[1])
        served = json.loads(cli.serve("model.safetensors", "--relay", relay["ticket"], "--json", env=env)[1])
        commands = {
            "fetch": (served["ticket"], "-o", f"{build}.safetensors", *LOOPBACK),
            "doctor": (served["ticket"], "--relay", relay["ticket"], *LOOPBACK),
            "bench": ("--size", "4MB"),
        }
        results = {name: json.loads(cli.run(name, *args, "--json", env=env).stdout) for name, args in commands.items()}
        return fields({"relay": relay, "serve": served, **results})

    old = printed("old")
    assert (".fetch.wire_bytes", int) in old
    assert old - printed("new") == set()
