from pathlib import Path

import pytest

from tests.staging.fixtures import real_gpu  # noqa: F401

pytest.register_assert_rewrite("tests.frameworks.peers")


def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.heavy)
