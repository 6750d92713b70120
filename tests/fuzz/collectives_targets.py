"""What channels and their users read from peers. Importing this adds to the targets."""

import contextlib
import dataclasses
import io
import struct

import torch

from p2psync._channel import Channel, Slot
from p2psync._channel.inbox import Inbox
from p2psync._cli.hosts import hostfile
from p2psync._cli.hosts.screen import Screen
from p2psync._cli.hosts.words import WORDS, News
from p2psync._collectives.averaging import messages as averaging
from p2psync._collectives.job import blocks, matching
from p2psync._collectives.job import messages as job
from p2psync._collectives.job.exchange import segments
from p2psync._collectives.job.operation import Submission
from p2psync._collectives.job.operations import Operations
from p2psync._collectives.job.roster import Note, Roster
from p2psync._collectives.job.samples import FirstSamples
from p2psync._collectives.job.store import Inflow
from p2psync._group import messages as group
from p2psync._group.decision import Verdict, step
from p2psync._group.member import WORKING, Member
from p2psync._group.view import View
from p2psync._options import Settings
from p2psync._training.averaging.method import Method
from p2psync._training.averaging.method_settings import Averaging
from p2psync._wire import messages
from p2psync._wire.ticket import format_ticket
from p2psync.distributed._drift import sample, verdict
from p2psync.distributed._launcher import pipe
from p2psync.distributed._share import index, ledger
from p2psync.distributed._share import messages as share
from tests.channel.support import store
from tests.fuzz.targets import TICKET, target

SEPARATOR = b"\xc1"  # which msgpack never uses


def _each(data, decode):
    return [decode(item) for item in data.split(SEPARATOR)]


@target(SEPARATOR.join(messages.encode(messages.Piece(1, 0, b"head", 8, start, 4, 4, 0)) for start in (4, 0)))
def pieces(data):
    """A message is delivered only when every byte of it has been written."""

    def accept(head, size):
        def check():
            assert all(buffer)

        return Slot(buffer := memoryview(bytearray(size)), check) if size < 1000 else None

    def fill(out):
        out[:] = b"\1" * len(out)

    inbox = Inbox(accept)
    for piece in _each(data, messages.decode):
        if isinstance(piece, messages.Piece):
            store(inbox, piece, fill)


@target(*map(averaging.encode, [averaging.Values(b"r", b"l", 1.0, 0, 4), averaging.Begun(b"r"), averaging.Left(b"r")]))
def averaging_heads(data):
    averaging.decode(data)


_CALLS = [
    job.Call("all_gather", b"g", (0, 1, 2), ("uint8[2]",), ("uint8[2]",) * 3, (2,), (2,) * 3, rank=rank)
    for rank in (1, 2)
]
_ID = matching.id_of(_CALLS[0])


def _waiting_in_a_call():
    operations = Operations(0, [0, 1, 1], {1: Channel(None, Settings(), None)}, lambda *_: None)
    call = dataclasses.replace(_CALLS[0], rank=0)
    operations.submit(Submission(0, call, segments(call, memoryview(bytearray(1024))), None, lambda _: None))
    return operations


_SERVICES = [job.Sent(0, 1, b"b"), job.Sent(0, 0, b"a"), job.Compare(0, "k", b"1"), job.Compare(1, "k", b"2")]


@target(
    SEPARATOR.join(map(job.encode, [*_CALLS, job.Failed(bytes(16), "why"), job.Left(1, 1)])),
    SEPARATOR.join(map(job.encode, [_CALLS[0], job.Blocked(1, _ID, 1), job.Filled(_ID)])),
    SEPARATOR.join(map(job.encode, _SERVICES)),
    SEPARATOR.join(map(job.encode, [job.Ready(1), job.Notice("why"), job.Busy(1), job.Abort("why"), job.Bye()])),
)
def job_messages(data):
    operations, inflow, samples = _waiting_in_a_call(), Inflow(), FirstSamples()
    for message in _each(data, job.decode):
        match message:
            case job.Call():
                operations.receive_call(1, message)
            case job.Failed():
                operations.receive_failure(message)
            case job.Left():
                operations.receive_left(1, message)
            case job.Blocked():
                operations.receive_blocked(1, message)
            case job.Filled():
                operations.receive_filled(1, message)
            case job.Sent():
                inflow.add(message.offset, message.data)
                inflow.take()
            case job.Compare():
                samples.earlier(message)
    operations.tick(1, 30, is_moving=False)


_MEMBER = Member(bytes(8), "a", TICKET.public_key, format_ticket(TICKET), arrival=0, least=1, most=2, turn=1)
_WORKER = dataclasses.replace(
    _MEMBER, stage=WORKING, number=1, leader=bytes(8), members=(bytes(8), b"receiver"), turns=(1, 1), version=1
)


@target(
    SEPARATOR.join(map(group.encode, [_MEMBER, dataclasses.replace(_WORKER, note=Note(1).encode())])),
    SEPARATOR.join(map(group.encode, [group.Hello(bytes(8), 1, "", bytes(32)), group.Ring(b"t", bytes(8), 1)])),
)
def group_messages(data):
    view = View(Member(b"receiver", "b", b"key"), 30)
    view.wait(Note(1).encode())
    for now, message in enumerate(_each(data, group.decode)):
        if isinstance(message, Member):
            view.learn(message, now)
        view.note_links({bytes(8)}, now)
        if (decision := step(view, 10 * now)).verdict is Verdict.ENTER:
            roster = Roster.of(view.enter(decision.number, decision.leader, decision.members))
            roster.label(roster.place)


@target(job.CHUNK + _ID + bytes([0, 0, 0, 1, 0, 0, 0, 0]) + b"12")
def chunks_of_collectives(data):
    head, payload = data[: 9 + len(_ID)], data[9 + len(_ID) :]
    if slot := _waiting_in_a_call().accept_chunk(1, head, len(payload)):
        slot.buffer[:] = payload
        slot.on_filled()


@target(bytes(16), bytes(8192) + b"\2" + bytes(15))
def patches_of_broadcasts(data):
    if blocks.is_patch_size(len(data)):
        blocks.apply_patch(memoryview(data), memoryview(bytearray(10_000)))


@target(*map(pipe._VOCABULARY.encode, [pipe.Submit(1, 1, job.encode(_CALLS[0]), 7, 0, 1.0), pipe.Done(1, "", 0)]))
def launcher_messages(data):
    if isinstance(message := pipe._VOCABULARY.decode(data), pipe.Submit):
        job.decode(message.call)


def _sample(rank, rate):
    """Of a replica, whose weights and command go by its rate."""
    values = struct.pack("<64f", *[1] * 32, *(1 - rate * n for n in range(16)), *range(16))
    head = rank, "SGD", 2, 1, 16, True, (bool(rank),), ("lr",), struct.pack("<f", rate)
    return sample.Sample(*head, ("[16]",), (16,), (0,), (1e-7,), bytes(4), values, ("--lr",), (str(rate),))


_OWN_SAMPLE = _sample(1, 0.1)
assert verdict.judge(_sample(0, 0.2), _OWN_SAMPLE)  # or the seeds would not get far


@target(*(sample.encode(_sample(rank, 0.2)) for rank in (0, 2)))
def drift_samples(data):
    assert (verdict.judge(sample.decode(data), _OWN_SAMPLE) or "").isprintable()


def _changes():
    weights = torch.zeros(200)
    sparse, lossless = (Method([weights], Averaging(lossless=each)) for each in (False, True))
    weights += torch.linspace(-1, 2, 200)
    return sparse.propose(100, 1, [1]), lossless.propose(0, 1, [1]), sparse.propose_last(1, [1])


@target(*_changes())
def weight_changes(data):
    """Whatever is accepted can be merged, and leaves the weights finite."""
    weights = torch.zeros(200)
    method = Method([weights], Averaging())
    method.correct(method.merge({1: method.read(data)}, 0))
    assert weights.isfinite().all() and torch.equal(weights, method.shared)


_SHARED = [
    index.Version("step_1/model.pt", index.FILE, digest=bytes(32), writer=bytes(8), number=1),
    index.Version("step_1", index.LINK, text="..", writer=bytes(8), number=2),
]


@target(share.encode(share.Changes(share.encode_versions(_SHARED))), share.encode(share.Status((bytes(8),), (2,))))
def shared_folder(data):
    """No file lies outside the folder, or behind a link."""
    if isinstance(message := share.decode(data), share.Changes):
        view = index.Index({it.id: it for it in map(share.decode_version, message.added)}).view
        assert not any(path.startswith("/") or ".." in path.split("/") for path in view)
        assert all(view[it].kind == index.FOLDER for path in view for it in index.parents(path) if it in view)
        ledger.Ledger(2, lambda _: "").begin(view)


@target(b"# all\ngpu1 slots=2\nme@[::1]", errors=(ValueError,))
def hostfiles(data):
    assert all(host.name[0] != "-" for host in hostfile.parse(data.decode(errors="replace")))


@target(WORDS.encode(News(b"id", 3, (b"oline", b"serror: \x1b"), True, 1)))
def news_of_a_host(data):
    if isinstance(news := WORDS.decode(data), News):
        with contextlib.redirect_stdout(shown := io.StringIO()), contextlib.redirect_stderr(shown):
            Screen().show("host", news.lines)
        assert shown.getvalue().replace("\n", "").replace("\t", "").isprintable()
