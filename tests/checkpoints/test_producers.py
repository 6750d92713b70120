"""Each folder is made by its real producer, which then loads the copy."""

import json
import os
import pathlib
import random
import shutil
import subprocess
import sys
import time

import pytest
import torch

import p2psync
from p2psync._checkpoints import CheckpointError
from p2psync._checkpoints.source.lookout import SETTLE_S
from p2psync._mirror.offering import Offering
from p2psync._mirror.source import Rules
from p2psync._mirror.watch import Watcher
from tests.checkpoints import producers
from tests.checkpoints.support import assert_equal, carry, files, read, run_fetch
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
    watcher = Watcher(root, Rules(memory_share=0))
    with p2psync.Node(listen="127.0.0.1:0") as donor:
        publish = Offering(donor).publish
        assert watcher.poll(time.time, publish) or watcher.poll(lambda: time.time() + SETTLE_S, publish)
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
            read(tmp_path / name)


def test_a_trainer_with_a_named_adapter(tmp_path):
    from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict

    model = get_peft_model(producers.gpt2(), LoraConfig(target_modules=["c_attn"]), adapter_name="mine")
    producers.trainer(tmp_path / "run", model=model, steps=2).train()
    assert carry(tmp_path / "run/checkpoint-2", tmp_path / "out")["skipped"] == ["training_args.bin"]
    loaded = PeftModel.from_pretrained(producers.gpt2(), tmp_path / "out/mine")
    assert_equal(get_peft_model_state_dict(loaded), get_peft_model_state_dict(model, adapter_name="mine"))


def test_a_trainers_final_model_follows_its_checkpoints_and_the_last_of_those_is_kept(backup):
    from transformers import GPT2LMHeadModel, TrainerCallback

    class Watching(TrainerCallback):
        def on_save(self, args, state, control, **_):
            assert (backup.look(), backup.kept) == (f"checkpoint-{state.global_step}", [])

    (trainer := producers.trainer(backup.run, steps=6, callbacks=[Watching()])).train()
    trainer.save_model()
    assert (backup.look(), backup.kept) == ("", ["1-step-6"])
    assert_equal(GPT2LMHeadModel.from_pretrained(backup.path).state_dict(), trainer.model.state_dict())
    assert [path.parent.name for path in backup.path.glob("*/optimizer.pt")] == ["checkpoint-6"]
    trainer.save_state()
    assert (backup.look(), backup.kept) == ("", ["1-step-6"]) and (backup.path / "trainer_state.json").exists()


def test_a_sharded_save_pretrained_that_breaks_off_is_never_offered(backup, monkeypatch):
    from transformers import modeling_utils

    model, real = producers.gpt2(), modeling_utils.safe_save_file
    model.save_pretrained(backup.run, max_shard_size="100KB")
    assert backup.look() == ""
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            modeling_utils, "safe_save_file", lambda *a, **k: (real(*a, **k), exec("raise KeyboardInterrupt"))
        )
        model.save_pretrained(backup.run, max_shard_size="100KB")
    for _ in range(2):
        assert backup.look() is None and "mix of two saves" in backup.newer
        backup.restart(forgetting=True)
    model.save_pretrained(backup.run, max_shard_size="100KB")
    assert backup.look() == ""


@pytest.mark.parametrize("in_place", [False, True])
def test_accelerate(backup, in_place):
    from accelerate import Accelerator
    from accelerate.utils import ProjectConfiguration

    project = ProjectConfiguration(str(backup.run), automatic_checkpoint_naming=not in_place, total_limit=1)
    accelerator, model = Accelerator(cpu=True, project_config=project), torch.nn.Linear(4, 1)
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
    for number in range(3):
        accelerator.backward(model(torch.ones(4)).sum())
        optimizer.step()
        accelerator.save_state(str(backup.run))
        assert (backup.look(), backup.kept) == ("" if in_place else f"checkpoints/checkpoint_{number}", [])
    expected = {name: value.clone() for name, value in model.state_dict().items()}
    optimizer.step()
    accelerator.load_state(str(backup.path))
    assert_equal(model.state_dict(), expected)


def test_lightning_with_a_falling_loss_in_its_names_and_a_start_from_nothing(backup):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch):
            self.log("val_loss", 0.9 / (1 + self.current_epoch))
            return self.layer(batch).square().mean()

        def on_train_epoch_start(self):
            backup.look()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    for epochs, kept in ((3, []), (1, ["1-step-12"])):
        saver = ModelCheckpoint(backup.run, "{epoch}-{val_loss:.2f}", monitor="val_loss", save_last=True)
        trainer = lightning.Trainer(max_epochs=epochs, logger=False, enable_progress_bar=False, callbacks=[saver])
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.eye(4)))
        assert backup.look() and backup.kept == kept
        assert [torch.load(path)["global_step"] for path in backup.path.iterdir()] == [4 * epochs]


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
        read(tmp_path / "in")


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
