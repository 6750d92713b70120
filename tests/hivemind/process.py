"""A hivemind peer in a process group of its own, with its own DHT and daemon."""

import concurrent.futures
import contextlib
import ctypes
import os
import signal
import traceback

import pytest

from netlab.namespace import NETNS
from tests.support import preloading

CLONE_NEWNET = 0x40000000
CALL_TIMEOUT_S = 120

_context = preloading("tests.hivemind.peer", "torch._dynamo", "pytest")


class PeerProcess:
    """`peer.method(...)` calls that method of `tests.hivemind.peer.Peer` in the process."""

    def __init__(self, initial_peers=(), *, host=None, **dht_options):
        """`host` is a host of the lab to run in."""
        if host is not None:
            dht_options = {"host_maddrs": ["/ip4/0.0.0.0/tcp/4001"], **dht_options}
        self._pipe, theirs = _context.Pipe()
        self._process = _context.Process(target=_main, args=(theirs, host and host.ns, initial_peers, dht_options))
        self._process.start()
        theirs.close()
        self._calls = concurrent.futures.ThreadPoolExecutor(1)

    def __getattr__(self, method):
        return lambda *args, **kwargs: self.begin(method, *args, **kwargs).result()

    def begin(self, method, *args, **kwargs):
        """Start a call, and return its future. `method` is a name, or a function that takes the `Peer`."""
        return self._calls.submit(self._call, method, args, kwargs)

    def run(self, function, *args, **kwargs):
        return self.begin(function, *args, **kwargs).result()

    def _call(self, *call):
        self._pipe.send(call)
        if not self._pipe.poll(CALL_TIMEOUT_S):
            raise AssertionError(f"the peer did not finish {call[0]}")
        result, error = self._pipe.recv()
        if error is not None:
            raise error
        return result

    def signal(self, number, *, tree=True):
        """Without `tree`, only the trainer gets it, and hivemind's processes run on."""
        with contextlib.suppress(ProcessLookupError):
            (os.killpg if tree else os.kill)(self._process.pid, number)

    def close(self):
        self.signal(signal.SIGTERM)  # the daemon then removes its socket
        self.signal(signal.SIGCONT)
        self._process.join(5)
        self.signal(signal.SIGKILL)
        self._process.kill()
        self._calls.shutdown(cancel_futures=True)


def _main(pipe, namespace, initial_peers, dht_options):
    os.setpgid(0, 0)
    if namespace is not None:
        with open(NETNS / namespace) as file:
            assert ctypes.CDLL(None).setns(file.fileno(), CLONE_NEWNET) == 0
    from tests.hivemind.peer import Peer

    try:
        peer = Peer(initial_peers, **dht_options)
        while True:
            method, args, kwargs = pipe.recv()
            try:
                reply = (getattr(Peer, method) if isinstance(method, str) else method)(peer, *args, **kwargs), None
            except pytest.fail.Exception:  # it is no Exception, and would end a peer that later tests share
                reply = None, AssertionError(traceback.format_exc())
            except Exception as error:
                error.add_note(traceback.format_exc())
                reply = None, error
            pipe.send(reply)
    except (EOFError, ConnectionError):  # the test run was killed
        os.killpg(0, signal.SIGTERM)
