"""A host that runs out of descriptors or threads is blamed itself, and its node lives on."""

import contextlib
import resource
import socket
import threading

import pytest
import trio

import p2psync
from p2psync._errors import Blame
from p2psync._net.listener import bind
from p2psync._net.local_addresses import LocalAddresses
from p2psync._net.nat import port_mapping
from p2psync._net.nat.punch import Hole
from p2psync._net.sockets import resolve
from p2psync._wire.address import Address, parse_address
from tests.support import wait_until


@contextlib.contextmanager
def no_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def refuse_thread(*_, **__):
    raise RuntimeError("can't start new thread")


@pytest.mark.parametrize("way", ["ticket", "name", "relay"])
def test_a_dial_without_descriptors_blames_this_process(donor, hidden, make_node, way):
    donor.publish("hello"), hidden.publish("hello")
    joiner = make_node(listen=None, key=donor.key, stall_timeout=3)
    name = donor.addresses[0].replace("127.0.0.1", "localhost")
    ticket = {"ticket": donor.ticket, "name": name, "relay": hidden.ticket}[way]
    assert joiner.fetch(ticket).state == "hello"
    with pytest.raises(p2psync.LimitExceededError, match="run out of file descriptors") as caught, no_descriptors():
        joiner.fetch(ticket)
    assert caught.value.blame is Blame.LOCAL and "Check" not in str(caught.value)
    assert joiner.fetch(ticket).state == "hello"


@pytest.mark.parametrize("opening", [lambda: bind(Address("127.0.0.1", 0)), Hole], ids=["listening", "punching"])
def test_so_does_opening_a_port(opening):
    with pytest.raises(p2psync.LimitExceededError, match="ulimit -n"), no_descriptors():
        opening()


def test_a_listener_without_descriptors_says_so_and_goes_on(donor, joiner, caplog):
    donor.publish("hello")
    with socket.socket() as early, no_descriptors():
        early.connect(parse_address(donor.addresses[0]))
        wait_until(lambda: "cannot accept connections for now: this process has run out" in caplog.text)
    assert joiner.fetch(donor.ticket).state == "hello"


def test_resolving_a_name_without_threads_blames_this_process(monkeypatch):
    monkeypatch.setattr(trio._threads, "start_thread_soon", refuse_thread)
    with pytest.raises(p2psync.LimitExceededError, match="cannot start another thread"):
        trio.run(resolve, Address("localhost", 7000))


def test_port_mapping_waits_for_a_thread(monkeypatch):
    monkeypatch.setattr(port_mapping, "PROTOCOLS", [])
    monkeypatch.setattr(port_mapping, "RENEW_S", 0.01)
    keeper = port_mapping.MappingKeeper(LocalAddresses(None, ()), b"")

    async def main():
        async with trio.open_nursery() as nursery:
            with monkeypatch.context() as patch:
                patch.setattr(threading.Thread, "start", refuse_thread)
                nursery.start_soon(keeper.run)
                await keeper.tried.wait()
            assert "cannot start another thread" in keeper.problem
            while "thread" in keeper.problem:
                await trio.sleep(0.01)
            nursery.cancel_scope.cancel()

    trio.run(main)
