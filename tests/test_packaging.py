"""Each way to install gives a working command outside the checkout."""

import json
import os
import shutil
import site
import subprocess
import sys
import tomllib
import venv
import zipfile
from pathlib import Path

import pytest

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(900)]  # each test compiles the extension

ROOT = Path(__file__).parents[1]
ENV = {name: value for name, value in os.environ.items() if name != "PYTHONPATH" and not name.startswith("GIT_")}


def run(*command, cwd, env=ENV):
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def repository(tmp_path):
    """The working tree as a fresh clone would have it, with nothing built."""
    if not (shutil.which("git") and (ROOT / ".git").exists()):
        pytest.skip("needs git and a git checkout")
    copy = tmp_path / "repository"
    for name in run("git", "ls-files", "-zco", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    run("git", "init", cwd=copy)
    run("git", "add", ".", cwd=copy)
    identity = "-c", "user.name=Test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"
    run("git", *identity, "commit", "--no-verify", "-m", "Snapshot", cwd=copy)
    return copy


def test_importing_an_unbuilt_clone_names_the_cause_and_the_remedy(repository):
    command = sys.executable, "-S", "-c", "import p2psync._native"
    done = subprocess.run(command, cwd=repository, env=ENV, capture_output=True, text=True, check=False)
    assert str(repository) in done.stderr.splitlines()[-1] and "pip install -e ." in done.stderr.splitlines()[-1]


def built(repository, *command):
    run(*command, cwd=repository)
    [file] = (repository / "dist").iterdir()
    return file


def assert_installs_and_runs(requirement, folder, env=ENV):
    """In a new environment that borrows this one's dependencies, so that torch is not downloaded again."""
    home = folder / "environment"
    venv.create(home, symlinks=True)
    python = home / "bin/python"
    [packages] = home.glob("lib/*/site-packages")
    # Plain paths: the .pth files in them, and any editable p2psync with them, stay out.
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    offline = "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--ignore-installed"
    run(python, "-m", "pip", "install", *offline, requirement, cwd=folder, env=env)

    native = run(python, "-c", "import p2psync._native as n; print(n.__file__)", cwd=folder)
    assert Path(native.strip()).is_relative_to(packages)
    assert (packages / "p2psync/py.typed").exists()
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert run(home / "bin/p2psync", "--version", cwd=folder, env=env) == f"p2psync {version}\n"
    result = json.loads(run(home / "bin/p2psync", "bench", "--size", "4MB", "--json", cwd=folder, env=env))
    assert result["total_bytes"] == 4_000_000 and result["p2psync_rate"] > 0


def test_the_sdist_installs_and_runs(repository, tmp_path):
    assert_installs_and_runs(built(repository, sys.executable, "-m", "build", "--no-isolation", "--sdist"), tmp_path)


def test_the_wheel_holds_only_the_package_and_runs_without_a_compiler(repository, tmp_path):
    wheel = built(repository, "make", "wheel", "--old-file=setup", f"VENV={sys.prefix}")
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == {"p2psync"}
    assert any(name.endswith("/LICENSE") for name in names)
    assert "-abi3-manylinux_" in wheel.name
    assert_installs_and_runs(wheel, tmp_path, ENV | {"PATH": str(tmp_path / "nothing")})


def test_a_git_url_installs_and_runs(repository, tmp_path):
    assert_installs_and_runs(f"git+{repository.as_uri()}", tmp_path)
