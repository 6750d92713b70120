"""What a sender tells before data moves. This is a format: docs/internals/mirror.md specifies it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import zstandard

from p2psync._checkpoints import CheckpointError
from p2psync._checkpoints.contents import SAVES, Contents, Origin, invalid
from p2psync._checkpoints.formats.pieces import DTYPES, Piece
from p2psync._errors import ProtocolError
from p2psync._format.dtypes import BY_NAME
from p2psync._format.manifest import HASH_BYTES, split_hashes
from p2psync._mirror import listing as listings
from p2psync._mirror.listing import FILE, FOLDER, MAX_ENTRIES, Entry, Listing
from p2psync._mirror.stream import Stream
from p2psync._packing import pack, unpack_map
from p2psync._text import printable

NAME = "p2psync"
# The states of one offer, after its name and a dot.
LAYOUT, FILES, VALUES, WEIGHTS = "layout", "files", "values", "weights"
_VERSION = 4
_MAX_BYTES = 256 << 20
_TEXTS = ("name", "unavailable")
_LISTS = ("skipped", "include", "exclude", "newer")


@dataclass(frozen=True, kw_only=True)
class Layout:
    listing: Listing = field(default_factory=lambda: {"": Entry(FOLDER, 0o777)})
    name: str = ""
    is_folder: bool = True
    """If not, the listing holds one file."""
    pieces: dict[str, list[Piece]] = field(default_factory=dict, compare=False)
    digests: list[bytes] = field(default_factory=list, compare=False)
    """One for each unit of the stream."""
    version: bytes = b""
    """Of the state that holds the files' bytes."""
    step: int = 0
    skipped: Sequence[str] = ()
    """The folder's paths that are not offered."""
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    contents: Contents | None = None
    origin: Origin | None = None
    newer: Sequence[str] = field(default=(), compare=False)
    """A sentence for each save that is newer, and why it is not offered."""
    unavailable: str = ""
    """Why nothing is offered just now, if nothing is."""
    has_ended: bool = False
    """And nothing will be."""
    extras: dict[str, Any] = field(default_factory=dict, compare=False)
    """Plain values, which those who read them must check."""

    @functools.cached_property
    def stream(self) -> Stream:
        return Stream(self.listing, self.pieces)

    def encode(self) -> bytes:
        if len(self.listing) > MAX_ENTRIES:
            raise too_much(f"it has {len(self.listing):,} files and folders, and the limit is {MAX_ENTRIES:,}")
        fields = {name: getattr(self, name) for name in (*_TEXTS, *_LISTS, "is_folder", "has_ended", "step", "extras")}
        fields |= {
            "listing": listings.encode(self.listing),
            "pieces": [(n, self.pieces[path]) for n, path in enumerate(self.listing) if path in self.pieces],
            "digests": b"".join(self.digests),
            "version": self.version,
            "contents": self.contents and self.contents.to_fields(),
            "origin": self.origin,
        }
        if len(packed := pack(fields)) > _MAX_BYTES:
            raise too_much("its names take more than 256 MiB")
        return bytes([_VERSION]) + zstandard.compress(packed, 3)

    @classmethod
    def decode(cls, data: object) -> Layout:
        """Check a layout that came from a peer."""
        if not (type(data) is bytes and data.startswith(bytes([_VERSION]))):
            raise ProtocolError(
                "the peer describes its files in a form that this release cannot read. "
                "Install the same release of p2psync on both machines."
            )
        try:
            if not 0 <= zstandard.frame_content_size(data[1:]) <= _MAX_BYTES:
                raise ValueError("its layout is too large")
            layout = cls._parse(unpack_map(zstandard.decompress(data[1:])))
            if len(layout.digests) != len(layout.stream.units):
                raise TypeError
            return layout
        except ValueError as error:
            raise invalid(printable(error) or "its layout is malformed") from None
        except (TypeError, LookupError, AttributeError, zstandard.ZstdError):
            raise invalid("its layout is malformed") from None

    @classmethod
    def _parse(cls, fields: dict[str, Any]) -> Layout:
        kinds: dict[str, type] = {"is_folder": bool, "has_ended": bool, "step": int, "extras": dict, "version": bytes}
        kinds |= {**dict.fromkeys(_TEXTS, str), **dict.fromkeys(_LISTS, tuple)}
        plain = {name: fields[name] for name in kinds}
        if any(type(plain[name]) is not kind for name, kind in kinds.items()) or type(fields["digests"]) is not bytes:
            raise TypeError
        if any(type(text) is not str for name in _LISTS for text in plain[name]) or not 0 <= plain["step"] < 2**63:
            raise TypeError
        listing = listings.decode(fields["listing"])
        paths = list(listing) if fields["pieces"] else []
        pieces = {paths[number]: [Piece(*piece) for piece in cut] for number, cut in fields["pieces"]}
        contents = None if fields["contents"] is None else Contents.parse(fields["contents"])
        origin = None if fields["origin"] is None else Origin.parse(fields["origin"])
        if not (
            all(_fill(cut, listing[path].size) for path, cut in pieces.items())
            and (contents is None or all(listing[path].kind is FILE for path in contents.shards))
            and (origin is None or origin.unit in ("step", "epoch", SAVES))
            and (plain["is_folder"] or [entry.kind for entry in listing.values()] == [FOLDER, FILE])
            and len(plain["version"]) == (0 if plain["unavailable"] else HASH_BYTES)
        ):
            raise TypeError
        digests = split_hashes(fields["digests"])
        return cls(listing=listing, pieces=pieces, digests=digests, contents=contents, origin=origin, **plain)


def _fill(pieces: Sequence[Piece], size: int) -> bool:
    is_typed = all(type(it.size) is int and it.dtype in DTYPES and type(it.name) is str for it in pieces)
    is_whole = is_typed and all(it.size > 0 and not it.size % BY_NAME[it.dtype].itemsize for it in pieces)
    return is_whole and sum(piece.size for piece in pieces) == size


def too_much(problem: object) -> CheckpointError:
    return CheckpointError(f"this is too much to send at once: {problem}. Send its sub-folders one by one.")
