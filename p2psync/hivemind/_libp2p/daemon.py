"""Byte streams between peers, authenticated by libp2p, through the daemon that hivemind's DHT runs.

hivemind's own client is asyncio and copies each byte in Python. Here a stream is a plain socket, which a
lane can take over.
"""

from __future__ import annotations

import contextlib
import functools
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hivemind.dht import DHT
from hivemind.p2p import PeerID
from hivemind.p2p.p2p_daemon import Multiaddr  # a package of its own up to 1.1.10, and part of hivemind since
from hivemind.proto import p2pd_pb2

from p2psync._errors import UnreachableError
from p2psync._net.dial.diagnosis import HIVEMIND_REMEDY
from p2psync._net.sockets import naming_shortages, receive_exactly, send_all, shut_down
from p2psync._text import printable
from p2psync.hivemind._libp2p.protobuf import framed, read_message


class UnknownProtocol(UnreachableError):
    """The peer's daemon answered, and has no handler for the protocol."""


@dataclass(frozen=True)
class Stream:
    """The socket is non-blocking."""

    socket: socket.socket
    peer: PeerID
    protocol: str
    remote_address: str
    """The multiaddr that libp2p is connected to."""

    @property
    def is_circuit(self) -> bool:
        """Whether a third peer forwards it."""
        return "p2p-circuit" in self.remote_address

    async def send(self, data: bytes) -> None:
        await send_all(self.socket, data)

    async def receive(self, count: int) -> bytes:
        """Exactly this many bytes, or `EOFError`."""
        return await receive_exactly(self.socket, count)

    def close(self) -> None:
        shut_down(self.socket)
        self.socket.close()


class Daemon:
    def __init__(self, dht: DHT) -> None:
        """Blocks, briefly."""
        self.path = Path(dht.run_coroutine(DHT._get_p2p_daemon_listen_maddr)["unix"])

    async def open_stream(self, peer: PeerID, protocol: str) -> Stream:
        """Raises `UnreachableError`."""
        opening = p2pd_pb2.StreamOpenRequest(peer=peer.to_bytes(), proto=[protocol])
        sock, response = await self._request(type=p2pd_pb2.Request.STREAM_OPEN, streamOpen=opening)
        if response.type == p2pd_pb2.Response.OK:
            return _stream(sock, response.streamInfo)
        sock.close()
        # The daemon has no error codes. These are the words of libp2p's protocol negotiation.
        if "not supported" in response.error.msg:
            raise UnknownProtocol("the peer does not run this averager.")
        raise UnreachableError(
            f"the peer cannot be reached by libp2p ({printable(response.error.msg, 300)}). "
            f"It has left, or is behind NAT. {HIVEMIND_REMEDY}"
        )

    async def connections(self) -> list[tuple[PeerID, str]]:
        """The peers that the daemon is connected to, each with the multiaddr of that connection."""
        sock, response = await self._request(type=p2pd_pb2.Request.LIST_PEERS)
        sock.close()
        return [(PeerID(peer.id), multiaddr_text(address)) for peer in response.peers for address in peer.addrs]

    async def add_handler(self, protocol: str, path: Path) -> None:
        """Have the daemon connect each incoming stream to the Unix socket at `path`."""
        handler = p2pd_pb2.StreamHandlerRequest(addr=_multiaddr(path), proto=[protocol], balanced=False)
        sock, response = await self._request(type=p2pd_pb2.Request.STREAM_HANDLER, streamHandler=handler)
        sock.close()
        if response.type != p2pd_pb2.Response.OK:
            raise ValueError(
                f"hivemind's daemon refused a handler ({response.error.msg}). "
                "Averagers on one DHT need different prefixes, and optimizers different run ids."
            )

    async def remove_handler(self, protocol: str, path: Path) -> None:
        removal = p2pd_pb2.RemoveStreamHandlerRequest(addr=_multiaddr(path), proto=[protocol])
        with contextlib.suppress(UnreachableError):  # the DHT was shut down first, and its handlers with it
            sock, _ = await self._request(type=p2pd_pb2.Request.REMOVE_STREAM_HANDLER, removeStreamHandler=removal)
            sock.close()

    async def _request(self, **fields: Any) -> tuple[socket.socket, Any]:
        request = p2pd_pb2.Request(**fields).SerializeToString()
        with contextlib.ExitStack() as on_failure:
            try:
                with naming_shortages():
                    sock = on_failure.enter_context(socket.socket(socket.AF_UNIX))
                sock.setblocking(False)
                sock.connect(str(self.path))  # on a Unix socket this never has to wait
                await send_all(sock, framed(request))
                response = await read_message(functools.partial(receive_exactly, sock), p2pd_pb2.Response)
            except (OSError, EOFError) as error:
                raise UnreachableError(
                    f"this peer's own libp2p daemon does not answer ({str(error) or 'it hung up'}). "
                    "Was the DHT shut down?"
                ) from None
            on_failure.pop_all()
        return sock, response


async def accept_stream(sock: socket.socket) -> Stream:
    """Read the header of a connection from the daemon to a handler. Raises `OSError` or `EOFError`."""
    sock.setblocking(False)
    return _stream(sock, await read_message(functools.partial(receive_exactly, sock), p2pd_pb2.StreamInfo))


def _stream(sock: socket.socket, info: Any) -> Stream:
    return Stream(sock, PeerID(info.peer), info.proto, multiaddr_text(info.addr))


def multiaddr_text(data: bytes) -> str:
    try:
        return str(Multiaddr(data))
    except (ValueError, LookupError, TypeError):  # the daemon knows more transports than hivemind can name
        return ""


def _multiaddr(path: Path) -> bytes:
    return bytes(Multiaddr(f"/unix{path}").to_bytes())
