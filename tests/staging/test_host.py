"""The pool of host buffers, and what is particular to CPU tensors."""

import mmap
import sys
import threading
import time
import weakref

import numpy as np
import pytest
import torch

from p2psync import LimitExceededError, UnsupportedValueError
from p2psync._staging import ALIGNMENT, Stager, Streams, pool
from tests.staging.support import assert_same, gathered, noise, packed, passes_after_fork, place

MIB = 1 << 20


@pytest.fixture
def mapped(monkeypatch):
    """The sizes of the mappings that are alive, and their largest total so far."""
    real_map, alive = pool._map, weakref.WeakSet()

    def sizes():
        return sorted(map(len, alive))

    def watched_map(size):
        memory = real_map(size)
        alive.add(memory.obj)
        sizes.peak = max(sizes.peak, sum(sizes()))
        return memory

    sizes.peak = 0
    monkeypatch.setattr(pool, "_map", watched_map)
    return sizes


def address(buffer):
    return np.frombuffer(buffer, np.uint8).ctypes.data


@pytest.mark.parametrize("size", [0, 1, mmap.PAGESIZE + 1, 5 * MIB])
def test_a_buffer_is_flat_writable_and_page_aligned(stager, size):
    buffer = stager.allocate(size)
    buffer[:] = bytes(size)
    assert (buffer.shape, buffer.format) == ((size,), "B")
    assert size == 0 or address(buffer) % mmap.PAGESIZE == 0


def test_a_buffer_is_reused_only_after_its_last_view_dies(stager):
    buffer = stager.allocate(MIB)
    buffer[:4] = b"mark"
    tensor = torch.frombuffer(buffer[64:128], dtype=torch.float32)[2:]
    del buffer
    other = stager.allocate(MIB)
    assert other[:4] != b"mark"
    del tensor
    assert stager.allocate(MIB - 5000)[:4] == b"mark"


def test_idle_buffers_never_raise_the_peak(stager, mapped):
    for size in (8 * MIB, 2 * MIB, 10 * MIB, 3 * MIB):
        stager.allocate(size)
    assert mapped() == [3 * MIB]
    assert mapped.peak == 10 * MIB


def test_trim_frees_only_what_has_idled_long_enough(stager, mapped):
    held = stager.allocate(MIB)
    stager.allocate(2 * MIB)
    stager.trim(idle_s=3600)
    assert mapped() == [len(held), 2 * MIB]
    stager.trim()
    assert mapped() == [len(held)]


def test_a_buffer_outlives_its_stager_and_is_then_freed(mapped):
    closed, dropped = Stager(), Stager()
    buffers = [closed.allocate(MIB), dropped.allocate(MIB)]
    closed.allocate(2 * MIB)
    closed.close()
    del dropped
    assert mapped() == [MIB, MIB]
    buffers.clear()
    assert mapped() == []


def test_a_forked_child_has_its_own_copy_of_a_buffer_and_can_gather(stager):
    tensors = [noise(4 * MIB)]
    buffer = stager.allocate(4 * MIB)
    stager.gather(place(tensors)[0], buffer, Streams.capture())

    def child():
        assert_same(buffer, gathered(stager, tensors))
        buffer[:] = bytes(len(buffer))

    assert passes_after_fork(child)
    assert_same(buffer, packed(tensors))


@pytest.mark.parametrize("size", [1 << 60, 1 << 70])
def test_too_large_an_allocation_says_what_to_do(stager, size):
    with pytest.raises(LimitExceededError, match="cannot allocate .* TB of host memory.*cache_dir"):
        stager.allocate(size)


def test_a_negative_budget_is_refused():
    with pytest.raises(ValueError, match="pinned_limit"):
        Stager(pinned_limit=-1)


@pytest.mark.parametrize("start", [0, 8])
def test_a_tensor_whose_storage_was_freed_is_refused(stager, start):
    tensor = torch.ones(100)[start:]
    tensor.untyped_storage().resize_(0)
    with pytest.raises(UnsupportedValueError, match="no memory behind it"):
        gathered(stager, [tensor])


@pytest.mark.parametrize(("start", "size"), [(1, ALIGNMENT), (0, ALIGNMENT + 1)])
def test_a_misaligned_window_is_refused(stager, start, size):
    with pytest.raises(ValueError, match="not aligned"):
        stager.gather([(noise(200), 0)], bytearray(size), Streams.capture(), start=start)


def test_an_empty_tensor_does_not_hide_the_one_at_its_offset(stager):
    tensor, window = noise(2 * ALIGNMENT), bytearray(ALIGNMENT)
    stager.gather([(tensor, 0), (noise(0), 0)], window, Streams.capture(), start=ALIGNMENT)
    assert window == packed([tensor[ALIGNMENT:]])


@pytest.mark.parametrize("step", [1, 2], ids=["contiguous", "strided"])
def test_offsets_past_four_gibibytes(stager, step):
    size = (1 << 32) + MIB
    with mmap.mmap(-1, step * size, flags=mmap.MAP_PRIVATE) as memory:  # only the touched pages are real
        tensor = torch.frombuffer(memory, dtype=torch.uint8)[::step]
        tensor[-2 * MIB :] = noise(2 * MIB)
        window = stager.allocate(2 * MIB)
        stager.gather([(tensor, 0)], window, Streams.capture(), start=size - 2 * MIB)
    assert_same(window, packed([noise(2 * MIB)]))


def test_autograd_notices_that_scatter_changed_a_saved_tensor(stager):
    weight = torch.ones(16, requires_grad=True)
    loss = (weight * weight).sum()
    stager.scatter(bytes(64), [(weight, 0)], Streams.capture())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_gather_gives_up_the_gil_for_the_copy_and_not_for_each_tensor(stager):
    def count_turns():
        nonlocal turns
        while not stop.is_set():
            turns += 1
            time.sleep(0)

    placements, size = place(noise(20_000, 2048).unbind())
    buffer, streams = stager.allocate(size), Streams.capture()
    stop, turns, seen = threading.Event(), 0, []
    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)  # the other thread now runs only when this one lets go
    thread = threading.Thread(target=count_turns)
    try:
        thread.start()
        sys.setprofile(lambda frame, event, function: seen.append(turns) if event == "c_return" else None)
        stager.gather(placements, buffer, streams)
        sys.setprofile(None)
        deadline = time.monotonic() + 30
        while turns == seen[0]:  # the other thread may get no core during one copy
            assert time.monotonic() < deadline, "it kept the GIL"
            stager.gather(placements, buffer, streams)
    finally:
        sys.setprofile(None)
        stop.set()
        sys.setswitchinterval(interval)
        thread.join()
    assert len(set(seen)) - 1 <= 3
