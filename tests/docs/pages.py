"""The manual's pages and their code blocks."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def programs(page):
    """The Python blocks that begin with a file's name, by that name. The page's commands run them."""
    return {name[1]: block for block in blocks(page, "python") if (name := re.match(r"# (\w+\.py)\n", block))}


def fragments(page):
    """The other Python blocks."""
    return [block for block in blocks(page, "python") if block not in programs(page).values()]


def commands(block):
    """Each line's machine and words."""
    lines = (line.partition("$ ") for line in block.splitlines() if line)
    return [(machine or "local", command.partition("#")[0].split()) for machine, _, command in lines]
