"""The hidden folder of an output, and the swaps that it makes safe against a kill."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Collection, Iterator
from pathlib import Path

from p2psync._checkpoints import CheckpointError
from p2psync._mirror import moving
from p2psync._mirror.listing import FOLDER, Listing, is_plain, parents
from p2psync._mirror.merging import merge
from p2psync._mirror.record import Record
from p2psync._mirror.scan import scan
from p2psync._store.disk_store import try_lock
from p2psync._store.files.root import Root
from p2psync._text import printable

_JOURNAL_VERSION = 1


class Work:
    def __init__(self, path: Path, output: Path) -> None:
        self.path, self._output = path, output
        self.record = path / "written.json"
        self.spare = path / "spare"
        self.cache = path / "cache"
        """Where earlier releases kept an unfinished fetch."""
        self._journal, self._outgoing, self._aside = path / "merging.json", path / "outgoing", path / "replaced"

    def staging(self, is_folder: bool) -> Path:
        return self.path / "staging" / ("folder" if is_folder else "file")

    @property
    def is_of_a_file(self) -> bool:
        """Whether a fetch of a single file has left data or a record here."""
        if not os.access(self.path, os.X_OK) or self.staging(True).exists() or self._outgoing.exists():
            return False
        paths = {path for copy in Record.read(self.record).written for path, _, _ in copy.stamps}
        return paths == {""} if paths else self.staging(False).exists() or self.cache.exists()

    @contextlib.contextmanager
    def claimed(self, *, keep: bool) -> Iterator[None]:
        """Without `keep`, it outlives the block only with a follower's record, or data for a later transfer."""
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise CheckpointError(
                f"cannot write in {printable(self.path.parent)}: {error.strerror}. Give another output."
            ) from None
        if self.path.is_symlink():
            raise CheckpointError(f"{printable(self.path)} is a link, where p2psync needs a folder. Remove it.")
        with (self.path / "lock").open("a") as lock:
            if not try_lock(lock.fileno()):
                raise CheckpointError(
                    f"another p2psync command is using {printable(self.path)}. Wait for it, or give the "
                    "output another name."
                )
            try:
                self._finish_an_exchange()
                self._finish_a_merge()
                yield
            except BaseException:
                with contextlib.suppress(OSError):
                    keep = any(entry.size for entry in scan(self.path).listing.values())
                raise
            finally:
                if not (keep or self.record.exists()):
                    moving.remove_tree(self.path)

    def clear(self) -> None:
        for spent in (self.path / "staging", self.spare, self.cache, self._aside):
            moving.remove_tree(spent)

    def merge(self, remove: Collection[str], moves: int) -> None:
        """All that is staged must be finished. After a kill, the next `claimed` completes it."""
        if moves + len(remove) < 2:
            return self._merge(remove)
        with self._journal.with_suffix(".new").open("w") as file:
            json.dump({"version": _JOURNAL_VERSION, "remove": sorted(remove)}, file)
            file.flush()
            os.fsync(file.fileno())
        self._journal.with_suffix(".new").replace(self._journal)
        moving.sync_folders(self.path, below=False)
        self._finish_a_merge()

    def _finish_a_merge(self) -> None:
        try:
            remove = read_journal(self._journal.read_bytes(), self._journal)
        except FileNotFoundError:
            return
        self._merge(remove)
        self._journal.unlink()
        moving.sync_folders(self.path, below=False)

    def _merge(self, remove: Collection[str]) -> None:
        (staging := self.staging(True)).mkdir(parents=True, exist_ok=True)
        self._output.mkdir(mode=staging.stat().st_mode & 0o777, exist_ok=True)
        folders = [path for path, entry in scan(staging).listing.items() if entry.kind is FOLDER]
        merge(Root(staging), top := Root(self._output), self._aside, remove)
        moving.flush(top, parents(remove).union(folders))

    def exchange(self, carried: Collection[str], listing: Listing, remove: Collection[str]) -> bool:
        """Swap the staged folder for the output in one step, if the file system can. Those `carried` are in both."""
        try:
            # The old folder must not end up where a later fetch builds: that would write into files that may be in use.
            staged = self.staging(True).rename(self._outgoing)
        except OSError:
            return False
        if not (self._link(carried, listing) and moving.exchange(staged, self._output)):
            for path in carried:
                (staged / path).unlink(missing_ok=True)
            staged.rename(self.staging(True))
            return False
        moving.sync_folders(self._output.parent, below=False)
        moving.move_over(
            staged, self._output, {*remove, *(path for path, it in listing.items() if it.kind is not FOLDER)}
        )
        return True

    def _link(self, paths: Collection[str], listing: Listing) -> bool:
        """So that they are never absent. Where there are no links, the user's own files follow in a moment."""
        for path in paths:
            try:
                (self._outgoing / path).parent.mkdir(parents=True, exist_ok=True)
                os.link(self._output / path, self._outgoing / path, follow_symlinks=False)
            except OSError:
                if path in listing:
                    return False
        return True

    def _finish_an_exchange(self) -> None:
        """A kill may have come before the user's own files were moved out of the folder that was replaced."""
        if not self._outgoing.exists():
            return
        if (written := Record.read(self.record).written) and self._output.is_dir():
            replaced = moving.stamps_of(self._outgoing) & written[0].stamps
            moving.move_over(self._outgoing, self._output, {path for path, _, _ in replaced | written[-1].stamps})
        else:
            moving.remove_tree(self._outgoing)


def read_journal(data: bytes, path: Path) -> list[str]:
    """What is to be removed."""
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        fields = json.loads(data)
        if (
            fields["version"] == _JOURNAL_VERSION
            and type(fields["remove"]) is list
            and all(map(is_plain, fields["remove"]))
        ):
            return list(fields["remove"])
    raise CheckpointError(
        f"{printable(path)} is damaged, or was written by a later release of p2psync. Upgrade p2psync, or delete it."
    )
