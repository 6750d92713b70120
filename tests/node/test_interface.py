"""Front doors use a node only through `_node/api.py`. import-linter checks their imports, and this their attributes."""

import ast
from pathlib import Path

import p2psync

PACKAGE = Path(p2psync.__file__).parent


def reaches_in(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            is_own = isinstance(node.value, ast.Name) and node.value.id == "self"
            if (node.attr in ("_portal", "_engine") and not is_own) or (
                node.attr.startswith("_") and not node.attr.startswith("__") and is_node(node.value)
            ):
                yield node.lineno


def is_node(value):
    name = value.attr if isinstance(value, ast.Attribute) else getattr(value, "id", "")
    return name.lstrip("_") in ("node", "core")


def test_nothing_outside_the_node_reaches_into_one():
    assert list(reaches_in("x._engine\nself._node._core\ncore._ask\nself._core.run\nnode.__class__")) == [1, 2, 3]
    paths = [path for path in PACKAGE.rglob("*.py") if path.parent.name != "_node"]
    assert len(paths) > 100
    assert [f"{path}:{line}" for path in paths for line in reaches_in(path.read_text())] == []
