"""Groups of real nodes: their links, their tickets, and streams between members that cannot dial each other."""

import concurrent.futures
import contextlib
import functools

import pytest
import trio

import p2psync
from p2psync._group import Group, Size, Way
from p2psync._group.forwarding import open_stream
from p2psync._node import api
from p2psync._wire.messages import Open
from p2psync._wire.ticket import parse_ticket, split_tickets
from tests.net.support import RunningRelay
from tests.support import wait_until


class Machine:
    def __init__(self, node, ticket=None, size=None, **options):
        self.node, self.core, self.said = node, api.of(node), []
        ways = ticket and [Way(parse_ticket(each)) for each in split_tickets(ticket)]
        parts = self.core.network, self.core.server, self.core.settings, self.core.admit_tunnel, self.said.append
        make = functools.partial(Group, *parts, ways=ways, size=size and Size(*size), is_lasting=True, **options)
        self.group = self.do(make)
        self.core.spawn(self.group.run)

    def do(self, function):
        async def call():
            return function()

        return self.core.run(call)

    async def _enter(self):
        with trio.fail_after(60):
            generation = await self.group.enter(b"", trio.lowlevel.checkpoint)
        self.group.begin(is_lasting=True)
        return generation

    def enter(self):
        return self.core.run(self._enter)

    @property
    def ticket(self):
        return self.do(self.group.ticket)


def form(*machines):
    """Returns them by place."""
    with concurrent.futures.ThreadPoolExecutor(len(machines)) as pool:
        generations = list(pool.map(Machine.enter, machines))
    assert len({generation.id for generation in generations}) == 1
    by_id = {machine.group.me.id: machine for machine in machines}
    return [by_id[member.id] for member in generations[0].members]


def test_the_first_ticket_works_through_the_relay_when_no_machine_of_that_time_is_left(make_node, stack):
    relay, quick = stack.enter_context(RunningRelay("127.0.0.1:0")), {"listen": None, "stall_timeout": 2}
    members = [Machine(make_node(relay=relay.ticket, **quick), size=(2, 2), has_door=True)]
    ticket = members[0].ticket
    for _ in range(3):
        members.append(Machine(make_node(**quick), ticket, has_door=True))
        form(*members)
        wait_until(lambda: parse_ticket(members[1].group.me.ticket).relays)
        members.pop(0).node.close()


def test_a_members_ticket_works_through_any_machine_that_it_names(make_node):
    first = Machine(make_node(stall_timeout=2), size=(3, 3))
    second, third = (Machine(make_node(stall_timeout=2, listen=at), first.ticket) for at in ("127.0.0.1:0", None))
    before = form(first, second, third)
    ticket = third.ticket
    first.node.close()
    newcomer = Machine(make_node(listen=None), ticket)
    assert form(second, third, newcomer) == [newcomer, *before[1:]]


def test_a_founder_that_starts_again_with_its_identity_is_found_by_those_that_wait(make_node, tmp_path):
    def found():
        return Machine(make_node(identity=tmp_path / "identity"), size=(2, 2), key=bytes(32))

    first = found()
    second = Machine(make_node(listen=None), first.ticket)
    form(first, second)
    first.core.run(first.group.leave)
    first.node.close()
    assert form(again := found(), second) == [again, second] and again.group.me.number == 2


def test_any_member_reaches_any_other_along_the_links_whichever_end_has_dialled_them(make_node):
    """Only the first two have ports, and each of the others knows one of them."""
    first = Machine(make_node(), size=(4, 4))
    second = Machine(make_node(), first.ticket)
    ends = [Machine(make_node(listen=None), each.group.me.ticket) for each in (first, second)]
    form(first, second, *ends)

    async def echo(_, lane):
        with lane.detach() as sock:
            await trio.lowlevel.wait_readable(sock)
            sock.send(sock.recv(10))

    async def call(caller, callee):
        dialer = caller.group.dialer(callee.group.me.id)
        with contextlib.closing(dialer), await open_stream(dialer, [Open("echo")]) as sock:
            sock.send(b"hello")
            await trio.lowlevel.wait_readable(sock)
            return sock.recv(10)

    for caller, callee in [(first, ends[0]), (first, ends[1]), ends, ends[::-1]]:
        with callee.group.serving("echo", echo):
            assert caller.core.run(functools.partial(call, caller, callee)) == b"hello"


def test_machines_of_one_name_are_numbered_in_the_order_in_which_they_came(make_node):
    machines = [Machine(make_node(), size=(6, 6))]
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        entries = [pool.submit(machines[0].enter)]
        for _ in range(5):
            machines.append(Machine(make_node(), machines[0].group.me.ticket))
            entries.append(pool.submit(machines[-1].enter))
            wait_until(lambda: machines[-1].group.me.arrival > 0)
    assert [entry.result().place for entry in entries] == list(range(6))


def test_a_members_key_ends_when_it_leaves(make_node):
    first = Machine(make_node(), size=(1, 1))
    ticket = first.ticket
    first.core.run(first.group.leave)
    with pytest.raises(p2psync.NotAuthorizedError, match="refused the key"):
        Machine(make_node(), ticket).enter()


def test_only_a_machine_that_never_entered_is_said_to_have_left_again(make_node):
    """A member's loss has been told already, and its replacement may have the same name."""
    first = Machine(make_node(stall_timeout=3), size=(2, 2))
    replaced = Machine(make_node(listen=None), first.ticket)
    form(first, replaced)
    replaced.node.close()
    form(first, Machine(make_node(listen=None), first.ticket))
    wait_until(lambda: first.do(lambda: first.group.is_lost(replaced.group.me.id)))

    def departures():
        return first.do(lambda: sum("has left again" in line for line in first.said))

    spare = Machine(make_node(listen=None), first.ticket, brings="a spare rank")
    spare.core.spawn(functools.partial(spare.group.enter, b"", trio.sleep_forever))
    wait_until(lambda: any("a spare rank" in line for line in first.said))
    assert departures() == 0
    spare.core.run(spare.group.leave)
    wait_until(lambda: departures() == 1)
