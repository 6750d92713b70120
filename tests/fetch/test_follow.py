"""Following a donor."""

import gc
import weakref

import pytest

from tests.support import noise


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def test_follow_frees_old_versions_without_the_garbage_collector(donor, joiner, no_collector):
    state, seen = {"w": noise(20)}, []
    donor.publish(state)
    for got in joiner.follow(donor.ticket):
        seen.append(weakref.ref(got.state["w"]))
        assert sum(tensor() is not None for tensor in seen) <= 3
        if len(seen) == 8:
            break
        state["w"] += 1
        donor.publish(state, step=len(seen))
    assert len(joiner._engine.stager._pool._idle) <= 3
