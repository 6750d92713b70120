"""Each folder is made by its real producer, which then loads the copy."""

import json
import os
import pathlib
import random
import shutil
import subprocess
import sys

import pytest
import torch

import p2psync
from p2psync._checkpoints import CheckpointError
from p2psync._checkpoints.source.read import read_checkpoint
from p2psync._checkpoints.source.watch import SETTLE_S, Watcher
from p2psync._cli.offering import Offering
from tests.checkpoints import producers
from tests.checkpoints.support import assert_equal, carry, files, run_fetch
from tests.cli.conftest import ROOT

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]


@pytest.fixture
def produce(stack):
    def start(*arguments):
        command = [sys.executable, "-m", producers.__name__, *map(str, arguments)]
        process = subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        stack.enter_context(process)
        stack.callback(process.kill)
        return process

    return start


def wait_for_line(process, start):
    assert any(line.startswith(start) for line in process.stdout)


def carry_newest(root, target, **flags):
    watcher = Watcher(root, [], 0)
    candidate, checkpoint = watcher.poll(0) or watcher.poll(SETTLE_S)
    with p2psync.Node(listen="127.0.0.1:0") as donor:
        Offering(donor).publish(checkpoint, candidate.step)
        return run_fetch([donor.ticket], target, **flags)


def test_deepspeed_zero_3_and_distributed_checkpoints(produce, tmp_path):
    ranks = [produce("sharded_rank", tmp_path, rank) for rank in range(2)]
    for rank in ranks:
        wait_for_line(rank, "saved")
    for name, needs in (("deepspeed", "optim_states.pt"), ("dcp", ".metadata")):
        with pytest.raises(CheckpointError, match=f"{needs}.*--trust"):
            carry_newest(tmp_path / name, tmp_path / f"{name}-copy")
        assert carry_newest(tmp_path / name, tmp_path / f"{name}-copy", trust=True)["step"] == 2
    assert files(tmp_path / "dcp-copy") == files(tmp_path / "dcp/step-2")
    assert sorted(os.listdir(tmp_path / "deepspeed-copy")) == ["global_step2", "latest", "zero_to_fp32.py"]
    for rank in ranks:
        print(file=rank.stdin, flush=True)
    assert [rank.wait() for rank in ranks] == [0, 0]

    for name, lost in (("deepspeed", "global_step2/*pp_rank_1_*"), ("dcp/step-2", "__1_0.distcp")):
        paths = sorted((tmp_path / name).glob(lost))
        for path in paths:
            path.unlink()
        with pytest.raises(CheckpointError, match=f"lacks: .*{paths[-1].name}"):
            read_checkpoint(tmp_path / name)


def test_a_trainer_with_a_named_adapter(tmp_path):
    from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict

    model = get_peft_model(producers.gpt2(), LoraConfig(target_modules=["c_attn"]), adapter_name="mine")
    producers.trainer(tmp_path / "run", model=model, steps=2).train()
    assert carry(tmp_path / "run/checkpoint-2", tmp_path / "out")["skipped"] == ["training_args.bin"]
    loaded = PeftModel.from_pretrained(producers.gpt2(), tmp_path / "out/mine")
    assert_equal(get_peft_model_state_dict(loaded), get_peft_model_state_dict(model, adapter_name="mine"))


def test_lightning_and_fabric(tmp_path):
    import lightning
    from lightning.fabric.utilities.load import _lazy_load, _materialize_tensors

    class Model(lightning.LightningModule):
        def __init__(self, data=None):
            super().__init__()
            self.hparams["data"] = data
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch):
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    def fit(model, root, epochs, **resume):
        trainer = lightning.Trainer(default_root_dir=root, max_epochs=epochs, logger=False, enable_progress_bar=False)
        trainer.fit(model, torch.utils.data.DataLoader(torch.eye(4)), **resume)
        return model.state_dict()

    fit(Model(), tmp_path / "plain", 2)
    assert carry_newest(tmp_path / "plain", tmp_path / "plain.ckpt")["step"] == 8
    [original] = tmp_path.glob("plain/**/*.ckpt")
    ours, theirs = (fit(Model(), tmp_path / "on", 3, ckpt_path=path) for path in (tmp_path / "plain.ckpt", original))
    assert_equal(ours, theirs)

    fit(Model(pathlib.Path("/data")), tmp_path / "paths", 1)
    with pytest.raises(CheckpointError, match="--trust"):
        carry_newest(tmp_path / "paths", tmp_path / "paths.ckpt")
    carry_newest(tmp_path / "paths", tmp_path / "paths.ckpt", trust=True)
    assert torch.load(tmp_path / "paths.ckpt", weights_only=False)["hyper_parameters"]["data"].name == "data"

    # How litgpt saves and loads LoRA weights.
    lightning.Fabric(accelerator="cpu").save(tmp_path / "final/lit_model.pth.lora", {"model": (model := Model())})
    (tmp_path / "final/model_config.yaml").write_text("n_layer: 1\n")
    assert carry(tmp_path / "final", tmp_path / "lora")["skipped"] == []
    loaded = _materialize_tensors(_lazy_load(tmp_path / "lora/lit_model.pth.lora"))
    assert_equal(loaded["model"], model.state_dict())


def test_a_diffusers_variant(tmp_path):
    from diffusers import UNet2DModel

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [32]}
    (unet := UNet2DModel(**blocks).half()).save_pretrained(tmp_path / "in/unet", variant="fp16", max_shard_size="100KB")
    carry(tmp_path / "in", tmp_path / "out", from_disk=True)
    loaded = UNet2DModel.from_pretrained(tmp_path / "out/unet", variant="fp16", torch_dtype=torch.half)
    assert_equal(loaded.state_dict(), unet.state_dict())
    (shard := sorted(tmp_path.glob("in/unet/*.safetensors"))[1]).unlink()
    with pytest.raises(CheckpointError, match=f"lacks: unet/{shard.name}"):
        read_checkpoint(tmp_path / "in")


def test_a_spot_instance_that_is_killed_resumes_from_its_backup_to_the_same_bits(cli, produce, stack, tmp_path):
    (tmp_path / "spot").mkdir()
    training = produce("doomed_trainer", tmp_path / "spot")
    server, ticket = cli.serve("spot", "--watch", "--from-disk")
    follower = cli.start("fetch", ticket, "-o", "backup", "--follow", "--json", "--stall-timeout", "5")
    for step in (2, 12):
        assert any(json.loads(line)["step"] == step for line in follower.stdout)
        print(file=training.stdin, flush=True)
    moment = random.Random(15)
    wait_for_line(training, f"saved {moment.randrange(14, 24, 2)}")
    with pytest.raises(subprocess.TimeoutExpired):
        training.wait(moment.uniform(0, 0.3))
    training.kill()
    server.kill()
    shutil.rmtree(tmp_path / "spot")
    assert "whole" in follower.communicate()[1]

    stack.callback(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(1)
    assert 12 <= json.loads((tmp_path / "backup/trainer_state.json").read_text())["global_step"] < producers.STEPS
    (resumed := producers.trainer(tmp_path / "resumed")).train(resume_from_checkpoint=str(tmp_path / "backup"))
    (undisturbed := producers.trainer(tmp_path / "undisturbed")).train()
    assert_equal(resumed.model.state_dict(), undisturbed.model.state_dict())
