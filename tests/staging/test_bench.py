"""`p2psync bench --device cuda`: what it measures, and what it refuses."""

import json
import math

import pytest

from p2psync._cli import bench_staging
from p2psync._cli.console import UsageError


def test_the_default_state_has_gpt2s_parameters():
    shapes = bench_staging._gpt2_shapes(None)
    assert (len(shapes), sum(map(math.prod, shapes))) == (148, 124_439_808)


@pytest.mark.parametrize("size", [10**8, 10**10])
def test_a_size_scales_the_state(size):
    assert 0.7 * size < 12 * sum(map(math.prod, bench_staging._gpt2_shapes(size))) <= size


@pytest.mark.parametrize(
    ("device", "message"), [("cpu", "takes a CUDA device"), ("cuda:x", "such as"), ("cuda:99", "there is no")]
)
def test_a_device_that_cannot_be_measured_is_refused(device, message):
    with pytest.raises(UsageError, match=message):
        bench_staging.run(device, None, as_json=False)


@pytest.mark.gpu
def test_json_gives_every_method_in_both_directions(real_gpu, capsys):
    bench_staging.run("cuda", 10**7, as_json=True)
    states = json.loads(capsys.readouterr().out)["states"]
    assert len(states) == 3
    for state in states:
        assert state["to_host"].keys() == state["to_device"].keys() == bench_staging.LABELS.keys()
