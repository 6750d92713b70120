"""What a program can see of a module, as plain values."""

import dataclasses
import importlib
import inspect
import typing


def describe_module(name):
    """For each dotted public name: its parameters if it can be called, its base classes, and if it is awaited."""
    module = importlib.import_module(name)
    surface = {}
    for public in module.__all__:
        value = getattr(module, public)
        surface[public] = _describe(value)
        if inspect.isclass(value):
            fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
            members = [member for member in [*dir(value), *fields] if _is_public(member)]
            surface |= {f"{public}.{m}": _describe(inspect.getattr_static(value, m, None)) for m in members}
    return surface


def _is_public(name):
    return not name.startswith("_") or name in ("__enter__", "__exit__")


def _describe(value):
    facts = {"parameters": {}, "traits": set()}
    if inspect.isclass(value):
        facts["traits"] = {base.__name__ for base in value.__mro__ if _is_base(base)}
        value = value.__init__
    if isinstance(value, property) and value.fset:
        facts["traits"] = {"can be set"}
    if inspect.isfunction(value):
        facts["traits"].add("awaited" if inspect.iscoroutinefunction(value) else "called")
        facts["parameters"] = dict(_parameters(inspect.unwrap(value)))
    return facts


def _is_base(cls):
    """Whether a program could have named it."""
    package, _, module = cls.__module__.partition(".")
    return package != "p2psync" or (module == "_errors" and cls.__name__ in importlib.import_module(package).__all__)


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
