"""What the tests of the library share: exact comparison, test data, and a link that misbehaves."""

import contextlib
import ctypes
import dataclasses
import multiprocessing
import os
import socket
import struct
import threading
import time
from pathlib import Path

import numpy as np
import torch

import p2psync
from p2psync._wire.address import parse_address
from p2psync._wire.ticket import format_ticket, parse_ticket

MIB = 1 << 20


def preloading(*modules):
    """A context whose processes import these once for all. Some ask CUDA as they load, and no fork can then use it."""
    if torch.cuda.device_count():
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(list(modules))
    return context


def noise(mebibytes, seed=0):
    """Bytes that neither repeat nor compress."""
    return torch.from_numpy(np.frombuffer(np.random.default_rng(seed).bytes(int(mebibytes * MIB)), np.uint8).copy())


def _bits(tensor):
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.is_quantized:
        return tensor.int_repr().tolist(), tensor.dequantize().tolist()
    if tensor.layout != torch.strided:
        return _bits(tensor.to_dense())
    return tensor.clone(memory_format=torch.contiguous_format).reshape(-1).view(torch.uint8).numpy(force=True).tobytes()


def assert_same(got, want, path="state"):
    """The same structure, types and bits."""
    assert type(got) is type(want), path
    if isinstance(want, torch.Tensor):
        facts = [(t.dtype, t.shape, t.layout, t.requires_grad) for t in (got, want)]
        assert facts[0] == facts[1], path
        same = _bits(got) == _bits(want)
        assert same, path
    elif isinstance(want, np.ndarray | np.generic):
        assert (got.dtype, got.shape, got.tobytes()) == (want.dtype, want.shape, want.tobytes()), path
    elif isinstance(want, dict):
        assert_same(list(got), list(want), f"{path} keys")
        assert getattr(got, "_metadata", None) == getattr(want, "_metadata", None), path
        for (key, item), other in zip(want.items(), got.values(), strict=True):
            assert_same(other, item, f"{path}.{key!r}")
    elif isinstance(want, list | tuple):
        for index, (one, other) in enumerate(zip(got, want, strict=True)):
            assert_same(one, other, f"{path}.{index}")
    elif isinstance(want, float):
        assert struct.pack("d", got) == struct.pack("d", want), path
    else:
        assert got == want, path


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


@contextlib.contextmanager
def holding_port(address="127.0.0.1:0"):
    """Keep other tests off a port. Dials are refused, until a server that names the port takes it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(tuple(parse_address(address, listening=True)))
        yield holder.getsockname()[1]


def rewrite(ticket, **fields):
    return format_ticket(dataclasses.replace(parse_ticket(ticket), **fields))


def once(condition, action):
    """A progress callback that acts the first time that the condition holds."""

    def callback(progress):
        if not callback.fired and condition(progress):
            callback.fired = True
            action()

    callback.fired = False
    return callback


class Proxy:
    """A TCP proxy on loopback in front of a node. Positions count the node's bytes, over all connections.

    freeze_at: stop forwarding there, until `thaw`.   cut_at: close every connection at each of these.
    flip_at: change the byte at each of these.        trickle: (bytes, seconds) to forward at that pace.
    """

    def __init__(self, node, *, freeze_at=None, cut_at=(), flip_at=(), flip_up_at=(), trickle=None):
        self.target = parse_address(node.addresses[0])
        self.freeze_at = freeze_at
        self.forwarded = [0, 0]  # towards the node, and from it
        self.connections = 0
        self.recorded = bytearray()
        self._cuts = sorted(cut_at)
        self._flips = (list(flip_up_at), list(flip_at))
        self._trickle = trickle
        self._lock = threading.Lock()
        self._sockets = set()
        self._closed = False
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.ticket = rewrite(node.ticket, addresses=(parse_address(self.address),))

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._closed = True
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()

    @property
    def frozen(self):
        return self.freeze_at is not None and self.forwarded[1] >= self.freeze_at

    def thaw(self):
        self.freeze_at = None

    def flip(self, direction, distances):
        """Change the bytes that are this far ahead."""
        with self._lock:
            self._flips[direction].extend(self.forwarded[direction] + distance for distance in distances)

    def cut(self):
        while self._sockets:
            with contextlib.suppress(OSError, KeyError):
                self._sockets.pop().shutdown(socket.SHUT_RDWR)

    def reset(self):
        """Like `cut`, but with RST. On Linux, connecting to no address does that, and wakes the readers."""
        libc = ctypes.CDLL(None)
        for sock in self._sockets.copy():
            libc.connect(sock.fileno(), bytes(16), 16)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                self.connections += 1
                threading.Thread(target=self._connect, args=(near,), daemon=True).start()

    def _connect(self, near):
        with contextlib.suppress(OSError), near, socket.create_connection(self.target) as far:
            self._sockets |= {near, far}
            up = threading.Thread(target=self._forward, args=(near, far, 0), daemon=True)
            up.start()
            self._forward(far, near, 1)
            up.join()
            self._sockets -= {near, far}

    def _forward(self, source, sink, direction):
        with contextlib.suppress(OSError):
            while data := bytearray(source.recv(self._trickle[0] if self._trickle else 1 << 16)):
                while direction and self.frozen and not self._closed:
                    time.sleep(0.01)
                with self._lock:
                    start = self.forwarded[direction]
                    self.forwarded[direction] += len(data)
                    for position in self._flips[direction]:
                        if start <= position < start + len(data):
                            data[position - start] ^= 0x10
                    if direction and self._cuts and start + len(data) >= self._cuts[0]:
                        del self._cuts[0]
                        self.cut()
                    if len(self.recorded) < MIB:
                        self.recorded += data
                sink.sendall(data)
                if direction and self._trickle:
                    time.sleep(self._trickle[1])
        for sock in (source, sink):
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)


def without_torch(folder):
    """Variables for a process in which `import torch` fails as it does where torch is not installed.

    An attempt leaves the file `attempted` in the folder.
    """
    folder.mkdir(exist_ok=True)
    failure = "raise ModuleNotFoundError(\"No module named 'torch'\", name='torch')"
    (folder / "torch.py").write_text(f"open({str(folder / 'attempted')!r}, 'w').close()\n{failure}")
    return {"PYTHONPATH": os.pathsep.join([str(folder), str(Path(p2psync.__file__).parent.parent)])}
