"""Saying how a peer's state differs from the target."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from p2psync._errors import ProtocolError, StateMismatchError
from p2psync._format import tree
from p2psync._text import printable

ADVICE = "Build the target as the peer built its own, or fetch only the part that fits with include=."
_DIFFERENCES_SHOWN = 12


def mismatch(differences: Sequence[str], advice: str = ADVICE) -> StateMismatchError:
    lines = [f"  - {difference}" for difference in differences[:_DIFFERENCES_SHOWN]]
    if len(differences) > len(lines):
        lines.append(f"  - and {len(differences) - len(lines):,} more")
    return StateMismatchError("\n".join(["the peer has a state that does not fit the target:", *lines, advice]))


@contextlib.contextmanager
def invalid(what: str) -> Iterator[None]:
    """For reading the notes in a peer's skeleton, where anything may be missing or of another type."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise ProtocolError(f"the peer sent an invalid {what} ({printable(repr(error))}).") from None


def included(skeleton: Any, include: Sequence[str] | None, option: str = "include=", hint: str = "") -> Any:
    if not include:
        return skeleton
    for pattern in include:
        if tree.prune(skeleton, [pattern]) is tree.NOTHING:
            paths = [tree.show(path) for (path, _), _ in zip(tree.leaves(skeleton), range(4), strict=False)]
            raise StateMismatchError(
                f"the peer has no key that matches {option}{pattern!r}. Patterns match dotted paths. "
                f"The peer's first paths are: {', '.join(paths)}. {hint}".rstrip()
            )
    return tree.prune(skeleton, include)


def describe(kind: str, dtype: object, shape: tuple[int, ...]) -> str:
    return f"a {str(dtype).removeprefix('torch.')} {kind} of shape {list(shape)}"
