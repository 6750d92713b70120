"""A group: who is a member, in numbered generations, and who leads. Any member can take over from the leader.

`member`, `view` and `decision` have no I/O and no clock. `Group` runs them over links to the other members.
"""

from p2psync._group.decision import Decision, Verdict
from p2psync._group.group import Group, WorkEnded
from p2psync._group.links import Way
from p2psync._group.member import FOUNDER, MAX_MEMBERS, Generation, Member, Size

__all__ = ["FOUNDER", "MAX_MEMBERS", "Decision", "Generation", "Group", "Member", "Size", "Verdict", "Way", "WorkEnded"]
