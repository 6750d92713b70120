"""hivemind's codecs depend on numpy, torch and bitsandbytes. One that fails here is no fault of a peer's."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np
import torch
from hivemind.compression import CompressionInfo, deserialize_torch_tensor, serialize_torch_tensor
from hivemind.proto import runtime_pb2

from p2psync._errors import Blame, UnsupportedValueError
from p2psync._text import printable

_Codec: Any = runtime_pb2.CompressionType


def fault_in(codec: int) -> UnsupportedValueError | None:
    """Why this machine cannot read back what it has written in that codec, if it is one of hivemind's."""
    if codec not in _Codec.values():
        return None
    # These two share a format, and the quantile encoder starts threads that would hang hivemind's forked children.
    encoder = _Codec.UNIFORM_8BIT if codec == _Codec.QUANTILE_8BIT else codec
    try:
        sample = serialize_torch_tensor(torch.arange(16, dtype=torch.float32, device="cpu"), encoder)
        sample.compression = codec
        deserialize_torch_tensor(sample)
    except Exception as error:  # each codec fails in its own way
        return UnsupportedValueError(
            f"this machine cannot use hivemind's compression {_Codec.Name(codec)} with numpy {np.__version__} "
            f"({printable(repr(error), 300)}). Give all peers Float16Compression or none. "
            "For hivemind's 8-bit codecs, run: pip install 'numpy<2.4'",
            blame=Blame.LOCAL,
        )
    return None


def check_compression(averager: Any) -> None:
    """Raise what would otherwise make each of its rounds average nothing."""
    tensors = averager._averaged_tensors
    codecs = set()
    for info in averager.tensor_infos or [CompressionInfo.from_tensor(t, key=key) for key, t in enumerate(tensors)]:
        compression = averager.allreduce_kwargs["compression"]
        with contextlib.suppress(LookupError, AttributeError):  # it is the user's own, or meant for other tensors
            while hasattr(compression, "choose_compression"):
                compression = compression.choose_compression(info)
            codecs.add(compression.compression_type)
    if fault := next(filter(None, map(fault_in, codecs)), None):
        raise fault
