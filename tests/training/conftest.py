import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from p2psync._store.versions import Versions
from tests.staging.fixtures import cuda, fake_driver, real_gpu  # noqa: F401


@pytest.fixture
def threads():
    """Ask for it before the nodes: closing them ends whatever a failed test has left running."""
    with ThreadPoolExecutor(8) as pool:
        yield pool


@pytest.fixture
def keep_training(threads):
    """Calls a function over and over on another thread, for the length of a block."""

    @contextlib.contextmanager
    def repeating(step):
        done = threading.Event()

        def loop():
            while not done.is_set():
                step()

        running = threads.submit(loop)
        try:
            yield
        finally:
            done.set()
            running.result()

    return repeating


@pytest.fixture
def snapshots(monkeypatch):
    """The step of each snapshot that any node takes."""
    steps, publish = [], Versions.publish

    def counting(self, state, step, *args, **options):
        steps.append(step)
        return publish(self, state, step, *args, **options)

    monkeypatch.setattr(Versions, "publish", counting)
    return steps
