"""One `torch.save` file. Such a file is a pickle, so only the values in it ever travel."""

from __future__ import annotations

import pickle
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from p2psync._checkpoints import CheckpointError
from p2psync._text import printable


class NotWeightsError(CheckpointError):
    """The file is not one that torch can load without running code."""


def read(path: Path) -> Any:
    """The file's values, with the tensors mapped rather than loaded where the format allows."""
    try:
        with torch.serialization.safe_globals(_plain_data()), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns of what it is about to refuse
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL (\S+)", str(error))
        cause = f"it needs {printable(named[1])}" if named else "it is not a plain torch.save file"
        raise NotWeightsError(
            f"{printable(path)} cannot be loaded with weights_only=True: {cause}. If you trust the file, "
            "load it yourself and save only tensors and plain values, such as model.state_dict()."
        ) from None
    except (MemoryError, PermissionError):
        raise
    except Exception as error:  # what a damaged pickle raises depends on where the damage is
        cause = printable(str(error).partition(". ")[0] or type(error).__name__)
        raise CheckpointError(
            f"{printable(path)} is cut short, damaged or not a torch.save file ({cause}). Download or save it again."
        ) from None


def write(file: BinaryIO, state: object) -> None:
    try:
        torch.save(state, file)
    except RuntimeError as error:
        # torch closes its archive after a failed write, and that hides a full disk or an interrupt.
        if isinstance(error.__context__, OSError | KeyboardInterrupt | SystemExit):
            raise error.__context__ from None
        raise


def _plain_data() -> list[Any]:
    """What `weights_only` lacks for the numpy RNG states and metrics that trainers save."""
    rebuilders: list[Any] = [np.empty(0).__reduce__()[0], np.float32().__reduce__()[0]]
    # A file names them by where they lived in the numpy that wrote it.
    modules = ("numpy.core.multiarray", "numpy._core.multiarray")
    named = [(function, f"{module}.{function.__name__}") for function in rebuilders for module in modules]
    dtypes = {type(np.dtype(code)) for code in np.typecodes["All"] if code != "O"}
    return [*named, *dtypes, np.dtype, np.ndarray, bytes, frozenset]
