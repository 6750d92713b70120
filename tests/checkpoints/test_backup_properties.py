"""The decisions of a live backup, over naming schemes, orders of saving and kills. No file is written."""

import collections
import random

import pytest

from p2psync._checkpoints import keeping
from p2psync._checkpoints.contents import Origin
from p2psync._checkpoints.source import memory, naming
from p2psync._checkpoints.source.lookout import SETTLE_S, Lookout, Memory, Progress
from p2psync._checkpoints.source.saves import Stamp, find_saves

SEEDS = 8
SHARDS = [f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3)]
TRAINER = ["model.safetensors", "training_args.bin", "optimizer.pt", "scheduler.pt", "rng_state.pth"]
ACCELERATE = ["model.safetensors", "optimizer.bin", "scheduler.bin"]
ZERO = ["mp_rank_00_model_states.pt", *(f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in range(2))]


def within(folder, files):
    return [f"{folder}/{file}" for file in files]


# The files that a save writes in any order, and those that it writes after them.
SCHEMES = {
    "one numbered file": (["step_{step}.pt"], []),
    "numbered files": (["model_{step}.pt", "optimizer_{step}.pt", "ema_{step}.pt"], []),
    "digits in the model's name": (["gpt2-124m_{step:06}.pth", "opt_{step:06}.pth"], []),
    "a loss beside the number": (["run/model_epoch{epoch}_{loss:.3f}.pt", "run/optimizer_epoch{epoch}.pt"], []),
    "an epoch and a batch": (["epoch{epoch}_batch500.pth.tar"], []),
    "a file for each rank": ([f"ckpt_{{step}}_rank{rank}.pt" for rank in range(3)], []),
    "one optimizer for all": (["model_{step}.pt", "optimizer.pt"], []),
    "in place": (["model.pt", "optimizer.pt", "ema.pt"], []),
    "two networks in place": (["generator.pt", "discriminator.pt"], []),
    "shards in place": (SHARDS, ["model.safetensors.index.json"]),
    "a pipeline in place": (["unet/model.safetensors", "text_encoder/model.safetensors"], []),
    "a folder for each epoch": (within("epoch_{epoch}", ["model.pt", "optimizer.pt"]), []),
    "a bare number for a folder": (within("saves/{step}", ["model.pt", "optimizer.pt"]), []),
    "Lightning": (["logs/version_0/checkpoints/epoch={epoch}-val_loss={loss:.2f}.ckpt"], []),
    "Lightning's last": (["last.ckpt"], []),
    "Trainer": ([], within("checkpoint-{step}", [*TRAINER, "trainer_state.json"])),
    "Accelerate": ([], within("step_{step}", [*ACCELERATE, "random_states_0.pkl"])),
    "Accelerate in place": ([], [*ACCELERATE, "random_states_0.pkl"]),
    "DeepSpeed": (within("global_step{step}", ZERO), ["latest"]),
    "distributed": (within("step-{step}", ["__0_0.distcp", "__1_0.distcp"]), ["step-{step}/.metadata"]),
    "distributed in place": (["__0_0.distcp", "__1_0.distcp"], [".metadata"]),
}
Version = collections.namedtuple("Version", "save run step")


class World:
    """A job, its folder, `serve --watch` and `fetch --follow`."""

    def __init__(self, scheme, rng):
        self.rng, (anyhow, last) = rng, SCHEMES[scheme]
        self.order = rng.sample(anyhow, len(anyhow)) + last
        self.pause, self.rotates, self.tells_step = rng.choice([0.01, 0.4, 3, 20]), *rng.choices([False, True], k=2)
        self.now, self.listing, self.truth, self.tags = 1e9, {}, {}, {}
        self.version, self.saved, self.unreadable = Version(0, 0, 0), {}, set()
        self.lookout, self.stored = Lookout(Memory()), b""
        self.held, self.kept, self.holds, self.best = None, [], {}, 0

    def save(self, kill_at=None):
        self.now += self.rng.uniform(200, 900)
        self.version = version = Version(self.version.save + 1, self.version.run, self.version.step + 100)
        fields = {"step": version.step, "epoch": version.step // 100, "loss": 0.99 - version.save / 100}
        paths = [name.format(**fields) for name in self.order]
        for path in paths[:kill_at]:
            self.now += self.pause
            self.write(path, 10, version)
            self.unreadable.add(path)
            self.poll()
            self.now += 0.01
            self.write(path, 1000, version)
            self.tags |= {path: f"global_step{version.step}"} if path == "latest" else {}
            self.saved[version] = set(paths)
            self.poll()
        if kill_at is None and self.rotates:
            for path in self.rng.sample(sorted(self.listing), len(self.listing)):
                if path not in paths:
                    del self.listing[path]
                    self.poll()

    def write(self, path, size, version):
        self.listing[path], self.truth[path] = Stamp(size, int(self.now * 1e9)), version
        self.unreadable.discard(path)

    def start_serving(self):
        self.lookout = Lookout(memory.decode(self.stored))

    def settle(self):
        for pause in (0, SETTLE_S, 3600):
            self.now += pause
            self.poll()

    def poll(self):
        if self.lookout is None:
            return
        for save in self.lookout.candidates(find_saves(self.listing, self.tags), self.now + 0.001):
            paths = {save.base + path for path in save.files}
            # What reading finds: a file that breaks off, or a shard or an index that is missing.
            lacks = any(naming.is_shard(path) or ".distcp" in path for path in paths) and len(paths) < len(self.order)
            if paths & self.unreadable or lacks:
                self.lookout.refuse(save, "it is cut short")
                continue
            self.offer(save, paths)
            break
        self.stored = memory.encode(self.lookout.memory)

    def offer(self, save, paths):
        versions = {self.truth[path] for path in paths if not path.endswith(".index.json")}
        assert len(versions) == 1, f"a mix was offered: {paths}"
        [version] = versions
        assert version.save == 1 or paths == self.saved[version], f"a part was offered: {paths}"
        progress = Progress(naming.Count("step", version.step) if self.tells_step else None)
        self.lookout.accept(save, progress, origin := self.lookout.origin(save, progress))
        new = keeping.Copy(origin, f"{version} {len(paths)}")
        if self.held is not None and keeping.is_behind(self.held.origin, origin):
            return
        if self.held is not None and keeping.must_keep(self.held, new):
            self.kept = keeping.worth_keeping([*self.kept, self.held])
        self.held, self.holds[new.contents], self.best = new, version, max(self.best, version.step)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_backup_is_the_newest_whole_save_and_the_furthest_is_never_lost(scheme):
    for seed in range(SEEDS):
        world = World(scheme, rng := random.Random(seed))
        for _ in range(2):  # the first save shows what a whole one is, and the second that each is alike
            world.save()
            world.settle()
        for _ in range(8):
            kill_at = rng.randrange(1, len(world.order)) if len(world.order) > 1 and rng.random() < 0.4 else None
            if rng.random() < 0.3:
                world.lookout = None
            world.save(kill_at)
            if world.lookout is None or rng.random() < 0.3:
                world.start_serving()
            world.settle()
            held, story = world.holds[world.held.contents], f"seed {seed}: {world.listing}"
            if kill_at is None:
                assert held == world.version, (story, world.lookout.newer)
            else:
                assert held == world.version or world.lookout.newer, story
                if rng.random() < 0.5:  # it resumes
                    world.version = world.version._replace(step=held.step)
            if rng.random() < 0.2:  # it starts from nothing
                world.version = Version(world.version.save, world.version.run + 1, 0)
            assert len(world.kept) <= 1 + keeping.RECENT
            if world.tells_step:
                assert max(world.holds[copy.contents].step for copy in [world.held, *world.kept]) == world.best, story


@pytest.mark.parametrize("scheme", SCHEMES)
def test_an_undisturbed_run_that_tells_its_steps_needs_no_disk_for_kept_copies(scheme):
    world = World(scheme, random.Random(0))
    world.tells_step = True
    for _ in range(4):
        world.save()
        world.settle()
    assert (world.holds[world.held.contents], world.kept) == (world.version, [])


def test_a_job_that_may_have_started_over_unseen_leaves_a_late_checkpoint_of_the_old_run():
    """Its saves tell no step, and cannot be compared. So any of them may have been the old run's last."""
    kept = []
    for newest in range(1, 300):
        kept = keeping.worth_keeping([*kept, keeping.Copy(Origin(reached=newest), "", place=f"{newest}-save-{newest}")])
        saves = [copy.origin.reached for copy in kept]
        assert len(kept) <= newest.bit_length() + 1
        for last in range(1, newest):
            assert last - max((one for one in saves if one <= last), default=0) < 2 * (newest - last)


def test_a_data_set_of_numbered_tensors_and_descriptions_is_not_listed_once_for_each_tensor():
    def listed(count):
        words = ["".join(chr(97 + int(digit)) for digit in str(number)) for number in range(count)]
        paths = [*(f"clip_{number + 1}.pt" for number in range(count)), *(f"{word}.json" for word in words)]
        return sum(len(save.files) for save in find_saves(dict.fromkeys(paths, Stamp(1, 1)), {}))

    assert listed(800) < 5 * listed(200)
