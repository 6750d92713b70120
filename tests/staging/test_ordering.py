"""Copies take their place among the caller's own work. plant_faults.py shows that these tests can fail."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from p2psync._staging import Stager, Streams
from tests.staging import support
from tests.staging.fixtures import fall_behind
from tests.staging.support import assert_same, bytes_of, noise, on_another_thread, packed, place

SIZES = [3 << 20, 1000, 1 << 20, 70_000]  # some for the copy engine and some for the kernel
LIMITS = {"pinned": 32 << 20, "ring": support.SMALL_PINNED_LIMIT, "torch": 0}


def state(seed, device="cpu"):
    return [noise(size, seed=seed).to(device) for size in SIZES]


@pytest.fixture(params=LIMITS)
def stager(request, cuda):
    with contextlib.closing(Stager(pinned_limit=LIMITS[request.param])) as stager:
        stager.allocate(0, pin_for=cuda)  # opening the device waits for it, which would hide a race
        yield stager


@pytest.fixture(params=["default", "side"])
def caller(request, cuda):
    """Makes the stream that the test queues its own work on current."""
    with torch.cuda.stream(torch.cuda.Stream() if request.param == "side" else None):
        yield


def filled(stager, device, tensors):
    buffer = stager.allocate(place(tensors)[1], pin_for=device)
    buffer[:] = packed(tensors)
    return buffer


def test_gather_waits_for_the_callers_queued_writes(cuda, stager, caller):
    tensors, updates = state(0, cuda), state(1, cuda)
    buffer = filled(stager, cuda, state(2))
    fall_behind()
    for tensor, update in zip(tensors, updates, strict=True):
        tensor.copy_(update)
    on_another_thread(stager.gather, place(tensors)[0], buffer, Streams.capture())
    assert_same(buffer, packed(state(1)))


def test_the_buffer_is_complete_when_gather_returns_and_tensors_may_change(cuda, stager, caller):
    tensors, updates = state(0, cuda), state(1, cuda)
    buffer = filled(stager, cuda, state(2))
    fall_behind()
    stager.gather(place(tensors)[0], buffer, Streams.capture())
    on_return = bytes(buffer)
    for tensor, update in zip(tensors, updates, strict=True):
        tensor.copy_(update)
    assert_same(packed(tensors), packed(state(1)))
    assert_same(on_return, packed(state(0)))
    assert_same(buffer, on_return)


def test_scatter_does_not_overwrite_under_the_callers_queued_reads(cuda, stager, caller):
    targets, saved = state(0, cuda), state(1, cuda)
    buffer = filled(stager, cuda, state(2))
    fall_behind()
    for copy, target in zip(saved, targets, strict=True):
        copy.copy_(target)
    on_another_thread(stager.scatter, buffer, place(targets)[0], Streams.capture())
    assert_same(packed(saved), packed(state(0)))


def test_any_stream_sees_the_new_bytes_when_scatter_returns(cuda, stager, caller):
    target = noise(100_000).to(cuda)
    buffer = filled(stager, cuda, [noise(100_000, seed=1)])
    fall_behind()
    stager.scatter(buffer, [(target, 0)], Streams.capture())
    buffer[:] = bytes(len(buffer))
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_same(bytes_of(target), bytes_of(noise(100_000, seed=1)))


def test_a_slot_is_not_refilled_before_the_device_has_read_it(cuda, stager, caller):
    targets = state(0, cuda)
    buffer = filled(stager, cuda, state(1))
    fall_behind()
    stager.scatter(buffer, place(targets)[0], Streams.capture())
    assert_same(packed(targets), packed(state(1)))


def test_threads_can_share_a_stager(cuda, stager):
    def round_trip(seed):
        targets = state(99, cuda)
        data = support.gathered(stager, state(seed, cuda), pin_for=cuda)
        support.scatter_bytes(stager, data, targets, pin_for=cuda)
        return packed(targets)

    with ThreadPoolExecutor(4) as threads:
        for seed, result in enumerate(threads.map(round_trip, range(4))):
            assert_same(result, packed(state(seed)))


def test_a_state_may_span_every_gpu_and_the_cpu(stager):
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    devices = [*gpus, torch.device("cpu")] * len(SIZES)
    sizes = [size for size in SIZES for _ in range(len(gpus) + 1)]
    old, new = ([noise(size, seed=first + i) for i, size in enumerate(sizes)] for first in (0, 100))
    tensors, updates = ([t.clone().to(d) for t, d in zip(ts, devices, strict=True)] for ts in (old, new))
    buffer = filled(stager, gpus[-1], old)

    with contextlib.ExitStack() as stack:
        for gpu in gpus:
            stack.enter_context(torch.cuda.stream(torch.cuda.Stream(gpu)))
            fall_behind()
        for tensor, update in zip(tensors, updates, strict=True):
            tensor.copy_(update)
        on_another_thread(stager.gather, place(tensors)[0], buffer, Streams.capture())
    assert_same(buffer, packed(new))

    support.scatter_bytes(stager, packed(old), tensors, pin_for=gpus[0])
    assert_same(packed(tensors), packed(old))


def test_activate_carries_the_callers_stream_to_another_thread(cuda):
    def current(streams):
        with streams.activate(cuda):
            return torch.cuda.current_stream().cuda_stream

    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        streams = Streams.capture()
    assert on_another_thread(current, streams) == side.cuda_stream != 0
    assert on_another_thread(current, Streams.capture()) == 0
