import logging

import pytest

from tests.averaging.members import Trainee
from tests.staging.fixtures import real_gpu  # noqa: F401


@pytest.fixture
def trainee(make_node, stack, caplog):
    """A member with a node of its own. It joins the one that is given. No background task may fail."""

    def make(other=None, *, kind=Trainee, node=None, **options):
        ticket = other.node.ticket if isinstance(other, Trainee) else other
        made = kind(make_node(**node or {}), ticket, **options)
        stack.callback(made.stop)
        return made

    yield make
    assert not [record.message for record in caplog.get_records("call") if record.levelno >= logging.ERROR]
