"""Forming the job and running this machine's ranks, again after a failure if restarts are left."""

from __future__ import annotations

import dataclasses
import signal
from collections.abc import Callable, Sequence

import torch

from p2psync._collectives.job import roster as rosters
from p2psync._collectives.job.matching import name_ranks
from p2psync._collectives.job.roster import Terms
from p2psync._node import api
from p2psync.distributed._client import form_job
from p2psync.distributed._launcher.ranks import WARNINGS, Ranks


def launch(core: api.Core, terms: Terms, command: Sequence[str], say: Callable[[str], object]) -> int:
    """Returns the exit status: 0, or that of the rank that failed first, on whichever machine."""
    torch.set_num_threads(1)  # the cores are the ranks'
    for number in WARNINGS:  # they are for the ranks, and must not end a launcher that has none running
        signal.signal(number, lambda *_: None)
    while True:
        job, roster = form_job(core, terms, say)
        ranks = Ranks(job, roster, command)
        try:
            say(f"Starting {name_ranks(rosters.ranks_of(roster, roster.place))} of {sum(roster.ranks)}.")
            ranks.run()
        finally:
            core.run(job.close)
        if job.failure is None and ranks.signal and not job.operations.have_all_left:
            say("error: this launcher was stopped before the other machines' ranks had finished.")
            return 128 + ranks.signal
        if job.failure is None:
            if len(roster.ranks) > 1 and not ranks.has_called:
                say("warning: this machine's ranks made no collective with the other machines, so they ran alone.")
            return 0
        say(f"error: {job.failure}")
        if ranks.signal or roster.attempt >= roster.restarts:
            return job.status
        say(f"Restarting every rank, which is restart {roster.attempt + 1} of {roster.restarts}.")
        say("A machine that has stopped can join again, with the same command and the same ticket.")
        terms = dataclasses.replace(terms, place=roster.place, attempt=roster.attempt + 1)
