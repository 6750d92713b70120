"""Every layout and dtype keeps its bytes, on every path that a tensor can take."""

import contextlib
import mmap
import random
import warnings
from dataclasses import dataclass

import pytest
import torch

from p2psync._staging import ALIGNMENT, Stager, Streams, nvrtc, torch_copy
from tests.staging import support
from tests.staging.support import assert_same, bytes_of, noise, packed, place, random_view

CPU = torch.device("cpu")
GPU_PATHS = ["pinned", "ring", "no-kernel", "torch"]
ITEM_DTYPES = [torch.uint8, torch.bfloat16, torch.float32, torch.int64, torch.complex128]
ALL_DTYPES = sorted(
    {d for d in vars(torch).values() if isinstance(d, torch.dtype) and not str(d).startswith("torch.q")},
    key=str,
)


@dataclass
class Path:
    stager: Stager
    device: torch.device
    pin_for: torch.device | None = None

    def noise(self, *shape, dtype=torch.uint8, seed=0):
        count = torch.Size(shape).numel()
        raw = noise(max(count, 1) * dtype.itemsize, seed=seed).to(self.device)
        return raw.view(dtype)[:count].view(shape)

    def check_gather(self, tensors, gap=0):
        assert_same(support.gathered(self.stager, tensors, pin_for=self.pin_for, gap=gap), packed(tensors, gap))

    def check_scatter(self, targets):
        sources = [noise(*t.shape, dtype=t.dtype, seed=100 + i) for i, t in enumerate(targets)]
        support.scatter_bytes(self.stager, packed(sources), targets, pin_for=self.pin_for)
        assert_same(packed(targets), packed(sources))


def missing_nvrtc(architecture):
    raise nvrtc.NvrtcError("cannot load NVRTC")


@pytest.fixture(
    params=[
        "cpu",
        *(f"fake_driver:{name}" for name in GPU_PATHS),
        *(pytest.param(f"real_gpu:{name}", marks=pytest.mark.gpu) for name in GPU_PATHS),
    ]
)
def path(request, monkeypatch):
    backend, _, name = request.param.rpartition(":")
    device = torch.device("cuda", 0) if backend else CPU
    if backend:
        request.getfixturevalue(backend)
    monkeypatch.setattr(torch_copy, "BOX_BYTES", 1 << 14)
    limit = {"torch": 0, "ring": support.SMALL_PINNED_LIMIT}.get(name, 32 << 20)
    with contextlib.closing(Stager(pinned_limit=limit)) as stager:
        if name == "no-kernel":
            monkeypatch.setattr(nvrtc, "compile_kernel", missing_nvrtc)
            with pytest.warns(RuntimeWarning, match="cannot compile its CUDA kernel"):
                stager.allocate(0, pin_for=device)
        yield Path(stager, device, pin_for=None if name == "ring" else device)


def test_gather_writes_any_view_in_row_major_order(path):
    bases = [path.noise(40_000, dtype=dtype) for dtype in ITEM_DTYPES]
    path.check_gather([random_view(bases[seed % len(bases)], seed, expand=True) for seed in range(300)])


def test_scatter_fills_any_view_and_nothing_around_it(path):
    dtypes = ITEM_DTYPES * 15
    bases = [path.noise(20_000, dtype=dtype) for dtype in dtypes]
    targets = [random_view(base, seed, expand=False) for seed, base in enumerate(bases)]
    sources = [noise(*target.shape, dtype=target.dtype, seed=1) for target in targets]
    support.scatter_bytes(path.stager, packed(sources), targets, pin_for=path.pin_for)

    for seed, (base, source) in enumerate(zip(bases, sources, strict=True)):
        expected = noise(20_000, dtype=base.dtype)
        random_view(expected, seed, expand=False).copy_(source)
        assert_same(bytes_of(base), bytes_of(expected))


def test_tensors_that_span_many_tasks_and_slots_keep_their_bytes(path):
    tensors = [
        path.noise(3_000_001)[1:-1],
        path.noise(701, 1013, dtype=torch.float32).t(),
        path.noise(3, 300, 33, 35, dtype=torch.float16).permute(0, 3, 1, 2),  # channels_last
        path.noise(1 << 21),
        path.noise(1100, 1100)[:, 48:1072],
    ]
    path.check_gather(tensors)
    path.check_scatter(tensors)


@pytest.mark.parametrize("dtype", ITEM_DTYPES, ids=str)
@pytest.mark.parametrize("path", ["cpu"], indirect=True)
def test_transposed_tensors_of_many_tiles_keep_their_bytes(path, dtype):
    stack = path.noise(5, 131, 1801, dtype=dtype)
    tensors = [stack.mT, stack.clone()[:, 1:, ::3].mT, path.noise(600_001, 70, dtype=torch.uint8)[:, :3].t()]
    path.check_gather(tensors)
    path.check_scatter(tensors)


def test_every_dtype_travels_at_its_own_width(path):
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # some dtypes are experimental
        tensors = [path.noise(5, 7, dtype=dtype) for dtype in ALL_DTYPES]
        tensors += [path.noise(5, 7, dtype=dtype).t() for dtype in ALL_DTYPES]
        path.check_gather(tensors)
        path.check_scatter(tensors)


def test_scalars_empty_tensors_and_many_axes(path):
    tensors = [
        path.noise(dtype=torch.float64),
        path.noise(0),
        path.noise(3, 0, 2, dtype=torch.float32).transpose(0, 2),
        path.noise(*[2] * 12).permute(*reversed(range(12))),
    ]
    path.check_gather(tensors)
    path.check_scatter(tensors)


def test_hundreds_of_small_tensors_overflow_a_small_rings_tables(path):
    tensors = list(path.noise(800, 6, dtype=torch.int16)[:, 1:].unbind())
    path.check_gather(tensors)
    path.check_scatter(tensors)


def test_conjugate_and_negative_views_are_resolved(path):
    values = torch.complex(torch.arange(6000.0), torch.arange(6000.0) + 1).view(60, 100)
    views = [lambda t: t.conj(), lambda t: t.conj().t(), lambda t: t.conj().imag, torch._neg_view]
    stream = packed(view(values) for view in views)
    sources = [view(values.to(path.device)) for view in views]
    assert_same(support.gathered(path.stager, sources, pin_for=path.pin_for), stream)

    bases = [torch.zeros_like(values).to(path.device) for _ in views]
    buffer = bytearray(stream)
    targets = [view(base) for view, base in zip(views, bases, strict=True)]
    path.stager.scatter(buffer, place(targets)[0], Streams.capture())
    assert_same(packed(view(base.cpu()) for view, base in zip(views, bases, strict=True)), stream)
    assert_same(buffer, stream)


def test_gather_leaves_the_gaps_alone(path):
    path.check_gather([path.noise(size) for size in (1, 64, 65, 1_500_003, 7)], gap=2 * ALIGNMENT)


def test_a_window_gets_exactly_its_part_of_the_stream(path):
    tensors = [path.noise(30_001), path.noise(0), path.noise(91, 77, 3, dtype=torch.int32).transpose(0, 1)]
    tensors += [path.noise(5), path.noise(50, dtype=torch.complex128).expand(40, 50)]
    placements, size = place(tensors)
    stream, guard = packed(tensors), bytes([support.JUNK]) * ALIGNMENT
    rng = random.Random(0)
    for _ in range(40):
        start, end = sorted(rng.randrange(0, size + 1, ALIGNMENT) for _ in range(2))
        buffer = support.junk_buffer(path.stager, end - start + 2 * ALIGNMENT, path.pin_for)
        path.stager.gather(placements, buffer[ALIGNMENT:-ALIGNMENT], Streams.capture(), start=start)
        assert_same(buffer, guard + stream[start:end] + guard)


def test_a_buffer_may_have_any_address(path):
    tensors = [path.noise(9, 50, dtype=torch.complex128).t(), path.noise(1000, dtype=torch.float32)]
    placements, size = place(tensors)
    buffer = path.stager.allocate(size + 1, pin_for=path.pin_for)[1:]
    path.stager.gather(placements, buffer, Streams.capture())
    assert_same(buffer, packed(tensors))

    targets = [path.noise(*t.shape, dtype=t.dtype, seed=1) for t in tensors]
    path.stager.scatter(buffer, place(targets)[0], Streams.capture())
    assert_same(packed(targets), packed(tensors))


def test_scatter_reads_a_read_only_file_in_any_order_and_for_several_targets(path, tmp_path):
    first, second = noise(128), noise(10, 10, seed=1)
    (tmp_path / "state").write_bytes(bytes_of(first) + bytes_of(second))
    targets = [path.noise(10, 10, seed=2).t(), path.noise(128, seed=3), path.noise(10, 10, seed=4)]
    with open(tmp_path / "state", "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as buffer:
        path.stager.scatter(buffer, list(zip(targets, [128, 0, 128], strict=True)), Streams.capture())
    assert packed(targets) == packed([second, first, second])


def test_parameters_and_inference_tensors_are_read_and_written(path):
    with torch.inference_mode():
        inference = path.noise(4, 5, dtype=torch.float32).t()
    tensors = [torch.nn.Parameter(path.noise(4, 5, dtype=torch.float32).t()), inference]
    version = tensors[0]._version
    path.check_gather(tensors)
    assert tensors[0]._version == version
    path.check_scatter(tensors)
    assert tensors[0]._version > version


@pytest.mark.parametrize("offset", [1, 2 * ALIGNMENT], ids=["misaligned", "outside"])
def test_a_bad_placement_is_refused_before_anything_is_written(path, offset):
    tensors = [noise(ALIGNMENT), path.noise(ALIGNMENT), path.noise(ALIGNMENT)]
    before = packed(tensors)
    with pytest.raises(ValueError, match="aligned|outside"):
        path.stager.scatter(bytes(128), list(zip(tensors, [0, 0, offset], strict=True)), Streams.capture())
    assert packed(tensors) == before
