"""Where a file or a folder goes: what it holds now, what may be replaced, and putting the staged files in place."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from p2psync._checkpoints import CheckpointError, keeping, names
from p2psync._checkpoints.contents import Origin
from p2psync._checkpoints.keeping import Copy
from p2psync._checkpoints.order import turn_of
from p2psync._format.manifest import digest
from p2psync._mirror import moving
from p2psync._mirror.listing import FILE, FOLDER, MAX_NAME_BYTES, WORK, Entry, Listing, parents, within
from p2psync._mirror.record import Record
from p2psync._mirror.scan import entry_of, scan
from p2psync._mirror.shelf import Shelf
from p2psync._mirror.staging import Staging, dress, guarded_mode, probe
from p2psync._mirror.work import Work
from p2psync._store.files.root import SHORT_PATH, Cursor, Root
from p2psync._text import printable

_log = logging.getLogger("p2psync")
# In place of a step. It compares with none, so the checkpoint stays.
_FOUND = "found"


@dataclass(kw_only=True)
class Staged:
    """A change that is ready. The output is as it was."""

    listing: Listing
    """What the output will hold."""
    present: Listing
    """What it held."""
    differing: set[str]
    """The files and links that are new, or will be replaced by others."""
    staging: Staging | None
    """Has those, and perhaps some that are equal. None if nothing has to be built."""
    is_faithful: bool = True


class Output:
    def __init__(
        self,
        path: Path,
        *,
        replace: bool = False,
        merge: bool = False,
        follow: bool = False,
        is_folder: bool | None = None,
    ) -> None:
        """`replace` allows it to hold files that will be replaced, and `merge` any files at all.

        With `follow`, what was written here before is replaced in any case, by this process or by a later one.
        """
        if path.exists() and not (path.is_file() or path.is_dir()):
            raise CheckpointError(f"{printable(path)} is neither a file nor a folder. Give another output.")
        named_as_file = names.format_of(path) is not None and not is_folder
        # Other suffixes may be a file's, as in model.gguf, or a folder's, as in Llama-3.1. The peer's layout tells.
        guess = False if named_as_file else None if path.suffix or path.is_file() else True
        self.is_folder = guess if is_folder is None else is_folder
        # A link to a folder is followed. A link to a file is replaced, as it may point into a hub cache.
        as_named = self.is_folder is False or path.is_file()
        self.path = path.parent.resolve() / path.name if as_named else path.resolve()
        self._replace, self._merge, self.follows = replace, merge, follow
        # Earlier releases named a file's hidden folder for its stem, which may be a folder's name too.
        earlier = Work(self._work_folder(self.path.stem), self.path)
        is_begun = named_as_file and earlier.is_of_a_file
        self.work = earlier if is_begun else Work(self._work_folder(self.path.name), self.path)
        self.shelf = Shelf(self.path)
        self._top_entry: Entry | None = None

    def _work_folder(self, name: str) -> Path:
        """Beside the output, so that the two can be swapped. A folder that is only merged into holds its own."""
        is_long = len(os.fsencode(f".{name}{WORK}")) > MAX_NAME_BYTES
        beside = self.path.parent / f".{digest(os.fsencode(name))[:16].hex() if is_long else name}{WORK}"
        inside = self.path / WORK
        if not self.path.is_dir() or os.path.lexists(beside) or not os.access(self.path, os.W_OK):
            return beside
        is_fixed = os.path.ismount(self.path) or self.path == Path.cwd() or not os.access(self.path.parent, os.W_OK)
        return inside if is_fixed or (self._merge and not self.follows) or inside.exists() else beside

    @property
    def top(self) -> Path:
        """The folder that the paths of a listing start from."""
        return self.path if self.is_folder else self.path.parent

    @property
    def staging(self) -> Path:
        return self.work.staging(bool(self.is_folder))

    @contextlib.contextmanager
    def claimed(self) -> Iterator[Output]:
        """Hold the hidden folder, and complete a swap that a kill has cut short."""
        self._check_kind()
        with self.work.claimed(keep=self.follows):
            yield self
        if self._top_entry is not None and self.work.path.parent == self.path:  # whose removal has changed its time
            with Cursor(Root(self.path)) as cursor:
                dress(cursor, "", self._top_entry)

    def _check_kind(self) -> None:
        if os.path.lexists(self.path) and self.is_folder not in (None, is_folder := self.path.is_dir()):
            found, wanted = ("a folder", "a file") if is_folder else ("a file", "a folder")
            raise CheckpointError(
                f"{printable(self.path)} is {found}, but {wanted} would be written. Give another output."
            )

    def look(self, listing: Listing, *, everywhere: bool = False) -> Listing:
        """What it holds. A merge leaves the folders alone that neither the listing has, nor one like them."""
        self.is_folder = "" in listing
        self._check_kind()
        if not os.path.lexists(self.path):
            return {}
        if not self.is_folder:
            entry = entry_of(self.path.lstat(), time.time_ns())
            # What replaces a link is no more open than the file behind it.
            return {
                self.path.name: entry._replace(mode=self.path.stat().st_mode & 0o7777) if self.path.exists() else entry
            }
        if everywhere or self.follows or not self._merge:
            return scan(self.path).listing
        alike = {without_step(f"{path}/") for path, entry in listing.items() if entry.kind is FOLDER}
        entered = set[str]()

        def enter(path: str) -> bool:
            if (
                in_the_way := (path in listing and listing[path].kind is not FOLDER)
                or path.rpartition("/")[0] in entered
            ):
                entered.add(path)
            return in_the_way or without_step(f"{path}/") in alike

        return scan(self.path, enter=enter).listing

    def begin(self, building: Listing, listing: Listing, *, is_faithful: bool) -> Staging:
        """Get ready to build these entries, beside those of the listing."""
        probe(self.work.path, building, listing)
        moving.remove_tree(self.work.staging(not self.is_folder))
        return Staging(self.staging, building, is_faithful=is_faithful)

    def check(
        self, listing: Listing, present: Listing, differing: Collection[str], remove: Collection[str] | None = None
    ) -> None:
        """Refuse if to write the `differing` files would lose anything but what the user has asked to `remove`."""
        if not differing:
            return
        shown, ours = printable(self.path), self.ours
        foreign = {path for path, entry in present.items() if entry.kind is not FOLDER} - ours - set(remove or ())
        if blocked := foreign.intersection(within(present, _in_the_way(listing, present))):
            remedy = "Move them away, or give --delete" if self._merge and remove is None else "Move them away"
            raise CheckpointError(
                f"in {shown}, a file would take the place of the folder that holds {names.listed(blocked)}. {remedy}."
            )
        if self._merge or not foreign:
            return
        if not self._replace and not ours:
            raise CheckpointError(f"{shown} exists. Give another output, or --force to replace it.")
        if not ours and (lost := foreign - listing.keys()):
            raise CheckpointError(
                f"replacing {shown} would lose files that this fetch does not write: {names.listed(lost)}. "
                "Move them away or give another output. If they are the peer's pickles or code, fetch with --trust."
            )
        if not self._replace and foreign.intersection(differing):
            raise CheckpointError(f"{shown} has changed since it was fetched. Give another output, or --force.")

    @property
    def held(self) -> Copy | None:
        """What a `follow` has left here, with those of its files that are still as they were."""
        stamps = moving.stamps_of(self.path) if (written := self._recorded().written) else frozenset()
        found = [copy._replace(stamps=copy.stamps & stamps) for copy in written if copy.stamps & stamps]
        return max(found, key=lambda copy: len(copy.stamps), default=None)

    @property
    def kept(self) -> list[Copy]:
        return self.shelf.present(self._recorded().kept)

    @property
    def where_kept(self) -> str:
        """A sentence, or nothing if none is."""
        kept = self.kept
        furthest = keeping.furthest(kept)
        places = ", ".join(printable(self.shelf.path_of(it), 1000) + " (furthest)" * (it in furthest) for it in kept)
        return places and f"Kept, since what replaced them may not be a later save of the same run: {places}."

    def make_room(self) -> Copy | None:
        """Give up the oldest copy that is kept, unless it is the furthest. A backup that stops would be worse."""
        kept = self.kept
        spare = next((copy for copy in kept if copy not in keeping.furthest(kept)), None)
        if spare is not None:
            self.shelf.remove(spare)
        return spare

    def commit(self, staged: Staged, remove: Collection[str] = (), new: Copy | None = None) -> Listing:
        """Put it in place, and `remove` these paths. A follower says what it is.

        Returns the files that are now as the listing has them, if their times show that.
        """
        listing, present, staging = staged.listing, staged.present, staged.staging
        if staging is not None and not self._merge:  # hours may have passed
            now = self.look(listing)
            changed = {
                path for path, entry in now.items() if entry.kind is FILE and entry[:4] != present.get(path, ())[:4]
            }
            self.check(listing, present := now, staged.differing | (changed & staging.listing.keys()), remove)
        spent = self.ours - listing.keys()
        remove = {*remove, *spent, *(parents(spent) - listing.keys() - {""})}
        remove = remove.union(within(present, _in_the_way(listing, present))) - listing.keys()
        too_open = staging.finish(present) if staging else []
        record = self._note(new, self._found(staged, remove)) if self.follows and new is not None else Record()
        if staging is not None or remove:
            self._swap(listing, present, staging.listing if staging else {}, remove)
        if record.written:
            wanted = keeping.worth_keeping(record.kept)
            for copy in record.kept:
                if copy not in wanted:
                    self.shelf.remove(copy)
            Record(record.written[-1:], wanted).write(self.work.record)
        self.work.clear()
        written = self._dress(staged, too_open, is_stirred=staging is not None or bool(remove))
        if too_open:
            _log.warning(
                "this file system cannot keep files private, so other users may read what the peer keeps from "
                "them: %s. To prevent that, give an output on another disk.",
                names.listed({path or self.path.name for path in too_open}),
            )
        return written

    def _swap(self, listing: Listing, present: Listing, built: Listing, remove: set[str]) -> None:
        if not self.is_folder or not present:
            try:
                (self.staging if self.is_folder else self.staging / self.path.name).replace(self.path)
                return moving.sync_folders(self.path.parent, below=False)
            except OSError:  # a bucket cannot rename a folder
                if not self.is_folder:
                    raise
        moves = [path for path, entry in built.items() if entry.kind is not FOLDER or path not in present]
        is_checkpoint = (self.follows or not self._merge) and len(moves) + len(remove) > 1 and any(map(turn_of, moves))
        if is_checkpoint and present and self._can_exchange(listing, present):
            carried = [
                it for it, entry in present.items() if entry.kind is not FOLDER and it not in built and it not in remove
            ]
            if not self.follows:  # after a kill, an earlier follower's record would misname the files
                self.work.record.unlink(missing_ok=True)
            if self.work.exchange(carried, listing, remove):
                return None
        return self.work.merge(remove, len(moves))

    def _can_exchange(self, listing: Listing, present: Listing) -> bool:
        """Then the old folder is emptied into the new one by paths, so none of those may have become a link."""
        return (
            self.work.path.parent != self.path
            and all(
                (entry.kind is FOLDER) == (listing.get(path, entry).kind is FOLDER) for path, entry in present.items()
            )
            and all(entry.mode & 0o700 == 0o700 for entry in present.values() if entry.kind is FOLDER)
            and max(map(len, [*listing, *present])) < SHORT_PATH // 2
        )

    def _dress(self, staged: Staged, too_open: list[str], *, is_stirred: bool) -> Listing:
        """Give the folders their modes and times, and so the files that did not have to be built."""
        built, written, now = staged.staging.listing if staged.staging else {}, {}, time.time_ns()
        with Cursor(Root(self.top)) as cursor:
            for path, entry in reversed(staged.listing.items()):
                old = staged.present.get(path)
                if path in built:
                    entry = built[path]
                elif old is not None and not staged.is_faithful:
                    modified = next(iter(built.values())).modified if built else old.modified
                    entry = entry._replace(mode=guarded_mode(old.mode, entry, old), modified=modified)
                if not path:
                    self._top_entry = entry
                    entry = entry._replace(mode=entry.mode | 0o700) if self.work.path.parent == self.path else entry
                is_right = old is not None and (old.mode, old.modified) == (entry.mode, entry.modified)
                if is_right and path not in built and not (is_stirred and entry.kind is FOLDER):
                    assert old is not None
                    written[path] = old
                    continue
                if (found := cursor.stat(path)) is None or (there := entry_of(found, now)).kind is not entry.kind:
                    continue
                # A file that was written to since it was compared must keep the time that shows it.
                is_as_compared = path not in built and old is not None and there[2:4] == old[2:4]
                if entry.kind is FOLDER or (is_as_compared and found.st_nlink == 1):
                    too_open += [] if dress(cursor, path, entry) else [path]
                    there = entry_of(cursor.stat(path) or found, now)
                if (there.size, there.modified) == (entry.size, entry.modified):
                    written[path] = there
        return written

    def _found(self, staged: Staged, remove: set[str]) -> Copy | None:
        """The checkpoint that a merge is about to spoil, if no follower has written it."""
        if not (self._merge and any(map(turn_of, (staged.differing | remove) & staged.present.keys() - self.ours))):
            return None
        touched = staged.listing.keys() | remove
        stamps = (stamp for stamp in moving.stamps_of(self.path) if (stamp[0] or self.path.name) in touched)
        return Copy(Origin(unit=_FOUND), "", frozenset(stamps))

    def _note(self, new: Copy, found: Copy | None) -> Record:
        """Record what is about to be replaced, and keep it if need be."""
        held, kept = found or self.held, self.kept
        stamps = moving.stamps_of(self.staging if self.is_folder else self.staging / self.path.name)
        new = keeping.as_far_as_known(held, new._replace(stamps=stamps))
        record = Record([new] if held is None else [held, new], kept)
        is_kept = held is not None and any(copy.contents == held.contents for copy in kept if copy.contents)
        if keep := held is not None and not is_kept and keeping.must_keep(held, new):
            kept.append(self.shelf.place_for(record.written[0]))
        record.write(self.work.record)  # first, so that a kill leaves no copy that nothing would remove
        if keep:
            kept[-1] = self.shelf.add(kept[-1])
        return record

    @property
    def ours(self) -> set[str]:
        """The files that a follower may replace and delete, since it wrote them."""
        return {path or self.path.name for path, _, _ in held.stamps} if (held := self.held) else set()

    def _recorded(self) -> Record:
        return Record.read(self.work.record) if self.follows else Record()


def _in_the_way(listing: Listing, present: Listing) -> set[str]:
    """The folders in whose place the listing has something else."""
    return {it for it, entry in present.items() if entry.kind is FOLDER and listing.get(it, entry).kind is not FOLDER}


def without_step(path: str) -> str:
    """Folders and files may be named for their step."""
    return re.sub(r"\d+(?=[^/]*/)|(?<=step.)\d+|(?<=epoch.)\d+", "", path)
