"""What the drop-in reads from peers. Importing this adds to the targets."""

import contextlib
import socket
import types

import torch
import trio
from hivemind.compression import Float16Compression, NoCompression, ScaledFloat16Compression
from hivemind.proto import averaging_pb2, p2pd_pb2
from hivemind.utils import MSGPackSerializer

from p2psync._collectives.averaging.chunks import Chunk, TensorPart, Weighted
from p2psync._format import manifest
from p2psync._options import Settings
from p2psync._packing import pack
from p2psync._staging import Streams
from p2psync._wire import ticket
from p2psync.hivemind._averaging import agreement
from p2psync.hivemind._averaging.lossy import Lossy
from p2psync.hivemind._libp2p import daemon, introduction, protobuf
from p2psync.hivemind._state import stock_download
from p2psync.hivemind._state.envelope import Schema, Unwrapping, wrap
from p2psync.hivemind._state.extra import ExtraState
from p2psync.hivemind._state.schemas import TrainingState
from tests.fuzz.targets import KEY, _manifest_of, target


@contextlib.contextmanager
def _holding(data):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(data)
        theirs.shutdown(socket.SHUT_WR)
        yield ours


_info = p2pd_pb2.StreamInfo(peer=KEY, addr=bytes([4, 127, 0, 0, 1, 6, 0, 1]), proto="p").SerializeToString()
_answer = pack({"ticket": ticket.format_ticket(ticket.Ticket((), KEY, KEY)), "host": bytes(8)})


@target(bytes([len(_info)]) + _info, errors=(OSError, EOFError))
def daemon_headers(data):
    with _holding(data) as sock:
        trio.run(daemon.accept_stream, sock)


@target(protobuf.framed(b"\x08\x02\x22\x06\x08\x78\x10\x80\x80\x08\x28\x64"), errors=(OSError, EOFError))
def libp2p_answers(data):
    """A reservation with its limit, or an observed address."""
    with _holding(data) as sock:
        field = trio.run(protobuf.read_fields, daemon.Stream(sock, None, "", "").receive).get(4)
    protobuf.fields_of(field)
    if isinstance(field, bytes):
        introduction.ip_in(daemon.multiaddr_text(field))


@target(_answer)
def introductions(data):
    """No mutation gets a host name past the ticket's checksum, so nothing is looked up."""
    with _holding(len(data).to_bytes(4, "big") + data) as sock:
        trio.run(introduction.take_ticket, daemon.Stream(sock, None, "", ""))


_weight = torch.nn.Parameter(torch.ones(3))
_weight.grad = torch.ones(3)
_optimizer = torch.optim.Adam([_weight])
_optimizer.step()
_expected = TrainingState(
    types.SimpleNamespace(
        optimizer=_optimizer,
        parameter_names=["w"],
        extra_tensors=[],
        main_parameters=[_weight],
        serializer=MSGPackSerializer,
        local_epoch=0,
        _least_epoch=0,
    )
)
_metadata = MSGPackSerializer.dumps({"epoch": 1, "optimizer_metadata": _expected.optimizer_metadata()})


@target(_manifest_of(wrap(_metadata, _expected.tensors, _expected.layout, _expected.statistics)))
def averager_states(data):
    Unwrapping(_expected, Streams.capture()).plan(manifest.parse(data).skeleton)


_extra = ExtraState({"ema": torch.nn.BatchNorm1d(2)})


@target(_manifest_of(_extra.state()))
def extra_states(data):
    if type(skeleton := manifest.parse(data).skeleton) is dict:  # as the envelope checks
        _extra.wanted(skeleton, [])


_terms = {"protocol": 2, "exact": True, "part_size": 1, "custom": ""}


@target(MSGPackSerializer.dumps([1.0, 0, b"", _terms]))
def averaging_terms(data):
    try:
        entry = list(MSGPackSerializer.loads(data))
    except Exception:  # the negotiator leaves those to hivemind
        return
    agreement._agrees(entry, _terms)


@target(_metadata)
def averager_metadata(data):
    _expected.check_metadata(_expected.read_metadata(data))


def _download_of(codec):
    part = codec.compress(torch.ones(3), None)
    part.chunks = 1
    message = averaging_pb2.DownloadData(tensor_part=part, metadata=_metadata)
    return stock_download._frame(b"\0", message.SerializeToString())


@target(*map(_download_of, (NoCompression(), ScaledFloat16Compression())))
def stock_downloads(data):
    endpoint = types.SimpleNamespace(settings=Settings())
    download = stock_download.StockDownload(endpoint, "peer", str, Schema(MSGPackSerializer, []), lambda *_: None)
    with _holding(data) as sock:
        messages = download._messages(sock, averaging_pb2.DownloadData)
        for message in messages:
            download._read_tensor(message.tensor_part, messages)


def _chunk():
    return Chunk([TensorPart(torch.ones(5)), TensorPart(torch.ones(2))])


@target(*(Lossy(codec).share(_chunk(), 1) for codec in (Float16Compression(), ScaledFloat16Compression())))
def compressed_shares(data):
    coding = Lossy(None)
    parts = coding.read(_chunk(), memoryview(data))
    assert coding.reduce(_chunk(), 1, {b"a": Weighted(parts, 1)}, memoryview(bytearray(28)))(b"a")
    coding.apply(_chunk(), parts, 1)
