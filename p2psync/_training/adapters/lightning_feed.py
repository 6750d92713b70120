"""The place of Lightning's training loop in its data, for loaders that cannot save it.

Such a loader is begun again with the random numbers that the peer's began with, and read up to the peer's batch.
That is right only if it has no state of its own. So the next batch is checked against a sample of the peer's.
"""

from __future__ import annotations

import dataclasses
import itertools
import logging
import math
import time
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from p2psync._training.small_parts import Generators

logger = logging.getLogger("p2psync")

_BEGINNING = -1
_QUIET_S = 30.0
_SAMPLED_VALUES, _SAMPLED_ARRAYS = 128, 16
# As a share of the values' spread. Image decoders and CPUs round differently, while another batch is off by over 1.
_ROUNDING = 0.05


def samplers_of(loader: Any) -> list[Any]:
    found = (getattr(loader, name, None) for name in ("sampler", "batch_sampler"))
    return [one for sampler in found for one in (sampler, getattr(sampler, "sampler", None)) if one is not None]


class Feed:
    """Watches the fetches of one `fit` after another. They are numbered from 0 in each epoch."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._count = 0
        self._draws: dict[int, Any] = {}  # the generators before each fetch that still matters
        self._samples: dict[int, list[Any]] = {}
        self._theirs: dict[int, Any] = {}
        loop = trainer.fit_loop
        # Lightning calls this between making its loaders and beginning them, where it has no hook.
        if prepare := getattr(loop, "_load_combined_loader_states", None):

            def prepare_and_watch() -> None:
                prepare()
                self._watch(loop._combined_loader)

            loop._load_combined_loader_states = prepare_and_watch

    @property
    def loaders(self) -> list[Any]:
        return list(self._trainer.fit_loop._combined_loader.flattened)

    def state(self, *, in_epoch: bool) -> dict[str, Any]:
        """As a batch begins, or else before the next epoch. `batch` is None if its place is not known."""
        if not in_epoch:
            return {"batch": 0, "draws": {_BEGINNING: self._drawn()}, "sample": None}
        # A loader with no length is read ahead. With `dataloader_iter` the module fetches, and there is no such list.
        ahead = getattr(self._trainer.fit_loop._data_fetcher, "batches", None)
        batch = None if ahead is None or not self._count else self._count - 1 - len(ahead)
        return {"batch": batch, "draws": dict(self._draws), "sample": self._samples.get(batch or 0)}

    def replay(self, theirs: dict[str, Any]) -> None:
        """Leave the loop's fetcher where the peer's was before it fetched its batch."""
        fetcher = self._trainer.fit_loop._data_fetcher
        self._theirs = dict(theirs["draws"])
        for loader, had_workers in zip(self.loaders, self._theirs[_BEGINNING]["has_workers"], strict=False):
            if not had_workers and getattr(loader, "persistent_workers", False):
                loader._iterator = None  # the peer's drew a seed for new ones
        quiet_until = time.monotonic() + _QUIET_S
        for done, _ in enumerate(itertools.islice(fetcher, theirs["batch"]), 1):  # which begins it anew
            if time.monotonic() > quiet_until:
                quiet_until = math.inf
                logger.warning(
                    "still reading up to the peer's batch: %d of %d are done. A loader that saves its place, such as "
                    "torchdata's StatefulDataLoader, goes straight there.",
                    done,
                    theirs["batch"],
                )
        fetcher.fetched -= theirs["batch"]  # Lightning adds the batches that are done

    def resume(self, theirs: dict[str, Any]) -> None:
        """The loaders have found the peer's batch by themselves."""
        self._count = theirs["batch"] or 0
        self._theirs = {number: drawn for number, drawn in theirs["draws"].items() if number == self._count}

    def has_fetched(self, theirs: dict[str, Any]) -> bool:
        """Whether the batch that is beginning is the peer's."""
        self._theirs = {}
        ours = self.state(in_epoch=True)["sample"] or []
        return len(ours) == len(theirs["sample"] or ()) and all(map(_is_near, ours, theirs["sample"] or ()))

    def _watch(self, combined: Any) -> None:
        feed = self
        kind: Any = getattr(combined, "_unwatched", type(combined))

        class Watched(kind):  # type: ignore[misc]
            _unwatched = kind

            def __iter__(self) -> Any:
                feed._count, feed._draws, feed._samples = 0, {}, {}
                feed._before(_BEGINNING)
                return super().__iter__()

            def __next__(self) -> Any:
                feed._before(feed._count)
                fetched = super().__next__()
                feed._after(fetched[0])
                return fetched

        combined.__class__ = Watched

    def _before(self, number: int) -> None:
        if (theirs := self._theirs.pop(number, None)) is not None:
            Generators(self._trainer.lightning_module).load_state_dict(theirs["global"])
            for generator, state in zip(self.own_generators(), theirs["own"], strict=False):
                generator.set_state(state)
        self._draws[number] = self._drawn()

    def _after(self, batch: Any) -> None:
        self._samples[self._count] = _sample_of(batch)
        self._samples.pop(self._count - 2, None)
        if self._count > 2:  # a sampler may draw its order only for the first batch
            self._draws.pop(self._count - 2, None)
        self._count += 1

    def own_generators(self) -> list[torch.Generator]:
        owners = (owner for loader in self.loaders for owner in (loader, *samplers_of(loader)))
        found = (getattr(owner, "generator", None) for owner in owners)
        return list({id(one): one for one in found if isinstance(one, torch.Generator)}.values())

    def _drawn(self) -> dict[str, Any]:
        return {
            "global": Generators(self._trainer.lightning_module).state_dict(),
            "own": [generator.get_state() for generator in self.own_generators()],
            "has_workers": [getattr(loader, "_iterator", None) is not None for loader in self.loaders],
        }


def _leaves(batch: Any) -> Iterator[Any]:
    if dataclasses.is_dataclass(batch):
        batch = [getattr(batch, field.name) for field in dataclasses.fields(batch)]
    if isinstance(batch, Mapping | list | tuple):
        for item in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _leaves(item)
    else:
        yield batch


def _is_readable(leaf: object) -> bool:
    """Reading a tensor on a GPU would wait for it."""
    if isinstance(leaf, torch.Tensor):
        return leaf.is_cpu and leaf.layout is torch.strided and not (leaf.is_nested or leaf.is_quantized)
    return isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc"


def _as_it_lies(array: Any) -> Any:
    """As a vector. In another order, a batch of channels-last images would have to be copied."""
    if isinstance(array, np.ndarray):
        return array.ravel("K")
    return array.permute(sorted(range(array.dim()), key=array.stride, reverse=True)).reshape(-1)


def _thinned(values: Any) -> Any:
    return values[:: len(values) // _SAMPLED_VALUES | 1]


def _sample_of(batch: Any) -> list[Any]:
    """Shapes and some values of its arrays. Text counts only without any, since it may be this machine's paths."""
    sample = []
    plain: list[object] = []
    for leaf in itertools.islice(_leaves(batch), _SAMPLED_VALUES):
        if _is_readable(leaf):
            sample.append((tuple(leaf.shape), _thinned(_as_it_lies(leaf)).real.tolist()))
        elif isinstance(leaf, str | bytes):
            plain.append((len(leaf), _thinned(leaf)))
        elif isinstance(leaf, int | float):
            plain.append(leaf)
        if len(sample) == _SAMPLED_ARRAYS:
            break
    return sample or [((), [zlib.crc32(ascii(plain).encode())])]


def _is_near(ours: Any, theirs: Any) -> bool:
    one, other = (np.nan_to_num(np.array(values, float), posinf=0, neginf=0) for _, values in (ours, theirs))
    if ours[0] != theirs[0] or one.shape != other.shape:
        return False
    return bool(np.array_equal(one, other) or np.sqrt(np.mean((one - other) ** 2)) <= _ROUNDING * one.std())
