"""A run's public host in the lab, and peers at its homes."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.hivemind.process import CALL_TIMEOUT_S

PAIR = {"target_group_size": 2, "min_matchmaking_time": 3, "request_timeout": 2}


def start_public_host(site, *options):
    """The process of `p2psync relay --hivemind`, and what it printed."""
    command = [sys.executable, "-m", "p2psync", "relay", "--hivemind", "--json", "--listen", ":7100", *options]
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}  # the installed hivemind, whichever the peers run
    process = site.spawn(*command, env=env, stdout=subprocess.PIPE, text=True)
    return process, json.loads(process.stdout.readline())


def average(peer):
    peer.averager.step(timeout=CALL_TIMEOUT_S / 2)
    return peer.averager.last_round


def average_together(*peers):
    return [call.result() for call in [peer.begin(average) for peer in peers]]


def path_of_load(donor, joiner):
    assert joiner.load()[1] == donor.tensors()
    (source,) = joiner.report().sources
    return source.path
