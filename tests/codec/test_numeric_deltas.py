"""Methods 4 to 6. `.ci/native` runs this file under the sanitizers too, so it uses no shared fixtures."""

import contextlib
import struct

import numpy as np
import pytest

from p2psync import _native
from p2psync._codec import Codec, CodecError
from tests.codec import test_codec
from tests.codec.test_codec import BF16, FP32, MIB, SPARSE, bf16, decode, fp32, nudged, round_trip, view

codec, rng = test_codec.codec, test_codec.rng
BY_EXPONENT, DIFFERENCE_PLANES = test_codec.BY_EXPONENT, test_codec.DIFFERENCE_PLANES
DENSE = test_codec.DENSE


def as_bf16(values):
    return ((values.view(np.uint32) + 0x8000) >> 16).astype(np.uint16)


def stepped(rng, count, rate, cast=as_bf16):
    """Weights after and before a step that moves each by about `rate`, as Adam's does."""
    weights = fp32(rng, 4 * count)
    return cast(weights + rng.normal(0, rate, count).astype(np.float32)), cast(weights)


def scattered(rng, width, count):
    """Any exponents, each with its own chance of a change and its own size of one."""
    exponents = rng.choice(rng.integers(0, 256, int(rng.choice([1, 3, 20, 300]))), count)
    base = rng.integers(0, 1 << 8 * width, count) & ~(255 << 8 * width - 9) | exponents << 8 * width - 9
    chance, bits = rng.choice([0, 0.01, 0.1, 1], 256, p=[0.3, 0.3, 0.3, 0.1]), rng.integers(1, 8 * width + 1, 256)
    steps = rng.integers(1, 1 << bits[exponents]) * rng.choice([-1, 1], count) * (rng.random(count) < chance[exponents])
    return (base + steps).astype(f"u{width}"), base.astype(f"u{width}")


def as_documented(encoded, base):
    """Method 4, decoded by the words of docs/internals/codec.md."""
    width, bits = encoded[1], iter(np.unpackbits(np.frombuffer(encoded[2:], np.uint8), bitorder="little").tolist())

    def field(length):
        return sum(next(bits) << place for place in range(length))

    def number(code):
        if code >= 32:
            return field(code - 32)
        zeros = next(zeros for zeros in range(33) if next(bits))
        return 1 << code + zeros - 1 | field(code + zeros - 1) if zeros else field(code)

    exponents, out = base >> 8 * width - 9 & 255, base.astype(np.int64)
    for _ in range(field(4) + 1):
        low, high, count, gaps, ranks = field(8), field(8), number(8) + 1, field(7), field(7)
        members, position = np.flatnonzero((low <= exponents) & (exponents <= high)), -1
        for _ in range(count):
            position += number(gaps) + 1
            rank = number(ranks)
            out[members[position]] += (rank // 2 + 1) * (1 if rank % 2 else -1)
    assert not any(rest := list(bits)) and len(rest) < 8
    return out.astype(base.dtype)


def test_changes_by_exponent_follow_the_specification_under_both_kernels(rng):
    vectorised, portable, seen = Codec(), Codec(vectorised=False), 0
    for _ in range(150):
        element = (BF16, FP32)[rng.integers(2)]
        data, base = scattered(rng, element.width, int(rng.integers(1000, 12000)))
        encoded = round_trip(vectorised, data, element, base)
        assert encoded == round_trip(portable, data, element, base)
        if encoded and encoded[0] == BY_EXPONENT:
            assert np.array_equal(as_documented(encoded, base), data)
            assert len(encoded) <= len(round_trip(vectorised, data, element._replace(floating=False), base))
            seen += 1
    assert seen > 30


@pytest.mark.parametrize("vectorised", [True, False])
@pytest.mark.parametrize("width", [1, 2, 4, 8])
def test_difference_planes_follow_their_definition_at_every_length(rng, width, vectorised):
    for count in range(1, 100):
        chunk, base = (np.frombuffer(rng.bytes(count * width), f"i{width}") for _ in range(2))
        expected = [2 * each if each >= 0 else -2 * each - 1 for each in (chunk - base).tolist()]
        planes, out = np.empty((width, count), np.uint8), np.empty_like(chunk)
        _native.split_planes(view(chunk), view(base), width, 2, 0, bytearray(), planes, vectorised)
        assert planes.T.copy().view(f"u{width}").ravel().tolist() == expected
        _native.join_planes(out, view(base), width, 2, 0, b"", view(planes), vectorised)
        assert np.array_equal(out, chunk)


@pytest.mark.parametrize(
    ("rate", "cast", "element", "method", "at_most"),
    [
        pytest.param(1e-6, as_bf16, BF16, BY_EXPONENT, 0.75, id="bf16"),
        pytest.param(1e-6, np.float16, BF16, BY_EXPONENT, 0.8, id="fp16"),
        pytest.param(5e-4, as_bf16, BF16, DENSE, 0.8, id="bf16 at a high rate"),
        pytest.param(1e-6, np.float32, FP32, DENSE, 0.9, id="fp32"),
    ],
)
def test_an_optimizer_step_takes_fewer_bytes_than_by_plain_deltas(codec, rng, rate, cast, element, method, at_most):
    data, base = stepped(rng, MIB // element.width, rate, cast)
    encoded = round_trip(codec, data, element, base)
    assert encoded[0] == method
    if method == BY_EXPONENT:
        plain = round_trip(codec, data, element._replace(floating=False), base)
    else:
        plain = round_trip(codec, data.view(np.uint8) ^ base.view(np.uint8), element)
    assert len(encoded) <= at_most * len(plain)


def dense_as_documented(encoded, base):
    """Method 6, decoded by the words of docs/internals/codec.md."""
    width, bits = encoded[1], iter(np.unpackbits(np.frombuffer(encoded[2:], np.uint8), bitorder="little").tolist())

    def field(length):
        return sum(next(bits) << place for place in range(length))

    codes = []
    for _ in range(field(5) + 1):
        highest, lengths, code, taken = field(8), [], {}, 0
        for kind in range(4):
            first, count = field(7), field(7)
            lengths += [(n - 1, 4 * bucket + kind) for bucket in range(first, first + count) if (n := field(4))]
        for length, symbol in sorted(lengths):
            code[f"{taken:011b}"[:length]] = symbol
            taken += 1 << 11 - length
        codes += [code] * (highest + 1 - len(codes))
    out, rest = [], 8 * width - 2
    for old in base.tolist():
        code, word = codes[old >> 8 * width - 9 & 255], ""
        while word not in code:
            word += str(next(bits))
        bucket, kind = divmod(code[word], 4)
        tail = max(bucket // 4 - 1, 0)
        top = (bucket - 4 * tail ^ -(kind & 1)) << tail & (1 << rest) - 1
        out.append(old + (kind << rest | top | field(tail)))
    assert not any(left := list(bits)) and len(left) < 8
    return np.array(out).astype(base.dtype)


def test_dense_differences_follow_the_specification(rng):
    for count in (1, 2, 3, 63, 2047, 4096, 4099, *rng.integers(5000, 9000, 5).tolist()):
        for width in (2, 4):
            data, base = scattered(rng, width, count)
            out, result = bytearray(8 * count + 8000), np.empty_like(data)
            size = _native.encode_dense(data, base, width, out)
            assert np.array_equal(dense_as_documented(bytes([DENSE, width]) + out[:size], base), data)
            _native.decode_dense(result, base, width, bytes(out[:size]))
            assert np.array_equal(result, data)
            assert _native.encode_dense(data, base, width, bytearray(size - 1)) is None


@pytest.mark.parametrize("rate", [2e-5, 1e-4, 1e-3, 5e-3])
@pytest.mark.parametrize("cast", [as_bf16, lambda values: values.astype(np.float16).view(np.uint16)])
def test_a_fine_tune_takes_about_the_entropy_of_its_differences_given_the_exponents(rng, rate, cast):
    data, base = stepped(rng, MIB // 2, rate, cast)

    def bits(values):
        counts = np.unique(values, return_counts=True)[1]
        return -(counts * np.log2(counts / len(values))).sum()

    exponents = (base >> 7 & 255).astype(np.uint32)
    entropy = (bits(exponents << 16 | data - base) - bits(exponents)) / (8 * data.nbytes)
    assert len(round_trip(Codec(), data, BF16, base)) / data.nbytes < entropy + 0.04


def test_float32_that_was_cast_up_from_bf16_does_not_pay_for_its_zeros(rng):
    narrow = stepped(rng, MIB // 4, 1e-3)
    data, base = (values.astype(np.uint32) << 16 for values in narrow)
    assert len(round_trip(Codec(), data, FP32, base)) < 1.2 * len(round_trip(Codec(), narrow[0], BF16, narrow[1]))


def test_a_handful_of_changes_stays_plainly_sparse(codec, rng):
    base = bf16(rng)
    assert round_trip(codec, nudged(rng, base, 0.0001), BF16, base)[0] == SPARSE


# Golden bytes, which docs/internals/codec.md explains. Never regenerate them from the code.
BASE = struct.pack("<32H", *[0x3F80, 0x3C00] * 16)  # bf16: 1 and 1/128 in turn
MOVED = struct.pack("<32H", *((0x3F80, 0x3C00)[i % 2] + {1: 2, 3: -1, 20: 1}.get(i, 0) for i in range(32)))
GOLDEN = {
    "by exponent": ("04 02 81 87 37 00 24 9a bf bf 00 83 90 0a", MOVED),
    "dense by exponent": (
        "06 02 e0 1f 11 10 00 00 00 00 04 c4 b6 6d db b6 6d 1b",
        struct.pack("<32H", *[0x3F7F, 0x3C09] * 16),
    ),
    "difference planes": (
        "05 02 00 02" + "01" * 32 + "28b52ffd 2020 030100 00",
        struct.pack("<32H", *[0x3F7F, 0x3BFF] * 16),
    ),
}


@pytest.mark.parametrize("name", GOLDEN)
def test_golden_bytes_decode_and_need_their_base(codec, name):
    encoded, expected = GOLDEN[name]
    assert decode(codec, bytes.fromhex(encoded), 64, BASE) == expected
    with pytest.raises(CodecError, match="there is no base"):
        decode(codec, bytes.fromhex(encoded), 64)


def groups(*listed, width=2):
    """Each is a range of exponents, a count, two codes, and further fields as (value, bits)."""
    fields = [(len(listed) - 1, 4)]
    for low, high, count, gaps, ranks, *others in listed:
        fields += [(low, 8), (high, 8), (1, 1), (count - 1, 8), (gaps, 7), (ranks, 7), *others]
    return bytes([BY_EXPONENT, width]) + packed(fields)


def packed(fields):
    bits = [value >> place & 1 for value, length in fields for place in range(length)]
    return np.packbits(bits, bitorder="little").tobytes()


def dense(*listed, width=2):
    """Each group is its highest exponent, its first bucket, and the lengths of the codes of kind 0."""
    fields = [(len(listed) - 1, 5)]
    for highest, first, *lengths in listed:
        fields += [(highest, 8), (first, 7), (len(lengths), 7), *((length + 1, 4) for length in lengths), (0, 42)]
    return bytes([DENSE, width]) + packed(fields)


@pytest.mark.parametrize(
    ("encoded", "reason"),
    [
        (groups((0, 255, 1, 32, 32), width=1), "no exponent"),
        (groups((0, 255, 1, 32, 32), width=8), "width is too great"),
        (groups((127, 120, 1, 32, 32)), "out of order"),
        (groups((0, 127, 1, 32, 32), (127, 255, 1, 32, 32)), "out of order"),
        (groups((0, 255, 1, 65, 32)), "code is unknown"),
        (groups((127, 127, 17, 32, 32)), "beyond its group"),
        (groups((5, 5, 1, 32, 32)), "beyond its group"),
        (groups((0, 255, 1, 64, 32, (2**32 - 1, 32))), "beyond its group"),
        (groups((0, 255, 1, 32, 48, (2**16 - 1, 16))), "wider than its element"),
        (groups((0, 255, 1, 32, 32)) + b"\0", "do not end"),
        (groups((0, 255, 9, 32, 40)), "do not end"),
        (bytes.fromhex("05 02 01 03 28b52ffd 2040 030200 00"), "header is invalid"),
        (dense((255, 0, 0), width=8), "not 2 or 4"),
        (dense((254, 0, 0)), "has no group"),
        (dense((255, 0, 0), (255, 0, 0)), "out of order"),
        (dense((255, 52, 0)), "wider than its element"),
        (dense((255, 0, 1)), "not complete"),
        (dense((255, 0, 1, 1, 1)), "not complete"),
        (dense((255, 0, 1, 12)), "too long"),
        (dense((255, 0, 1, 1)), "do not end"),
        (dense((255, 0, 0)) + b"\0", "do not end"),
    ],
)
def test_malformed_input_is_named(codec, encoded, reason):
    with pytest.raises(CodecError, match=reason):
        decode(codec, encoded, 64, BASE)


@pytest.mark.parametrize(("count", "rate", "method"), [(5000, 1e-5, BY_EXPONENT), (5000, 2e-4, DENSE)])
def test_damage_raises_only_codec_errors(codec, rng, count, rate, method):
    data, base = stepped(rng, count, rate)
    encoded = round_trip(codec, data, BF16, base)
    assert encoded[0] == method
    for at in range(len(encoded)):
        with pytest.raises(CodecError):
            decode(codec, encoded[:at], data.nbytes, base)
        mutant = bytearray(encoded)
        mutant[at] ^= 1 << int(rng.integers(8))
        with contextlib.suppress(CodecError):
            decode(codec, mutant, data.nbytes, base)
