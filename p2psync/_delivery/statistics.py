"""Telling an optimizer's statistics from the rest of a state, for `catch_up="parameters"`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from p2psync._delivery.plan import blobs_in
from p2psync._format import tree


def _places(skeleton: Any, path: tree.Path = ()) -> Iterator[tree.Path]:
    """An optimizer's state_dict is known by its two keys, wherever it sits."""
    if isinstance(skeleton, dict) and "state" in skeleton and "param_groups" in skeleton:
        yield (*path, "state")
    elif tree.is_container(skeleton):
        for key, item in tree.children(skeleton):
            yield from _places(item, (*path, key))


def _with_statistics(skeleton: Any, replace: dict[tree.Path, Any], path: tree.Path = ()) -> Any:
    if path in replace:
        return replace[path]
    if not any(place[: len(path)] == path for place in replace):
        return skeleton
    items = [(key, _with_statistics(item, replace, (*path, key))) for key, item in tree.children(skeleton)]
    return tree.like(skeleton, items)


def statistics_blobs(skeleton: Any) -> set[int]:
    """The blobs that nothing but statistics uses."""
    rest = _with_statistics(skeleton, dict.fromkeys(_places(skeleton)))
    return set(blobs_in(skeleton)) - set(blobs_in(rest))


def graft(newer: Any, older: Any) -> Any:
    """The newer skeleton with the older one's statistics. Both must number their blobs alike."""
    return _with_statistics(newer, {place: tree.subtree(older, place) for place in _places(newer)})


def can_graft(newer: Any, older: Any) -> bool:
    places = list(_places(newer))
    return bool(places) and places == list(_places(older)) and statistics_blobs(newer) == statistics_blobs(older)
