import pytest

from tests.net.support import RunningRelay


@pytest.fixture
def make_relay(stack):
    return lambda *args, **options: stack.enter_context(RunningRelay(*args, **options))


@pytest.fixture
def relay(make_relay):
    return make_relay()


@pytest.fixture
def hidden(make_node, relay):
    """A donor that only its relay can reach."""
    return make_node(listen=None, relay=relay.ticket)
