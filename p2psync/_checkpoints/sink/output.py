"""Where a fetched checkpoint goes. It is built in a hidden folder beside its place, then renamed."""

from __future__ import annotations

import contextlib
import fcntl
import logging
import os
import re
import secrets
import shutil
import time
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from p2psync._checkpoints import CheckpointError, names
from p2psync._checkpoints.sink import keeping, moving
from p2psync._checkpoints.sink.keeping import Copy
from p2psync._checkpoints.sink.moving import files_in, stamps_of
from p2psync._checkpoints.sink.record import Record
from p2psync._checkpoints.sink.shelf import Shelf
from p2psync._text import printable

_log = logging.getLogger("p2psync")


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
        self._outgoing = self._work / "outgoing"
        self.shelf = Shelf(self.path)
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
            self._alike = {_without_step(old): old for old in sorted(files_in(self.path))}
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
                self._finish_a_swap()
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
        ours = self._ours()
        foreign = (files_in(self.path) if is_folder else {""}) - ours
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

    @property
    def held(self) -> Copy | None:
        """What a `follow` has left here, with those of its files that are still as they were."""
        stamps = stamps_of(self.path) if (written := self._recorded().written) else frozenset()
        found = [copy._replace(stamps=copy.stamps & stamps) for copy in written if copy.stamps & stamps]
        return max(found, key=lambda copy: len(copy.stamps), default=None)

    @property
    def kept(self) -> list[Copy]:
        return self.shelf.present(self._recorded().kept)

    def make_room(self) -> Copy | None:
        """Give up the oldest copy that is kept, unless it is the furthest. A backup that stops would be worse."""
        kept = self.kept
        spare = next((copy for copy in kept if copy not in keeping.furthest(kept)), None)
        if spare is not None:
            self.shelf.remove(spare)
        return spare

    def commit(self, modes: Mapping[str, int] | None = None, new: Copy | None = None) -> None:
        """Move what was staged into place, in one step. A follower says what it is."""
        staged = self.staged("")
        incoming = files_in(staged) if self.is_folder else {""}
        self.check(incoming)  # hours may have passed
        self._set_modes_and_times(staged, incoming, modes or {})
        moving.sync_folders(staged)
        ours = self._ours()
        record = self._note(new._replace(stamps=stamps_of(staged))) if self._follow and new is not None else Record()
        if not self.is_folder or not self.path.exists():
            staged.replace(self.path)
        else:
            self._swap(staged, files_in(self.path) - ours - incoming)
            moving.move_over(self._outgoing, self.path, ours | incoming)
        moving.sync_folders(self.path.parent, below=False)
        if record.written:
            wanted = keeping.worth_keeping(record.kept)
            for copy in record.kept:
                if copy not in wanted:
                    self.shelf.remove(copy)
            Record(record.written[-1:], wanted).write(self._record)
        for spent in (self._staging, self.spare, self.cache):
            shutil.rmtree(spent, ignore_errors=True)

    def _note(self, new: Copy) -> Record:
        """Record what is about to be replaced, and keep it if need be."""
        held, kept = self.held, self.kept
        new = keeping.as_far_as_known(held, new)
        record = Record([new] if held is None else [held, new], kept)
        is_kept = held is not None and any(copy.contents == held.contents for copy in kept if copy.contents)
        if keep := held is not None and not is_kept and keeping.must_keep(held, new):
            kept.append(self.shelf.place_for(record.written[0]))
        record.write(self._record)  # first, so that a kill leaves no copy that nothing would remove
        if keep:
            kept[-1] = self.shelf.add(kept[-1])
        return record

    def _set_modes_and_times(self, staged: Path, files: set[str], modes: Mapping[str, int]) -> None:
        """Nothing is more open than at the peer, or than what it replaces. A peer's mode can only take rights away."""
        now, open_to_others = time.time_ns(), []
        for path in files | {parent.as_posix() for file in files for parent in Path(file).parents[:-1]} | {""}:
            given = modes.get(path, 0o777) | 0o700
            before = (staged / path).stat().st_mode & 0o7777
            mode = before & (given | 0o7000)
            with contextlib.suppress(OSError):
                old = (self.path / path).stat().st_mode & (0o3777 if path not in files else 0o777)
                mode = mode & _readers(old) if path else old & _readers(given)
            with contextlib.suppress(OSError):  # buckets and Windows shares refuse both
                if path in files:  # one time for all, so that `serve --watch` takes them for one save
                    os.utime(staged / path, ns=(now, now))
            with contextlib.suppress(OSError):
                if mode != before:
                    os.chmod(staged / path, mode)
            if (staged / path).stat().st_mode & 0o044 & ~given:
                open_to_others.append(path or self.path.name)
        if open_to_others:
            _log.warning(
                "this file system cannot keep files private, so other users may read what the peer keeps from "
                "them: %s. To prevent that, give an output on another disk.",
                names.listed(open_to_others),
            )

    def _swap(self, staged: Path, users_own: Collection[str]) -> None:
        # The old folder must not end up where a later fetch builds: that would write into files that may be in use.
        staged = staged.rename(self._outgoing)
        try:
            for path in users_own:  # so that they are never absent. Without links, they follow in a moment.
                with contextlib.suppress(OSError):
                    (staged / path).parent.mkdir(parents=True, exist_ok=True)
                    os.link(self.path / path, staged / path, follow_symlinks=False)
            if not moving.exchange(staged, self.path):
                # The old folder waits in plain sight, where it survives a kill between the two renames.
                old = self.path.rename(f"{self.path}.old-{secrets.token_hex(4)}")
                try:
                    staged.rename(self.path)
                except BaseException:
                    old.rename(self.path)
                    raise
                old.rename(self._outgoing)
        except OSError:
            with contextlib.suppress(OSError):
                for path in users_own:
                    (staged / path).unlink(missing_ok=True)
                staged.rename(self.staged(""))
            raise

    def _finish_a_swap(self) -> None:
        """A kill may have come before the user's own files were moved out of the folder that was replaced."""
        if not self._outgoing.exists():
            return
        if (written := Record.read(self._record).written) and self.path.is_dir():
            replaced = stamps_of(self._outgoing) & written[0].stamps
            moving.move_over(self._outgoing, self.path, {path for path, _, _ in replaced | written[-1].stamps})
        else:
            shutil.rmtree(self._outgoing)

    def _ours(self) -> set[str]:
        return {path for path, _, _ in held.stamps} if (held := self.held) else set()

    def _recorded(self) -> Record:
        return Record.read(self._record) if self._follow else Record()


def _readers(mode: int) -> int:
    """All rights for the owner, and for the group and the others if this mode lets them read."""
    return 0o7700 | (0o070 if mode & 0o040 else 0) | (0o007 if mode & 0o004 else 0)


def _without_step(path: str) -> str:
    return re.sub(r"\d+(?=[^/]*/)|(?<=step.)\d+|(?<=epoch.)\d+", "", path)
