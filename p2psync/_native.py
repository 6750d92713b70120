"""Python imports this only where the compiled extension of the same name is missing."""

from pathlib import Path

raise ImportError(
    f"p2psync was imported from {Path(__file__).parent}, where its extension has not been compiled. If that is a "
    "clone, work in another folder, or install it with `pip install -e .`."
)
