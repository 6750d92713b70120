"""What git ignores in a folder, by git's own word."""

from __future__ import annotations

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from p2psync._cli.console import UsageError
from p2psync._text import printable

_LIST = ("ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")


class Ignored:
    """Ask it of a folder before what that holds. Each submodule and nested repository has rules of its own."""

    def __init__(self, top: Path) -> None:
        self._top = top
        self._paths = _ignored_in(top)
        self._entered = {""}

    def __contains__(self, path: str) -> bool:
        if (folder := path.rpartition("/")[0]) not in self._entered:
            self._entered.add(folder)
            if os.path.lexists(self._top / folder / ".git"):
                self._paths |= {f"{folder}/{inner}" for inner in _ignored_in(self._top / folder)}
        return path in self._paths or folder in self._paths


def _ignored_in(folder: Path) -> set[str]:
    if shutil.which("git") is None:
        if any((one / name).exists() for one in (folder, *folder.parents) for name in (".git", ".gitignore")):
            raise UsageError("--host leaves out what git ignores, and git is not installed here. Install it.")
        return set()
    # A folder that is in no repository, or that its repository ignores altogether, still has its own .gitignore.
    if _git(folder, "check-ignore", "--quiet", ".").returncode == 1:
        listed = _git(folder, *_LIST)
    else:
        with tempfile.TemporaryDirectory() as empty:
            _git(folder, "init", "--quiet", "--bare", empty)
            listed = _git(folder, f"--git-dir={empty}", "--work-tree=.", *_LIST)
    if listed.returncode:
        said = printable(os.fsdecode(listed.stderr).strip(), 400)
        raise UsageError(f"git cannot tell what it ignores in {printable(folder)}: {said}")
    return {path.rstrip("/") for path in os.fsdecode(listed.stdout).split("\0") if path}


def _git(folder: Path, *arguments: str) -> subprocess.CompletedProcess[bytes]:
    return subprocess.run(["git", *arguments], cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, check=False)
