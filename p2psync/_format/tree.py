"""Walking and pruning nested states.

In a decoded tree, the values that hold data are `Slot`s. Such a *skeleton* can be compared and pruned before any
data has moved.
"""

from __future__ import annotations

import fnmatch
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from p2psync._format.values import MAPPINGS, PLAIN, SEQUENCES
from p2psync._text import printable

Path = tuple[Any, ...]

_SCALARS = PLAIN | {int}


def dotted(path: Path) -> str:
    """A path as `include` patterns see it: `optimizer.state.0.exp_avg`."""
    return ".".join(map(str, path))


def show(path: Path) -> str:
    return printable(dotted(path)) if path else "the state itself"


def is_container(value: object) -> bool:
    kind: type = type(value)
    return _holds_items(kind)


@functools.lru_cache
def _holds_items(kind: type) -> bool:
    return kind in SEQUENCES or issubclass(kind, Mapping)


def children(container: Any) -> Iterator[tuple[Any, Any]]:
    return enumerate(container) if type(container) in SEQUENCES else iter(container.items())


def leaves(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if not is_container(tree):
        yield path, tree
        return
    for key, item in children(tree):
        yield from leaves(item, (*path, key))


def objects(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The leaves that are not numbers, strings or None. A long log of those is passed over quickly."""
    if is_container(tree):
        for key, item in _inhabited(tree):
            if is_container(item):
                yield from objects(item, (*path, key))
            else:
                yield (*path, key), item
    elif type(tree) not in _SCALARS:
        yield path, tree


def _inhabited(container: Any) -> Iterator[tuple[Any, Any]]:
    """The children that may be or hold an object."""
    for key, item in children(container):
        kind = type(item)
        if kind not in _SCALARS and not (kind is dict and _SCALARS.issuperset(map(type, item.values()))):
            yield key, item


def like(container: Any, items: Iterable[tuple[Any, Any]]) -> Any:
    if type(container) in SEQUENCES:
        return type(container)(item for _, item in items)
    rebuilt: Any = (type(container) if type(container) in MAPPINGS else dict)(dict(items))
    if type(container) in MAPPINGS and hasattr(container, "_metadata"):
        rebuilt._metadata = container._metadata
    return rebuilt


def map_leaves(tree: Any, change: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    """A copy of the containers, with each leaf replaced by what `change` makes of it."""
    if not is_container(tree):
        return change(path, tree)
    return like(tree, ((key, map_leaves(item, change, (*path, key))) for key, item in children(tree)))


def map_objects(tree: Any, change: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    """The same for what `objects` gives. A container in which nothing changes is not copied."""
    if not is_container(tree):
        return tree if type(tree) in _SCALARS else change(path, tree)
    changed = {}
    for key, item in _inhabited(tree):
        if (new := map_objects(item, change, (*path, key))) is not item:
            changed[key] = new
    return like(tree, ((key, changed.get(key, item)) for key, item in children(tree))) if changed else tree


NOTHING = object()


def prune(tree: Any, patterns: Sequence[str], path: Path = ()) -> Any:
    """What the patterns match, with all beneath it and the containers around it, or else `NOTHING`.

    In a list or tuple the other items become None, so that the indices stay.
    """
    name = dotted(path)
    if any(name == pattern or fnmatch.fnmatchcase(name, pattern) for pattern in patterns):
        return tree
    if not is_container(tree) or (path and not any(_reaches_below(pattern, name) for pattern in patterns)):
        return NOTHING
    pruned = [prune(item, patterns, (*path, key)) for key, item in children(tree)]
    if all(item is NOTHING for item in pruned):
        return NOTHING
    if type(tree) in SEQUENCES:
        return type(tree)(None if item is NOTHING else item for item in pruned)
    return like(tree, ((key, item) for key, item in zip(tree, pruned, strict=True) if item is not NOTHING))


def _reaches_below(pattern: str, name: str) -> bool:
    fixed = re.split(r"[*?[]", pattern)[0]
    return fixed.startswith(f"{name}.") or f"{name}.".startswith(fixed)


def nested(by_path: Mapping[Path, Any]) -> Any:
    """Dicts that have these values at these paths."""
    root: dict[Any, Any] = {}
    for path, value in by_path.items():
        parent = root
        for key in path[:-1]:
            parent = parent.setdefault(key, {})
        if not path:
            return value
        parent[path[-1]] = value
    return root


def subtree(tree: Any, path: Path) -> Any:
    """None if there is nothing at that path."""
    for key in path:
        if type(tree) in SEQUENCES:
            tree = tree[key] if type(key) is int and 0 <= key < len(tree) else None
        else:
            tree = tree.get(key) if is_container(tree) else None
    return tree
