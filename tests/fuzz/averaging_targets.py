"""What members say about rounds."""

from p2psync._training.averaging import messages
from p2psync._training.averaging.messages import TRAINING, Answer, Mark, Offer, Round, Status, Want
from p2psync._training.averaging.rounds import Rounds
from tests.fuzz.collectives_targets import SEPARATOR
from tests.fuzz.targets import KEY, target

_PEER, _START = b"peer", Mark(1, bytes(16), 1, 1)
_OFFER = Offer(_PEER, 1, 1, _START.id, 1, 2)
_FOLLOWER = Status(1, TRAINING, 1, round=1, head=_START.id, work=1, key=KEY)
_LEADER = Status(1, TRAINING, 1, leader=_PEER, round=1, head=_START.id, work=1, key=KEY)


@target(
    SEPARATOR.join(map(messages.encode, [_FOLLOWER, _OFFER, Want(_START.id, ())])),
    SEPARATOR.join([messages.encode(_LEADER), _OFFER.head, messages.encode(Round(2, _START.id, (b"o" * 16,)))]),
    SEPARATOR.join(map(messages.encode, [_LEADER, Answer(_START.id, None)])),
)
def round_messages(data):
    rounds = Rounds(b"me", KEY, 1 << 12, is_founder=True)
    rounds.start_at(_START)
    rounds.note_applied(_START, bytes(16))
    for now, item in enumerate(data.split(SEPARATOR)):
        rounds.receive(_PEER, messages.decode(item))
        for send in rounds.step(now, {_PEER}, {_PEER}):
            send.message.head if isinstance(send.message, Offer) else messages.encode(send.message)
        rounds.sources(), rounds.final_source()
