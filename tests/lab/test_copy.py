"""`p2psync copy` through a real OpenSSH server."""

import functools
import json
import os
import pty
import random
import signal
import subprocess

import numpy as np
import pytest
from safetensors.numpy import save_file

from netlab import Link
from tests.lab.sites import bytes_sent
from tests.lab.ssh import Machines, command_lines, processes
from tests.support import wait_until

pytestmark = [pytest.mark.lab, pytest.mark.heavy]

MB = 10**6
# Worth further logins, and more than a crawling link carries while a test waits.
LONG = 16 * MB


@pytest.fixture
def machines(internet):
    return Machines(internet)


def data(folder, size, name="source"):
    (folder / name).mkdir()
    (folder / name / "noise").write_bytes(random.Random(size).randbytes(size))
    return folder / name


def result(process):
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    return json.loads(output)


def result_once(machines, condition, start):
    """The home's link crawls until the condition holds, so that the copy cannot end before."""
    machines.home.shape(Link(3, 3, delay_ms=10))
    process = start()
    wait_until(lambda: condition() or process.poll() is not None)
    machines.home.shape(Link(200, 200, delay_ms=10))
    return result(process)


def has_lanes_outside_ssh(site):
    others = "not sport = 22 and not dport = 22 and not dport = 41022 and not dst 127.0.0.1"
    return len(site.run("ss", "-Htn", "state", "established", others).splitlines()) >= 4


def failure(process):
    output, errors = process.communicate()
    assert (process.returncode, output) == (1, "") and "Traceback" not in errors, errors
    return errors


def assert_equal(source, copy):
    assert {path.name: path.read_bytes() for path in copy.iterdir() if path.is_file()} == {
        path.name: path.read_bytes() for path in source.iterdir()
    }


@pytest.mark.parametrize("pushes", [False, True], ids=["pull", "push"])
def test_with_only_ssh_several_connections_carry_the_copy_past_a_control_master(machines, pushes):
    gpu = machines.rent("symmetric")
    source, copy = data(machines.folder, LONG), machines.folder / "copy"
    shared = ["-o", f"ControlPath={machines.folder}/master"]
    master = machines.home.spawn(*gpu.ssh, *shared, "-M", "-N", gpu.name, stdin=subprocess.DEVNULL)
    wait_until((machines.folder / "master").exists)
    places = (source, f"{gpu.name}:{copy}") if pushes else (f"{gpu.name}:{source}", copy)
    start = functools.partial(machines.start, *places, options=[*shared, "-oControlMaster=auto"])
    assert result_once(machines, lambda: gpu.logins > 4, start)["path"] == "ssh"
    assert_equal(source, copy)
    assert gpu.logins > 4 and "MaxStartups" not in gpu.log
    master.terminate()
    wait_until(machines.are_idle)


def test_a_strict_server_still_gives_several_connections(machines):
    gpu = machines.rent("symmetric", settings=["AllowTcpForwarding no", "MaxStartups 2"])
    source, copy = data(machines.folder, LONG), machines.folder / "copy"
    machines.home.shape(Link(3, 3, delay_ms=10))
    process = machines.start(f"{gpu.name}:{source}", copy)

    def pumps():
        return machines.sites[gpu].run("ss", "-Htnp", "state", "established").count('"python') // 2

    wait_until(lambda: pumps() >= 3)
    process.terminate()
    assert process.wait() == 143
    wait_until(machines.are_idle)


@pytest.mark.parametrize(
    ("home", "far", "pushes", "path"),
    [("symmetric", (), False, "direct"), ("symmetric", (), True, "reversed"), ("cone", ("cone",), False, "punched")],
)
def test_a_better_path_takes_over(internet, home, far, pushes, path):
    machines = Machines(internet, home)
    gpu = machines.rent(*far)
    source, copy = data(machines.folder, LONG), machines.folder / "copy"
    places = (source, f"{gpu.name}:{copy}") if pushes else (f"{gpu.name}:{source}", copy)
    start = functools.partial(machines.start, *places)
    assert result_once(machines, lambda: has_lanes_outside_ssh(machines.home), start)["path"] == path
    assert_equal(source, copy)


@pytest.mark.parametrize("nat", [(), ("symmetric",)], ids=["reachable", "apart"])
def test_two_remote_machines_pass_through_this_one_only_if_they_must(machines, nat):
    one, other = machines.rent(*nat), machines.rent("symmetric")
    source, copy = data(machines.folder, LONG), machines.folder / "copy"
    start = functools.partial(machines.start, f"{one.name}:{source}", f"{other.name}:{copy}")
    summary = result_once(machines, lambda: nat and one.logins > 2 and other.logins > 2, start)
    assert_equal(source, copy)
    assert summary["path"] == ("ssh" if nat else "direct")
    assert (bytes_sent(machines.home) > LONG / 2) == bool(nat)
    wait_until(machines.are_idle)


def test_a_copy_within_one_remote_account_cannot_delete_its_source(machines):
    gpu = machines.rent("symmetric")
    source = data(data(gpu.home, 10, "run"), 20, "best")
    errors = failure(machines.start(f"{gpu.name}:run/best", f"root@{gpu.name}:{source.parent}", "--delete"))
    assert "overlaps the source" in errors and (source / "noise").exists()


def test_a_password_is_asked_for_once_on_the_terminal(machines):
    gpu = machines.rent("symmetric", password="open sesame")
    source, copy = data(machines.folder, LONG), machines.folder / "copy"
    ours, theirs = pty.openpty()
    command = machines.command(f"{gpu.name}:{source}", copy)
    pipes = {"stdin": theirs, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    machines.home.shape(Link(3, 3, delay_ms=10))
    process = machines.home.spawn("setsid", "--ctty", *command, env=machines.environment(), **pipes)
    shown = b""
    for count, answer in enumerate([b"a typo\n", b"open sesame\n"], 1):
        while shown.count(b"password:") < count:
            shown += os.read(ours, 1000)
        os.write(ours, answer)
    result_once(machines, lambda: gpu.logins > 2, lambda: process)
    os.write(theirs, b"end")
    while not shown.endswith(b"end"):
        shown += os.read(ours, 1000)
    os.close(ours), os.close(theirs)
    assert shown.count(b"password:") == 2 and b"sesame" not in shown
    assert gpu.logins > 2 and gpu.log.count("Failed password") == 1
    assert_equal(source, copy)


def test_a_passphrase_and_a_new_host_key_are_asked_about_once_through_a_jump_host(machines):
    jump, gpu = machines.rent(), machines.rent("symmetric")
    subprocess.run(["ssh-keygen", "-q", "-p", "-N", "open sesame", "-f", gpu.key], check=True, capture_output=True)
    (gpu.folder / "known_hosts").unlink()
    (askpass := machines.folder / "askpass").write_text(
        '#!/bin/sh\necho asked >>"$0.log"\ncase "$1" in *yes/no*) echo yes;; *) echo open sesame;; esac\n'
    )
    askpass.chmod(0o755)
    source, copy = data(machines.folder, LONG), machines.folder / "copy"
    variables = {"SSH_ASKPASS": str(askpass), "SSH_ASKPASS_REQUIRE": "force"}
    start = functools.partial(machines.start, f"{gpu.name}:{source}", copy, options=["-J", jump.name], **variables)
    result_once(machines, lambda: gpu.logins > 2, start)
    assert (machines.folder / "askpass.log").read_text().split() == ["asked"] * 2
    assert gpu.logins > 2 and jump.logins > 2
    assert_equal(source, copy)


def test_where_a_second_login_fails_it_is_tried_once_and_one_connection_carries_the_copy(machines):
    gpu = machines.rent("symmetric")
    source, copy = data(machines.folder, LONG), machines.folder / "copy"
    shared = ["-o", f"ControlPath={machines.folder}/master"]
    machines.home.spawn(*gpu.ssh, *shared, "-M", "-N", gpu.name, stdin=subprocess.DEVNULL)
    wait_until((machines.folder / "master").exists)
    gpu.key.with_suffix(".pub").write_text("")  # as after a login with a one-time code
    start = functools.partial(machines.start, f"{gpu.name}:{source}", copy, options=shared)
    result_once(machines, lambda: "authenticating user" in gpu.log, start)
    assert_equal(source, copy)
    assert (gpu.logins, gpu.log.count("authenticating user")) == (1, 1)


def test_p2psync_is_found_where_only_an_interactive_shell_has_it_and_paths_stay_text(machines):
    gpu = machines.rent("symmetric", installed=False)
    (gpu.home / ".bashrc").write_text(
        f"printf 'Welcome!\\0'\ncase $- in *i*) ;; *) return;; esac\nPATH={machines.programs}:$PATH\necho Hello\n"
    )
    source, name = data(machines.folder, 1000), "-a $(touch x) `touch x`; 'b' \"c\" *\n\udcff"
    (machines.programs / "torch.py").write_text("raise SystemExit('a copy imported torch')")  # at both ends
    result(machines.start(source, f"root@{gpu.name}:~/{name}"))
    assert_equal(source, gpu.home / name)
    assert not (gpu.home / "x").exists()


def test_each_way_of_not_starting_has_its_remedy(machines):
    gpu = machines.rent("symmetric", installed=False)
    places, p2psync = (f"{gpu.name}:absent", machines.folder / "copy"), machines.programs / "p2psync"
    missing = failure(machines.start(*places))
    assert f"not installed on {gpu.name}" in missing and "pip install" in missing and "pipx" in missing
    old = "echo \"Error: No such command 'copy-end'.\" >&2; exit 2; :"
    for command in (old, "printf '\\n\\1p2psync 99\\n'; cat; :"):
        other = failure(machines.start(*places, "--remote-command", command))
        assert "another protocol" in other and "pip install" in other
    absent = failure(machines.start(*places, "--remote-command", p2psync))
    assert f"{gpu.name}: " in absent and "absent" in absent
    (gpu.folder / "known_hosts").write_text("")
    assert "Host key verification failed" in failure(machines.start(*places, "--follow"))
    assert not places[1].exists()
    wait_until(machines.are_idle)


def test_a_command_that_is_not_openssh_is_given_only_a_host_and_a_command(machines):
    machines.rent()
    (wrapper := machines.folder / "wrapper").write_text('#!/bin/sh\n[ $# = 2 -a "$1" = ::1 ] && exec sh -c "$2"\n')
    wrapper.chmod(0o755)
    source, copy = data(machines.folder, 1000), machines.folder / "copy"
    result(machines.start(f"[::1]:{source}", copy, "-e", wrapper, "--remote-command", machines.programs / "p2psync"))
    assert_equal(source, copy)


def test_given_the_base_only_the_difference_travels(machines):
    gpu = machines.rent("symmetric")
    weights = np.random.default_rng(0).standard_normal(MB, np.float32)
    base, tuned, copy = (machines.folder / name for name in ("base", "tuned", "copy"))
    for folder in (base, tuned):
        folder.mkdir()
        save_file({"w": weights}, folder / "model.safetensors")
        weights[::1000] += 1
    assert result(machines.start(f"{gpu.name}:{tuned}", copy, "--base", base))["wire_bytes"] < weights.nbytes / 10
    assert_equal(tuned, copy)


def kill_far_end(machines, server):
    (far,) = (pid for pid, words in command_lines(processes(machines.sites[server])).items() if "copy-end" in words)
    os.kill(far, signal.SIGKILL)


def test_killing_either_end_leaves_no_process_and_the_same_command_resumes(machines):
    gpu = machines.rent("symmetric")
    source, copy = data(machines.folder, 3 * LONG), machines.folder / "copy"
    machines.home.shape(Link(80, 80, delay_ms=10))
    for kills_near in (True, False):
        before, process = bytes_sent(machines.home), machines.start(source, f"{gpu.name}:{copy}")
        wait_until(lambda: bytes_sent(machines.home) > before + LONG)  # noqa: B023
        if kills_near:
            process.kill()
            process.wait()
        else:
            kill_far_end(machines, gpu)
            assert "resume" in failure(process)
        wait_until(machines.are_idle)
        assert not (copy / "noise").exists()
    assert result(machines.start(source, f"{gpu.name}:{copy}"))["wire_bytes"] < 2 * LONG
    assert_equal(source, copy)


def test_a_backup_follows_the_run_across_a_lost_connection(machines):
    gpu = machines.rent("symmetric")
    run, backup = machines.folder / "run", machines.folder / "backup"

    def save(step):
        (unfinished := machines.folder / "next").mkdir()
        save_file({"w": np.full(1000, step, np.float32)}, unfinished / "model.safetensors")
        run.mkdir(exist_ok=True)
        return unfinished.rename(run / f"checkpoint-{step}")

    def await_copy(saved):
        while json.loads(process.stdout.readline())["step"] != int(saved.name.partition("-")[2]):
            pass
        assert (saved / "model.safetensors").read_bytes() in [p.read_bytes() for p in backup.rglob("*.safetensors")]

    first = save(1)
    process = machines.start(f"{gpu.name}:{run}", backup, "--follow")
    await_copy(first)
    machines.home.reset_connections()
    await_copy(save(2))
    process.send_signal(signal.SIGINT)
    assert "Trying again" in process.communicate()[1] and process.returncode == 0
    wait_until(machines.are_idle)


@pytest.mark.parametrize("pushes", [False, True], ids=["pull", "push"])
def test_over_ssh_alone_a_base_spares_half_of_a_fine_tune(machines, pushes):
    gpu, folder, rng = machines.rent("symmetric"), machines.folder, np.random.default_rng(0)
    machines.home.shape(Link(100, 100, delay_ms=10))
    base = rng.normal(0, 0.02, (24_000, 1000)).astype(np.float32)
    save_file({"w": base}, folder / "base.safetensors")
    (source := folder / "source").mkdir()
    save_file({"model.w": (base + rng.normal(0, 1e-4, base.shape)).astype(np.float16)}, source / "model.safetensors")
    places = (source, f"{gpu.name}:{folder}/copy") if pushes else (f"{gpu.name}:{source}", folder / "copy")
    report = result(machines.start(*places, "--base", folder / "base.safetensors"))
    assert report["path"] == "ssh" and report["wire_bytes"] < 0.45 * report["total_bytes"]
    assert_equal(source, folder / "copy")
