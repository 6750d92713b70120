"""When the driver, the budget or the user is in the way, staging falls back or says why."""

import contextlib
import gc
import warnings

import pytest
import torch

from p2psync import SyncError
from p2psync._staging import Stager, Streams
from p2psync._staging import cuda as staging_cuda
from tests.staging.fake_cuda.driver import OUT_OF_MEMORY
from tests.staging.support import (
    SMALL_PINNED_LIMIT,
    assert_same,
    gathered,
    noise,
    packed,
    passes_after_fork,
    place,
    scatter_bytes,
)

GPU = torch.device("cuda", 0)
SETUP_CALLS = [
    "cuInit",
    "cuDeviceGetAttribute",
    "cuDevicePrimaryCtxRetain",
    "cuMemHostAlloc",
    "cuStreamCreate",
    "cuEventCreate",
    "cuModuleLoadData",
    "cuModuleGetFunction",
    "cuLaunchKernel",
]


def state(device=GPU):
    return [noise(3 << 20).to(device), noise(300, 500, dtype=torch.int16).to(device).t(), noise(9).to(device)]


def warnings_from_two_round_trips(stager, device=GPU):
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            data = gathered(stager, state(device), pin_for=device)
            targets = [noise(*t.shape, dtype=t.dtype, seed=1).to(device) for t in state("cpu")]
            scatter_bytes(stager, data, targets, pin_for=device)
            assert_same(packed(targets), packed(state("cpu")))
    return [str(warning.message) for warning in caught]


@pytest.fixture
def handles_before(fake_driver):
    gc.collect()
    return fake_driver.open_handles


@pytest.mark.parametrize("call", SETUP_CALLS)
def test_a_failed_setup_warns_once_with_the_call_and_uses_torch(fake_driver, handles_before, stager, call):
    fake_driver.fail(call, OUT_OF_MEMORY)
    (warning,) = warnings_from_two_round_trips(stager)
    assert f"{call} failed with CUDA_ERROR_OUT_OF_MEMORY" in warning
    assert fake_driver.open_handles == handles_before


@pytest.mark.parametrize(
    ("library", "reason"), [("libabsent.so", "cannot load the CUDA driver"), ("libm.so.6", "driver lacks cu")]
)
def test_a_missing_driver_warns_once_and_uses_torch(cuda, stager, monkeypatch, library, reason):
    monkeypatch.setattr(staging_cuda, "DRIVER_LIBRARY", library)
    (warning,) = warnings_from_two_round_trips(stager)
    assert reason in warning


def test_the_self_check_notices_wrong_bytes(fake_driver, stager):
    fake_driver.corrupt_copies()
    (warning,) = warnings_from_two_round_trips(stager)
    assert "self-check" in warning


def test_a_gpu_too_full_for_the_self_check_is_tried_again(fake_driver, stager, monkeypatch):
    def out_of_memory(*_, **__):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch:
        patch.setattr("p2psync._staging.self_check.round_trip_matches", out_of_memory)
        assert warnings_from_two_round_trips(stager) == []
        assert stager._copier.gpus._opened == {}
    assert warnings_from_two_round_trips(stager) == []
    assert stager._copier.gpus._opened[0] is not None


def test_a_gpu_with_room_only_for_small_tensors_is_still_staged_by_the_extension(fake_driver, stager):
    tensors = state()
    fake_driver.torch.largest_allocation = 64 << 10
    assert_same(gathered(stager, tensors), packed(state("cpu")))
    assert stager.pinned_bytes > 0


def test_the_ring_shrinks_to_what_the_driver_will_pin(fake_driver, stager):
    fake_driver.limit_pinning(1 << 20)
    (warning,) = warnings_from_two_round_trips(stager)
    assert "cannot pin 3.4 MB (cuMemHostAlloc failed with CUDA_ERROR_OUT_OF_MEMORY)" in warning
    assert stager.pinned_bytes == 1 << 20


def test_a_budget_too_small_for_a_ring_says_so(cuda):
    (warning,) = warnings_from_two_round_trips(Stager(pinned_limit=1000))
    assert "pinned_limit leaves no room" in warning


def test_a_budget_of_zero_never_touches_the_driver(fake_driver):
    assert warnings_from_two_round_trips(Stager(pinned_limit=0)) == []
    assert fake_driver.calls("cuInit") == 0


def test_rocm_takes_torchs_copies(fake_driver, stager, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.4")
    assert warnings_from_two_round_trips(stager) == []
    assert fake_driver.calls("cuInit") == 0


@pytest.fixture
def ring_stager(fake_driver):
    with contextlib.closing(Stager(pinned_limit=SMALL_PINNED_LIMIT)) as stager:
        stager.allocate(0, pin_for=GPU)
        yield stager


@pytest.mark.parametrize("call", ["cuLaunchKernel", "cuEventRecord", "cuEventSynchronize"])
def test_a_failure_midway_names_the_call_and_leaves_nothing_running(fake_driver, ring_stager, call):
    tensors = state()
    fake_driver.fail(call, from_call=3)
    with pytest.raises(SyncError, match=f"{call} failed with CUDA_ERROR_ILLEGAL_ADDRESS"):
        gathered(ring_stager, tensors)
    assert fake_driver.unfinished == 0

    fake_driver.fail(call, from_call=3)
    with pytest.raises(SyncError, match=f"{call} failed.*contents are undefined"):
        scatter_bytes(ring_stager, packed(tensors), tensors)
    assert fake_driver.unfinished == 0


def test_an_error_that_the_driver_cannot_name_is_given_by_number(fake_driver, ring_stager):
    fake_driver.fail("cuStreamIsCapturing", 12345)
    with pytest.raises(SyncError, match="cuStreamIsCapturing failed with error 12345"):
        gathered(ring_stager, state())


def test_ctrl_c_arrives_only_after_the_device_has_finished(fake_driver, ring_stager):
    targets = [noise(*t.shape, dtype=t.dtype, seed=1).to(GPU) for t in state("cpu")]
    fake_driver.interrupt("cuLaunchKernel")
    with pytest.raises(KeyboardInterrupt):
        scatter_bytes(ring_stager, packed(state("cpu")), targets)
    assert fake_driver.unfinished == 0
    assert_same(packed(targets), packed(state("cpu")))


def test_a_stream_that_is_capturing_a_graph_is_refused(fake_driver, ring_stager):
    tensors, stream = state(), torch.cuda.Stream()
    fake_driver.start_capture(stream)
    with torch.cuda.stream(stream), pytest.raises(SyncError, match="capturing a CUDA graph"):
        gathered(ring_stager, tensors)


def test_closing_releases_every_handle(fake_driver, handles_before):
    stager = Stager()
    buffer = stager.allocate(1 << 20, pin_for=GPU)
    gathered(stager, state() + state("cuda:1"), pin_for=GPU)
    stager.close()
    assert stager.pinned_bytes == len(buffer)
    del buffer
    assert stager.pinned_bytes == 0
    assert fake_driver.open_handles == handles_before


def test_a_forked_child_is_refused_and_the_parent_carries_on(cuda, stager):
    tensors = state()
    placements, size = place(tensors)
    buffer, streams = stager.allocate(size, pin_for=cuda), Streams.capture()

    def child():
        with pytest.raises(SyncError, match="forked process"):
            stager.gather(placements, bytearray(size), streams)
        stager.close()

    assert passes_after_fork(child)
    stager.gather(placements, buffer, streams)
    assert_same(buffer, packed(tensors))


def test_a_forked_child_makes_no_driver_calls_to_clean_up(fake_driver, stager):
    stager.allocate(1 << 20, pin_for=GPU)
    handles = fake_driver.open_handles

    def child():
        stager.close()
        assert fake_driver.open_handles == handles

    assert passes_after_fork(child)
