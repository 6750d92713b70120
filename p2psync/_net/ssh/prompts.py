"""Asking the user once for what many logins need. ssh's questions come here, and the answers stay in memory."""

from __future__ import annotations

import contextlib
import os
import re
import secrets
import shlex
import socket
import subprocess
import sys
import termios
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from p2psync._text import printable

_MAX_QUESTION = 1 << 14
# The question about a host's key quotes that key, so its answer is never given for another.
_SHOWN = re.compile(r"\(yes/no|'yes'")
# Giving such an answer twice would fail, and may lock the account.
_ONE_TIME = re.compile(r"one.time|\botp\b|\boath\b|\b(pass)?code\b|\btoken\b|\bnew password", re.IGNORECASE)

_one_at_a_time = threading.Lock()
# A key opens alike for every host.
_passphrases: dict[str, bytes] = {}


@dataclass(eq=False)
class Asker:
    """One login, as far as it asks questions."""

    may_ask_user: bool
    give_up: Callable[[], object] = lambda: None
    """Ends it. Given no answer, ssh would try an empty password, which counts against the account."""
    token: str = field(default_factory=lambda: secrets.token_hex(16), repr=False)
    asked: dict[tuple[str, str], bytes | None] = field(default_factory=dict, repr=False)
    """The last answer to each process and question. A jump host has a process of its own."""
    is_answered: bool = True
    is_repeatable: bool = True
    """Whether another login can do with the answers that this one was given."""


class Prompts:
    """Any thread may use it."""

    def __init__(self, *, remembers: bool) -> None:
        self._remembers = remembers
        self._answers: dict[str, bytes] = {}
        self._askers: dict[str, Asker] = {}
        self._restore: Callable[[], object] = lambda: None
        self._name = f"p2psync-{secrets.token_hex(16)}"
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind("\0" + self._name)
        self._listener.listen()
        # ssh takes a program with no arguments. One in memory needs no folder that allows programs, and no removing.
        self._program = os.memfd_create("askpass")
        helper = shlex.join([sys.executable, "-IS", os.path.join(os.path.dirname(__file__), "askpass.py")])
        os.write(self._program, os.fsencode(f'#!/bin/sh\nexec {helper} "$@"\n'))
        threading.Thread(target=self._accept, name="p2psync prompts", daemon=True).start()

    @staticmethod
    def can_reach_user() -> bool:
        return _has_terminal() or _users_program() is not None

    def environment(self, asker: Asker) -> dict[str, str]:
        self._askers[asker.token] = asker
        return {
            "SSH_ASKPASS": f"/proc/{os.readlink('/proc/self')}/fd/{self._program}",
            "SSH_ASKPASS_REQUIRE": "force",
            "P2PSYNC_ASKPASS": f"{self._name} {asker.token}",
        }

    def forget(self, asker: Asker) -> None:
        self._askers.pop(asker.token, None)

    def close(self) -> None:
        """Also gives the terminal its echo back, if a question is open."""
        self._restore()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        os.close(self._program)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                sock = self._listener.accept()[0]
                credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
                if int.from_bytes(credentials[4:8], sys.byteorder) == os.getuid():
                    threading.Thread(target=self._serve, args=(sock,), name="p2psync prompt", daemon=True).start()
                else:
                    sock.close()

    def _serve(self, sock: socket.socket) -> None:
        with sock, sock.makefile("rb") as file, contextlib.suppress(OSError, KeyError, ValueError):
            token, process, kind, question = os.fsdecode(file.read(_MAX_QUESTION)).split("\0")
            asker = self._askers[token]
            if answer := self._answer(asker, process, kind, question):
                sock.sendall(answer)
            else:
                asker.is_answered = False
                asker.give_up()

    def _answer(self, asker: Asker, process: str, kind: str, question: str) -> bytes | None:
        known = _passphrases if question.startswith("Enter passphrase for ") else self._answers
        known = known if self._remembers else {}
        wrong = asker.asked.get((process, question))
        with _one_at_a_time if asker.may_ask_user else contextlib.nullcontext():
            if (answer := known.get(question)) in (None, wrong):
                if not asker.may_ask_user:
                    return None
                known.pop(question, None)
                program = _users_program()
                answer = _ask_program(program, kind, question) if program else self._ask_terminal(kind, question)
                if answer and not kind and self._remembers and (known is _passphrases or _is_lasting(question)):
                    known[question] = answer
                else:
                    asker.is_repeatable = False
        asker.asked[process, question] = answer
        return answer

    def _ask_terminal(self, kind: str, question: str) -> bytes | None:
        """`kind` is "none" for a notice, such as to touch a security key, and "confirm" for a yes or a no."""
        text = "\n".join(printable(line, 1000) for line in question.splitlines())
        with open("/dev/tty", "r+b", buffering=0) as terminal:
            usual = termios.tcgetattr(terminal)
            self._restore = lambda: termios.tcsetattr(terminal, termios.TCSADRAIN, usual)
            try:
                if not (kind or _SHOWN.search(question)):
                    quiet = [*usual[:3], usual[3] & ~termios.ECHO | termios.ECHONL, *usual[4:]]
                    termios.tcsetattr(terminal, termios.TCSADRAIN, quiet)
                terminal.write(f"{text}{'' if kind != 'none' else os.linesep}".encode())
                return b"\n" if kind == "none" else terminal.readline()
            finally:
                self._restore()
                self._restore = lambda: None


def _is_lasting(question: str) -> bool:
    """Names of users and hosts do not count."""
    words = re.sub(r"\S+@\S+", "", question)
    return bool(_SHOWN.search(question) or ("password" in words.lower() and not _ONE_TIME.search(words)))


def _has_terminal() -> bool:
    with contextlib.suppress(OSError), open("/dev/tty", "rb"):
        return True
    return False


def _users_program() -> str | None:
    """The one that ssh would ask in place of the terminal."""
    wanted = os.environ.get("SSH_ASKPASS_REQUIRE", "").lower()
    has_display = os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    is_used = wanted == "force" or (has_display and wanted != "never" and (wanted == "prefer" or not _has_terminal()))
    return os.environ.get("SSH_ASKPASS") or None if is_used else None


def _ask_program(program: str, kind: str, question: str) -> bytes | None:
    if kind == "none":  # the program would wait for ssh to end it
        print(printable(question), file=sys.stderr, flush=True)
        return b"\n"
    environment = os.environ | ({"SSH_ASKPASS_PROMPT": kind} if kind else {})
    done = subprocess.run(
        [program, question], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, env=environment, check=False
    )
    return None if done.returncode else done.stdout or b"\n"
