"""Prints the names that a program can use, as JSON. For a release, it is kept as `releases/COMMIT.json`."""

import dataclasses
import importlib
import inspect
import json
import os
import subprocess
import sys
import tempfile
import typing

import typer

from bench.torchft_env import torchft_path

MODULES = ["p2psync", "p2psync.distributed", "p2psync.hivemind", "p2psync.lightning", "p2psync.transformers"]


def describe_module(name):
    """For each dotted public name: its parameters if it can be called, its base classes, and if it is awaited."""
    module, surface = importlib.import_module(name), {}
    for public in module.__all__:
        surface[f"{name}.{public}"] = _describe(value := getattr(module, public))
        if inspect.isclass(value):
            members = [member for base in value.__mro__ if _is_ours(base) for member in vars(base)]
            members += [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
            for member in filter(_is_public, members):
                surface[f"{name}.{public}.{member}"] = _describe(inspect.getattr_static(value, member, None))
    return surface


def _is_ours(cls):
    return cls.__module__.startswith("p2psync")


def _is_public(name):
    return not name.startswith("_") or name in ("__enter__", "__exit__")


def _describe(value):
    parameters, traits = {}, []
    if inspect.isclass(value):
        traits = [base.__name__ for base in value.__mro__ if issubclass(base, BaseException)]
        value = value.__init__
    if isinstance(value, property) and value.fset:
        traits = ["can be set"]
    if inspect.isfunction(value):
        traits.append("awaited" if inspect.iscoroutinefunction(value) else "called")
        parameters = dict(_parameters(inspect.unwrap(value)))
    return {"parameters": parameters, "traits": traits}


def _parameters(function):
    """Each name with its position, if it has one, and its default, if it has one."""
    for position, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
        if parameter.kind is parameter.VAR_KEYWORD and str(parameter.annotation).startswith("Unpack"):
            (options,) = typing.get_args(eval(parameter.annotation, function.__globals__))
            yield from ((option, (None, "optional")) for option in options.__annotations__)
        elif parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            yield parameter.kind.name, (None, "optional")
        else:
            default = None if parameter.default is parameter.empty else repr(parameter.default).split(" at 0x")[0]
            yield name, (None if parameter.kind is parameter.KEYWORD_ONLY else position, default)


def describe_commands():
    """A command's traits are its flags, and the fields that it prints with --json."""
    from p2psync._cli.app import app

    printed = _printed()
    for name, command in typer.main.get_command(app).commands.items():
        options = [one for one in command.params if one.param_type_name == "option"]
        flags = [flag + " VALUE" * (not one.is_flag) for one in options for flag in one.opts]
        yield f"p2psync {name}", {"parameters": {}, "traits": flags + sorted(_fields(printed.get(name, {})))}


def _printed():
    import torch

    running, loopback = [], ("--listen", "127.0.0.1:0")

    def run(*arguments):
        command = [sys.executable, "-m", "p2psync", *arguments, "--json"]
        running.append(subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE))
        return json.loads(running[-1].stdout.readline())

    with tempfile.TemporaryDirectory() as folder:
        torch.save({"w": torch.ones(3)}, f"{folder}/model.pt")
        try:
            relay = run("relay", *loopback)
            serve = run("serve", "model.pt", "--relay", relay["ticket"], *loopback)
            fetch = run("fetch", serve["ticket"], "-o", "copy.pt", *loopback)
            doctor = run("doctor", serve["ticket"], "--relay", relay["ticket"], *loopback)
            return {
                "relay": relay,
                "serve": serve,
                "fetch": fetch,
                "doctor": doctor,
                "bench": run("bench", "--size=4MB"),
            }
        finally:
            for process in running:
                process.terminate()
                process.wait()


def _fields(value, path=""):
    if isinstance(value, dict):
        return {found for key, item in value.items() for found in _fields(item, f"{path}.{key}")}
    if isinstance(value, list):
        return {path} | {found for item in value for found in _fields(item, f"{path}[]")}
    return {path}


def _describe_torchft():
    """It needs an older protobuf than hivemind, and so a process of its own."""
    path = os.pathsep.join([*map(str, torchft_path()), os.environ.get("PYTHONPATH", "")])
    return json.loads(
        subprocess.check_output([*sys.orig_argv, "p2psync.torchft"], env=os.environ | {"PYTHONPATH": path})
    )


if __name__ == "__main__":
    names = {name: facts for module in sys.argv[1:] or MODULES for name, facts in describe_module(module).items()}
    if not sys.argv[1:]:
        names |= _describe_torchft() | dict(describe_commands())
    print("{\n" + ",\n".join(f"{json.dumps(name)}: {json.dumps(names[name])}" for name in sorted(names)) + "\n}")
