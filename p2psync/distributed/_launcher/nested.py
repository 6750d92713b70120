"""Recognising another launcher in a rank's place.

The processes that it starts would not be the job's ranks: each machine would train alone, or wait for ever. It may be
the command itself, a process that the script starts, or a function that the script calls.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import re
import shlex
import sys
import threading
import traceback
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from p2psync._errors import SyncError
from p2psync._text import printable

# Each takes longer than this to import torch.
LOOK_EVERY_S = 0.25

_TORCHRUN, _ACCELERATE, _DEEPSPEED = "torchrun", "accelerate launch", "deepspeed"
# How a program's path ends, or a module's name.
_PROGRAMS = {
    _TORCHRUN: r"torchrun|torch[./]distributed[./](run|launch)(\.py)?",
    _ACCELERATE: r"accelerate[ -]launch|accelerate[./]commands[./](launch(\.py)?|accelerate_cli(\.py)? launch)",
    _DEEPSPEED: r"deepspeed(\.pt)?|ds|deepspeed[./]launcher[./](runner|launch)(\.py)?",
}
_FUNCTIONS = {
    ("torch.distributed.launcher.api", "launch_agent"): _TORCHRUN,
    ("accelerate.commands.launch", "launch_command"): _ACCELERATE,
    ("deepspeed.launcher.runner", "main"): _DEEPSPEED,
}
_RANKS = re.compile(r"--(?:nproc[-_]per[-_]node|num_gpus|num[-_]processes)[= ](\w+)")
# Accelerate's number of processes is then that of all machines together.
_MACHINES = re.compile(r"--num[-_]machines[= ](?!1\b)")
_CONFIG = re.compile(r"--config[-_]file[= ](\S+)")
_SHELL = re.compile(rb"#![^\n]*\b(ba|da|k|z)?sh\b")
_SCRIPT_BYTES = 1 << 16

# Each package's attribute of this name is a function.
_spawn: Any = importlib.import_module("torch.multiprocessing.spawn")
_rendezvous: Any = importlib.import_module("torch.distributed.rendezvous")
_run_spawned = _spawn._wrap


def in_command(command: Sequence[str]) -> str | None:
    """Why these arguments of Python's cannot be a rank, if they cannot."""
    if re.fullmatch(r"python[\d.]*", os.path.basename(command[0])) and not os.path.isdir(command[0]):
        return _in_words(command[1:]) or f"`p2psync run` starts Python itself. Leave `{printable(command[0])}` out."
    if not os.path.isdir(command[0]) and (refusal := _in_words(command)):
        return refusal
    if not (os.path.isfile(command[0]) and os.access(command[0], os.R_OK)):
        return None
    with open(command[0], "rb") as file:
        text = file.read(_SCRIPT_BYTES)
    if not (command[0].endswith(".sh") or _SHELL.match(text)):
        return None
    for line in text.decode(errors="replace").replace("\\\n", " ").splitlines():
        words = line.partition("#")[0].split()
        for start in range(min(len(words), 32)):  # after `exec`, `python`, or some variables
            if refusal := _in_words(words[start:]):
                return f"{printable(command[0])} is a shell script, and {refusal}"
    return f"{printable(command[0])} is a shell script. Put `p2psync run` into it, in front of the Python file."


def in_sessions(sessions: Collection[int]) -> str | None:
    for process in filter(str.isdecimal, os.listdir("/proc") if sessions else ()):
        with contextlib.suppress(OSError):  # it has ended
            if os.getsid(int(process)) in sessions:
                python, *words = os.fsdecode(Path(f"/proc/{process}/cmdline").read_bytes()).rstrip("\0").split("\0")
                if "python" in os.path.basename(python) and (refusal := _in_words(words)):
                    return refusal
    return None


def in_main_thread() -> str | None:
    frames = traceback.walk_stack(sys._current_frames().get(threading.main_thread().ident or 0))
    for frame, _ in reversed(list(frames)):  # Accelerate calls torchrun
        if name := _FUNCTIONS.get((frame.f_globals.get("__name__", ""), frame.f_code.co_name)):
            return _refusal(name, sys.argv[1:])
    return None


def refuse_spawned_ranks() -> None:
    """The children of `torch.multiprocessing.spawn` may do anything but meet in the job's store."""
    _spawn._wrap = _run_as_no_rank


def _run_as_no_rank(*arguments: object) -> None:
    uses_the_jobs_store = _rendezvous._torchelastic_use_agent_store

    def refuse() -> bool:
        if uses_the_jobs_store():
            raise SyncError(
                "a process that the script spawns is not one of this job's ranks. Call its function directly, with "
                "RANK and WORLD_SIZE from the environment, and give `p2psync run` --nproc-per-node. For a separate "
                "group on this machine, remove TORCHELASTIC_USE_AGENT_STORE from the environment and use another port."
            )
        return False

    _rendezvous._torchelastic_use_agent_store = refuse
    _run_spawned(*arguments)


def _in_words(words: Sequence[str]) -> str | None:
    start = next((index for index, word in enumerate(words) if not word.startswith("-")), len(words))
    for count in (1, 2):
        program = " ".join(word.replace(" ", "_") for word in words[start : start + count])
        for name, pattern in _PROGRAMS.items():
            if re.fullmatch(rf"(\S*/)?({pattern})", program):
                return _refusal(name, words[start + count :])
    return None


def _refusal(name: str, arguments: Sequence[str]) -> str:
    """The script's arguments may hold secrets, and this goes to every machine."""
    script, options, has_more = "SCRIPT", arguments, True
    for index, word in enumerate(arguments):
        is_module = index > 0 and arguments[index - 1] in ("-m", "--module") and not word.startswith("-")
        if is_module or word.endswith(".py"):
            script, options = shlex.join([*["-m"] * is_module, word]), arguments[:index]
            has_more = index + 1 < len(arguments)
            break
    given = " ".join(options)
    ranks = match[1] if (match := _RANKS.search(given)) and not _MACHINES.search(given) else "auto"
    command = printable(f"p2psync run --nproc-per-node {ranks} {script}{' ARGUMENTS' * has_more}", 400)
    advice = f"`{name}` is a launcher too, and what it starts would not be this job's ranks. Leave it out: {command}"
    advice += " (with --nnodes or --join as before)."
    if name == _ACCELERATE:
        config = printable(match[1], 200) if (match := _CONFIG.search(given)) else "FILE"
        advice += (
            f" To keep a config file: accelerate launch --config_file {config} --num_machines 1 --num_processes 1 "
            f"-m {command}"
        )
    return advice
