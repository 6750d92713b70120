"""What a rank shows the others of one optimizer's step."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from p2psync._errors import ProtocolError
from p2psync._wire.messages import Unknown
from p2psync._wire.vocabulary import Vocabulary

# How many of a tensor's values are looked at. They lie at the same places on every rank and in every step.
WIDTH = 16
MAX_TENSORS = MAX_GROUPS = 1024
MAX_SETTINGS = 64

Array = NDArray[np.float32]


class Values(NamedTuple):
    """Each has a row for each tensor. What is not known is NaN."""

    start: Array
    """The weights before the optimizer's first step."""
    before: Array
    """The weights of the previous sample."""
    weights: Array
    gradients: Array


@dataclass(frozen=True)
class Sample:
    rank: int
    optimizer: str
    steps: int
    """How many it has taken in this process, with a reduction before each."""
    since: int
    """The same, for the previous sample."""
    reduced: int
    """The fewest values that the ranks of this process group have reduced before any one step."""
    is_whole: bool
    """Whether every tensor that has a gradient is in it."""
    # For each of the optimizer's parameter groups
    sharded: tuple[bool, ...]
    """Whether its tensors are spread over the ranks of this process group."""
    setting_names: tuple[str, ...]
    packed_settings: bytes
    # For each tensor
    shapes: tuple[str, ...]
    sizes: tuple[int, ...]
    groups: tuple[int, ...]
    roundings: tuple[float, ...]
    """The relative precision of its dtype."""
    packed_counters: bytes
    """The `step` of its optimizer state."""
    packed_values: bytes
    # As `command.describe` gives them
    command_names: tuple[str, ...] = ()
    command_values: tuple[str, ...] = ()

    @property
    def settings(self) -> Array:
        return np.frombuffer(self.packed_settings, "<f4").reshape(len(self.sharded), len(self.setting_names))

    @property
    def counters(self) -> Array:
        return np.frombuffer(self.packed_counters, "<f4")

    @property
    def values(self) -> Values:
        return Values(*np.frombuffer(self.packed_values, "<f4").reshape(len(Values._fields), len(self.shapes), WIDTH))

    @property
    def command(self) -> dict[str, str]:
        return dict(zip(self.command_names, self.command_values, strict=True))


_VOCABULARY = Vocabulary[Sample | Unknown](Sample | Unknown)
encode = _VOCABULARY.encode


def decode(data: bytes) -> Sample:
    """Raises `ProtocolError` unless its parts fit together."""
    if not isinstance(sample := _VOCABULARY.decode(data), Sample):
        raise ProtocolError("the peer sent something other than a sample.")
    tensors, groups, settings = len(sample.shapes), len(sample.sharded), len(sample.setting_names)
    if not (
        tensors <= MAX_TENSORS
        and groups <= MAX_GROUPS
        and settings <= MAX_SETTINGS
        and 0 <= sample.since <= sample.steps
        and len(sample.sizes) == len(sample.groups) == len(sample.roundings) == tensors
        and all(type(group) is int and 0 <= group < groups for group in sample.groups)  # numpy takes a bool for a mask
        and len(sample.packed_settings) == 4 * groups * settings
        and len(sample.packed_counters) == 4 * tensors
        and len(sample.packed_values) == 4 * len(Values._fields) * tensors * WIDTH
        and len(sample.command_names) == len(sample.command_values)
    ):
        raise ProtocolError("the peer sent a sample whose parts do not fit together.")
    return sample
