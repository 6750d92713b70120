"""A model of which each rank holds flat partitions, and whose `state_dict` is a collective or is empty."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import Module

from p2psync._delivery import tensors
from p2psync._format import tree
from p2psync._text import printable
from p2psync._training.adapters.wrappers import derives_from
from p2psync._training.keeper import Kept
from p2psync._training.module_part import ModelPart


class PartitionedModel(ModelPart):
    """Its state is its partitions and its persistent buffers."""

    is_partitioned = True

    def __init__(
        self,
        module: Module,
        partitions: Callable[[], dict[str, Tensor]],
        contents: dict[str, str],
        frozen: dict[str, list[Tensor]],
    ) -> None:
        """`contents` says for each partition what it is a part of. Those that are `frozen` are left out.

        `frozen` gives for each of them the parameters by which an optimizer could hold it.
        """
        super().__init__(module)
        self._partitions = partitions
        self._all_contents, self._frozen, self._base = contents, frozen, set(frozen)
        self._names = {id(parameter): name for name, parameter in module.named_parameters()}
        self._buffers = [
            (f"{prefix}.{key}".lstrip("."), child, key)
            for prefix, child in module.named_modules()
            for key, buffer in child._buffers.items()
            if buffer is not None and key not in child._non_persistent_buffers_set
        ]
        for prefix, child in module.named_modules():
            if type(child).get_extra_state is not Module.get_extra_state:
                raise TypeError(
                    f"{prefix or 'the model'} has extra state, which cannot be read from a model that FSDP1 or ZeRO-3 "
                    "has partitioned. Use fully_shard (FSDP2) or ZeRO-2, or make it a buffer"
                )

    @property
    def _contents(self) -> dict[str, str]:
        return {name: text for name, text in self._all_contents.items() if name not in self._base}

    def count_as_trained(self, held: set[int]) -> None:
        self._base = {name for name in self._base if held.isdisjoint(map(id, self._frozen[name]))}

    def own(self) -> dict[str, Tensor]:
        partitions = self._partitions()
        buffers = {name: getattr(child, key) for name, child, key in self._buffers}
        return {name: partitions[name] for name in self._contents} | buffers

    def parameter_names(self) -> dict[int, str]:
        return self._names

    def notes(self) -> dict[str, Any]:
        return {"partitions": self._contents}

    def keep(self) -> Kept:
        own = self.own()
        partitions = [own[name] for name in self._contents]
        buffers = {id(own[name]): own[name] for name, _, _ in self._buffers}
        return self._keeper.keep(own, list(buffers.values()), lambda: partitions)

    def plan(self, own: Any, theirs: Any, notes: dict[str, Any], differences: list[str]) -> Any:
        if (contents := notes.get("partitions")) is None:
            differences.append("is partitioned only here")
            return {}
        differences += [f"has {tree.show((name,))} only at the peer" for name in theirs if name not in own]
        differences += [f"has {name} only here" for name in own if not tensors.is_tensor(theirs.get(name))]
        differences += [
            f"has {printable(contents[name])} in {name} at the peer, and {printable(text)} here"
            for name, text in self._contents.items()
            if contents.get(name, text) != text
        ]
        return {} if differences else {name: tensors.overwrite(theirs[name], own[name]) for name in own}

    def load(self, state: Any, undo: contextlib.ExitStack) -> None:
        """All of it is overwritten."""


def is_fsdp1(module: Module) -> bool:
    return any(derives_from(child, "FullyShardedDataParallel") for child in module.modules())


class Fsdp1Model(PartitionedModel):
    """FSDP1 has no public way to a rank's shards that is not a collective."""

    def __init__(self, module: Module, *, trainable_only: bool) -> None:
        from torch.distributed.fsdp import FullyShardedDataParallel

        FullyShardedDataParallel.fsdp_modules(module, root_only=True)  # it then sets itself up, as in a forward pass
        children = module.named_modules()
        units = {name: child for name, child in children if isinstance(child, FullyShardedDataParallel)}
        self._handles: dict[str, Any] = {
            f"{name}._flat_param".lstrip("."): unit._handle for name, unit in units.items() if unit._handle
        }
        flat = {name: handle.flat_param for name, handle in self._handles.items()}
        managed = {id(p) for one in flat.values() for p in (one, *(one._params or ()), *(one._shared_params or ()))}
        ignored = {name: parameter for name, parameter in module.named_parameters() if id(parameter) not in managed}
        contents = {
            name: f"shard {handle.rank} of {handle.world_size} of {list(flat[name]._fqns)} {list(flat[name]._shapes)}"
            for name, handle in self._handles.items()
        }
        super().__init__(
            module,
            lambda: {name: one._local_shard for name, one in flat.items()} | ignored,
            contents | dict.fromkeys(ignored, "a whole parameter"),
            {
                name: [one, *_originals(one)]
                for name, one in (flat | ignored).items()
                if trainable_only and _is_frozen(one)
            },
        )

    def settle(self) -> None:
        """After a forward pass with no backward pass, the outermost unit still has its old weights gathered."""
        for handle in self._handles.values():
            if handle.uses_sharded_strategy and not handle.needs_unshard():
                handle.reshard(True)
                handle.post_reshard()


def _originals(parameter: Any) -> list[Tensor]:
    return list(getattr(parameter, "_params", None) or [parameter])


def _is_frozen(parameter: Tensor) -> bool:
    return not any(one.requires_grad for one in _originals(parameter))
