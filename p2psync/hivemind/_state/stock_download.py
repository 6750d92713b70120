"""The slow path: hivemind's own `rpc_download_state`, read with the checks that its client lacks."""

from __future__ import annotations

import contextlib
import itertools
import math
import socket
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import trio
from google.protobuf.message import DecodeError
from hivemind.compression import deserialize_torch_tensor
from hivemind.p2p import P2P, PeerID
from hivemind.proto import averaging_pb2, p2pd_pb2
from hivemind.utils.streaming import combine_from_streaming

from p2psync._errors import LimitExceededError, ProtocolError, StalledError, SyncError, UnreachableError
from p2psync._format.torch_dtypes import DTYPES
from p2psync._limits import memory_limit
from p2psync._net.sockets import block_for_at_most
from p2psync._node.api import TICK_S, Meter
from p2psync._report import Phase, Progress, Report, Source
from p2psync._text import format_bytes, printable
from p2psync.hivemind._codecs import fault_in
from p2psync.hivemind._libp2p.daemon import Stream
from p2psync.hivemind._libp2p.endpoint import Endpoint
from p2psync.hivemind._log import logger
from p2psync.hivemind._state.envelope import Schema, Spec

# A message is 64 KiB of a tensor. The first also holds the metadata.
_MAX_MESSAGE = 64 << 20
# In bytes, and more than any of hivemind's codecs takes.
_MAX_ELEMENT, _MAX_CODEC_TABLES = 32, 1 << 20
# A stock donor is silent while it sits out an averaging round and copies its state to shared memory.
_FIRST_MESSAGE_STALLS = 3


class StockDownload:
    """One attempt on one peer. It blocks, and calls `watch` about ten times a second."""

    def __init__(
        self,
        endpoint: Endpoint,
        peer: PeerID,
        handle_name: Callable[[str], str],
        schema: Schema,
        watch: Callable[[Phase, Progress], None],
    ) -> None:
        self._endpoint = endpoint
        self._peer = peer
        self._handle_name = handle_name
        self._schema = schema
        self._watch = watch
        self._meter = Meter()
        self._tick_at = 0.0
        self._received = 0
        self._specs: list[Spec] = []

    def run(self) -> tuple[Any, list[torch.Tensor], Report]:
        """The metadata, the tensors and what they cost."""
        began = time.monotonic()
        metadata = None
        tensors: list[torch.Tensor] = []
        with self._call("rpc_download_state", averaging_pb2.DownloadRequest()) as sock:
            logger.warning(
                "Peer %s runs stock hivemind or another release of p2psync, so the slow path is in use: it cannot "
                "resume, and the state may be torn if that peer steps meanwhile",
                self._peer,
            )
            messages = self._messages(sock, averaging_pb2.DownloadData)
            for first in messages:
                if not tensors:
                    metadata = self._schema.read_metadata(first.metadata)
                    self._schema.check_metadata(metadata)
                tensors.append(self._read_tensor(first.tensor_part, messages))
        self._check_complete()
        source = Source(peer=str(self._peer), wire_bytes=self._received, path="tunnel")
        epoch = self._schema.epoch_in(metadata)
        report = Report(
            total_bytes=sum(tensor.nbytes for tensor in tensors),
            wire_bytes=self._received,
            reused_bytes=0,
            seconds=time.monotonic() - began,
            sources=(source,),
            step=epoch,
            statistics_step=epoch,
        )
        return metadata, tensors, report

    def _read_tensor(self, head: Any, messages: Iterator[Any]) -> torch.Tensor:
        if head.dtype not in DTYPES:
            raise ProtocolError(f"the peer sent a tensor of the unknown dtype '{printable(head.dtype, 40)}'.")
        spec = DTYPES[head.dtype], tuple(head.size)
        self._schema.check_tensor(len(self._specs), spec)
        parts, most = [head], self._received + _MAX_ELEMENT * math.prod(spec[1]) + _MAX_CODEC_TABLES
        for message in itertools.islice(messages, max(0, head.chunks - 1)):
            if self._received > most:
                raise ProtocolError(f"the peer sent more data than a tensor of shape {list(spec[1])} can hold.")
            parts.append(message.tensor_part)
        if len(parts) < head.chunks:
            raise self._cut_off()
        try:
            tensor: torch.Tensor = deserialize_torch_tensor(combine_from_streaming(parts))
            if tuple(tensor.shape) != spec[1]:
                raise ValueError("it does not have the shape that it declared")
        except Exception as error:  # each codec fails in its own way
            undecodable = ProtocolError(f"the peer sent a tensor that cannot be decoded ({printable(error)}).")
            raise fault_in(head.compression) or undecodable from None
        self._specs.append(spec)
        return tensor

    def _check_complete(self) -> None:
        if not self._specs:
            raise UnreachableError("the peer sent nothing. It has stopped sharing its state, or its program is gone.")
        complete = self._schema.is_complete(self._specs)
        if not (self._still_answers() if complete is None else complete):
            raise self._cut_off()

    def _still_answers(self) -> bool:
        """A stream also ends when its sender dies. A live averager turns down an empty request to join a group."""
        with contextlib.suppress(SyncError), self._call("rpc_join_group", averaging_pb2.JoinRequest()) as sock:
            return next(self._messages(sock, averaging_pb2.MessageFromLeader), None) is not None
        return False

    def _cut_off(self) -> StalledError:
        return StalledError(
            f"the peer was cut off after {len(self._specs):,} tensors, at {format_bytes(self._received)}. "
            "None of that is used."
        )

    @contextlib.contextmanager
    def _call(self, method: str, request: Any) -> Iterator[socket.socket]:
        seconds = self._endpoint.settings.stall_timeout

        async def connect() -> Stream:
            with trio.move_on_after(seconds):
                return await self._endpoint.daemon.open_stream(self._peer, self._handle_name(method))
            raise StalledError(f"the peer did not answer for {seconds:g} s. It may be frozen.")

        with contextlib.closing(self._endpoint.run(connect, self._tick)) as stream:
            block_for_at_most(stream.socket, TICK_S)
            with contextlib.suppress(ConnectionError):  # the first read will show it
                end_of_requests = _frame(P2P.ERROR_MARKER, b"")
                stream.socket.sendall(_frame(P2P.MESSAGE_MARKER, request.SerializeToString()) + end_of_requests)
            yield stream.socket

    def _messages(self, sock: socket.socket, kind: Any) -> Iterator[Any]:
        limit, memory = self._endpoint.settings.max_state_size, memory_limit()
        while header := self._read(sock, 1 + P2P.HEADER_LEN):
            length = int.from_bytes(header[1:], P2P.BYTEORDER)
            if length > _MAX_MESSAGE:
                raise ProtocolError(f"the peer sent a message of {format_bytes(length)}.")
            if limit is not None and self._received + length > limit:
                raise LimitExceededError(f"the peer sends more than max_state_size, {format_bytes(limit)}. Raise it.")
            if self._received + length > memory:
                raise LimitExceededError(f"the peer sends more than this machine's memory, {format_bytes(memory)}.")
            body = self._read(sock, length)
            if len(body) < length:
                raise self._cut_off()
            try:
                if header[:1] != P2P.MESSAGE_MARKER:
                    reason = printable(p2pd_pb2.RPCError.FromString(body).message)
                    raise ProtocolError(f"the peer failed to send its state ({reason}).")
                yield kind.FromString(body)
            except DecodeError:
                raise ProtocolError("the peer sent an unreadable message.") from None

    def _read(self, sock: socket.socket, count: int) -> bytes:
        """Nothing if the stream ends before the first byte."""
        data, quiet = b"", 0.0
        while len(data) < count:
            self._tick()
            try:
                more = sock.recv(count - len(data), socket.MSG_WAITALL)
            except BlockingIOError:
                quiet += TICK_S
                patience = self._endpoint.settings.stall_timeout * (1 if self._received else _FIRST_MESSAGE_STALLS)
                if quiet >= patience:
                    raise StalledError(
                        f"the peer sent no data for {patience:g} s, at {format_bytes(self._received)}. "
                        "It may be frozen."
                    ) from None
                continue
            except ConnectionError:
                more = b""
            if not more:
                if data:
                    raise self._cut_off()
                break
            data, quiet = data + more, 0.0
            self._received += len(more)
        return data

    def _tick(self) -> None:
        if (now := time.monotonic()) < self._tick_at:
            return
        self._tick_at = now + TICK_S / 2
        rate = self._meter.rate(now, self._received)
        total = max(self._schema.likely_bytes, self._received)
        self._watch(
            Phase.DOWNLOADING,
            Progress(
                phase=Phase.DOWNLOADING.value,
                done_bytes=self._received,
                total_bytes=total,
                rate=rate,
                eta=(total - self._received) / rate if rate else None,
                peers=(str(self._peer),),
            ),
        )


def _frame(marker: bytes, body: bytes) -> bytes:
    return marker + len(body).to_bytes(P2P.HEADER_LEN, P2P.BYTEORDER) + body
