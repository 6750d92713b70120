"""Joins an SSH session to a port on loopback, where the server forbids forwarding. Uses only the standard library."""

import os
import socket
import sys
import threading


def _pump(source: int, sink: int) -> None:
    try:
        while data := memoryview(os.read(source, 1 << 18)):
            while data:
                data = data[os.write(sink, data) :]
    finally:
        os._exit(0)


if __name__ == "__main__":
    with socket.create_connection(("127.0.0.1", int(sys.argv[1]))) as sock:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        threading.Thread(target=_pump, args=(0, sock.fileno())).start()
        _pump(sock.fileno(), 1)
