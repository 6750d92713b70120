"""Finding a model that both sides have, so that only the differences from it travel. See docs/internals/bases.md."""

from __future__ import annotations

import contextlib
import functools
import heapq
import itertools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from p2psync._checkpoints import CheckpointError
from p2psync._checkpoints.names import format_of
from p2psync._errors import Gone
from p2psync._format import manifest
from p2psync._format.manifest import Manifest
from p2psync._mirror import base_names, base_table
from p2psync._mirror.base_model import Matcher, Weights, weights_at, weights_in
from p2psync._mirror.base_table import LEAST_BYTES, Part, Row, Table, label_of
from p2psync._mirror.stream import SMALL_BYTES, Stream
from p2psync._store.files.held import HeldFile
from p2psync._store.snapshot import BaseAt, Snapshot
from p2psync._text import printable
from p2psync._threads import Stop

# The key in a layout's `extras`.
_EXTRA = "base"
# A model that nobody has asked for must resemble the checkpoint in one of its so many largest tensors. Unrelated
# weights agree in half their signs.
_LARGEST, _LEAST_AGREEMENT = 8, 0.7

_Pair = tuple[Weights, Weights]


class Offered(NamedTuple):
    """A sender's base."""

    extras: dict[str, object]
    table: Table | None = None

    def attach(self, files: Snapshot, *values: Snapshot) -> None:
        if self.table is not None:
            files.base_at = self.table.in_files()
            for snapshot in values:
                snapshot.base_at = _once_hashed(self.table, snapshot)


def _once_hashed(table: Table, snapshot: Snapshot) -> BaseAt:
    """Its bytes have their places only when somebody has asked for them."""
    placed = functools.cache(lambda: table.in_values(manifest.parse(snapshot.manifest)))
    return lambda span: placed()(span)


class Bases:
    """One side's `--base` options, and what it makes of them and of the models that checkpoints name."""

    def __init__(self, given: Sequence[str] = (), tell: Callable[[str], object] = lambda _: None) -> None:
        """`tell` is given a sentence, once, when a base is used, or when one that was asked for cannot be."""
        self._given, self._tell = given, functools.cache(tell)

    def check(self) -> None:
        """Refuse an option that names no model here."""
        for text in self._given:
            if not (places := _places(text)):
                raise CheckpointError(
                    f"--base {printable(text)} is no path here, and no model in "
                    f"{printable(base_names.cache_folder())}. Correct it, or download that model first."
                )
            if not _first_model(places):
                raise CheckpointError(
                    f"--base {printable(text)} holds no weights that can be read. "
                    "Give a safetensors or torch.save file, or the folder that holds it."
                )

    def offer(self, files: Mapping[str, HeldFile], stream: Stream, key: bytes) -> Offered:
        """For a sender with this public key."""
        paths = [path for path, file in files.items() if file.size >= SMALL_BYTES and format_of(path)]
        said = base_names.named_by(files, paths)
        may_have = self._given or any(map(base_names.revisions, said))
        own = [weights for path in paths for weights in weights_in(path, files[path])] if may_have else []
        found, rows, parts = self._choose(own, said) if own else {}, dict[int, Row](), dict[bytes, Part]()
        part_of = functools.cache(Part.of)
        for (path, _, (name, dtype, _, span, _)), base in itertools.chain(*found.values()):
            if (start := stream.locate(path, span.start)) not in rows:
                with contextlib.suppress(Gone):
                    part = part_of(base, dtype, key)
                    parts[part.tag] = part
                    rows[start] = Row(start, len(span), label_of(name, len(span)), dtype, part.tag)
        if not rows:
            if self._given and not any(map(_places, self._given)):
                self._tell(f"The sender has no such path or cached model as {_listed(self._given)}. Check --base.")
            elif self._given:
                self._tell(f"The sender finds no base for its tensors in {_listed(self._given)}, and sends them whole.")
            return Offered({})
        self._tell(f"The sender's base is {_listed(found)}.")
        asked = (base_names.name_in(text) for text in self._given if _stands_for_a_name(text))
        names = list(dict.fromkeys(filter(None, [*asked, *said])))[: base_names.MAX_NAMES]
        return Offered({_EXTRA: base_table.encode(names, list(rows.values()))}, Table(rows.values(), parts))

    def _choose(self, own: Sequence[Weights], said: Sequence[str]) -> dict[str, list[_Pair]]:
        found = {text: pairs for text in self._given if (pairs := _match(own, _first_model(_places(text))))}
        for name in () if found else said:
            model = _first_model(base_names.revisions(name))
            if _resembles(pairs := _match(own, model), model):
                return {name: pairs}
        return found

    def find(self, extras: Mapping[str, object], state: Manifest, key: bytes, stop: Stop) -> BaseAt | None:
        """For a receiver of this state, given what the sender with this public key has told."""
        if _EXTRA not in extras:
            if self._given:
                self._tell("The sender has no base, so the tensors come whole. It needs --base too.")
            return None
        names, rows = base_table.decode(extras[_EXTRA])
        tags, dtypes = {row.tag for row in rows}, {row.dtype for row in rows}
        places = [(text, place) for text in self._given for place in _places(text)]
        places += [(name, place) for name in names for place in base_names.revisions(name)]
        parts, used = dict[bytes, Part](), dict[str, None]()
        for text, place in places:
            for weights, dtype in itertools.product(_first_model([place]) if tags else (), dtypes):
                stop.check()
                with contextlib.suppress(Gone):
                    if weights.can_give(dtype) and (part := Part.of(weights, dtype, key)).tag in tags:
                        tags.remove(part.tag)
                        parts[part.tag], used[text] = part, None
        if not parts:
            if self._given:
                self._tell(
                    f"The receiver lacks the sender's base in {_listed(self._given)}, so the tensors come whole."
                )
            return None
        self._tell(f"Moving the differences from {_listed(used)}.")
        table = Table(rows, parts)
        return table.in_values(state) if isinstance(state.skeleton, Mapping) else table.in_files()


def _places(text: str) -> list[Path]:
    """For a `--base` of this machine's user."""
    return [Path(path)] if os.path.exists(path := os.path.expanduser(text)) else base_names.revisions(text)


def _stands_for_a_name(text: str) -> bool:
    """A path is none of a peer's business, unless it lies in the cache."""
    return base_names.name_in(text) != text or not os.path.exists(text)


def _first_model(places: Iterable[Path]) -> list[Weights]:
    """A revision in the cache may lack its weights."""
    for place in places:
        with contextlib.suppress(OSError):
            if model := weights_at(place):
                return model
    return []


def _match(own: Iterable[Weights], model: Sequence[Weights]) -> list[_Pair]:
    matcher, large = Matcher(model), (weights for weights in own if len(weights.stored.span) >= LEAST_BYTES)
    return [(weights, base) for weights in large if (base := matcher.find(weights))]


def _resembles(pairs: Iterable[_Pair], model: Sequence[Weights]) -> bool:
    """Whether the checkpoint truly derives from the model, so that its maker must have had that."""

    def signs(weights: Weights, count: int) -> NDArray[np.int16]:
        return np.sign(np.frombuffer(weights.sample("bfloat16", count), np.int16))

    largest = set(heapq.nlargest(_LARGEST, model, key=lambda weights: weights.elements))
    for own, base in pairs:
        if base in largest and base.can_give("bfloat16") and base.stored.shape[1:] and own.elements >= base.elements:
            with contextlib.suppress(Gone):
                if np.mean(signs(own, base.elements) * signs(base, base.elements) > 0) >= _LEAST_AGREEMENT:
                    return True
    return False


def _listed(texts: Iterable[str]) -> str:
    return " and ".join(map(printable, texts))
