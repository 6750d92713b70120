"""A channel: messages to and from one peer, cut into pieces and spread over any number of lanes.

Each message arrives exactly once, in no particular order, whichever lanes break on the way. Every lane carries pieces
both ways, so it is enough that one of the two peers can dial the other.
"""

from p2psync._channel.channel import Channel, turn_away
from p2psync._channel.inbox import Slot, new_buffer
from p2psync._channel.worker import FULL

__all__ = ["FULL", "Channel", "Slot", "new_buffer", "turn_away"]
