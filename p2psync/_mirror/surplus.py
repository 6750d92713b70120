"""What an output holds and its source lacks. No I/O."""

from __future__ import annotations

import posixpath
from collections.abc import Collection, Iterable

from p2psync._checkpoints import names
from p2psync._mirror.layout import Layout
from p2psync._mirror.listing import Listing, parents


def surplus(layout: Layout, listing: Listing, present: Listing) -> set[str]:
    """What the sender's patterns leave out is not counted, nor what it has and cannot send."""
    others = present.keys() - listing.keys() - set(layout.skipped)
    spared = {
        path
        for path in others
        if names.matches(path, layout.exclude) or (layout.include and not names.matches(path, layout.include))
    }
    return others - spared - parents(spared)


def hiding(others: Iterable[str], listing: Collection[str], changed: Collection[str]) -> list[str]:
    """Those of the `others` that `from_pretrained` would pick in place of the listing's weights, which have changed."""
    homes = {posixpath.dirname(path) for path in changed if names.is_torch_weights(path) or names.is_index(path)}

    def hides(path: str) -> bool:
        home, name = posixpath.split(path)
        for rivals in (names.MODELS, names.ADAPTERS):
            if name in rivals and home in homes:
                first = next((one for one in rivals if posixpath.join(home, one) in listing), name)
                return rivals.index(name) < rivals.index(first)
        return False

    return list(filter(hides, others))
