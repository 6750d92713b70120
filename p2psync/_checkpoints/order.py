"""The order in which a checkpoint's files are put in place, so that it does not look whole before it is."""

from __future__ import annotations

import enum

from p2psync._checkpoints import names
from p2psync._checkpoints.source import naming
from p2psync._checkpoints.source.saves import ACCELERATE_MARK, DEEPSPEED_MARK, TRAINER_MARK


class Turn(enum.IntEnum):
    """Old files are taken away in the opposite order."""

    OTHER = 0
    STATE = 1
    """A model without its optimizer may load and go on, so the optimizer comes first."""
    WEIGHTS = 2
    INDEX = 3
    MARK = 4


def turn_of(path: str) -> Turn:
    if path.rpartition("/")[2] in (TRAINER_MARK, ACCELERATE_MARK, DEEPSPEED_MARK):
        return Turn.MARK
    if names.is_hidden_index(path) or names.is_index(path):
        return Turn.INDEX
    if names.is_torch_weights(path) or names.is_other_weights(path) or names.is_pickle(path):
        return Turn.STATE if naming.is_state(path) else Turn.WEIGHTS
    return Turn.OTHER
