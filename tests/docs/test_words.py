"""What the manual names exists, and what exists is in the reference."""

import ast
import dataclasses
import inspect
import re
import tomllib

import pytest
import typer

import p2psync
from bench.__main__ import ROWS
from p2psync._cli.app import app
from p2psync._options import NodeOptions
from tests.docs.pages import PAGES, ROOT, blocks, commands

REFERENCE = (ROOT / "docs" / "reference.md").read_text().splitlines()


def entry(name):
    [line] = [line for line in REFERENCE if re.search(rf"`{re.escape(name)}[ A-Z]*`", line.split(" | ")[0])]
    return line


def test_the_reference_has_every_public_name_with_its_arguments():
    for name in p2psync.__all__:
        thing = getattr(p2psync, name)
        fields = [field.name for field in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []
        assert entry(name) and all(f"`{field}`" in entry(name) for field in fields)
    assert f"`({', '.join(NodeOptions.__annotations__)})`" in entry("Node")
    methods = {"TrainingSync": p2psync.TrainingSync.__init__}
    for kind in (p2psync.Node, p2psync.TrainingSync):
        methods |= {f"{kind.__name__}.{name}": getattr(kind, name) for name in dir(kind) if name[0] != "_"}
    for name, method in methods.items():
        assert entry(name)
        if callable(method):
            parameters = [p.replace(annotation=p.empty) for p in inspect.signature(method).parameters.values()]
            assert f"`{inspect.Signature(parameters[1:])}`".replace("'", '"') in entry(name)


def test_the_reference_has_every_option_of_every_command():
    for name, command in typer.main.get_command(app).commands.items():
        if command.hidden:
            continue
        shown = [parameter for parameter in command.params if not getattr(parameter, "hidden", False)]
        options = {option for parameter in shown for option in parameter.opts if option[0] == "-"}
        assert set(re.findall(r"`(-[-_a-z]+)`", entry(f"p2psync {name}"))) == options


def test_every_message_under_troubleshooting_is_one_that_the_source_has():
    trees = [ast.parse(path.read_text()) for path in (ROOT / "p2psync").rglob("*.py")]
    said = "\n".join(str(n.value) for tree in trees for n in ast.walk(tree) if isinstance(n, ast.Constant))
    page = (ROOT / "docs" / "troubleshooting.md").read_text().partition("## It works")[0]
    quoted = re.findall(r"`(.+?)`", "\n".join(line.split(" | ")[0] for line in page.splitlines() if line[:3] == "| `"))
    assert quoted and [words for words in quoted if words not in said] == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_targets_extras_and_rows_exist(page):
    text = page.read_text()
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (file, anchor)
    makefile = (ROOT / "Makefile").read_text() + (ROOT / "gpu.mk").read_text()
    assert all(f"\n{target}:" in makefile for target in re.findall(r"(?:`|\$ )make ([a-z-]+)", text))
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(re.findall(r'"\.\[(\w+)\]"', text)) <= extras.keys()
    for _, words in (command for block in blocks(page, "console") for command in commands(block)):
        if words[:3] == ["python", "-m", "bench"]:
            assert set(" ".join(words[3:]).partition("--")[0].split()) <= ROWS.keys()
