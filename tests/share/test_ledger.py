"""Which checkpoint is the last whole one, when two machines save as the frameworks do and one of them is lost."""

import hypothesis
import pytest
from hypothesis import strategies as st

from p2psync.distributed._share.index import FILE, FOLDER, Index, Version, parents
from p2psync.distributed._share.ledger import QUIET_S, Ledger, late_parts

BARRIER = None
SECOND = 10**9


def trainer(step):
    own = ["config.json", "model.safetensors", "training_args.bin", "optimizer.pt", "scheduler.pt", "rng_state_0.pth"]
    files = [*((0, name) for name in own), (0, "trainer_state.json"), (1, "rng_state_1.pth")]
    return [(machine, f"checkpoint-{step}/{name}") for machine, name in files]


def zero3(step):
    folder = f"checkpoint-{step}"
    shards = [
        (rank, f"{folder}/global_step{step}/zero_pp_rank_{rank}_mp_rank_00_{part}_states.pt")
        for rank in range(2)
        for part in ("model", "optim")
    ]
    last = [(0, f"{folder}/rng_state_0.pth"), (0, f"{folder}/trainer_state.json"), (1, f"{folder}/rng_state_1.pth")]
    return [(0, f"{folder}/training_args.bin"), BARRIER, *shards, BARRIER, (0, f"{folder}/latest"), BARRIER, *last]


def dcp(step, folder="step_{}"):
    folder = folder.format(step)
    return [(0, f"{folder}/__0_0.distcp"), (1, f"{folder}/__1_0.distcp"), BARRIER, (0, f"{folder}/.metadata"), BARRIER]


STYLES = {
    "trainer": trainer,
    "zero3": zero3,
    "dcp": dcp,
    "dcp in place": lambda step: dcp(step, "checkpoint"),
    "lightning": lambda step: [(0, f"epoch=0-step={step}.ckpt"), BARRIER],
    "ranks in place": lambda step: [(0, "model.pt"), (0, "optim_rank0.pt"), (1, "optim_rank1.pt")],
    "two files in place": lambda step: [(0, "model.pt"), BARRIER, (0, "optimizer.pt")],
    "no weights": lambda step: [(0, f"checkpoint-{step}/state.json"), (1, f"checkpoint-{step}/values.npy")],
    "numbered": lambda step: [(0, f"model_{step}.pt"), (0, f"optim_{step}_rank0.pt"), (1, f"optim_{step}_rank1.pt")],
}


class Machine:
    def __init__(self, number, skew):
        self.writer, self.skew = bytes([number]) * 8, skew
        self.index, self.ledger, self.step, self.steps_heard, self.deleted = Index(), Ledger(2, self.flaw), 0, 0, set()
        self.ledger.begin({})

    def flaw(self, checkpoint):
        return "cut short" * any(version.digest == b"0" for version in checkpoint.core.values())

    def write(self, path, save, now):
        folders = [Version(it, FOLDER) for it in parents(path) if it not in self.index.view]
        new = Version(path, FILE, size=1000, digest=b"%d" % save, text=f"global_step{save}" * path.endswith("latest"))
        added = [
            it._replace(modified=now + self.skew, step=self.step, low_step=self.step, high_step=self.step)
            for it in (*folders, new)
        ]
        removed = [self.index.view[path]] if path in self.index.view else []
        self.index = self.index.changed(self.writer, removed, self.index.in_order(added))
        self.look(now)

    def look(self, now):
        self.ledger.review(self.index.view, min(self.step, self.steps_heard), now / SECOND)
        self.deleted &= self.index.view.keys()
        if due := self.deleted - self.ledger.held_back(self.deleted):
            self.index = self.index.changed(self.writer, [self.index.view[path] for path in due], [])
            self.ledger.review(self.index.view, min(self.step, self.steps_heard), now / SECOND)

    def hear(self, other, now):
        self.index, self.steps_heard = self.index.merged(other.index), other.step
        self.look(now)

    def go_back(self):
        remains, restored = self.ledger.rollback(lambda _: True)
        return self.index.changed(self.writer, list(remains.values()), restored.values()).view, remains


def whole_saves(style, view, saves):
    return [
        save
        for save in saves
        if all(path in view and view[path].digest == b"%d" % save for _, path in filter(None, style(save)))
    ]


@pytest.mark.parametrize("name", STYLES)
@hypothesis.settings(max_examples=60)
@hypothesis.given(st.data(), st.sampled_from([0, -3 * SECOND, 3 * SECOND]), st.booleans())
def test_a_survivor_goes_back_to_a_whole_checkpoint_and_loses_none_that_had_spread(name, data, skew, deletes_first):
    style, saves, machines = STYLES[name], [10, 20, 30], [Machine(0, 0), Machine(1, skew)]
    events = []
    for save in saves:
        rotation = [("rotate", save)]
        writes = [("barrier", None) if it is BARRIER else ("write", (*it, save)) for it in style(save)]
        events += [*(rotation + writes if deletes_first else writes + rotation), ("train", save)]
    now, spread, done = 10**18, [], []
    for event, subject in events[: data.draw(st.integers(0, len(events)))]:
        now += SECOND // 100
        if event == "write":
            machines[subject[0]].write(*subject[1:], now)
        elif event == "rotate":
            old, new = ({path for _, path in filter(None, style(it))} for it in (subject - 10, subject))
            machines[0].deleted |= {it for path in old - new for it in (path, *parents(path))}
            machines[0].look(now)
        elif event == "train":
            now, done = now + 100 * SECOND, [*done, subject]
            for machine in machines:
                machine.step += 10
        hearers = [0, 1] if event == "barrier" else data.draw(st.lists(st.integers(0, 1), max_size=2))
        for hearer in hearers:
            machines[hearer].hear(machines[1 - hearer], now)
        if event == "train" and len(set(hearers)) == 2:
            spread.append(subject)
        if spread and "in place" not in name:  # a deletion spreads only once what replaces it has arrived
            assert all(whole_saves(style, machine.index.view, saves) for machine in machines)
    for survivor in machines:
        view, remains = survivor.go_back()
        found = whole_saves(style, view, saves)
        assert max(found, default=0) >= max(spread, default=0)
        if found or name not in ("two files in place", "no weights"):  # nothing shows what their first saves lack
            later = {path for path, it in view.items() if it.kind == FILE and int(it.digest) > max(found, default=0)}
            assert not later or (not found and name in ("ranks in place", "numbered") and len(later) == 1)
        assert not any(it.kind == FOLDER and not any(path in parents(o) for o in view) for path, it in view.items())
        assert remains.items() <= survivor.index.view.items()


def machine_with(*paths):
    machine = Machine(0, 0)
    for number, path in enumerate(paths):
        machine.write(path, 10, 10**18 + number)
    return machine


def test_what_begins_like_trainers_first_save_is_kept_if_another_has_followed_it():
    """One scan may find both, so that training has vouched for neither."""
    first, second = ([f"checkpoint-{step}/config.json", f"checkpoint-{step}/model.pt"] for step in (1, 2))
    assert set(first) <= set(machine_with(*first).go_back()[1])
    assert not machine_with(*first, *second).go_back()[1]
    assert set(machine_with(*first, second[0]).go_back()[1]) >= {second[0]}


def test_a_save_that_training_never_vouches_for_counts_once_it_is_quiet():
    machine = machine_with("step_10/model.pt", "step_10/optimizer.pt")
    assert not machine.ledger.whole
    machine.look(10**18 + int((QUIET_S + 1) * SECOND))
    assert list(machine.ledger.whole) == ["step_10"]


def test_a_file_that_a_killed_rank_has_closed_never_takes_a_checkpoints_place():
    machine = machine_with("last.pt")
    machine.look(later := 10**18 + 100 * SECOND)
    machine.write("last.pt", 0, later)
    machine.look(later + 100 * SECOND)
    view, remains = machine.go_back()
    assert (view["last.pt"].digest, remains["last.pt"].digest) == (b"10", b"0")


def test_a_half_deleted_checkpoint_is_no_pattern_for_later_ones():
    machine, parts, now = machine_with(), ("state.json", "values.npy"), 10**18
    for step in (1, 2):
        for part in parts:
            machine.write(f"checkpoint-{step}/{part}", step, now := now + SECOND)
        machine.step = machine.steps_heard = step
        machine.look(now)
    machine.deleted = {"checkpoint-1/values.npy"}
    machine.look(now)
    machine.write("checkpoint-3/state.json", 3, now + SECOND)
    assert "checkpoint-3/state.json" in machine.go_back()[1]


def test_a_generator_that_came_too_late_leaves_no_checkpoint_behind():
    view = machine_with(
        "checkpoint-4/rng_state_1.pth", "checkpoint-4/optimizer.pt", "checkpoint-6/rng_state_1.pth"
    ).index.view
    assert {version.path for version in late_parts(view)} == {"checkpoint-6", "checkpoint-6/rng_state_1.pth"}


def test_logs_samples_and_what_was_there_before_are_no_remains():
    machine = machine_with("checkpoint-5/model.safetensors", "checkpoint-5/training_args.bin", "data-7/part.jsonl")
    machine.ledger = Ledger(2, machine.flaw)
    machine.ledger.begin(machine.index.view)
    machine.step = machine.ledger.first_step
    for path in ("train.log", "samples/step_100/cat.png", "runs/2026-01-01/events.out", "checkpoint-20/config.json"):
        machine.write(path, 20, 2 * 10**18)
    assert set(machine.go_back()[1]) == {"checkpoint-20", "checkpoint-20/config.json"}
