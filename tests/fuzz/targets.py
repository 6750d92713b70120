"""The parsers that we wrote, with valid input to start from and the only errors that it may raise."""

import contextlib
import functools
import json
import random
import socket
import struct
import tempfile
import warnings
from collections import OrderedDict
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
import trio
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from p2psync import SyncError
from p2psync._cli.arguments import read_tickets
from p2psync._cli.bench import findings, forecast, report
from p2psync._cli.bench import words as bench_words
from p2psync._cli.console import UsageError
from p2psync._cli.copy import words
from p2psync._codec import Codec, Element
from p2psync._delivery import tensors
from p2psync._delivery.destinations import InPlace, NewState
from p2psync._delivery.mismatch import invalid
from p2psync._delivery.received import Received
from p2psync._delivery.reshard import Resharding
from p2psync._delivery.tensors import CPU
from p2psync._fetch.compare import Comparison
from p2psync._format import difference, manifest, tree
from p2psync._identity import load_identity
from p2psync._net.lane import LANE_FAULTS, Lane, sealed_size
from p2psync._net.nat import pcp
from p2psync._net.nat.mapping import MappingError
from p2psync._net.ssh import frames
from p2psync._packing import pack
from p2psync._staging import Stager, Streams
from p2psync._store import disk_cache, disk_store
from p2psync._store.assembly import Assembly
from p2psync._store.selection import Selection
from p2psync._threads import Stop
from p2psync._training.loading import Loading
from p2psync._training.replica import Recovery
from p2psync._training.state import Capture, parts_for
from p2psync._wire import aegis, control, handshake, messages, ticket
from p2psync._wire.address import Address
from p2psync._wire.noise import CipherState, Garbled
from p2psync._wire.records import RecordCipher, frame

warnings.simplefilter("ignore")

KEY = bytes(range(32))
STATIC = X25519PrivateKey.from_private_bytes(KEY)
HERE = Address("203.0.113.7", 7000)
FOLDER = tempfile.TemporaryDirectory(prefix="p2psync-fuzz-")


class Target(NamedTuple):
    parse: object
    seeds: list
    errors: tuple


TARGETS = {}


def target(*seeds, errors=(SyncError,)):
    def register(parse):
        TARGETS[parse.__name__] = Target(parse, list(seeds), errors)
        return parse

    return register


TICKET = ticket.Ticket(
    (HERE, Address("::1", 1)), KEY, KEY, bytes(8), (ticket.Ticket((Address("r.test", 2),), KEY, KEY),)
)


@target(ticket.format_ticket(TICKET).encode(), b"[2001:db8::1]:7000", b"'gpu1.test:7000'")
def ticket_text(data):
    parsed = ticket.parse_ticket(data.decode(errors="surrogateescape"))
    assert all(str(address).isprintable() for address in parsed.addresses)


@target(ticket.join_tickets([ticket.format_ticket(TICKET)] * 2).encode())
def run_tickets(data):
    for text in ticket.split_tickets(data.decode(errors="surrogateescape")):
        ticket.parse_ticket(text)


@target(pack(ticket._to_fields(TICKET)))
def ticket_fields(data):
    """Behind a valid checksum."""
    data = len(data).to_bytes(2, "big") + data
    parsed = ticket.parse_ticket(ticket.PREFIX + ticket._to_base32(data + ticket._checksum(data)))
    assert ticket.parse_ticket(ticket.format_ticket(parsed)) == parsed


def _play(script, data):
    reply = None
    with contextlib.suppress(StopIteration):
        while True:
            step = script.send(reply)
            reply = b""
            if isinstance(step, int):
                reply, data = data[:step], data[step:]
                if len(reply) < step:
                    raise EOFError
    raise AssertionError("a stranger got through the handshake")


_NOT_OUR_PEER = (handshake.Foreign, handshake.Refused, handshake.WrongPeer, handshake.WrongRole)
HANDSHAKE_ERRORS = (SyncError, EOFError, Garbled, *_NOT_OUR_PEER)


@target(handshake.greeting() + frame(KEY) + frame(KEY + bytes(80)), errors=HANDSHAKE_ERRORS)
def handshakes(data):
    with contextlib.suppress(*HANDSHAKE_ERRORS):
        _play(handshake.initiate(STATIC, KEY, None), data)
    _play(handshake.respond(STATIC, lambda _: KEY), data)


@target(pack({"versions": [handshake.VERSION], "aegis": True, "role": "link"}), errors=HANDSHAKE_ERRORS)
def greetings(data):
    _play(handshake.respond(STATIC, lambda _: KEY), handshake.MAGIC + frame(data))


_PAYLOADS = [b"hello", bytes(range(256)) * 9]  # the second is long enough for AEGIS


def _cipher():
    return RecordCipher(CipherState(KEY), aegis.Aegis(KEY) if aegis.is_available() else None)


def _sealed(payload):
    cipher, out = _cipher(), memoryview(bytearray(3000))
    records = messages.encode(messages.Data(len(payload))), payload
    return b"".join(bytes(out[: cipher.seal(record, out)]) for record in records)


@contextlib.contextmanager
def _lane_holding(data):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(data)
        theirs.shutdown(socket.SHUT_WR)
        yield Lane(ours, handshake.Session(_cipher(), _cipher(), KEY, KEY), path="direct", round_trip=0)


@target(*map(_sealed, _PAYLOADS), errors=(SyncError, *LANE_FAULTS))
def records(data):
    with _lane_holding(data) as lane:
        size = lane.receive().first
        lane.decrypt(
            lane.receive_payload(size, memoryview(bytearray(sealed_size(size)))), memoryview(out := bytearray(size))
        )
        assert out in _PAYLOADS


@target(
    *map(
        messages.encode,
        [
            messages.Describe("a", 1, True, 1, 1, KEY, "t"),
            messages.Offer(1, KEY, 5, difference=True, ahead="t t"),
            messages.Done("a", KEY, True, True, True),
            messages.Open("a"),
            messages.Attach(KEY, KEY, True, "auto"),
            messages.Got(1, True),
            messages.Forward(1, KEY),
            messages.Read("a", KEY, 1, 2, (KEY, b""), True),
            messages.Data(1, 2, 3, ((4, 5), (6,))),
            messages.Digest("a", KEY, 1, (0, 64)),
            messages.Holdings("a b", 1, 2),
            messages.Failure("gone", "text"),
        ],
    )
)
def lane_messages(data):
    messages.decode(data)
    messages.decode_head(data)


_EARLIER = b"a manifest" * 20


@target(difference.encode(_EARLIER + b"!", _EARLIER))
def manifest_differences(data):
    assert len(difference.decode(data, _EARLIER)) <= manifest.MAX_MANIFEST_BYTES


@target(
    *(
        control.encode(control.Envelope(message, 1, False))
        for message in [
            control.Hello((HERE,), bytes(8), True, "t"),
            control.Observed(HERE),
            control.Incoming(KEY),
            control.Probe(1, KEY),
            control.Punch((HERE, HERE)),
            control.Callback(KEY),
        ]
    )
)
def relay_messages(data):
    control.decode(data)


def _manifest_of(state):
    head, bounds, _ = manifest.draft(state)
    return manifest.finish(head, [bytes([chunk]) * 32 for chunk in range(len(bounds) - 1)])


_eye = torch.eye(3)


@target(
    *map(
        _manifest_of,
        [
            OrderedDict(w=torch.nn.Parameter(torch.ones(2, 3)), tied=[_eye, _eye], empty=torch.ones(0, 2)),
            {(1, 2): {frozenset({1}), 2**70}, 1j: torch.Size([1]), torch.float32: torch.device("cpu"), "w": _eye},
            [np.zeros(3, [("a", ">f4", 2), ("b", "U2")]), np.float32(1), np.zeros(2, "M8[s]"), bytes(5000)],
            [torch.zeros(3, 3).to_sparse(), torch.zeros(4, 4).to_sparse_csr(), torch.zeros(4, 4).to_sparse_bsr(2)],
            [
                torch.quantize_per_tensor(_eye, 0.1, 0, torch.qint8),
                torch.quantize_per_channel(_eye, torch.ones(3), torch.zeros(3).long(), 0, torch.quint8),
            ],
        ],
    )
)
def manifests(data):
    """All the way to values, from zeros and from noise."""
    parsed = manifest.parse(data)
    with contextlib.suppress(SyncError):
        InPlace({"w": torch.ones(2, 3)}).plan(parsed.skeleton)
    plan = NewState(CPU, None).plan(parsed.skeleton)
    selection = Selection(parsed, plan.blobs)
    if selection.size <= 1 << 16:
        for contents in (bytes(selection.size), random.Random(0).randbytes(selection.size)):
            try:
                plan.prepare(Received([(selection, memoryview(bytearray(contents)))], _stager(), Streams.capture()))()
            except SyncError as error:
                assert "allocate" not in str(error)


_stager = functools.cache(Stager)
_compared = {"w": _eye, "v": [torch.ones(2), 1]}


@target(_manifest_of(_compared))
def compared_states(data):
    """With a peer whose every hash is zero."""

    async def ask(request, _):
        return messages.Data(), bytes(32) * (len(request.cuts) - 1)

    peer = mock.Mock(client=mock.Mock(errand=lambda *_: contextlib.nullcontext(mock.Mock(ask=ask))))
    comparison = Comparison(_compared, _stager(), Streams.capture())
    trio.run(comparison._compare, peer, manifest.parse(data))


_weights = torch.randn(1024, generator=torch.Generator().manual_seed(0))
_halves = _weights.view(torch.int16)
BASE = memoryview(_weights.numpy().tobytes())


def _encoded(values, base=None, cut=0, width=4):
    data = values.numpy().tobytes()[: len(BASE) - cut]
    element = Element(width, True)
    return Codec().encode(memoryview(data), element, base and base[: len(data)]) + bytes([cut])


@target(
    _encoded(_weights.bfloat16().float()),
    _encoded(_weights.bfloat16().float(), cut=28),
    _encoded(_weights * 1.00001, BASE, cut=100),
    _encoded(torch.where(_weights > 2, 0, _weights), BASE),
    _encoded(_weights + 1e-4, BASE, cut=100),
    _encoded(_halves + (_halves >> 7 & 3), BASE, width=2),
    _encoded(_halves + ((_halves >> 7 & 255) == 127), BASE, width=2),
    bytes.fromhex("04 04 81 d7 37 00 24 9a bf bf 00 83 90 0a 00"),  # by exponent, 4 bytes wide
)
def codecs(data):
    """The last byte shortens the chunk. Each buffer is an allocation of its own, so a sanitizer sees a step beyond."""
    data, size = data[:-1], len(BASE) - sum(data[-1:])
    for vectorised in (True, False):
        with contextlib.suppress(SyncError) if vectorised else contextlib.nullcontext():
            encoded, base = (np.frombuffer(source, np.uint8).copy().data for source in (data, BASE[:size]))
            Codec(vectorised=vectorised).decode(encoded, np.empty(size, np.uint8).data, base)


_chunk = bytes(range(64))
_cached = Selection(manifest.parse(manifest.finish(manifest.draft(torch.ones(16))[0], [manifest.digest(_chunk)])), [0])


@target(disk_store.pack_header(_cached.bounds, _cached.hashes) + b"\1")
def cache_files(data):
    """Under the name that vouches for its header, and with the right chunk behind it."""
    cache, folder = disk_cache.DiskCache(Path(FOLDER.name), None), Path(FOLDER.name, "chunks-v1")
    for old in folder.iterdir():
        old.unlink()
    header = data[: 24 + 36 * int.from_bytes(data[16:24], "big")]
    (folder / f"{disk_store.header_key(header)}-00000000.chunks").write_bytes(data.ljust(1 << 16, b"\0") + _chunk)
    store, lenders = cache.open("", _cached, None, Stop())
    try:
        assembly = Assembly(_cached, store)
        for holder in (store, *lenders):
            assembly.adopt(holder, Stop())
        assert assembly.missing() or store.read(0) == _chunk
    finally:
        cache.done_reading([store, *lenders])


@target(json.dumps({"p2psync-identity": 1, "node_key": KEY.hex(), "swarm_key": KEY.hex(), "port": 7000}).encode())
def identity_files(data):
    (path := Path(FOLDER.name, "identity")).touch(0o600)
    path.write_bytes(data)
    load_identity(path)


_note = {"layout": ((3, 3), ("Shard(0)", "StridedShard(1, 2)"), (1,), (0,)), "stride": (3, 1), "mesh": ("cpu", [0])}


def _trained():
    model = torch.nn.BatchNorm1d(2)
    optimizer = torch.optim.Adam(model.parameters())
    model(_eye[:, :2]).sum().backward()
    optimizer.step()
    objects = {
        ("model",): model,
        ("optimizer",): optimizer,
        ("scheduler",): torch.optim.lr_scheduler.LinearLR(optimizer),
    }
    return parts_for(objects, trainable_only=False)


_parts = _trained()


@target(_manifest_of(Capture(_parts, 1).published()))
def training_states(data):
    Loading(_parts, None).plan(manifest.parse(data).skeleton)


def _rank(rank):
    layout = {"shape": (6, 3), "placements": ("Shard(0)",), "mesh": (2,), "coordinate": (rank,)}
    header = {"format": 1, "parts": {}, "shards": {"w": layout}, "rank": (rank, 2), "partitioned": ["v"]}
    note = {"format": 1, "class": "a.B", "shape": (3, 3), "settings": "[]", "context": ([],)}
    return _manifest_of({"w": _eye + rank, "q": {"tensor_subclass": note, "codes": _eye}, "training_sync": header})


_other_rank = manifest.parse(_rank(1))


@target(_rank(0))
def states_of_ranks(data):
    theirs = manifest.parse(data)
    with invalid("tensor subclass"):
        wrapper = tree.subtree(tensors.recognise(theirs.skeleton, lambda _: None), ("q",))
    if tensors.is_tensor(wrapper):
        tensors.create(wrapper, CPU, None)
    for rank in (None, (0, 3)):
        resharding = Resharding([theirs, _other_rank], rank)
        plan = NewState(CPU, None).plan(resharding.skeleton)
        needs, fetched = resharding.needs(plan), {}
        for source, one in enumerate([theirs, _other_rank]):
            if (selection := Selection(one, needs[source].spans)).size > 1 << 16:
                return
            fetched[source] = Received(
                [(selection, memoryview(bytearray(selection.size)))], _stager(), Streams.capture()
            )
        plan.prepare(resharding.put_together(plan, fetched, _stager(), Streams.capture()))()


@target(_manifest_of({"format": 1, "state": {"w": _eye, "v": _eye + 1}, "sharded": {}}))
def replica_states(data):
    Recovery({"w": torch.ones(3, 3)}).plan(manifest.parse(data).skeleton)


@target(_manifest_of({"format": 1, "state": {"w": _eye, "v": _eye + 1}, "sharded": {("w",): _note, ("v",): _note}}))
def sharded_replica_states(data):
    for target in ({"w": torch.ones(3, 3)}, None):
        with contextlib.suppress(SyncError):
            Recovery(target).plan(manifest.parse(data).skeleton)


@target(ticket.format_ticket(TICKET).encode(), json.dumps({"ticket": ticket.format_ticket(TICKET)}).encode())
def ticket_files(data):
    (path := Path(FOLDER.name, "ticket")).write_bytes(data)
    with contextlib.suppress(UsageError):
        read_tickets([str(path)])


@target(
    frames.Frame(frames.Kind.NOTE, 0, frames.NOTES.encode(frames.Gate(22, KEY, "pump"))).encode()
    + frames.Frame(frames.Kind.MESSAGE, 0, words.WORDS.encode(words.Order("a", "b", base=("c",)))).encode()
)
def ssh_sessions(data):
    with contextlib.suppress(SyncError):
        for one in frames.take_frames(bytearray(data)):
            (frames.NOTES if one.kind is frames.Kind.NOTE else words.WORDS).decode(one.payload)


_READING = bench_words.Reading(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, True, b"host")


@target(*map(bench_words.WORDS.encode, [_READING, bench_words.Load(5, 4, 1, 4, 3), bench_words.Ask(1, "up")]))
def bench_talk(data):
    """Whatever the other end says, the report can be made."""
    word, first = bench_words.WORDS.decode(data), bench_words.Reading(*[0] * 10, None, b"")
    there = [first, word if isinstance(word, bench_words.Reading) else _READING]
    load = word if isinstance(word, bench_words.Load) else bench_words.Load(1, 1, 1, 1, 1)
    record = findings.Record(load, "direct", False, 1, 0.1, None, *[findings.Leg([first, _READING], there, [1, 1])] * 3)
    found = findings.examine(record)
    report.as_text(record, found, forecast.forecast(record, found))


class _Router:
    """Stands in for the UDP socket, so that nothing is sent."""

    def __init__(self, answers):
        self.recv = lambda size: answers.pop(0)[:size] if answers else b""
        self.getsockname = lambda: ("192.168.1.2", 1)
        self.connect = self.settimeout = self.send = lambda _: None


@target(
    struct.pack(">BBxBII12x12sBxxxHH16s", 2, 0x81, 0, 60, 1, bytes(12), 6, 7000, 7001, pcp._mapped(HERE.host)),
    struct.pack(">BBHI4s", 0, 0x80, 0, 1, socket.inet_aton(HERE.host))
    + struct.pack(">BBHIHHI", 0, 0x82, 0, 1, 1, 2, 60),
    errors=(MappingError,),
)
def port_mapping_replies(data):
    client, answers = (
        (pcp.Pcp(7000, b""), [data]) if data[:1] == b"\2" else (pcp.NatPmp(7000, b""), [data[:12], data[12:]])
    )
    client._nonce = bytes(12)
    router = _Router(answers)
    with (
        mock.patch.object(pcp, "default_gateway", lambda: "192.168.1.1"),
        mock.patch.object(socket, "socket", lambda *_: contextlib.nullcontext(router)),
    ):
        address, lifetime = client.request(60)
    assert address.ip is not None and lifetime >= 0
