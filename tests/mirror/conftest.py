import pytest

from p2psync._mirror.copy import offer, receive
from tests.checkpoints.conftest import _own_cache_folder  # noqa: F401
from tests.cli.conftest import cli  # noqa: F401


@pytest.fixture
def copy(donor, joiner):
    """Both ends of `p2psync copy`. It gives what `--json` prints."""

    def copy(source, destination, *, include=(), exclude=(), **options):
        with offer(donor, str(source), include=include, exclude=exclude):
            [written] = receive(joiner, [donor.ticket], str(destination), source=str(source), **options)
        return written.summary()

    return copy
