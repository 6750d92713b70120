import contextlib
import importlib.util
import secrets
from pathlib import Path

import pytest

from tests.hivemind.homes import PAIR
from tests.hivemind.process import PeerProcess
from tests.lab.conftest import internet, lab, lab_is_available, miniupnpd  # noqa: F401

collect_ignore_glob = [] if importlib.util.find_spec("hivemind") else ["test_*.py"]


@pytest.fixture(scope="package")
def _swarm():
    with contextlib.ExitStack() as stack:
        first = stack.enter_context(contextlib.closing(PeerProcess()))
        addresses = first.addresses()
        yield [first, *(stack.enter_context(contextlib.closing(PeerProcess(addresses))) for _ in range(2))]


@pytest.fixture
def peers(_swarm):
    """Three processes on one DHT, which outlive the test. What it builds in them does not."""
    yield _swarm
    for reset in [peer.begin("reset") for peer in _swarm]:
        reset.result()


@pytest.fixture
def make_peer(stack):
    """Processes that end with the test, and so may be frozen or killed."""
    return lambda *args, **options: stack.enter_context(contextlib.closing(PeerProcess(*args, **options)))


@pytest.fixture
def make_pair(internet, make_peer):  # noqa: F811
    """A donor and a joiner, each at a site of its own."""

    def make_pair(initial_peers, nats, *, behind_nat=True, shapes=((1000, 1000),), **options):
        run = f"run{len(internet.lab.hosts)}"
        pair = [make_peer(initial_peers, host=internet.site(*nat), behind_nat=behind_nat) for nat in nats]
        for seed, peer in enumerate(pair):
            peer.build("plain", run, seed=seed, shapes=shapes, **PAIR, **options)
        pair[1].await_donors(1)
        return pair

    return make_pair


@pytest.fixture
def run():
    return f"run{secrets.token_hex(4)}"


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.heavy)
