import json

import pytest
import safetensors.torch

from tests.checkpoints.support import WEIGHTS, Backup
from tests.cli.conftest import cli  # noqa: F401


@pytest.fixture(autouse=True)
def _own_cache_folder(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def backup(tmp_path, donor, joiner):
    return Backup(tmp_path, donor, joiner)


@pytest.fixture
def sharded(tmp_path):
    folder = tmp_path / "sharded"
    folder.mkdir()
    weight_map = {name: f"model-0000{n}-of-00002.safetensors" for n, name in enumerate(WEIGHTS, 1)}
    for name, shard in weight_map.items():
        safetensors.torch.save_file({name: WEIGHTS[name]}, folder / shard, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder
