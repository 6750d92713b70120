import pytest

from tests.distributed.ranks import World
from tests.lab.conftest import internet, lab_is_available  # noqa: F401
from tests.staging.fixtures import cuda, fake_driver, real_gpu  # noqa: F401


@pytest.fixture
def make_world(make_node, stack):
    def make(size, timeout=None, **options):
        world = World([make_node(**options) for _ in range(size)], timeout=timeout)
        stack.callback(world.close)
        return world

    return make
