import io
import json
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from p2psync._cli.arguments import parse_rate, parse_size, read_tickets
from p2psync._cli.console import UsageError
from p2psync._errors import BadTicketError
from p2psync._wire.address import Address
from p2psync._wire.ticket import Ticket, format_ticket, parse_ticket

PEER = Ticket((Address("127.0.0.1", 1),), public_key=bytes(range(32)), key=bytes(range(32, 64)))
TICKET = format_ticket(PEER)
WRAPPED = textwrap.wrap(TICKET, 40)


def peers(*words):
    return [parse_ticket(text) for text in read_tickets(words)]


@pytest.mark.parametrize(
    ("text", "size"),
    [("2GB", 2 * 10**9), ("1.5 GiB", 3 << 29), ("500M", 5 * 10**8), ("64mb", 64 * 10**6), ("4096", 4096)],
)
def test_sizes_are_read_as_people_write_them(text, size):
    assert parse_size(text, "--size") == size


@pytest.mark.parametrize("text", ["500kB/s", "4Mbit", " .5 MB/s ", "500\u00a0kB"])
def test_rates_are_read_as_people_paste_them(text):
    assert parse_rate(text) == 500_000


@pytest.mark.parametrize("text", ["", "0", "-1GB", "GB", "1,5GB", "100Mb", "10Mbit", "nan", "9" * 400])
def test_a_size_in_doubt_is_refused(text):
    with pytest.raises(UsageError, match="--size takes a number of bytes"):
        parse_size(text, "--size")


@pytest.mark.parametrize("words", [[TICKET], [f"\u201c{TICKET}\u201d"], WRAPPED, ["\n  ".join(WRAPPED)]])
def test_a_ticket_survives_pasting(words):
    assert peers(*words) == [PEER]


def test_files_and_addresses_can_name_several_peers(tmp_path):
    (tmp_path / "ticket").write_text(TICKET)
    assert peers(str(tmp_path / "ticket"), "127.0.0.1:2", TICKET) == [PEER, Ticket((Address("127.0.0.1", 2),)), PEER]


def test_a_fetch_that_listens_still_takes_its_ticket_from_the_environment(cli):
    error = cli.fails("fetch", "-o", "out", "--listen", "127.0.0.1:0", env={"P2PSYNC_TICKET": TICKET})
    assert "the port is closed" in error


def test_a_ticket_can_come_from_any_variable(monkeypatch):
    monkeypatch.setenv("THE_RELAY", TICKET)
    assert peers("env:THE_RELAY", "env:7000") == [PEER, Ticket((Address("env", 7000),))]
    with pytest.raises(UsageError, match="P2PSYNC_TICKET is empty or not exported"):
        peers("env:P2PSYNC_TICKET")


@pytest.mark.heavy
@pytest.mark.parametrize("command", ["doctor --listen 127.0.0.1:0", "bench", "run --node-rank 1 -m script"])
def test_every_command_takes_the_variable(cli, command):
    assert "cut short" in cli.fails(*command.split(), env={"P2PSYNC_TICKET": TICKET[:-9]})


@pytest.mark.parametrize("words", [[TICKET], WRAPPED, [f"--relay={TICKET.upper()}"]], ids=["whole", "split", "option"])
def test_a_ticket_does_not_stay_in_the_command_line(words):
    code = "import sys, p2psync._cli.app as a; a.app = lambda **_: print(*sys.argv[1:], flush=True) or input()"
    command = [sys.executable, "-c", f"{code}; import p2psync._cli as c; c.main()", *words, "-o", "mod\u00e8le"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline().split() == command[3:]
        shown = Path(f"/proc/{process.pid}/cmdline").read_text()
        process.communicate("\n")
    assert not any(word in shown.lower() for word in WRAPPED) and shown.endswith("*\0-o\0mod\u00e8le\0")


def test_two_tickets_are_two_peers():
    assert peers(TICKET, *WRAPPED) == [PEER, PEER]


@pytest.mark.parametrize(
    "content",
    [
        f"{TICKET}\n".encode(),
        "\r\n".join(WRAPPED).encode("utf-8-sig"),
        f"{TICKET}\r\n".encode("utf-16"),
        f"nohup: ignoring input\n{TICKET}\np2psync: Serving x.pt at 127.0.0.1:1.\n".encode(),
        json.dumps({"ticket": TICKET, "addresses": ["127.0.0.1:1"]}).encode(),
    ],
    ids=["plain", "notepad", "powershell", "log", "json"],
)
def test_a_ticket_comes_from_a_file_or_standard_input(tmp_path, monkeypatch, content):
    (tmp_path / "ticket").write_bytes(content)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    assert peers(str(tmp_path / "ticket")) == peers("-") == [PEER]


def test_the_environment_counts_only_without_an_argument(monkeypatch):
    monkeypatch.setenv("P2PSYNC_TICKET", TICKET)
    assert peers() == [PEER]
    assert peers("[::1]:7000") == [Ticket((Address("::1", 7000),))]


def test_a_file_that_cannot_be_a_ticket_is_named(tmp_path):
    for content, message in ((b"", "is empty"), (bytes(1 << 20), "too large")):
        (tmp_path / "file").write_bytes(content)
        with pytest.raises(UsageError, match=message):
            peers(str(tmp_path / "file"))
    with pytest.raises(BadTicketError, match="No file has that name"):
        peers(str(tmp_path / "absent"))


@pytest.mark.parametrize("command", [[], ["serve"], ["fetch"], ["bench"]])
def test_help_does_not_import_torch(cli, command):
    done = cli.run(*command, "--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "Usage: p2psync" in done.stdout
    assert "typer" in imported and "torch" not in imported


def test_a_cut_ticket_is_called_cut_before_torch_is_imported(cli, tmp_path):
    done = cli.run("fetch", TICKET[:-9], "-o", "x.pt", code=1, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "cut short" in done.stderr
    assert " torch\n" not in done.stderr and TICKET[5:30] not in done.stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["fetch", "-o", "x.pt"], "no ticket was given"),
        (["fetch", TICKET, "-o", "out", "--cache-dir", "out/cache"], "inside the output"),
        (["serve", "x.pt", "--upload-limit", "fast"], "--upload-limit takes"),
        (["bench", "--size", "1GB", "--checkpoint", "x.pt"], "not both"),
        (["bench", TICKET, "--listen", "7000"], "the machine that prints the ticket"),
        (["bench", "me@gpu1:models"], "with no path"),
        (["bench", "-e", "ssh -p 2222"], "need a host"),
        (["bench", "--device", "cuda", "--checkpoint", "x.pt"], "Only --size and --json"),
    ],
)
def test_bad_usage_gets_one_message(cli, args, message):
    assert message in cli.fails(*args, code=2)


def test_a_misplaced_ticket_is_not_echoed(cli):
    assert cli.fails("serve", TICKET).startswith("<ticket> is not a file")
