import contextlib

import pytest

from p2psync._staging import Stager
from tests.staging.fixtures import cuda, fake_driver, real_gpu  # noqa: F401


def pytest_itemcollected(item):
    # Else a test of the extension could pass on the fallback.
    item.add_marker(pytest.mark.filterwarnings("error:p2psync cannot"))


@pytest.fixture
def stager():
    with contextlib.closing(Stager()) as stager:
        yield stager
