"""Each way to move a state, at its best. A contender is made twice: in the donor's process, and in the joiner's."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import os
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch

from bench.hivemind_peer import HivemindPeer
from bench.torchft_env import torchft_path
from bench.weights import State
from p2psync import Node

_FOREVER = timedelta(hours=1)


@dataclasses.dataclass
class Contender:
    state: State
    """The joiner looks only at its shapes."""
    ip: str
    interface: str
    folder: Path
    timeout: timedelta
    """For one that may not notice a cut: as short as a user could dare."""

    name = ""
    encrypts = verifies = False
    """To verify is to check the whole result against hashes made at the source."""
    settings = (None,)
    """The best of these is found for each link."""
    unit = ""

    def load(self) -> None:
        """On both sides, before memory is watched: import what it needs."""

    def serve(self, setting: Any) -> Any:
        """In the donor. What it returns is given to `join`."""
        raise NotImplementedError

    def renew(self, is_donor: bool) -> None:
        """After a warm-up: forget what a first joiner would not find."""

    def join(self, offer: Any, setting: Any) -> None:
        """In the joiner: all that is not timed."""
        self.offer = offer

    def fetch(self) -> list[torch.Tensor]:
        """In the joiner. If it raises, or returns too little, it is called again."""
        raise NotImplementedError

    @property
    def size(self) -> int:
        return sum(tensor.nbytes for tensor in self.state.values())


class P2psync(Contender):
    name = "p2psync"
    encrypts = verifies = True

    def serve(self, setting: Any) -> str:
        self._node = Node(listen=f"{self.ip}:0", keep_versions=1)
        self._node.publish(self.state)
        return self._node.ticket

    def renew(self, is_donor: bool) -> None:
        if is_donor:
            self._node.publish(self.state)  # which it has yet to hash
        else:
            self._node.close()
            self.join(self.offer, None)

    def join(self, offer: Any, setting: Any) -> None:
        self.offer, self._node = offer, Node(listen=f"{self.ip}:0")

    def fetch(self) -> list[torch.Tensor]:
        return list(self._node.fetch(self.offer).state.values())


class P2psyncWarm(P2psync):
    """A version that is hashed already, into a buffer that is paged in, as plain TCP and gloo have."""

    name = "p2psync, warm"

    def renew(self, is_donor: bool) -> None:
        pass


class _Flat(Contender):
    def load(self) -> None:
        """The donor's bytes, and the joiner's room for them."""
        self.memory = torch.cat([tensor.flatten() for tensor in self.state.values()]).view(torch.uint8)

    def renew(self, is_donor: bool) -> None:
        if not is_donor:
            self.memory.zero_()


class PlainTcp(_Flat):
    """Streams that each carry an equal part of one flat buffer, into memory that is already paged in."""

    name = "plain TCP"
    settings, unit = (1, 4, 16, 64, 128), "stream"

    def _parts(self, streams: int) -> list[Any]:
        return [part.numpy() for part in self.memory.tensor_split(streams)]

    def serve(self, setting: Any) -> list[tuple[str, int]]:
        def send(listener: socket.socket, part: Any) -> None:
            while True:
                with listener.accept()[0] as connection, contextlib.suppress(OSError):
                    connection.sendall(part)

        listeners = [socket.create_server((self.ip, 0)) for _ in range(setting)]  # a port for each saves a request
        for pair in zip(listeners, self._parts(setting), strict=True):
            threading.Thread(target=send, args=pair, daemon=True).start()
        return [listener.getsockname() for listener in listeners]

    def join(self, offer: Any, setting: Any) -> None:
        self.offer = offer
        self.memory.zero_()

    def fetch(self) -> list[torch.Tensor]:
        def receive(address: tuple[str, int], part: Any) -> int:
            with socket.create_connection(address) as connection:
                return connection.recv_into(part, len(part), socket.MSG_WAITALL)

        with ThreadPoolExecutor(len(self.offer)) as pool:
            return [self.memory[: sum(pool.map(receive, self.offer, self._parts(len(self.offer))))]]


class Gloo(_Flat):
    """One broadcast of one flat buffer, into memory that is already paged in, in a group that is already formed."""

    name = "gloo"

    def _groups(self, store: Any, rank: int) -> Any:
        os.environ["GLOO_SOCKET_IFNAME"] = self.interface
        for number in itertools.count():
            prefixed = torch.distributed.PrefixStore(str(number), store)
            yield torch.distributed.ProcessGroupGloo(prefixed, rank, 2, _FOREVER)

    def serve(self, setting: Any) -> str:
        store = torch.distributed.FileStore(path := str(self.folder / "store"))  # a cut would end a TCPStore too
        data = self.memory

        def send(group: Any) -> None:
            with contextlib.suppress(RuntimeError):
                while True:  # it sends nothing until the receiver has called too
                    group.broadcast([data]).wait()

        def send_to_each_group() -> None:  # a sender may never hear that its connection was cut
            for group in self._groups(store, 0):
                threading.Thread(target=send, args=(group,), daemon=True).start()

        threading.Thread(target=send_to_each_group, daemon=True).start()
        return path

    def join(self, offer: Any, setting: Any) -> None:
        self._new_groups = self._groups(torch.distributed.FileStore(offer), 1)
        self._groups_so_far = [next(self._new_groups)]  # freeing one that hangs would hang too
        self.memory.zero_()

    def fetch(self) -> list[torch.Tensor]:
        try:
            self._groups_so_far[-1].broadcast([self.memory]).wait(self.timeout)
        except RuntimeError:
            self._groups_so_far.append(next(self._new_groups))
            raise
        return [self.memory]


class Torchft(Contender):
    name = "torchft HTTP"
    settings, unit = (4, 16, 32, 64, 128), "chunk"  # its num_chunks, each of which has a connection

    def load(self) -> None:
        sys.path[:0] = torchft_path() or []
        os.environ["no_proxy"] = "*"
        from torchft.checkpointing import HTTPTransport

        self._transport = functools.partial(HTTPTransport, _FOREVER)

    def serve(self, setting: Any) -> str:
        self._sender = self._transport(setting)
        self._sender.send_checkpoint([1], 1, self.state, _FOREVER)
        return str(self._sender.metadata().replace(socket.gethostname(), self.ip, 1))

    def join(self, offer: Any, setting: Any) -> None:
        self.offer, self._receiver = offer, self._transport(setting)

    def fetch(self) -> list[torch.Tensor]:
        return list(self._receiver.recv_checkpoint(0, self.offer, 1, _FOREVER).values())


class Hivemind(Contender):
    name = "stock hivemind"
    encrypts = True

    def load(self) -> None:
        import hivemind

        self._kind = hivemind.DecentralizedAverager

    def _averager(self, tensors: list[torch.Tensor], peers: list[str]) -> Any:
        self._peer = HivemindPeer(self.ip, peers)
        return self._kind(tensors, self._peer.dht, prefix="bench", allow_state_sharing=not peers, start=True)

    def serve(self, setting: Any) -> list[str]:
        self._donor = self._averager(list(self.state.values()), [])
        return self._peer.addresses()

    def join(self, offer: Any, setting: Any) -> None:
        self._joiner = self._averager([torch.zeros(1)], offer)
        while not self._peer.dht.get("bench.all_averagers", latest=True):
            time.sleep(0.1)

    def fetch(self) -> list[torch.Tensor]:
        _metadata, tensors = self._joiner.load_state_from_peers() or (None, [])
        return list(tensors)


CONTENDERS = (P2psync, PlainTcp, Torchft, Gloo, Hivemind)
