"""The codec alone. `.ci/native` runs this file under the sanitizers too, so it uses no shared fixtures."""

import argparse
import contextlib
import mmap
import platform
import struct
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import zstandard

from p2psync import _native
from p2psync._codec import Codec, CodecError, Element

MIB = 1 << 20
PLANES, XOR_PLANES, SPARSE, BY_EXPONENT, DIFFERENCE_PLANES = 1, 2, 3, 4, 5
DENSE = 6
BF16, FP32, INT64, BYTE = Element(2, True), Element(4, True), Element(8, False), Element(1, False)


@pytest.fixture(params=[True, False], ids=["vectorised", "portable"])
def codec(request):
    return Codec(vectorised=request.param)


@pytest.fixture
def rng():
    return np.random.default_rng(7)


def view(data, offset=1):
    """A read-only copy at an odd address. It ends where its allocation does, so the sanitizer sees any overrun."""
    raw = np.frombuffer(data, np.uint8)
    memory = np.empty(offset + raw.size, np.uint8)
    memory[offset:] = raw
    return memoryview(memory)[offset:].toreadonly()


def decode(codec, encoded, size, base=None):
    out = memoryview(np.full(size + 3, 0xA5, np.uint8))[3:]
    codec.decode(view(encoded), out, None if base is None else view(base))
    return bytes(out)


def round_trip(codec, data, element, base=None):
    chunk = view(data)
    encoded = codec.encode(chunk, element, None if base is None else view(base, 5))
    if encoded is not None:
        assert len(encoded) < len(chunk)
        assert decode(codec, encoded, len(chunk), base) == bytes(chunk)
    return encoded


def fp32(rng, size=MIB):
    return rng.normal(0, 0.05, size // 4).astype(np.float32)


def bf16(rng, size=MIB):
    return (fp32(rng, 2 * size).view(np.uint32) >> 16).astype(np.uint16)


def nudged(rng, data, share, by=1):
    """A copy in which about `share` of the elements moved by up to `by` units in the last place."""
    bits = data.view(f"u{data.itemsize}")
    steps = rng.integers(1, by + 1, bits.size) * rng.choice([-1, 1], bits.size) * (rng.random(bits.size) < share)
    return bits + steps.astype(bits.dtype)


def random_case(rng):
    """A chunk whose planes range from constant to noise, a hint that may be wrong, and perhaps a base."""
    width = int(rng.choice([1, 2, 4, 8]))
    size = 64 * int(2 ** rng.uniform(0, 11))
    alphabets = rng.choice([1, 2, 16, 256], width)
    planes = rng.integers(0, alphabets, (size // width, width)) + rng.integers(0, 256, width)
    data = planes.astype(np.uint8).reshape(-1).view(f"u{width}")
    element = Element(width if rng.random() < 0.8 else int(rng.integers(1, 40)), bool(rng.integers(2)))
    base = nudged(rng, data, rng.choice([0, 0.001, 0.05, 0.2, 1]), int(rng.choice([1, 100, 1 << 40])))
    return data, element, base if rng.random() < 0.7 else None


@pytest.mark.parametrize("noise", [0, 150_000], ids=["alone", "beside an image"])
def test_text_shrinks_as_far_as_by_zstd(codec, noise):
    text = np.frombuffer(Path(argparse.__file__).read_bytes() + np.random.default_rng(0).bytes(noise), np.uint8)
    assert len(round_trip(codec, text, Element(1, False))) < 1.01 * len(zstandard.compress(text.tobytes()))


def test_any_chunk_comes_back_exactly_and_both_kernels_write_the_same_bytes(rng):
    vectorised, portable, seen = Codec(), Codec(vectorised=False), set()
    for _ in range(1000):
        case = random_case(rng)
        encoded = round_trip(vectorised, *case)
        assert encoded == round_trip(portable, *case)
        seen.add(encoded and (encoded[0], encoded[1]))
    planes = {(method, width) for method in (PLANES, XOR_PLANES, DIFFERENCE_PLANES) for width in (1, 2, 4, 8)}
    sparse = {(SPARSE, 1), (SPARSE, 2), (SPARSE, 4), (BY_EXPONENT, 2), (BY_EXPONENT, 4)}
    assert seen == {None, *planes, *sparse, (DENSE, 2)}


@pytest.mark.parametrize("vectorised", [True, False])
@pytest.mark.parametrize(("width", "rotate"), [(1, False), *((w, r) for w in (2, 4, 8) for r in (False, True))])
def test_planes_follow_their_definition_at_every_length(rng, width, rotate, vectorised):
    for count in range(1, 100):
        chunk, base = rng.integers(0, 256, (2, count, width), np.uint8)
        expected = chunk ^ base
        if rotate:
            top = expected.view(np.uint16)[:, -1]
            top[:] = top << 1 | top >> 15
        planes, out = np.empty((width, count), np.uint8), np.empty_like(chunk)
        _native.split_planes(view(chunk), view(base), width, rotate, 0, bytearray(), planes, vectorised)
        assert np.array_equal(planes.T, expected)
        _native.join_planes(out, view(base), width, rotate, 0, b"", view(planes), vectorised)
        assert np.array_equal(out, chunk)


@pytest.mark.skipif(platform.system() != "Linux", reason="reads /proc")
def test_vectorised_kernels_run_wherever_the_cpu_has_avx2():
    assert _native.is_vectorised() == ("avx2" in Path("/proc/cpuinfo").read_text().split())


@pytest.mark.parametrize(
    ("make", "element", "at_most"),
    [
        pytest.param(bf16, BF16, 0.67, id="bf16"),
        pytest.param(fp32, FP32, 0.835, id="fp32"),
        pytest.param(lambda rng: fp32(rng, 4 * MIB), FP32, 0.835, id="largest chunk"),
        pytest.param(lambda rng: fp32(rng, 2 * MIB).astype(np.float16), Element(2, True), 0.86, id="fp16"),
        pytest.param(lambda rng: bf16(rng, MIB // 2).astype(np.uint32) << 16, FP32, 0.335, id="upcast from bf16"),
        pytest.param(lambda rng: np.zeros(MIB, np.uint8), FP32, 0.0001, id="zeros"),
        pytest.param(lambda rng: np.ones(MIB // 4, np.float32), FP32, 0.0002, id="ones"),
        pytest.param(lambda rng: np.arange(MIB // 8), INT64, 0.01, id="counter"),
        pytest.param(lambda rng: rng.integers(0, 50000, MIB // 8), INT64, 0.26, id="token ids"),
        pytest.param(lambda rng: np.tri(1024, dtype=bool), BYTE, 0.01, id="causal mask"),
        pytest.param(lambda rng: rng.random(MIB) < 0.5, BYTE, 0.25, id="random mask"),
        pytest.param(lambda rng: rng.normal(0, 20, MIB).astype(np.int8), BYTE, 0.81, id="int8"),
    ],
)
def test_typical_data_shrinks(codec, rng, make, element, at_most):
    data = make(rng)
    assert len(round_trip(codec, data, element)) <= at_most * data.nbytes


@pytest.mark.parametrize("element", [BYTE, BF16, FP32, INT64])
def test_noise_is_refused_from_the_sample_alone(codec, rng, element, monkeypatch):
    monkeypatch.delattr(_native, "split_planes")
    monkeypatch.delattr(_native, "encode_sparse")
    assert codec.encode(view(rng.bytes(MIB)), element, view(rng.bytes(MIB))) is None


def test_few_changes_go_sparse(codec, rng):
    base = bf16(rng)
    data = nudged(rng, base, 0.017)
    encoded = round_trip(codec, data, Element(2, False), base)
    assert encoded[0] == SPARSE
    assert len(encoded) < 1.25 * np.count_nonzero(data != base)


def test_many_small_changes_go_as_difference_planes(codec, rng):
    base = fp32(rng)
    encoded = round_trip(codec, nudged(rng, base, 1, by=100), FP32, base)
    assert encoded[0] == DIFFERENCE_PLANES
    assert len(encoded) < 0.35 * MIB


def test_a_base_that_does_not_help_is_not_needed_to_decode(codec, rng):
    data = bf16(rng)
    assert round_trip(codec, data, BF16, base=bf16(rng)) == round_trip(codec, data, BF16)


@pytest.mark.parametrize("width", [1, 2, 4, 8])
def test_sparse_carries_the_widest_differences_at_both_ends(codec, rng, width):
    base = np.frombuffer(rng.bytes(1 << 16), f"u{width}")
    half = 1 << 8 * width - 1
    for difference in (1, half - 1, half, half + 1, 2 * half - 1):
        data = base.copy()
        data[[0, -1]] += base.dtype.type(difference)
        assert round_trip(codec, data, Element(width, False), base)[0] == SPARSE


def test_changes_that_the_sample_missed_fall_back_to_planes(codec, rng, monkeypatch):
    base = bf16(rng)
    survey = _native.survey
    monkeypatch.setattr(_native, "survey", lambda chunk, *others: survey(view(base), *others))
    assert round_trip(codec, bf16(rng), BF16, base)[0] == XOR_PLANES


def test_no_reference_to_an_argument_is_kept(codec, rng):
    weights = bf16(rng, 4096)
    # Closing a mapping fails while anything still points into it.
    with mmap.mmap(-1, 4096) as chunk, mmap.mmap(-1, 4096) as base, mmap.mmap(-1, 4096) as out:
        chunk[:] = weights
        for share in (0.01, 1):
            base[:] = nudged(rng, weights, share)
            encoded = codec.encode(memoryview(chunk), BF16, memoryview(base))
            codec.decode(memoryview(encoded), memoryview(out), memoryview(base))
            assert out[:] == chunk[:]


# Golden bytes, which docs/internals/codec.md explains. Never regenerate them from the code.
BASE = struct.pack("<32H", *range(0x3F80, 0x3FA0))  # bf16, from 1.0 upwards
NEGATED = struct.pack("<32H", *range(0xBF80, 0xBFA0))
MOVED = struct.pack("<32H", *(0x3F80 + i + {3: 1, 4: -1, 20: 3}.get(i, 0) for i in range(32)))
GOLDEN = {
    "planes": ("01 02 01 02" + bytes(range(0, 64, 2)).hex() + "28b52ffd 2020 030100 7f", BASE),
    "xor planes": ("02 02 01 01" + "00" * 32 + "28b52ffd 2020 030100 01", NEGATED),
    "sparse": ("03 02 01 00 03000000 b6 78 0c", MOVED),
}


@pytest.mark.parametrize("name", GOLDEN)
def test_golden_bytes_decode(codec, name):
    encoded, expected = GOLDEN[name]
    assert decode(codec, bytes.fromhex(encoded), 64, BASE) == expected


def test_the_encoder_writes_the_golden_bytes_wherever_zstd_has_no_say(codec):
    planes = round_trip(codec, BASE, BF16)
    assert planes[:4] == bytes.fromhex("01 02 01 03")
    assert zstandard.decompress(planes[4:]) == bytes(range(0, 64, 2)) + b"\x7f" * 32
    assert round_trip(codec, MOVED, BF16, BASE) == bytes.fromhex(GOLDEN["sparse"][0])


@pytest.mark.parametrize("name", ["xor planes", "sparse"])
@pytest.mark.parametrize(("base", "reason"), [(None, "there is no base"), (BASE[:32], "another length")])
def test_a_delta_needs_its_base(codec, name, base, reason):
    with pytest.raises(CodecError, match=reason):
        decode(codec, bytes.fromhex(GOLDEN[name][0]), 64, base)


ZEROS_64 = "28b52ffd 2040 030200 00"  # a zstd frame


@pytest.mark.parametrize(
    ("encoded", "reason"),
    [
        ("", "takes 0 bytes"),
        ("01" * 64, "takes 64 bytes"),
        ("00", "method, 0, is unknown"),
        ("07 02 00 03" + ZEROS_64, "method, 7, is unknown"),
        ("01 00 00 00" + ZEROS_64, "header is invalid"),
        ("01 02 02 03" + ZEROS_64, "header is invalid"),
        ("01 02 00 00" + ZEROS_64, "header is invalid"),
        ("01 02 00 05" + ZEROS_64, "header is invalid"),
        ("01 01 01 01" + ZEROS_64, "cannot be rotated"),
        ("01 10 00 ff" + "00" * 32 + "28b52ffd 2020 030100 00", "width is not"),
        ("01 02 00 03" + ZEROS_64 + "00", "unused data"),
        ("01 02 00 03 28b52ffd 0000 030200 00", "does not declare"),
        ("01 02 00 03 28b52ffd 2040 030100 00", "decompression error"),  # holds less than it declares
        ("01 02 00 03 28b52ffd 2040 030400 00", "decompression error"),  # and more
        ("03 03 00 00 00000000", "width is not"),
        ("03 08 00 00 00000000", "width is too great"),
        ("03 02 20 00 00000000", "order is too high"),
        ("03 02 00 00 ffffffff ffffffffffffffffff", "beyond the chunk"),
        ("03 02 00 00 01000000 4010", "beyond the chunk"),
        ("03 01 00 08 01000000 ff03", "wider than its element"),
        ("03 02 00 00 02000000 03", "cut short"),
        ("03 02 00 00 01000000 83", "do not end"),
        ("03 02 00 00 01000000 0300", "do not end"),
    ],
)
def test_malformed_input_is_named(codec, encoded, reason):
    with pytest.raises(CodecError, match=reason):
        decode(codec, bytes.fromhex(encoded), 64, BASE)


@pytest.mark.parametrize("declares_size", [True, False])
def test_a_frame_that_expands_beyond_the_chunk_allocates_nothing(codec, declares_size):
    frame = zstandard.ZstdCompressor(write_content_size=declares_size).compress(bytes(16 * MIB))
    tracemalloc.start()
    try:
        with pytest.raises(CodecError):
            decode(codec, bytes([PLANES, 1, 0, 1]) + frame, 4096)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < MIB


def encodings(codec, rng, count):
    while count:
        data, element, base = random_case(rng)
        if data.nbytes <= 4096 and (encoded := round_trip(codec, data, element, base)):
            yield encoded, data, base
            count -= 1


def test_every_truncation_is_refused(codec, rng):
    for encoded, data, base in encodings(codec, rng, 25):
        for length in range(len(encoded)):
            with pytest.raises(CodecError):
                decode(codec, encoded[:length], data.nbytes, base)


def test_mutated_input_raises_only_codec_errors_and_leaves_the_codec_usable(codec, rng):
    for encoded, data, base in encodings(codec, rng, 150):
        for _ in range(40):
            mutant = bytearray(encoded)
            at = int(rng.integers(min(8, len(mutant)) if rng.random() < 0.4 else len(mutant)))
            if rng.random() < 0.6:
                mutant[at] ^= 1 << int(rng.integers(8))
            else:
                mutant[at : at + int(rng.integers(5))] = rng.bytes(int(rng.integers(5)))
            with contextlib.suppress(CodecError):
                decode(codec, mutant, data.nbytes if rng.random() < 0.9 else 64 * int(rng.integers(1, 64)), base)
        assert decode(codec, encoded, data.nbytes, base) == data.tobytes()
