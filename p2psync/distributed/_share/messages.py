"""What machines tell each other about a shared folder. The files themselves travel by the mirror."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from p2psync._errors import ProtocolError
from p2psync._mirror.listing import is_plain
from p2psync._packing import pack, unpack_map
from p2psync._wire.messages import Unknown
from p2psync._wire.vocabulary import Vocabulary
from p2psync.distributed._share.index import FILE, FOLDER, LINK, WRITER_BYTES, Id, Version

SERVICE = "job-share/1"
MAX_FRAME = 16 << 20
# So many versions fit a frame, with paths and targets of 4 kB.
BATCH = 1000
MAX_VERSIONS = 1_000_000
_DIGEST_BYTES = 32
_TYPES = tuple(map(type, Version("", FILE)))


@dataclass(frozen=True)
class Watch:
    """Asks for the folder's `Status`, now and whenever it changes. Folders go by their order on the command line."""

    folder: int
    folders: int


@dataclass(frozen=True)
class Changes:
    """To the versions of the index, since the last `Status` on this lane. They count from the next."""

    added: tuple[bytes, ...] = ()
    removed: tuple[bytes, ...] = ()


@dataclass(frozen=True)
class Status:
    writers: tuple[bytes, ...] = ()
    counts: tuple[int, ...] = ()
    """These two are what its index has seen."""
    line: bytes = b""
    """The generation whose folder it has. Only machines with the same one merge. Empty before the first."""
    number: int = 0
    ranks: int = 1
    remains: tuple[bytes, ...] = ()
    """The versions that were set aside as that generation began."""
    step: int = 0
    """Its index has all that its ranks wrote before so many reductions."""
    passed: int = 0
    """The same for the ranks of all machines."""
    is_saving: bool = False
    is_awaiting: bool = False
    """A newcomer is to enter after the next checkpoint."""
    has_resumed: bool = False
    ended: tuple[bytes, ...] = ()
    """The members whose ranks have ended, and whose last writes it has."""
    problem: str = ""
    """Why it cannot keep up, for now."""
    # What it brings to a generation that begins:
    starts: bytes = b""
    standing: int = 0
    had_line: bytes = b""
    had_number: int = 0
    had_whole: int = 0
    """The `order` of the last whole checkpoint that it can restore."""
    had_bytes: int = 0
    unfinished_since: int = 0

    @property
    def seen(self) -> dict[bytes, int]:
        return dict(zip(self.writers, self.counts, strict=False))


@dataclass(frozen=True)
class Want:
    """After a `Watch`, asks for an `Offered` with the files of these versions, each under its path."""

    versions: tuple[bytes, ...]


@dataclass(frozen=True)
class Offered:
    name: str
    key: bytes


@dataclass(frozen=True)
class Refused:
    reason: str


Message = Watch | Changes | Status | Want | Offered | Refused | Unknown
"""An `Unknown` shows that the sender is still there."""

_VOCABULARY = Vocabulary[Message](Message)
encode, decode = _VOCABULARY.encode, _VOCABULARY.decode


def encode_id(id_: Id) -> bytes:
    return id_[0] + id_[1].to_bytes(8)


def decode_id(data: bytes) -> Id:
    return data[:WRITER_BYTES], int.from_bytes(data[WRITER_BYTES:][:8])


def encode_versions(versions: Iterable[Version]) -> tuple[bytes, ...]:
    return tuple(pack({"v": tuple(version)}) for version in versions)


def decode_version(data: bytes) -> Version:
    try:
        fields = unpack_map(data)["v"]
        if tuple(map(type, fields)) == _TYPES and _can_be(version := Version(*fields)):
            return version
    except (ValueError, KeyError, TypeError):
        pass
    raise ProtocolError("the peer described a file that cannot be.")


def _can_be(version: Version) -> bool:
    path, kind = version.path, version.kind
    return (
        kind in (FILE, FOLDER, LINK)
        and (is_plain(path) if path else kind == FOLDER)
        and len(version.digest) == _DIGEST_BYTES * (kind == FILE)
        and (kind != LINK or (bool(version.text) and "\0" not in version.text))
        and len(version.writer) == WRITER_BYTES
        and 0 <= version.mode <= 0o777
        and version.size >= 0 < version.number
        and all(abs(number) < 1 << 63 for number in (version.size, version.modified, version.order, version.step))
    )
