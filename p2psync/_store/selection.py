"""The part of a version that a fetch wants, renumbered so that it has no gaps."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping

from p2psync._format.manifest import Manifest, chunks_under


class Selection:
    """Its chunk `i` is the manifest's chunk `remote[i]`, and lies at `bounds[i]:bounds[i + 1]` here."""

    def __init__(self, manifest: Manifest, blobs: Iterable[int]) -> None:
        """If `blobs` is a mapping, it gives the span of bytes that is wanted of each."""
        self.manifest = manifest
        theirs, spans = manifest.bounds, blobs if isinstance(blobs, Mapping) else None
        payload: dict[int, int] = {}
        starts: dict[int, tuple[int, int]] = {}
        for blob in set(blobs):
            _, _, start, nbytes = manifest.blobs[blob]
            if spans is not None:
                start, nbytes = start + spans[blob].start, len(spans[blob])
            if nbytes:
                chunks = chunks_under(theirs, start, start + nbytes)
                starts[blob] = start, chunks.start
                for chunk in chunks:
                    share = min(start + nbytes, theirs[chunk + 1]) - max(start, theirs[chunk])
                    payload[chunk] = payload.get(chunk, 0) + share
        self.remote = sorted(payload)
        self.hashes = [manifest.hashes[chunk] for chunk in self.remote]
        self.bounds = list(itertools.accumulate((theirs[c + 1] - theirs[c] for c in self.remote), initial=0))
        self.payload = [payload[chunk] for chunk in self.remote]
        """How many of each chunk's bytes are wanted, as against padding and other tensors."""
        shift = {chunk: start - theirs[chunk] for chunk, start in zip(self.remote, self.bounds, strict=False)}
        self.offsets = {blob: start + shift[chunk] for blob, (start, chunk) in starts.items()}
        """Where each wanted blob, or its span, begins here. Empty ones lie nowhere."""

    def __len__(self) -> int:
        return len(self.remote)

    @property
    def size(self) -> int:
        return self.bounds[-1]
