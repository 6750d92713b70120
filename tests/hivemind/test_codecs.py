"""A codec that does not work on this machine is named as this machine's fault."""

import contextlib
from unittest import mock

import pytest
from hivemind.compression import (
    Float16Compression,
    NoCompression,
    Quantile8BitQuantization,
    ScaledFloat16Compression,
    SizeAdaptiveCompression,
    Uniform8BitQuantization,
)

from p2psync import UnsupportedValueError
from tests.hivemind.test_averaging import FLOAT32, assert_near, average, form, reference, step

HERE = "this machine cannot use hivemind's compression MEANSTD_16BIT.*Float16Compression"


def set_broken(peer, broken):
    if broken:
        peer.patch = mock.patch.object(ScaledFloat16Compression, "extract", side_effect=TypeError("no scalar"))
        peer.patch.start()
    else:
        peer.patch.stop()


@pytest.fixture
def broken(peers):
    peers[0].run(set_broken, True)
    yield peers[0]
    peers[0].run(set_broken, False)


@pytest.mark.parametrize("codec", [Uniform8BitQuantization(), Quantile8BitQuantization()], ids=["uniform", "quantile"])
def test_eight_bits_average_or_are_refused_at_once(peers, run, codec):
    """Which of the two depends on the installed numpy."""
    try:
        form(peers[:2], run, FLOAT32, compression=codec)
    except UnsupportedValueError as error:
        assert "numpy<2.4" in str(error)
    else:
        for result in average(peers[:2]):
            assert_near(result, reference(FLOAT32, [1, 1]), FLOAT32, ulps=1e7)


@pytest.mark.parametrize("option", ["grad_compression", "state_averaging_compression"])
def test_an_optimizer_is_refused_a_codec_that_one_of_its_tensors_would_use(broken, run, option):
    def adaptive(threshold):
        return {option: SizeAdaptiveCompression(threshold, NoCompression(), ScaledFloat16Compression())}

    with pytest.raises(UnsupportedValueError, match=HERE):
        broken.build("optimizer", run, **adaptive(100))
    broken.build("optimizer", f"{run}small", **adaptive(10**6))


def test_a_round_in_another_members_codec_fails_here_and_blames_nobody(peers, broken, run):
    form(peers[:2], run, FLOAT32, [{"compression": Float16Compression()}, {"compression": ScaledFloat16Compression()}])
    other = peers[1].begin(step, allow_retries=False)
    with pytest.raises(Exception, match=HERE):
        broken.run(step, allow_retries=False)
    with contextlib.suppress(Exception):
        other.result()
    assert peers[1].id() not in broken.log("WARNING", "ERROR")


def test_a_load_in_a_stock_donors_codec_raises_here(peers, broken, run):
    peers[1].build("plain", run, stock=True, state_compression=ScaledFloat16Compression())
    broken.build("plain", run)
    broken.await_donors(1)
    with pytest.raises(UnsupportedValueError, match=HERE):
        broken.load()
