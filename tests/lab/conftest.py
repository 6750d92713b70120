import contextlib
import os

import pytest

from netlab import GLOBAL_LOOKING_NET, Lab, why_unavailable
from tests.lab.sites import Internet, require


@pytest.fixture(scope="session")
def lab_is_available():
    if reason := why_unavailable():
        if os.environ.get("P2PSYNC_REQUIRE_LAB") == "1":
            pytest.fail(f"P2PSYNC_REQUIRE_LAB=1, but {reason}")
        pytest.skip(reason)


@pytest.fixture
def lab(lab_is_available):
    with Lab() as lab:
        yield lab


@pytest.fixture
def internet(lab_is_available):
    with Lab(GLOBAL_LOOKING_NET) as lab, contextlib.ExitStack() as stack:
        yield Internet(lab, stack)


@pytest.fixture
def miniupnpd(lab_is_available):
    require("miniupnpd")
