"""What the machines of a generation agree on."""

from p2psync._collectives.job.roster import Note, Roster
from p2psync._group import Generation, Member


def shared(*machines):
    """Each is its arrival and its note."""
    members = tuple(Member(bytes(8), "", b"", arrival=arrival, note=note.encode()) for arrival, note in machines)
    return Roster.of(Generation(1, b"", b"", members, 0)).note.shared


def test_a_machine_that_keeps_the_shared_folder_elsewhere_does_not_move_it_for_the_others():
    output, elsewhere = ("output",), ("scratch/output",)
    assert shared((1, Note(1, shared=elsewhere)), (0, Note(1, shared=output)), (2, Note(1))) == output
    assert shared((0, Note(1, shared=elsewhere)), (1, Note(1, shared=output, attempt=1))) == output
    assert shared((0, Note(1)), (1, Note(1, shared=elsewhere))) == elsewhere
