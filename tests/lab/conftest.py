import os

import pytest

from netlab import Lab, why_unavailable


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
