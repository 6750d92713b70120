import filecmp
import itertools
import json
import os
import re
import resource
import signal
import socket
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import safetensors.torch
import torch

from p2psync import Node
from p2psync._mirror.layout import Layout
from p2psync._mirror.offering import Offering
from p2psync._mirror.output import Output
from p2psync._node import api
from p2psync._store.files.snapshot import FileSnapshot
from p2psync._wire.address import Address
from p2psync._wire.ticket import parse_ticket
from tests.checkpoints.support import carry, claim, read, run_fetch, update
from tests.net.support import RunningRelay
from tests.support import MIB, holding_port, noise, once, rewrite, wait_until

MODEL = "distilbert/distilgpt2"


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_same_files(one, other):
    names = sorted(os.listdir(one))
    assert sorted(os.listdir(other)) == names
    assert filecmp.cmpfiles(one, other, names, shallow=False)[0] == names


@pytest.fixture
def weights(tmp_path):
    path = tmp_path / "in.safetensors"
    safetensors.torch.save_file({"w": torch.randn(10_000_000), "b": torch.randn(7)}, path, {"epoch": "3"})
    return path


@pytest.fixture(scope="module")
def snapshot():
    from huggingface_hub import snapshot_download

    wanted = ["*config.json", "model.safetensors", "tokenizer.json", "vocab.json", "merges.txt"]
    return Path(snapshot_download(MODEL, allow_patterns=wanted, ignore_patterns="*/*"))


def test_a_file_arrives_byte_for_byte_and_nothing_else_remains(cli, weights, tmp_path):
    server, ticket = cli.serve(weights)
    done = cli.run("fetch", "-", "-o", "new/out.safetensors", "--json", stdin=ticket)
    assert os.listdir(tmp_path / "new") == ["out.safetensors"]
    assert filecmp.cmp(weights, tmp_path / "new/out.safetensors", shallow=False)
    result = json.loads(done.stdout)
    assert list(result) == [
        *("output", "step", "version", "total_bytes", "wire_bytes", "reused_bytes", "seconds", "path", "skipped"),
        *("files", "changed", "deleted"),
    ]
    assert result["total_bytes"] == weights.stat().st_size
    assert result["wire_bytes"] > 0.8 * result["total_bytes"]  # it may have been compressed

    server.terminate()
    out, err = server.communicate()
    assert (server.returncode, out) == (0, "")
    assert ticket not in err + done.stderr


def test_a_hub_snapshot_comes_back_as_real_files_and_as_a_state_dict(cli, snapshot, tmp_path):
    assert (snapshot / "model.safetensors").is_symlink()
    _, ticket = cli.serve(snapshot)
    cli.run("fetch", "-o", "out", env={"P2PSYNC_TICKET": ticket})
    for name in ("model.safetensors", "config.json", "tokenizer.json", "merges.txt"):
        assert not (tmp_path / "out" / name).is_symlink()
        assert filecmp.cmp(snapshot / name, tmp_path / "out" / name, shallow=False)
    with Node(listen=None) as node:
        assert_equal(node.fetch(ticket).state, safetensors.torch.load_file(snapshot / "model.safetensors"))


@pytest.mark.heavy
def test_a_sharded_model_loads_with_from_pretrained(cli, snapshot, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(snapshot, dtype=torch.bfloat16)
    model.save_pretrained(tmp_path / "in", max_shard_size="50MB")
    AutoTokenizer.from_pretrained(snapshot).save_pretrained(tmp_path / "in")
    assert len(list(tmp_path.glob("in/*.safetensors"))) > 1
    (tmp_path / "in/modeling.py").write_text("import os")

    server, ticket = cli.serve("in")
    assert "modeling.py" in server.stderr.readline()
    assert "modeling.py" in cli.run("fetch", ticket, "-o", "out").stderr
    (tmp_path / "in/modeling.py").unlink()
    assert_same_files(tmp_path / "in", tmp_path / "out")
    assert_equal(AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict(), model.state_dict())
    assert AutoTokenizer.from_pretrained(tmp_path / "out")("Hello").input_ids == [15496]


def test_a_torch_file_travels_by_address_and_key(cli, tmp_path):
    model = torch.nn.Linear(300, 300)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(300)).sum().backward()
    optimizer.step()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "mask": torch.ones(3).bool()}
    torch.save(state, tmp_path / "in.ckpt")
    key = {"P2PSYNC_KEY": "ab" * 32}
    _, line = cli.serve("in.ckpt", "--json", env=key)
    [address] = json.loads(line)["addresses"]

    assert "refused the key" in cli.fails("fetch", address, "-o", "out.pth", env={"P2PSYNC_KEY": "cd" * 32})
    cli.run("fetch", address, "-o", "out.pth", env=key)
    got = torch.load(tmp_path / "out.pth", weights_only=True)
    assert got["optimizer"].pop("param_groups") == state["optimizer"].pop("param_groups")
    assert_equal(got, state)
    assert (tmp_path / "out.pth").stat().st_size < 1.01 * (tmp_path / "in.ckpt").stat().st_size


def test_a_programs_named_state_is_refused_in_the_wrong_format_before_data_moves(cli, donor, tmp_path):
    state = {"model": {"w": torch.randn(1_000_000)}}
    donor.publish(state, step=12, name="ema")
    message = cli.fails("fetch", donor.ticket, "--name", "ema", "-o", "out.safetensors")
    assert "'model' is of type dict" in message and "ends in .pt" in message
    assert os.listdir(tmp_path) == []
    result = json.loads(cli.run("fetch", donor.ticket, "--name", "ema", "-o", "out.pt", "--json").stdout)
    assert (result["step"], result["total_bytes"]) == (12, 4_000_000)
    assert_equal(torch.load(tmp_path / "out.pt"), state)
    assert os.listdir(tmp_path) == ["out.pt"]


def test_a_wrong_name_gets_one_message_and_leaves_nothing(cli, donor, tmp_path):
    donor.publish({}, name="ema")
    assert "'ema'" in cli.fails("fetch", donor.ticket, "-o", "out.pt")
    assert "name must be" in cli.fails("fetch", donor.ticket, "--name", "", "-o", "out.pt", code=2)
    assert os.listdir(tmp_path) == []


def test_a_lossy_conversion_is_refused_from_the_layout_alone(cli, donor, weights, tmp_path):
    Offering(donor).publish(read(weights))
    donor.unpublish()
    assert "would lose the metadata epoch" in cli.fails("fetch", donor.ticket, "-o", "out.pt")
    assert os.listdir(tmp_path) == [weights.name]


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM], ids=lambda stop: stop.name)
def test_a_stopped_fetch_leaves_the_old_output_and_resumes_from_a_new_donor(cli, weights, tmp_path, stop):
    output = tmp_path / "out.safetensors"
    output.write_text("old")
    with Node(listen="127.0.0.1:0", upload_limit=2_000_000) as slow:
        Offering(slow).publish(read(weights))
        process = cli.start("fetch", slow.ticket, "-o", output, "--force")
        for line in process.stderr:
            if re.search(r"downloading: .* of 40.0 MB \([1-9]\d%\), .*B/s, ETA \d+:\d\d, from \w+", line):
                break
        process.send_signal(stop)
        _, err = process.communicate()
    if stop != signal.SIGKILL:
        assert process.returncode == 128 + stop
        assert err.endswith("p2psync: Interrupted. What has arrived is kept: fetch again to resume.\n")
        assert "Traceback" not in err
    assert output.read_text() == "old"

    with Node(listen="127.0.0.1:0") as restarted:
        Offering(restarted).publish(read(weights))
        result = json.loads(cli.run("fetch", restarted.ticket, "-o", output, "--force", "--json").stdout)
    assert 0 < result["reused_bytes"] < result["total_bytes"]
    assert filecmp.cmp(weights, output, shallow=False)
    assert sorted(os.listdir(tmp_path)) == [weights.name, output.name]


def test_a_cache_of_the_users_choice_outlives_the_fetch(cli, donor):
    donor.publish({"w": torch.randn(1_000_000)})
    for output, reused in (("1.safetensors", 0), ("2.safetensors", 4_000_000)):
        done = cli.run("fetch", donor.ticket, "-o", output, "--cache-dir", "cache", "--json")
        assert json.loads(done.stdout)["reused_bytes"] == reused


def test_a_failed_write_leaves_the_old_output(cli, donor, tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (12_000_000, 12_000_000))

    donor.publish(dict.fromkeys("abcd", torch.randn(1_000_000)))  # 4 MB to fetch, and 16 MB to write
    (tmp_path / "out.safetensors").write_text("old")
    args = "fetch", donor.ticket, "-o", "out.safetensors"
    assert "--force" in cli.fails(*args)
    assert "File too large" in cli.fails(*args, "--force", preexec_fn=limit_file_size)
    assert (tmp_path / "out.safetensors").read_text() == "old"


def test_a_peers_names_stay_inside_the_output_and_its_code_stays_out(cli, donor, tmp_path):
    def offer(name):
        claim(donor, {"model.gguf": b"GGUF", name: b"123"}, skipped=["\x1b[2J"])

    offer("../../../escape.json")
    assert "outside the output folder" in cli.fails("fetch", donor.ticket, "-o", "out")
    assert os.listdir(tmp_path) == []

    offer("sitecustomize.py")
    done = cli.run("fetch", donor.ticket, "-o", "out")
    assert "only --trust writes: sitecustomize.py" in done.stderr
    assert r"not written: \x1b[2J" in done.stderr
    assert os.listdir(tmp_path / "out") == ["model.gguf"]


def publish_number(node, number, step=0):
    with tempfile.TemporaryDirectory() as folder:
        safetensors.torch.save_file({"w": torch.tensor(number)}, Path(folder, "model.safetensors"))
        torch.save(torch.tensor(number), Path(folder, "optimizer.pt"))
        Offering(node).publish(read(Path(folder)), step)


def fetch_numbers(tickets, folder):
    run_fetch(tickets, folder / "out")
    weights = safetensors.torch.load_file(folder / "out/model.safetensors")
    return [weights["w"].item(), torch.load(folder / "out/optimizer.pt").item()]


def after_fetching(monkeypatch, wanted, action):
    real = api.Core.fetch

    def fetch(core, request):
        got = real(core, request)
        if request.name == wanted:
            monkeypatch.undo()
            action()
        return got

    monkeypatch.setattr(api.Core, "fetch", fetch)


def test_parts_of_two_checkpoints_are_never_mixed(donor, tmp_path, monkeypatch):
    publish_number(donor, 1)
    after_fetching(monkeypatch, "p2psync.values", lambda: (donor.unpublish("p2psync.files"), publish_number(donor, 2)))
    assert fetch_numbers([donor.ticket], tmp_path) == [2, 2]


def test_a_second_donor_cannot_slip_its_weights_into_the_first_ones_checkpoint(donor, make_node, tmp_path):
    publish_number(donor, 1)
    (further := make_node()).publish(torch.tensor(2), step=7)
    assert fetch_numbers([donor.ticket, further.ticket], tmp_path) == [1, 1]


def test_a_donor_may_leave_once_the_last_byte_is_here(donor, tmp_path, monkeypatch):
    publish_number(donor, 1)
    after_fetching(monkeypatch, "p2psync.files", donor.close)
    assert fetch_numbers([donor.ticket], tmp_path) == [1, 1]


def test_a_receiver_that_comes_during_the_hashing_waits_for_the_layout(donor, tmp_path, monkeypatch):
    real, fetches = FileSnapshot.compute_hashes, []

    def hash_slowly(*args):
        if not fetches:
            fetches.append(threads.submit(fetch_numbers, [donor.ticket], tmp_path))
            wait_until(lambda: not donor._engine.server.is_idle)
            time.sleep(0.3)
        real(*args)

    monkeypatch.setattr(FileSnapshot, "compute_hashes", hash_slowly)
    with ThreadPoolExecutor(1) as threads:
        with api.of(donor).catalog.preparing("p2psync.layout", "preparing its checkpoint"):
            publish_number(donor, 1)
        assert fetches[0].result() == [1, 1]


def test_a_serve_that_still_waits_for_its_relay_is_not_taken_for_a_program(cli, weights, joiner, tmp_path):
    """As a receiver finds it, which keeps dialling while the command is restarted."""
    with Node(listen="127.0.0.1:0", identity=tmp_path / "keys") as earlier, RunningRelay() as relay:
        ticket, address = earlier.ticket, earlier.addresses[0]
    with holding_port(address), socket.create_server(("127.0.0.1", 0)) as silent:
        slow_relay = rewrite(relay.ticket, addresses=(Address(*silent.getsockname()),))
        cli.start("serve", weights, "--identity", "keys", "--listen", address, "--relay", slow_relay)
        with silent.accept()[0] as call:
            give_up = once(lambda now: "preparing its checkpoint" in now.phase, lambda: (silent.close(), call.close()))
            assert Layout.decode(joiner.fetch(ticket, name="p2psync.layout", progress=give_up).state).version
    assert give_up.fired


def test_serve_can_be_piped_into_fetch(cli, weights, tmp_path):
    _, ticket = cli.serve(weights)
    fetching = cli.start("fetch", "-", "-o", "out.safetensors", "--stall-timeout", "60")
    print(ticket, file=fetching.stdin, flush=True)  # and the pipe stays open
    assert fetching.wait(100) == 0
    assert filecmp.cmp(weights, tmp_path / "out.safetensors", shallow=False)


def test_an_identity_keeps_the_ticket_across_ctrl_c(cli, weights):
    server, ticket = cli.serve(weights, "--identity", "keys", "--upload-limit", "1GB/s")
    server.send_signal(signal.SIGINT)
    assert server.wait() == 0
    with holding_port(str(parse_ticket(ticket).addresses[0])):
        cli.serve(weights, "--identity", "keys")
    cli.run("fetch", ticket, "-o", "out.safetensors")


def test_network_failures_get_one_message_and_leave_nothing(cli, weights, tmp_path):
    with socket.socket() as closed, socket.create_server(("127.0.0.1", 0)) as taken:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        assert address in cli.fails("fetch", address, "-o", "out.pt")
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        assert address in cli.fails("serve", weights, "--listen", address)
    assert "host:port" in cli.fails("serve", weights, "--listen", "non:sense", code=2)
    assert os.listdir(tmp_path) == [weights.name]


def test_a_seeding_fetch_is_a_mirror_for_later_receivers(cli, make_node, tmp_path):
    torch.save(state := {"w": noise(24)}, tmp_path / "in.pt")
    Offering(donor := make_node(upload_limit=8e6)).publish(read(tmp_path / "in.pt"))
    mirror, line = cli.serve(donor.ticket, "-o", "mirror.pt", "--seed", "--json", command="fetch")
    assert json.loads(line)["total_bytes"] == 24 * MIB
    got = update(make_node(), [donor.ticket], Output(tmp_path / "later.pt"), trust=False)
    assert_equal(torch.load(tmp_path / "later.pt"), state)
    assert got.reports[0].sources[0].wire_bytes < 20 * MIB
    mirror.terminate()
    assert mirror.wait() == 0 and sorted(os.listdir(tmp_path)) == ["in.pt", "later.pt", "mirror.pt"]


def test_a_download_limit_reaches_the_node(cli, donor):
    donor.publish({"w": noise(2)})
    assert "--download-limit takes" in cli.fails("fetch", donor.ticket, "-o", "x.pt", "--download-limit", "x", code=2)
    done = cli.run("fetch", donor.ticket, "-o", "x.pt", "--download-limit", "1MB/s", "--json")
    assert json.loads(done.stdout)["seconds"] > 1.5


def test_a_pattern_that_leaves_nothing_out_is_pointed_out(cli, tmp_path):
    (tmp_path / "run/logs").mkdir(parents=True)
    torch.save(torch.ones(1), tmp_path / "run/model.pt")
    server, _ = cli.serve("run", "--exclude", "logs", "--exclude", "wandb", "--identity", "run/keys")
    notes = list(itertools.takewhile(lambda line: "Serving" not in line, server.stderr))
    assert [line for line in notes if "--exclude" in line] == [
        "p2psync: warning: --exclude 'wandb' leaves out no file of this checkpoint.\n"
    ]


def test_fetch_reports_the_size_of_the_files_and_not_of_their_tensors(tmp_path, capsys):
    safetensors.torch.save_file({"w": torch.ones(1)}, source := tmp_path / "in.safetensors", {"note": "x" * 500})
    carry(source, tmp_path / "out.safetensors")
    assert f": {source.stat().st_size} B in " in capsys.readouterr().err
