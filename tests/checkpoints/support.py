"""Carrying checkpoints between real nodes, by the commands' own code."""

import contextlib
import io
import json
import os

import torch

import p2psync
from p2psync._checkpoints.sink.output import Output
from p2psync._checkpoints.source.read import read_checkpoint
from p2psync._cli import fetch
from p2psync._cli.offering import Offering

WEIGHTS = {"a": torch.arange(6.0).reshape(2, 3), "b": torch.arange(3, dtype=torch.bfloat16)}


class RunsCode:
    def __init__(self, witness):
        self.witness = str(witness)

    def __reduce__(self):
        return os.mkdir, (self.witness,)


def run_fetch(tickets, target, *, force=False, **flags):
    """What `fetch --json` prints."""
    output = Output(target, replace=force)
    with output.claimed(), contextlib.redirect_stdout(io.StringIO()) as printed:
        fetch.run(tickets, output, {"listen": None}, fetch.Flags(as_json=True, **flags))
    return json.loads(printed.getvalue())


def carry(source, target, *, from_disk=False, exclude=(), **flags):
    checkpoint = read_checkpoint(source, exclude=exclude, share=0 if from_disk else 0.5)
    with p2psync.Node(listen="127.0.0.1:0") as donor:
        Offering(donor).publish(checkpoint)
        return run_fetch([donor.ticket], target, **flags)


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
