"""Whether a folder holds all of its checkpoint. What is wrong with a file matters only if the checkpoint needs it."""

from __future__ import annotations

import json
import os
import posixpath
import re
import shlex
from collections.abc import Collection, Iterable, Mapping

from p2psync._checkpoints import CheckpointError, names
from p2psync._checkpoints.contents import Kind
from p2psync._checkpoints.formats import torch_outline
from p2psync._checkpoints.source.examine import Examined, Unusable
from p2psync._checkpoints.source.folder import Folder
from p2psync._text import printable

_NUMBERED_SHARD = re.compile(r"(.*-)(\d{5})(-of-(\d{5,6})\..*)")
_DCP_FILE = re.compile(rb"__\d+_\d+\.distcp")
_ZERO_FILE = re.compile(r"zero_pp_rank_(\d+)_mp_rank_\d+_optim_states\.pt")
# The key, its place in the pickle's memo, and a number of one or two bytes.
_ZERO_RANKS = re.compile(rb"(?s)dp_world_size(?:q.|r....)(?:K(.)|M(..))")
_MAX_TAG_BYTES = 255
_MAX_TEXT_BYTES = 16 << 20
_RELATIVE_IMPORT = re.compile(rb"(?m)^\s*from\s+\.(\w*)\s+import\s+\(?\s*(\w+)")
_FINISH = "Finish the download or the save first"


class Completeness:
    def __init__(
        self, folder: Folder, good: Mapping[str, Examined], bad: Mapping[str, Unusable], withheld: Collection[str]
    ) -> None:
        self._withheld = withheld
        self._folder = folder
        self._good = good
        self._bad = bad
        self._with_model = {posixpath.dirname(path) for path in good if self._is_model(path)}
        natives = (path for path, found in good.items() if found.kind not in (Kind.CODE, Kind.DATA))
        self._with_native_model = {posixpath.dirname(path) for path in natives if self._is_model(path)}
        self.shards: dict[str, list[str]] = {}
        """For each index that is not a stray."""
        self._code: set[str] = set()

    def check(self) -> None:
        """Raises `CheckpointError`, which names the file."""
        for path in self._good:
            directory, name = posixpath.split(path)
            if names.is_index(path):
                self._check_index(path)
            elif name == ".metadata":
                found = _DCP_FILE.findall(self._folder.files[path].read(0, torch_outline.MAX_PICKLE_BYTES))
                self._require(path, {posixpath.join(directory, file.decode()) for file in found}, filled=True)
            elif name.endswith("config.json"):
                self._check_auto_map(path)
            elif name == "latest":
                self._check_deepspeed(path)
            elif name.endswith(".distcp") and not self._is_excluded(index := posixpath.join(directory, ".metadata")):
                self._require(path, [index], "needs an index", filled=True)
        indexed, sets = {shard for shards in self.shards.values() for shard in shards}, {}
        for path in sorted(self._good.keys() - indexed, reverse=True):
            if (shard := _NUMBERED_SHARD.fullmatch(path)) and self._is_model(path):
                sets[shard[1], shard[3], int(shard[4])] = path
        for (start, end, count), path in sets.items():
            first = 0 if f"{start}00000{end}" in self._good else 1
            self._require(path, (f"{start}{n:05}{end}" for n in range(first, count + first)), "belongs with shards")
        for path, problem in self._bad.items():
            if problem.begun or (path not in self._withheld and self._is_missed(path)):
                raise self._refusal(path)

    def is_needed(self, path: str) -> bool:
        """Whether a copy is of no use without this good file."""
        found = self._good[path]
        if path.endswith(".distcp") or names.is_hidden_index(path) or path in self._code:
            return True
        if found.kind in (Kind.CODE, Kind.DATA):  # such as TorchScript, or weights for another runtime
            return found.has_tensors and not self._has_native_model(path)
        if posixpath.basename(path) == "training_args.bin":
            return False
        return found.has_tensors or (names.is_torch_weights(path) and names.is_training_state(path))

    def _is_model(self, path: str) -> bool:
        return self._good[path].has_tensors and not names.is_training_state(path)

    def _has_native_model(self, path: str) -> bool:
        return _lies_in(path, self._with_native_model)

    def _is_missed(self, path: str) -> bool:
        """Whether the checkpoint needs this file, which is a pointer, cannot be read or is not what its name says."""
        directory = posixpath.dirname(path)
        if names.is_torch_weights(path):
            if names.is_training_state(path):
                return True
            # A folder with a configuration is a model of its own. One without only holds another form of the weights.
            above = _lies_in(path, self._with_model)
            is_part = posixpath.join(directory, "config.json") in self._good
            return not (directory in self._with_model or (above and not is_part))
        if names.is_other_weights(path):
            return not self._with_model
        is_description = names.is_description(path) and not path.lower().endswith(".md")
        return names.is_hidden_index(path) or (is_description and directory in self._with_model)

    def _is_excluded(self, path: str) -> bool:
        return any(path == other or (other.endswith("/") and path.startswith(other)) for other in self._folder.excluded)

    def _refusal(self, path: str) -> CheckpointError:
        other_way = "" if self._folder.is_file else ", or leave it out with --exclude"
        return CheckpointError(f"{self._folder.show(path)} {self._bad[path]}{other_way}.")

    def _require(self, by: str, paths: Iterable[str], verb: str = "names shards", *, filled: bool = False) -> None:
        files = self._folder.files
        missing = sorted(path for path in paths if path not in self._good or (filled and not files[path].size))
        if spoilt := [path for path in missing if path in self._bad]:
            raise CheckpointError(f"{self._folder.show(spoilt[0])} {self._bad[spoilt[0]]}.")
        if missing:
            remedy = "Exclude all of them or none" if any(map(self._is_excluded, missing)) else _FINISH
            raise CheckpointError(
                f"{self._folder.show(by)} {verb} that the folder lacks: {names.listed(missing)}. {remedy}."
            )

    def _check_index(self, path: str) -> None:
        file, directory = self._folder.files[path], posixpath.dirname(path)
        try:
            named = {str(shard) for shard in json.loads(file.read(0, file.size))["weight_map"].values()}
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise CheckpointError(f"{self._folder.show(path)} has no weight_map. Download or save it again.") from None
        shards = sorted(posixpath.normpath(posixpath.join(directory, shard)) for shard in named)
        # A download of one format often brings the other formats' indexes along.
        if any(shard in self._good for shard in shards) or directory not in self._with_model:
            self._require(path, shards, filled=True)
            self.shards[path] = shards

    def _check_auto_map(self, config: str) -> None:
        """It names the code of a model, which `transformers` loads from beside it, with what that code imports."""
        files, directory = self._folder.files, posixpath.dirname(config)
        modules = list(named := _local_modules(files[config].read(0, _MAX_TEXT_BYTES)))
        while modules:
            path = posixpath.join(directory, f"{(module := modules.pop())}.py")
            if path not in self._good and (problem := self._why_code_is_missed(path, is_named=module in named)):
                raise CheckpointError(
                    f"the auto_map of {self._folder.show(config)} needs {printable(path)}, but {problem}."
                )
            if path in self._good and path not in self._code:
                self._code.add(path)
                imports = _RELATIVE_IMPORT.findall(files[path].read(0, _MAX_TEXT_BYTES))
                modules += [(source or name).decode() for source, name in imports]

    def _why_code_is_missed(self, path: str, *, is_named: bool) -> str:
        """Only the user knows whether a model loads without it, as it does once `transformers` has its class."""
        if path in self._bad:
            return f"that file {self._bad[path]}"
        if self._is_excluded(path):
            return "--exclude leaves it out. Exclude less"
        if os.path.lexists(self._folder.root / path):
            return "that file is not one of this checkpoint's. Give each save a folder, with the code in it"
        if not is_named or self._folder.is_live or names.matches(path, self._folder.exclude):
            return ""
        return (
            "the folder lacks it. Put it there, or if the model loads without it, give "
            f"--exclude {printable(shlex.quote(path))}"
        )

    def _check_deepspeed(self, latest: str) -> None:
        """`latest` names the folder of a step, in which each rank saves its own part."""
        files, directory = self._folder.files, posixpath.dirname(latest)
        tag = files[latest].read(0, _MAX_TAG_BYTES).decode(errors="replace").strip()
        step = posixpath.join(directory, tag, "")
        saved = [path for path in (*files, *self._bad) if path.startswith(directory) and path.endswith("_states.pt")]
        if not (saved or tag.startswith("global_step")) or self._is_excluded(step):
            return
        models = [path for path in saved if path.startswith(step) and path.endswith("_model_states.pt")]
        self._require(latest, models or [f"{step}*_model_states.pt"], "names a step with files")
        optimizers = [path for path in saved if path.startswith(step) and _ZERO_FILE.search(path)]
        per_rank = [path for path in models if "zero_pp_rank_" in path]  # in stage 3, whose weights are in the others
        if per_rank and not optimizers and not any(path.endswith("_optim_states.pt") for path in self._folder.excluded):
            self._require(latest, [per_rank[0].replace("_model_", "_optim_")], "names a step with files")
        ranks = range(self._count_ranks(models[0]))
        wanted = {re.sub(r"pp_rank_\d+", f"pp_rank_{rank}", path) for path in optimizers + per_rank for rank in ranks}
        self._require(latest, wanted, "names a step with files")

    def _count_ranks(self, path: str) -> int:
        found = _ZERO_RANKS.search(torch_outline.pickle_of(self._folder.files[path]))
        return int.from_bytes(found[1] or found[2], "little") if found else 0


def _lies_in(path: str, folders: Collection[str]) -> bool:
    """At any depth. The top folder is the empty path."""
    above = path.split("/")[:-1]
    return any("/".join(above[:depth]) in folders for depth in range(len(above) + 1))


def _local_modules(config: bytes) -> list[str]:
    """An entry is `module.Class`, or for a tokenizer a list of those. After `repository--`, it is elsewhere."""
    try:
        auto_map = json.loads(config)["auto_map"]
        entries = auto_map.values() if isinstance(auto_map, dict) else [auto_map]
        classes = [name for entry in entries for name in (entry if isinstance(entry, list) else [entry])]
    except (ValueError, KeyError, TypeError, RecursionError):
        return []
    return [name.rpartition(".")[0] for name in classes if isinstance(name, str) and "." in name and "--" not in name]
