"""Where a fetched checkpoint goes. It is built in a hidden folder beside its place, then renamed."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import json
import os
import re
import secrets
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from p2psync._checkpoints import CheckpointError, names
from p2psync._text import printable

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


class Output:
    """The place for one checkpoint. What is there already stays whole until `commit` replaces it."""

    def __init__(self, path: Path, *, replace: bool, follow: bool = False) -> None:
        """With `follow`, what was written here before may be replaced, by this process or by a later one."""
        named_as_file = names.format_of(path) is not None
        # Other suffixes may be a file's, as in model.gguf, or a folder's, as in Llama-3.1. The peer's layout tells.
        self.is_folder = False if named_as_file else None if path.suffix or path.is_file() else True
        # A link to a folder is followed. A link to a file is replaced, as it may point into a hub cache.
        self.path = path.parent.resolve() / path.name if named_as_file or path.is_file() else path.resolve()
        self._replace = replace
        self._follow = follow
        self._work = self.path.parent / f".{self.path.stem if named_as_file else self.path.name}.p2psync"
        self._staging = self._work / "staging"
        self._record = self._work / "written.json"
        self._alike: dict[str, str] | None = None
        self.spare = self._work / "spare"
        self.cache = self._work / "cache"
        """Where earlier releases kept an unfinished fetch."""

    def staged(self, path: str) -> Path:
        """Where a file of the output is built. A single file has the empty path."""
        return self._staging / "folder" / path if self.is_folder else self._staging / "file" / self.path.name

    def earlier(self, path: str) -> Path | None:
        """The file of the present output that this one replaces. Folders and files may be named for their step."""
        if not self.is_folder or (self.path / path).is_file():
            return self.path / path
        if self._alike is None:
            self._alike = {_without_step(old): old for old in sorted(_files(self.path))}
        return self.path / old if (old := self._alike.get(_without_step(path))) else None

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the hidden folder. It outlives the block only with data in it that a later fetch can use."""
        self.check()
        try:
            self._work.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise CheckpointError(
                f"cannot write in {printable(self.path.parent)}: {error.strerror}. Give another output."
            ) from None
        with (self._work / "lock").open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise CheckpointError(
                    f"another p2psync fetch is using {printable(self._work)}. Wait for it, or give the "
                    "output another name."
                ) from None
            except OSError:
                pass  # some cluster file systems have no locks
            try:
                yield
            except BaseException:
                if not any(path.is_file() and path.stat().st_size for path in self._work.rglob("*")):
                    shutil.rmtree(self._work, ignore_errors=True)
                raise
            if not self._follow:
                shutil.rmtree(self._work, ignore_errors=True)

    def begin(self, paths: Collection[str], *, is_folder: bool) -> int:
        """Get ready to build these files. Returns the bytes that an unfinished fetch has taken for them already."""
        self.is_folder, self._alike = is_folder, None
        self.check(paths)
        wanted, taken = {self.staged(path) for path in paths}, 0
        for entry in sorted(self._staging.rglob("*"), reverse=True):
            if entry.is_dir():
                with contextlib.suppress(OSError):
                    entry.rmdir()
            elif entry in wanted:
                taken += entry.stat().st_blocks * 512
            else:
                entry.unlink()
        (self.staged("") if is_folder else self.staged("").parent).mkdir(parents=True, exist_ok=True)
        return taken

    def check(self, incoming: Collection[str] | None = None) -> None:
        """Refuse if `commit` would lose anything. `incoming` is a folder's files, once they are known."""
        shown = printable(self.path)
        if not os.path.lexists(self.path):
            return
        is_folder = self.path.is_dir()
        if self.is_folder not in (None, is_folder):
            found, wanted = ("a folder", "a file") if is_folder else ("a file", "a folder")
            raise CheckpointError(f"{shown} is {found}, but the fetch would write {wanted}. Give another output.")
        if is_folder and (self.path.is_mount() or self.path == Path.cwd()):
            raise CheckpointError(
                f"{shown} is in use as a mount point or the current folder, so it cannot be replaced. "
                f"Give a new folder inside it, such as {printable(self.path / 'model')}."
            )
        ours = self._written()
        foreign = (_files(self.path) if is_folder else {""}) - ours
        if foreign and not self._replace and not ours:
            raise CheckpointError(f"{shown} exists. Give another output, or --force to replace it.")
        if is_folder and incoming is not None and ours:
            foreign &= set(incoming)  # the others are carried over
        if is_folder and incoming is not None and (lost := foreign - set(incoming)):
            raise CheckpointError(
                f"replacing {shown} would lose files that this fetch does not write: {names.listed(lost)}. "
                "Move them away or give another output. If they are the peer's pickles or code, fetch with --trust."
            )
        if foreign and incoming is not None and not self._replace:
            raise CheckpointError(f"{shown} has changed since it was fetched. Give another output, or --force.")

    def would_go_back(self, step: int) -> int | None:
        """The later step that a `follow` has left here, if it has. A restarted run must not replace its own backup."""
        held = self._recorded().get("step") if self._written() and not self._replace else None
        return held if isinstance(held, int) and held > step else None

    def commit(self, step: int = 0) -> None:
        """Move what was staged into place, in one step."""
        staged = self.staged("")
        self.check(_files(staged) if self.is_folder else [""])  # hours may have passed
        if self.path.exists():
            shutil.copymode(self.path, staged)
        for folder, _, _ in os.walk(staged):
            _sync_folder(Path(folder))
        if self._follow:  # both, since a kill may come on either side of the swap
            ours = self._written()
            stamps = [*_stamps(staged), *(stamp for stamp in _stamps(self.path) if stamp[0] in ours)]
            self._record.with_suffix(".new").write_text(json.dumps({"version": 1, "step": step, "files": stamps}))
            self._record.with_suffix(".new").replace(self._record)
            for path in _files(self.path) - ours - _files(staged) if self.is_folder else ():  # the user's own
                (staged / path).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(self.path / path, staged / path, follow_symlinks=False)
        if not self.is_folder or not self.path.exists():
            staged.replace(self.path)
        else:
            self._swap(staged)
        _sync_folder(self.path.parent)
        for spent in (self._staging, self.spare, self.cache):
            shutil.rmtree(spent, ignore_errors=True)

    def _swap(self, staged: Path) -> None:
        # The old folder must not end up where a later fetch builds: that would write into files that may be in use.
        shutil.rmtree(self.spare, ignore_errors=True)
        staged = staged.rename(self.spare)
        try:
            if not _exchange(staged, self.path):
                # The old folder waits in plain sight, where it survives a kill between the two renames.
                old = self.path.rename(f"{self.path}.old-{secrets.token_hex(4)}")
                try:
                    staged.rename(self.path)
                except BaseException:
                    old.rename(self.path)
                    raise
                shutil.rmtree(old)
        except OSError:
            with contextlib.suppress(OSError):
                staged.rename(self.staged(""))
            raise

    def _written(self) -> set[str]:
        """The files of the output that are as a `follow` left them."""
        with contextlib.suppress(OSError, LookupError, TypeError):
            recorded = set(map(tuple, self._recorded()["files"]))
            return {stamp[0] for stamp in recorded.intersection(_stamps(self.path))}
        return set()

    def _recorded(self) -> dict[str, Any]:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            if self._follow and (record := json.loads(self._record.read_text()))["version"] == 1:
                return dict(record)
        return {}


def _stamps(output: Path) -> list[tuple[str, int, int]]:
    paths = _files(output) if output.is_dir() else [""] * output.exists()
    return [(path, (found := (output / path).lstat()).st_size, found.st_mtime_ns) for path in paths]


def _without_step(path: str) -> str:
    return re.sub(r"\d+(?=[^/]*/)|(?<=step.)\d+|(?<=epoch.)\d+", "", path)


def _files(folder: Path) -> set[str]:
    entries = (entry for entry in folder.rglob("*") if entry.is_symlink() or not entry.is_dir())
    return {entry.relative_to(folder).as_posix() for entry in entries}


def _exchange(one: Path, other: Path) -> bool:
    """Swap two folders atomically, where the system and the file system can."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    arguments = _AT_FDCWD, os.fsencode(one), _AT_FDCWD, os.fsencode(other), _RENAME_EXCHANGE
    return renameat2 is not None and renameat2(*arguments) == 0


def _sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # not every file system can
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
