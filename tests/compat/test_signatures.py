"""Every call that worked on the release is still a valid call, and means the same."""

import pytest

from bench.torchft_env import torchft_path

pytestmark = pytest.mark.heavy


def breaks(old, new):
    for name, was in old.items():
        if name not in new:
            yield f"{name} is gone"
            continue
        yield from (f"{name} has lost: {trait}" for trait in was["traits"] - new[name]["traits"])
        now = new[name]["parameters"]
        for parameter, (position, default) in was["parameters"].items():
            if parameter not in now:
                yield f"{name} no longer takes {parameter}"
            elif position not in (None, now[parameter][0]) or default not in (None, now[parameter][1]):
                yield f"{name} has another position or default for {parameter}"
        added = now.keys() - was["parameters"].keys() - {"self"}  # a built-in's signature is unknown
        yield from (f"{name} now requires {parameter}" for parameter in added if now[parameter][1] is None)


@pytest.mark.parametrize("module", ["p2psync", "p2psync.hivemind", "p2psync.torchft"])
def test_every_public_name_and_argument_is_still_there(process, monkeypatch, module):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    program = ("replica", *torchft_path()) if module == "p2psync.torchft" else ("surface",)
    old, new = (process(build, *program).describe_module(module) for build in ("old", "new"))
    assert old and list(breaks(old, new)) == []


def test_each_kind_of_break_is_noticed(process):
    old, new = (process("old", "surface").describe_module("p2psync") for _ in range(2))
    del new["Report.wire_bytes"], new["Node"]["parameters"]["reseed"]
    new["Node.fetch"]["parameters"] |= {"ticket": (2, None), "name": (None, "'other'"), "more": (None, None)}
    new["StalledError"]["traits"].remove("SyncError")
    assert len(list(breaks(old, new))) == 6
