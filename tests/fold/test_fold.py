"""The extension's fold gives what torch gives, and the same bits with and without a vector unit."""

import functools

import pytest
import torch

from p2psync import _native

OPS = {
    "SUM": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}
EIGHT_BITS = [name for name in dir(torch) if name.startswith("float8_")]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
OTHERS = ["bool", "uint8", "int8", "int16", "int32", "int64", "complex32", "complex64", "complex128"]

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf")


def raw(tensor):
    return tensor.view(torch.uint8).numpy().data


def fold(op, shares, divisor=1, weights=()):
    """Once in place and unaligned, with the portable loops, and once with the fastest."""
    name, out = str(shares[0].dtype).removeprefix("torch."), torch.empty_like(shares[0])
    _native.fold(op, name, list(map(raw, shares)), raw(out), divisor, list(weights))
    copies = [memoryview(bytearray(b"\0" + bytes(raw(share))))[1:] for share in shares]
    _native.fold(op, name, copies, copies[-1], divisor, list(weights), False)
    assert bytes(copies[-1]) == bytes(raw(out))
    return out


def shares_of(dtype, count):
    """Any bits, so also NaNs and subnormals; every pair of 8-bit values; and ordinary numbers, whose sums round."""
    generator = torch.Generator().manual_seed(count)
    for index in range(count):
        bits = torch.randint(2 if dtype == torch.bool else 256, (66_003 * dtype.itemsize,), generator=generator)
        if dtype.itemsize < 4 and dtype != torch.bool:
            every = torch.arange(1 << 16) >> (8 * index if dtype.itemsize == 1 else 0)
            every = every.to(torch.uint8) if dtype.itemsize == 1 else every.short().roll(index).view(torch.uint8)
            bits[: len(every)] = every
        ordinary = torch.randn(1000, generator=generator, dtype=torch.complex128 if dtype.is_complex else None)
        if dtype.is_floating_point:
            ordinary[:3] = torch.tensor([torch.inf, -torch.inf, 0]).roll(index)
        parts = [] if dtype.is_complex else [bits.to(torch.uint8)]
        yield torch.cat(
            [*parts, (ordinary.abs() if dtype == torch.uint8 else ordinary).to(dtype).view(torch.uint8)]
        ).view(dtype)


def wide(dtype):
    if dtype.is_floating_point and dtype.itemsize < 4:
        return torch.float32
    return torch.complex64 if dtype == torch.complex32 else dtype


def assert_same(got, want, exact):
    """A NaN's other bits mean nothing, nor does the sign of the least or greatest of two zeros."""
    tolerance = 0 if exact else 8 * torch.finfo(got.dtype).eps
    got, want = got.to(wide(got.dtype)), want.to(got.dtype).to(wide(got.dtype))
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance, equal_nan=True)


@pytest.mark.parametrize("name", FLOATS + EIGHT_BITS + OTHERS)
def test_every_operation_gives_what_torch_gives_or_is_refused_where_torch_refuses(name):
    dtype = getattr(torch, name)
    for count in (2, 3):
        shares = list(shares_of(dtype, count))
        for op, divisor in [*((op, 1) for op in OPS), ("SUM", count)]:
            try:
                want = functools.reduce(OPS[op], (share.to(wide(dtype)) for share in shares))
                if divisor != 1:
                    rounding = None if dtype.is_floating_point or dtype.is_complex else "trunc"
                    torch.div(want, divisor, rounding_mode=rounding, out=want)
            except (RuntimeError, TypeError):
                with pytest.raises(ValueError):
                    fold(op, shares, divisor)
                continue
            got = fold(op, shares, divisor)
            if name == "float8_e4m3fn":  # some releases of torch give the largest number here, and hide the overflow
                want[want.abs() > 464] = torch.nan
            assert_same(got, want, exact=not dtype.is_complex or (op, divisor) == ("SUM", 1))


@pytest.mark.parametrize("name", FLOATS)
def test_a_mean_is_weighted_and_leaves_equal_values_as_they_are(name):
    dtype, weights = getattr(torch, name), [1, 2.5, 1e-3, 4000]
    shares = list(torch.randn(4, 1001, generator=torch.Generator().manual_seed(0)).to(dtype))
    want = sum(weight * share.double() for weight, share in zip(weights, shares, strict=True)) / sum(weights)
    assert_same(fold("MEAN", shares, weights=weights), want, exact=False)
    shares[0][:3] = torch.tensor([torch.inf, -torch.inf, -0.0])
    for count in (2, 3, 4):
        assert raw(fold("MEAN", shares[:1] * count, weights=weights[:count])) == raw(shares[0])


def test_narrow_floats_are_rounded_once():
    assert fold("SUM", list(torch.tensor([[256], [1], [1]], dtype=torch.bfloat16))).item() == 258
    assert fold("SUM", list(torch.full([2, 1], 60_000, dtype=torch.float16)), 2).item() == 60_000


@pytest.mark.parametrize("name", FLOATS)
def test_every_nan_has_the_same_bits(name):
    shares = list(shares_of(getattr(torch, name), 2))
    nans = (result := fold("SUM", shares))[result.isnan()]
    assert len(nans.view(torch.uint8).view(len(nans), -1).unique(dim=0)) == 1


def test_a_script_that_flushes_subnormals_changes_no_bit_and_keeps_its_setting():
    tiny = torch.tensor([1], dtype=torch.int32).view(torch.float32)
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot flush subnormals")
    try:
        assert fold("SUM", [tiny, tiny]).view(torch.int32).item() == 2
        assert (tiny + tiny).view(torch.int32).item() == 0
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.parametrize(
    ("op", "dtype", "sizes", "rest"),
    [
        ("SUM", "float32", [8, 4], ()),
        ("SUM", "float32", [], ()),
        ("SUM", "complex128", [8], ()),
        ("SUM", "qint8", [8], ()),
        ("SUM", "int8", [8], (0,)),
        ("SUM", "int8", [8], (0.5,)),
        ("XOR", "int8", [8], ()),
        ("MEAN", "float32", [8, 8], ()),
        ("MEAN", "float32", [8, 8], (1, [1])),
        ("MEAN", "float32", [8, 8], (1, [1, 0])),
        ("MEAN", "int32", [8, 8], (1, [1, 1])),
    ],
)
def test_arguments_that_do_not_fit_are_refused(op, dtype, sizes, rest):
    with pytest.raises((ValueError, IndexError)):
        _native.fold(op, dtype, [bytes(size) for size in sizes], bytearray(8), *rest)
