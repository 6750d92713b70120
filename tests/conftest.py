import contextlib
import gc

import pytest
from hypothesis import settings

import p2psync
from tests.support import Proxy

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="module")
def _short_collections():
    """Going through the frameworks' objects stops every thread for half a second, too long for a short timeout."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _no_ambient_secrets(monkeypatch):
    monkeypatch.delenv("P2PSYNC_KEY", raising=False)
    monkeypatch.delenv("P2PSYNC_TICKET", raising=False)


@pytest.fixture
def stack():
    with contextlib.ExitStack() as exits:
        yield exits


@pytest.fixture
def make_node(stack):
    """Nodes that listen on loopback only, and close with the test."""
    return lambda **options: stack.enter_context(p2psync.Node(**{"listen": "127.0.0.1:0", **options}))


@pytest.fixture
def donor(make_node):
    return make_node()


@pytest.fixture
def joiner(make_node):
    return make_node(listen=None)


@pytest.fixture
def make_proxy(stack):
    return lambda node, **faults: stack.enter_context(Proxy(node, **faults))
