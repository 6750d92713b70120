"""Pinning memory that is mapped already, as a launcher's shared memory is."""

import contextlib
import mmap

import pytest
import torch

from p2psync._staging import Stager, Streams
from tests.staging.support import SMALL_PINNED_LIMIT, assert_same, noise, packed

SIZE = 4 << 20


def round_trip(stager, device, memory):
    source, target = noise(SIZE).to(device), noise(SIZE, seed=1).to(device)
    stager.gather([(source, 0)], memory, Streams.capture())
    stager.scatter(memory, [(target, 0)], Streams.capture())
    assert_same(memory, packed([noise(SIZE)]))
    assert_same(packed([target]), memory)


def test_shared_memory_is_pinned_until_it_is_released(cuda, stager):
    stager.allocate(0, pin_for=cuda)
    ring = stager.pinned_bytes
    with mmap.mmap(-1, SIZE) as mapping:
        for _ in range(2):
            pin = stager.pin_in_place(memoryview(mapping), cuda)
            assert stager.pinned_bytes == ring + SIZE
            round_trip(stager, cuda, memoryview(mapping))
            with pytest.raises(BufferError):
                mapping.close()
            pin.release()
            assert stager.pinned_bytes == ring
            mapping.madvise(mmap.MADV_REMOVE)


def test_copies_do_not_pass_through_the_ring(fake_driver):
    device, memory = torch.device("cuda", 0), memoryview(mmap.mmap(-1, SIZE))
    fake_driver.limit_pinning(1 << 20)  # so that a copy through the ring takes many turns
    with contextlib.closing(Stager()) as stager:
        stager.allocate(0, pin_for=device)
        fake_driver.limit_pinning(SIZE)
        pin, before = stager.pin_in_place(memory, device), fake_driver.calls("cuEventSynchronize")
        round_trip(stager, device, memory)
        assert fake_driver.calls("cuEventSynchronize") - before == 2
        pin.release()


def test_nothing_is_pinned_for_the_cpu_or_past_the_limit(cuda):
    memory = memoryview(mmap.mmap(-1, SIZE))
    with contextlib.closing(Stager(pinned_limit=SMALL_PINNED_LIMIT)) as stager:
        assert stager.pin_in_place(memory, torch.device("cpu")) is None
        assert stager.pin_in_place(memory, cuda) is None
        round_trip(stager, cuda, memory)


def test_a_refusal_warns_and_copies_go_on(fake_driver, stager):
    device, memory = torch.device("cuda", 0), memoryview(mmap.mmap(-1, SIZE))
    fake_driver.fail("cuMemHostRegister_v2")
    with pytest.warns(RuntimeWarning, match="cannot pin 4.2 MB .cuMemHostRegister"):
        assert stager.pin_in_place(memory, device) is None
    round_trip(stager, device, memory)
