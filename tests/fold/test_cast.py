"""A base is cast as torch would cast it, so that what a fine-tune froze has the same hash."""

import itertools

import pytest
import torch

from p2psync import _native


@pytest.mark.parametrize(("given", "made"), list(itertools.permutations(["bfloat16", "float16", "float32"], 2)))
def test_a_cast_has_torchs_bits(given, made):
    patterns = torch.randint(256, (4 * 100_001,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    values = patterns.view(getattr(torch, given))
    values = values[~values.isnan()]
    wanted = values.to(getattr(torch, made)).view(torch.uint8).numpy().tobytes()
    _native.cast(given, values.view(torch.uint8).numpy(), made, out := bytearray(len(wanted)))
    assert out == wanted


@pytest.mark.parametrize(("dtype", "size"), [("float32", 6), ("float32", 4), ("float32", 12), ("int32", 8)])
def test_a_cast_refuses_what_does_not_fit(dtype, size):
    with pytest.raises(ValueError, match="dtype"):
        _native.cast("bfloat16", bytes(4), dtype, bytearray(size))
