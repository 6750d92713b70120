"""What a donor and a receiver read from each other. Importing this adds to the targets.

An input is an array of heads.
"""

import msgpack
import torch

from p2psync import SyncError
from p2psync._codec import Codec, Element
from p2psync._errors import Gone
from p2psync._format.manifest import digest
from p2psync._node.engine import Engine
from p2psync._options import Settings
from p2psync._packing import unpack_map
from p2psync._staging import Streams
from p2psync._store.assembly import Base
from p2psync._threads import Stop
from p2psync._wire import messages
from p2psync._wire.messages import Cancel, Data, Describe, Digest, Done, Failure, Gossip, Read
from tests.fetch.ends import CHUNK, STATE, Asking, chunks, receiving, settle, simulated
from tests.fuzz.targets import KEY, target


def _script(*heads):
    return msgpack.packb([msgpack.unpackb(head) for head in heads])


def _heads(data):
    """Each message, its number, and the fields that tell the target what to send with it."""
    try:
        heads = [msgpack.packb(item) for item in msgpack.unpackb(data)]
    except (ValueError, TypeError, msgpack.UnpackException):
        return []
    return [(*messages.decode_head(head), unpack_map(head)) for head in heads]


_donor = Engine(Settings(listen=None, key=KEY))
_old, _new = (_donor.catalog.publish("a", torch.arange(2000.0).clamp(at), at, Streams.capture()) for at in (0, 9))
for _snapshot in (_old, _new):
    _snapshot.compute_hashes(Stop())

_REQUESTS = [
    Read("a", _new.version, 0, 1),
    Read("a", _new.version, 0, 1, (_old.hashes[0],), True),
    Digest("a", _new.version, 0, (0, 64, 128)),
    Gossip("a", _new.version, "t", KEY, True),
    Describe("a", done=messages.encode(Done("a", _old.version, True))),
    Done("a", _new.version, True, serial=1),
    Cancel(),
]


@target(
    *(_script(messages.encode(head, id=1)) for head in _REQUESTS),
    _script(*(messages.encode(head, id=n) for n, head in enumerate(_REQUESTS))),
)
def requests_to_a_donor(data):
    receiver = Asking(_donor.server, KEY)
    try:
        for head, number, _ in _heads(data):
            receiver.send(number, head)
            receiver.work()
            for its_number, answer, payload in receiver.receive():
                assert its_number == number and (isinstance(answer, Data) or not payload)
    finally:
        _donor.server._receivers.closed(receiver.session, 0)


_BASE = bytes(8) + chunks(0)[8:]
_DELTA = Codec().encode(memoryview(chunks(0)), Element(1, False), memoryview(_BASE))


def _answer(head, size, **more):
    return messages.encode(head, id=0, size=size, **more)


@target(
    _script(_answer(Data(0, 1, 2, ((len(_DELTA),),)), len(_DELTA)), _answer(Data(1, 3), 3 * CHUNK)),
    _script(_answer(Data(2, 2), 2 * CHUNK, late=1), _answer(Data(3, 1), CHUNK, donor=1)),
    _script(messages.encode(Failure(messages.GONE), id=9)),
    errors=(SyncError, Gone),
)
@simulated
async def answers_to_a_receiver(data):
    """From two donors that race. `receiving` checks that no wrong chunk is kept."""
    heads, unfinished = _heads(data), []
    async with receiving() as receiver:
        receiver.assembly.bases[0] = Base(digest(_BASE), lambda out: out.__setitem__(slice(None), _BASE))
        donors = [await receiver.meet(), await receiver.meet()]
        await donors[0].fall_silent()
        for head, number, fields in heads:
            size = fields.get("size") if type(fields.get("size")) is int else 0
            true = _DELTA if getattr(head, "deltas", ()) else STATE[CHUNK * getattr(head, "first", 0) :]
            payload = (true + bytes(2 * len(STATE)))[: max(size, 0)]
            unfinished.append(donors[bool(fields.get("donor"))].begin(number, head, payload))
            if not fields.get("late"):
                unfinished.pop()()
                await settle()
        for finish in unfinished:
            finish()
        await settle()
    for donor in donors:
        if isinstance(donor.outcome, Exception):
            raise donor.outcome
