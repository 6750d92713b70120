"""One rank of a sharded run holds only a share of some tensors. Such a share must never pass for the whole tensor."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from p2psync._delivery import header, tensors
from p2psync._delivery.layouts import whole
from p2psync._delivery.mismatch import invalid, mismatch
from p2psync._delivery.plan import Misfit
from p2psync._format import tree

PARTITION = Misfit("is one rank's partition", header.PARTITION_ADVICE)
PLAIN_SHARE = Misfit("is no DTensor, and yet one rank's share", tensors.LOCAL_ADVICE)


def mark_shares(skeleton: Any) -> Any:
    """Put a `Shard` for each part of a DTensor, which fits only a target with its layout, and else a `Misfit`."""
    if not header.is_one_ranks_share(skeleton):
        return skeleton

    def mark(node: Any, path: tree.Path, share: Misfit | None) -> Any:
        name = tree.dotted(path)
        if (layout := layouts.get(name)) and (tensors.is_tensor(node) or isinstance(node, dict)):
            is_whole = layout.box == whole(layout.shape)
            return node if is_whole else tensors.recognise(node, lambda inner: None if inner else layout)
        share = share or (PARTITION if name in partitioned else PLAIN_SHARE if name in owners else None)
        if tree.is_container(node):
            return tree.like(node, [(key, mark(item, (*path, key), share)) for key, item in tree.children(node)])
        # A scalar statistic, such as the step, is of the whole parameter.
        return share if tensors.is_tensor(node) and share and (share is PARTITION or node.shape) else node

    with invalid("training state"):
        layouts, owners = header.layouts(skeleton), header.sharded_owners(skeleton)
        partitioned = set(header.partitioned(skeleton))
        return mark(skeleton, (), None)


def check_comparable(skeleton: Any, ours: Mapping[tree.Path, Any]) -> None:
    """Refuse to compare a peer's share with the value at its path, unless that is sharded alike."""
    misfits = {}
    for path, leaf in tree.objects(mark_shares(skeleton)):
        if path in ours and isinstance(leaf, tensors.Shard | Misfit):
            fit = leaf if isinstance(leaf, Misfit) else tensors.overwrite(leaf, ours[path])
            if isinstance(fit, Misfit):
                misfits[f"{tree.show(path)} {fit.reason}"] = fit.advice
    if misfits:
        raise mismatch(list(misfits), next(iter(misfits.values())))
