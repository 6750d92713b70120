import pytest

from tests.lab.conftest import internet, lab_is_available  # noqa: F401
from tests.share.machines import Fleet


@pytest.fixture
def fleet(tmp_path, stack):
    return Fleet(tmp_path, stack)
