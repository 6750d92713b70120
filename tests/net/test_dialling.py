"""When there is no peer, the error says what there is."""

import datetime
import http.server
import socket
import socketserver
import ssl
import threading

import pytest
import torch
import trio
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

import p2psync
from p2psync._wire.address import Address, parse_address
from tests.support import rewrite, wait_until


@pytest.fixture
def serve(stack):
    def serve(handler):
        server = stack.enter_context(socketserver.ThreadingTCPServer(("127.0.0.1", 0), handler))
        server.daemon_threads = True
        server.handle_error = lambda *_: None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        stack.callback(server.shutdown)
        return f"127.0.0.1:{server.server_address[1]}"

    return serve


def saying(banner):
    def handler(sock, *_):
        sock.sendall(banner)
        while sock.recv(100):
            pass

    return handler


def test_an_ssh_server_is_named_with_the_tunnel_to_use(joiner, serve):
    address = serve(saying(b"SSH-2.0-OpenSSH_9.6\r\n"))
    with pytest.raises(p2psync.UnreachableError, match=f"{address} is an SSH server.*ssh -p {address[10:]} -L"):
        joiner.fetch(address)


def test_an_http_server_is_named(joiner, serve):
    with pytest.raises(p2psync.UnreachableError, match="is an HTTP server"):
        joiner.fetch(serve(http.server.BaseHTTPRequestHandler))


def test_a_tls_server_is_named(joiner, serve, tmp_path):
    key, name, now = ec.generate_private_key(ec.SECP256R1()), x509.Name([]), datetime.datetime.now()
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, now, now).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (tmp_path / "tls.pem").write_bytes(secret + certificate.public_bytes(pem))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "tls.pem")
    with pytest.raises(p2psync.UnreachableError, match="is a TLS"):
        joiner.fetch(serve(lambda sock, *_: context.wrap_socket(sock, server_side=True)))


def test_another_service_is_quoted_harmlessly(joiner, serve):
    with pytest.raises(p2psync.UnreachableError, match=r"it began with '\\x1b\[2J2'"):
        joiner.fetch(serve(saying(b"\x1b[2J220 mail")))


def test_a_port_that_hangs_up_is_named(joiner, serve):
    with pytest.raises(p2psync.UnreachableError, match="closed the connection without a word"):
        joiner.fetch(serve(lambda *_: None))


def test_a_first_connection_that_is_reset_before_we_look_at_it_is_dialled_again(donor, joiner, make_proxy, monkeypatch):
    donor.publish(torch.ones(3), step=4)
    proxy, real = make_proxy(donor), trio.lowlevel.wait_writable

    async def wait_until_reset(sock):
        monkeypatch.undo()
        await real(sock)
        wait_until(lambda: proxy._sockets)
        proxy.reset()
        await trio.lowlevel.wait_readable(sock)

    monkeypatch.setattr(trio.lowlevel, "wait_writable", wait_until_reset)
    assert joiner.fetch(proxy.ticket).step == 4
    assert proxy.connections > 1


def test_a_silent_port_is_named(make_node, serve):
    with pytest.raises(p2psync.UnreachableError, match="accepted the connection but stayed silent"):
        make_node(listen=None, stall_timeout=0.5).fetch(serve(saying(b"")))


def test_a_closed_port_is_named(joiner):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(p2psync.UnreachableError, match="the port is closed"):
            joiner.fetch(f"127.0.0.1:{unused.getsockname()[1]}")


def test_an_unknown_host_name_is_named(joiner, monkeypatch):
    def no_such_host(*_, **__):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", no_such_host)
    with pytest.raises(p2psync.UnreachableError, match="cannot resolve peer.invalid"):
        joiner.fetch("peer.invalid:7000")


def test_a_silent_address_in_a_ticket_costs_no_timeout(donor, joiner, serve):
    donor.publish("hello")
    addresses = (parse_address(serve(saying(b""))), parse_address(donor.addresses[0]))
    assert joiner.fetch(rewrite(donor.ticket, addresses=addresses), timeout=8).state == "hello"


def test_another_node_at_the_tickets_address_is_refused_even_with_the_same_key(donor, joiner, make_node):
    other = make_node(key=donor.key)
    other.publish("not the state that was meant")
    with pytest.raises(p2psync.NotAuthorizedError, match="not peer [0-9a-f]{6} that the ticket names"):
        joiner.fetch(rewrite(donor.ticket, addresses=(parse_address(other.addresses[0]),)))


def test_loopback_in_another_hosts_ticket_is_not_dialled(donor, joiner, make_proxy):
    proxy = make_proxy(donor)
    with pytest.raises(p2psync.UnreachableError):
        joiner.fetch(rewrite(proxy.ticket, host=b"far away"))
    assert proxy.connections == 0


def test_a_link_local_address_in_a_ticket_is_not_dialled(donor, joiner, monkeypatch):
    dialled = []

    def refuse(_, address):  # so that nothing is sent even if the guard fails
        dialled.append(address)
        raise ConnectionRefusedError

    monkeypatch.setattr(socket.socket, "connect", refuse)
    with pytest.raises(p2psync.UnreachableError, match="link-local"):
        joiner.fetch(rewrite(donor.ticket, addresses=(Address("169.254.77.7", 7000),)))
    assert not dialled
