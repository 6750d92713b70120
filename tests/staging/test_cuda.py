"""What staging costs on a GPU: pinned memory, device memory, launches and contexts."""

import contextlib
import subprocess
import sys

import pytest
import torch

from p2psync._staging import Stager, Streams
from tests.staging.support import assert_same, gathered, noise, on_another_thread, packed, scatter_bytes

GPU = torch.device("cuda", 0)
MIB = 1 << 20


def test_pinned_memory_stays_within_the_budget_and_is_reused(cuda):
    with contextlib.closing(Stager(pinned_limit=16 * MIB)) as stager:
        stager.allocate(0, pin_for=cuda)
        ring = stager.pinned_bytes
        assert 0 < ring <= 8 * MIB

        held = [stager.allocate(5 * MIB, pin_for=cuda) for _ in range(4)]
        assert stager.pinned_bytes == ring + 5 * MIB
        held.clear()
        held.append(stager.allocate(7 * MIB, pin_for=cuda))  # fits only once the idle buffer is freed
        assert stager.pinned_bytes == ring + 7 * MIB

        held[0][:4] = b"mark"
        held.clear()
        assert stager.allocate(7 * MIB, pin_for=cuda)[:4] == b"mark"
        stager.trim()
        assert stager.pinned_bytes == ring


def test_pinned_memory_goes_only_to_those_who_ask(cuda, stager):
    stager.allocate(MIB, pin_for=cuda)[:4] = b"mark"
    assert stager.allocate(MIB)[:4] != b"mark"


def test_thousands_of_small_tensors_take_one_launch(fake_driver, stager):
    base = noise(4000, 5, 10, dtype=torch.float32).to(GPU)
    tensors = [*base[:3000].unbind(), *base[3000:].transpose(1, 2).unbind()]
    stager.allocate(0, pin_for=GPU)
    launches, copies = fake_driver.calls("cuLaunchKernel"), fake_driver.calls("cuMemcpyDtoHAsync_v2")
    assert_same(gathered(stager, tensors, pin_for=GPU), packed(tensors))
    assert fake_driver.calls("cuLaunchKernel") == launches + 1
    assert fake_driver.calls("cuMemcpyDtoHAsync_v2") == copies


def test_a_pinned_buffer_is_copied_directly_and_any_other_through_the_ring(fake_driver):
    def copies(pin_for):
        before = fake_driver.calls("cuMemcpyDtoHAsync_v2")
        assert_same(gathered(stager, tensors, pin_for=pin_for), packed(tensors))
        return fake_driver.calls("cuMemcpyDtoHAsync_v2") - before

    tensors = [noise(12 * MIB).to(GPU)]
    with contextlib.closing(Stager(pinned_limit=32 * MIB)) as stager:
        stager.allocate(0, pin_for=GPU)
        assert copies(pin_for=GPU) == 1
        assert copies(pin_for=None) >= 3


def test_only_the_devices_in_use_get_a_context(fake_driver, stager):
    gathered(stager, [noise(10)])
    assert fake_driver.calls("cuInit") == 0
    gathered(stager, [noise(10).to("cuda:1")])
    assert fake_driver.calls("cuDevicePrimaryCtxRetain") == 1


def test_first_use_leaves_the_random_state_alone(cuda, stager):
    before = torch.get_rng_state()
    stager.allocate(0, pin_for=cuda)
    assert torch.equal(torch.get_rng_state(), before)


CPU_ONLY_USE = """
import ctypes
import torch
import p2psync.distributed
from p2psync import Node, TrainingSync
from p2psync._staging import Stager, Streams

stager = Stager()
stager.gather([(torch.ones(16), 0)], stager.allocate(64), Streams.capture())
assert not torch.cuda.is_initialized()
NOT_INITIALIZED = 3
assert ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == NOT_INITIALIZED
"""


@pytest.mark.gpu
def test_staging_cpu_tensors_never_initialises_cuda(real_gpu):
    assert subprocess.run([sys.executable, "-c", CPU_ONLY_USE]).returncode == 0


@pytest.mark.gpu
@pytest.mark.parametrize("pinned_limit", [None, 0], ids=["native", "torch"])
def test_a_huge_strided_tensor_costs_little_device_memory(real_gpu, pinned_limit, record_property):
    tensor = torch.randint(256, (70_000, 62_000), dtype=torch.uint8, device=real_gpu).t()  # over 4 GiB
    corner = tensor[-3:].contiguous()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    free_before, _ = torch.cuda.mem_get_info()

    with contextlib.closing(Stager(pinned_limit=pinned_limit)) as stager:
        buffer = stager.allocate(tensor.nbytes)
        stager.gather([(tensor, 0)], buffer, Streams.capture())
        assert_same(buffer[-corner.nbytes :], corner.cpu().numpy().tobytes())
        buffer[-1] ^= 1
        stager.scatter(buffer, [(tensor, 0)], Streams.capture())
        extra = free_before - torch.cuda.mem_get_info()[0]  # torch's allocator keeps its peak
    record_property("extra_device_bytes", extra)
    assert extra <= 64e6
    assert (tensor[-3:] != corner).nonzero().tolist() == [[2, 69_999]]


@pytest.mark.gpu
def test_staging_does_not_break_another_threads_graph_capture(real_gpu, stager):
    def round_trip():
        scatter_bytes(stager, gathered(stager, [source], pin_for=real_gpu), [target], pin_for=real_gpu)

    source, target = noise(4 * MIB).to(real_gpu), noise(4 * MIB, seed=1).to(real_gpu)
    counter = torch.zeros(1, device=real_gpu).add_(1)
    stager.allocate(0, pin_for=real_gpu)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        counter.add_(1)
        on_another_thread(round_trip)
    graph.replay()
    assert counter.item() == 2
    assert torch.equal(source, target)
