"""Every call that worked on the release is still a valid call, and means the same."""

import json
import subprocess
import sys

import pytest

from tests.cli.conftest import ROOT
from tests.compat.stored import RELEASES


def released():
    return json.loads((RELEASES / "5186d99.json").read_text())


def breaks(old, new):
    for name, was in old.items():
        if name not in new:
            yield f"{name} is gone"
            continue
        yield from (f"{name} has lost: {trait}" for trait in was["traits"] if trait not in new[name]["traits"])
        now = new[name]["parameters"]
        for parameter, (position, default) in was["parameters"].items():
            if parameter not in now:
                yield f"{name} no longer takes {parameter}"
            elif position not in (None, now[parameter][0]) or default not in (None, now[parameter][1]):
                yield f"{name} has another position or default for {parameter}"
        added = now.keys() - was["parameters"].keys() - {"self"}  # a built-in's signature is unknown
        yield from (f"{name} now requires {parameter}" for parameter in added if now[parameter][1] is None)


@pytest.mark.heavy
def test_every_public_name_argument_flag_and_json_field_is_still_there():
    now = json.loads(subprocess.check_output([sys.executable, "-m", "tests.compat.surface"], cwd=ROOT))
    assert list(breaks(released(), now)) == []


def test_each_kind_of_break_is_noticed():
    new = released()
    del new["p2psync.Report.wire_bytes"], new["p2psync.Node"]["parameters"]["reseed"]
    new["p2psync.Node.fetch"]["parameters"] |= {"ticket": (2, None), "name": (None, "'other'"), "more": (None, None)}
    new["p2psync.StalledError"]["traits"].remove("SyncError")
    new["p2psync fetch"]["traits"].remove("--output VALUE")
    new["p2psync fetch"]["traits"].remove(".wire_bytes")
    assert len(list(breaks(released(), new))) == 8
