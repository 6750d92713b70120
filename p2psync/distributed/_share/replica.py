"""This machine's copy of a shared folder: finding what ranks have changed, and putting in place what others have.

Everything here blocks, and is for one thread at a time.
"""

from __future__ import annotations

import contextlib
import errno
import os
import posixpath
import secrets
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from p2psync._checkpoints import names
from p2psync._checkpoints.source import naming
from p2psync._checkpoints.source.saves import DEEPSPEED_MARK
from p2psync._errors import NoStateError
from p2psync._mirror import listing
from p2psync._text import printable
from p2psync._threads import Stop
from p2psync.distributed._share import leases
from p2psync.distributed._share.index import FILE, FOLDER, LINK, WRITER_BYTES, Index, Version, parents
from p2psync.distributed._share.ledger import may_be_overwritten
from p2psync.distributed._share.looks import Look, let_settle, looks_in
from p2psync.distributed._share.places import Places
from p2psync.distributed._share.steps import Steps
from p2psync.distributed._share.vault import Vault, digest_of, link_or_copy

# Up to this size the vault keeps a copy of any file. Settings and logs are often written in place.
SMALL_BYTES = 1 << 20


class Changes(NamedTuple):
    written: dict[str, Look]
    deleted: set[str]


class Replica:
    def __init__(self, places: Places, say: Callable[[str], object]) -> None:
        self.places, self.root, self.say = places, places.root, say
        self.vault = Vault(places.files)
        self.index, self.writer = Index(), secrets.token_bytes(WRITER_BYTES)
        self.is_saving = False
        """Whether weights were being written at the last `commit`."""
        self._placed: dict[str, tuple[Version, Look]] = {}  # what was last found or put at each path
        self.is_behind = False
        """Whether some of the index is not in place."""
        self._has_leases = leases.are_told_apart(places.files)
        self._told: set[str] = set()

    def keep_only(self, also: Iterable[Version]) -> None:
        """Free the vault of all but the index's files and these."""
        self.vault.keep_only([*self.index.versions.values(), *also])

    # From the folder to the index

    def changes(self) -> Changes:
        """Whatever was written before one of them is among them, though a scan goes through the folder in no order."""
        first = self._scan()
        if not (first.written or first.deleted):
            return first
        second = self._scan()
        newest = max((look.stamp.modified for look in first.written.values() if look.stamp), default=0)
        written = {
            path: look
            for path, look in second.written.items()
            if path in first.written or look.stamp is None or look.stamp.modified <= newest
        }
        return Changes(written, first.deleted & second.deleted)

    def _scan(self) -> Changes:
        looks, unreadable = looks_in(self.root)
        for path in unreadable:
            self._warn_of_unreadable(path)
        written = {path: look for path, look in looks.items() if look != self._placed.get(path, (None, None))[1]}
        gone = self._placed.keys() - looks.keys()
        return Changes(written, {path for path in gone if unreadable.isdisjoint([path, *parents(path)])})

    def commit(self, changes: Changes, steps: Steps, stop: Stop, *, even_open: bool = False) -> None:
        """Make versions of what has been written and closed. What is still open waits, unless `even_open`."""
        known = {look.stamp: version for version, look in self._placed.values()} if changes.written else {}
        self.is_saving, found, step = False, dict[str, tuple[Version, Look]](), steps.now
        for path, look in changes.written.items():
            stop.check()
            version, renamed = None, known.get(look.stamp) if look.stamp else None
            try:
                version = self._capture(path, look, renamed, stop, even_open=even_open)
            except (FileNotFoundError, NotADirectoryError):
                continue
            except PermissionError:
                self._warn_of_unreadable(path)
                continue
            if version is not None:
                # A renamed file's time may be by another machine's clock.
                low, high = (renamed.low_step, renamed.high_step) if renamed else steps.around(version.modified)
                found[path] = version._replace(step=step, low_step=low, high_step=high), look
            elif naming.holds_weights(path):
                self.is_saving = True
        if found or changes.deleted:
            removed = [self._placed.pop(path)[0] for path in (*found, *changes.deleted) if path in self._placed]
            added = self.index.in_order(version for version, _ in found.values())
            self._placed |= {version.path: (version, found[version.path][1]) for version in added}
            self.index, self.is_behind = self.index.changed(self.writer, removed, added), True
        if self.is_behind:
            self.check_out()

    def _capture(self, path: str, look: Look, known: Version | None, stop: Stop, *, even_open: bool) -> Version | None:
        """None if it is not finished. `known` is the same file under its last name."""
        file = self.root / path
        if look.stamp is None:
            return Version(path, FOLDER, look.mode, modified=file.lstat().st_mtime_ns)
        if look.kind == LINK:
            return Version(path, LINK, 0, modified=look.stamp.modified, text=os.readlink(file))
        let_settle(look.stamp, stop)
        if (is_open := self._is_open(file)) and not even_open:
            return None
        is_copy = is_open or self._needs_a_copy(path, look.stamp.size)
        try:
            link_or_copy(file, kept := self.vault.new_name(), copy=is_copy)
            version = Version(path, FILE, look.mode, kept.stat().st_size, look.stamp.modified)
            version = version._replace(digest=known.digest if known and not is_open else digest_of(kept, stop))
            if posixpath.basename(path) == DEEPSPEED_MARK and version.size <= listing.MAX_NAME_BYTES:
                version = version._replace(text=kept.read_text(errors="replace").strip())
            # A copy of a log that has grown meanwhile still has all that was closed before.
            has_grown = is_copy and not naming.holds_weights(path) and version.size >= look.stamp.size > 0
            if not (is_open or Look.of(file) == look or (has_grown and _is_same_start(kept, file))):
                return None
            self.vault.put(version, kept)
            kept = self.vault.new_name()
            return version
        finally:
            kept.unlink(missing_ok=True)

    def _is_open(self, file: Path) -> bool:
        return self._has_leases and leases.is_being_written(file)

    def _needs_a_copy(self, path: str, size: int) -> bool:
        return size <= SMALL_BYTES or path in self._placed or may_be_overwritten(path)

    # From the index to the folder

    def lacks(self, index: Index, stop: Stop) -> list[Version]:
        """The new files of that index that must come from elsewhere. The others are made from what is here."""
        wanted, staying = dict[bytes, Version](), {it.path for it in index.versions.values()}
        for version in index.versions.values():
            if version.kind != FILE or version.id in self.index.versions or self.vault.get(version):
                continue
            stop.check()
            if twin := self.vault.twin(version):
                is_renamed = twin[0] not in staying and twin[1].stat().st_mtime_ns == version.modified
                link_or_copy(twin[1], file := self.vault.new_name(), copy=not is_renamed)
                if self.vault.get(version._replace(path=twin[0])):  # or else a rank has just written to it
                    self._keep(version, file)
                    continue
                file.unlink()
            wanted.setdefault(version.digest, version)
        return list(wanted.values())

    def keep_all(self, files: Mapping[Version, Path], stop: Stop) -> None:
        """The sender's file may have been a link that was written to after it was hashed."""
        for version, file in files.items():
            if digest_of(file, stop) != version.digest:
                raise NoStateError(f"{printable(version.path)} has changed on its machine.")
            os.rename(file, kept := self.vault.new_name())
            self._keep(version, kept)

    def _keep(self, version: Version, file: Path) -> None:
        """Takes over a file with the version's contents."""
        os.utime(file, ns=(version.modified, version.modified))
        self.vault.put(version, file)

    def take(self, index: Index, is_precious: Callable[[Version], bool] = lambda _: False) -> None:
        """Make it the index. What `is_precious` and has no place in it is set aside."""
        contents = {version.contents for version in index.versions.values() if version.size > SMALL_BYTES}
        leaving = [
            path
            for path, (version, _) in self._placed.items()
            if version.kind != FOLDER and version.contents not in contents and is_precious(version)
            if path not in index.view or index.view[path].contents != version.contents
        ]
        self.set_aside(leaving)
        self.index, self.is_behind = index, True
        self.check_out()

    def set_aside(self, paths: Collection[str]) -> None:
        present = [path for path in paths if (look := Look.of(self.root / path)) and look.kind != FOLDER]
        if present:
            aside = self.places.new_aside()
            with self._keeping_times(present):
                for path in present:
                    (aside / path).parent.mkdir(parents=True, exist_ok=True)
                    os.rename(self.root / path, aside / path)
            self.say(f"Set aside in {printable(aside)}: {names.accounted(present)}.")
        self.forget(paths)

    def forget(self, paths: Iterable[str]) -> None:
        """They are not in the folder, and that is no deletion: the next `check_out` brings back those of the index."""
        for path in paths:
            self._placed.pop(path, None)
            self.is_behind = True

    def check_out(self) -> None:
        """A rank's own write is never touched. Its next `commit` keeps both versions."""
        view, self.is_behind, due = self.index.view, False, []
        for path, version in view.items():
            old, look = self._placed.get(path, (None, None))
            if old is None or look is None or old.contents != version.contents:
                due.append(version._replace(path=path))
            elif old != version:
                if old.mode != version.mode and Look.of(self.root / path) == look:
                    look = self._set_mode(path, version)
                self._placed[path] = version, look
        gone = sorted(self._placed.keys() - view.keys(), key=lambda it: (-it.count("/"), -self._placed[it][0].order))
        gone.sort(key=lambda path: (self._placed[path][0].kind == FOLDER, not path))
        # A checkpoint's mark was written last, and so comes last. Only what is in the way goes before the new files.
        due.sort(key=lambda it: (it.kind != FOLDER, it.path if it.kind == FOLDER else "", it.order))
        files = {version.path for version in due if version.kind != FOLDER}
        in_the_way = {path for path in gone if not files.isdisjoint(parents(path))}
        try:
            with self._keeping_times([*gone, *(version.path for version in due)]) as times:
                for path in (it for it in gone if it in in_the_way):
                    self._remove(path)
                for version in due:
                    if version.kind == FOLDER:
                        times.setdefault(version.path, version.modified)
                    self.is_behind |= not self._place(version.path, view[version.path])
                for path in (it for it in gone if it not in in_the_way):
                    self._remove(path)
        except BaseException:
            self.is_behind = True
            raise

    def _place(self, path: str, version: Version) -> bool:
        target, old = self.root / path, self._placed.get(path)
        if path and target.parent.resolve() != target.parent:  # a rank has just put a link there
            return False
        if self._has_just_been_rotated(path):
            self._placed[path] = version, Look(version.kind, 0)  # so that the next commit deletes it everywhere
            return True
        if (found := Look.of(target)) is not None and not (found.kind == version.kind == FOLDER):
            if old is None or found != old[1] or (found.kind == FILE and self._is_open(target)):
                return False
            if FOLDER in (found.kind, version.kind) and not self._remove(path):
                return False
        try:
            (target if version.kind == FOLDER else target.parent).mkdir(parents=True, exist_ok=True)
        except (FileExistsError, NotADirectoryError):
            return False
        if version.kind == FOLDER:
            self._placed[path] = version, self._set_mode(path, version)
            return True
        new = self.vault.new_name()
        try:
            if version.kind == LINK:
                new.symlink_to(version.text)
            elif kept := self.vault.get(version):
                link_or_copy(kept, new, copy=self._needs_a_copy(path, version.size))
                _chmod(new, version.mode | 0o400)
                if not self.vault.get(version):
                    return False
            else:
                return False
            if (look := Look.of(new)) is None or Look.of(target) not in (None, old and old[1]):
                return False
            os.replace(new, target)
            self._placed[path] = version, look
            return True
        finally:
            new.unlink(missing_ok=True)

    def _has_just_been_rotated(self, path: str) -> bool:
        """A late part of `checkpoint-10` must not bring back the folder that rank 0 has deleted here."""
        folders = (it for it in parents(path) if it in self._placed and naming.stated_count(it))
        return any(not (self.root / folder).exists() for folder in folders)

    def _set_mode(self, path: str, version: Version) -> Look:
        _chmod(self.root / path, version.mode | (0o700 if version.kind == FOLDER else 0o400))
        return Look.of(self.root / path) or Look(version.kind, 0)

    def _remove(self, path: str) -> bool:
        """What a rank has changed stays, and is then new to the next `commit`."""
        (_, look), target = self._placed.pop(path), self.root / path
        if Look.of(target) != look or (look.kind == FILE and self._is_open(target)):
            return False
        try:
            target.rmdir() if look.kind == FOLDER else target.unlink()
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTEMPTY, errno.EBUSY):
                raise
            return False
        return True

    @contextlib.contextmanager
    def _keeping_times(self, paths: Iterable[str]) -> Iterator[dict[str, int]]:
        """Trainer deletes the checkpoint whose folder has the oldest time, so a late file must not make one newer."""
        times = {}
        for folder in {posixpath.dirname(path) for path in paths} - {""}:
            with contextlib.suppress(OSError):
                times[folder] = (self.root / folder).lstat().st_mtime_ns
        try:
            yield times
        finally:
            for folder, modified in times.items():
                with contextlib.suppress(OSError):
                    os.utime(self.root / folder, ns=(modified, modified), follow_symlinks=False)

    def _warn_of_unreadable(self, path: str) -> None:
        if path not in self._told:
            self._told.add(path)
            self.say(f"warning: {printable(self.root / path)} cannot be read, so the other machines do not get it.")


def _chmod(path: Path, mode: int) -> None:
    with contextlib.suppress(OSError):  # a bucket's mount has no modes
        path.chmod(mode)


def _is_same_start(copy: Path, file: Path) -> bool:
    with copy.open("rb") as one, file.open("rb") as other:
        while block := one.read(SMALL_BYTES):
            if other.read(len(block)) != block:
                return False
    return True
