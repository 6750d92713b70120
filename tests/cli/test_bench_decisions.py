"""What `p2psync bench` concludes from its readings, without sockets."""

import dataclasses
import re

import pytest
import torch
import typer
from safetensors.torch import save_file

from p2psync import StalledError
from p2psync._cli.app import app
from p2psync._cli.bench import load, report
from p2psync._cli.bench.findings import Leg, Limit, Record, Strain, examine, has_enough, is_over, limit
from p2psync._cli.bench.forecast import COARSE_BYTES, SPARSE_BYTES, forecast
from p2psync._cli.bench.words import Reading
from p2psync._codec import Codec, Element
from p2psync._net.dial.paths import _NO_RELAY
from p2psync._training.averaging.method import Method
from p2psync._training.averaging.method_settings import Averaging

MB = 10**6
IDLE = Strain(0.1, 4)


def readings(received, sent, *, loss=0.0, late=0.0, bbr=True):
    """Of five seconds at these rates. Bytes begin to arrive `late`. With a loss of None the kernel counts nothing."""
    for number in range(26):
        seconds = number / 5
        segments = 0 if loss is None else int(sent * seconds / 1448)
        resent, moved = int(segments * (loss or 0)), (int(received * max(seconds - late, 0)), int(sent * seconds))
        yield Reading(number, int(seconds * 1e6), *moved, number * 1000, 4, 0, 0, segments, resent, bbr, b"")


def record(down=25 * MB, up=MB, *, size=1000 * MB, queue=0.02, path="direct", **link):
    def leg(down, up):
        return Leg(list(readings(down, up, **link)), list(readings(up, down, **link)), [0.1 + queue] * 26)

    legs = leg(down, 0), leg(0, up), leg(min(down, up), min(down, up))
    return Record(load.of_size(size), path, False, 1.0, 0.1, None, *legs)


def results(record):
    return record, (found := examine(record)), forecast(record, found)


@pytest.mark.parametrize(
    ("here", "there", "queue", "loss", "bbr", "verdict"),
    [
        (IDLE, IDLE, 0.02, 0.0, False, Limit.LINK),
        (IDLE, IDLE, 0.02, 0.05, False, Limit.LINK),  # a full link drops packets too
        (IDLE, IDLE, 0.0, 0.01, False, Limit.LOSS),
        (IDLE, IDLE, 0.0, 0.01, True, Limit.LINK),
        (IDLE, IDLE, 0.0, 0.2, True, Limit.LOSS),
        (Strain(3.5, 4), IDLE, 0.02, 0.0, True, Limit.CPU_HERE),
        (Strain(2, 16), Strain(0.9, 1), 0.0, 0.01, False, Limit.CPU_THERE),
        (IDLE, Strain(0.3, 4, machine=1.0), 0.0, 0.0, True, Limit.CPU_THERE),
        (IDLE, Strain(0.1, 4, machine=1.0), 0.02, 0.0, True, Limit.LINK),
        (IDLE, Strain(0.02, 4, machine=1.0), 0.0, 0.0, True, Limit.LINK),  # busy with something else
        (IDLE, IDLE, 0.0, None, False, None),
        (Strain(2, 16), IDLE, 0.0, 0.0, True, None),
    ],
)
def test_the_verdict_follows_the_signs(here, there, queue, loss, bbr, verdict):
    assert limit(here, there, queue, loss, bbr=bbr) is verdict


def test_each_direction_has_its_own_rate_without_its_slow_start():
    found = examine(record(late=1.5, loss=0.01))
    assert (found.down.rate, found.up.rate, found.both_rate) == pytest.approx((25 * MB, MB, MB))
    assert (found.down.loss, found.up.loss) == pytest.approx((0.01, 0.01), rel=0.1)


def test_a_link_that_carried_nothing_has_no_rate():
    with pytest.raises(StalledError):
        examine(record(up=0))


def test_a_leg_ends_early_only_once_its_rate_has_settled():
    assert has_enough(3000 * MB, 1, 1000 * MB, 0.001)
    assert not has_enough(2000 * MB, 1, 1000 * MB, 0.001)
    assert not has_enough(3000 * MB, 1, 1000 * MB, 0.1)
    assert not has_enough(MB, 1, 1000, 0.001)


def test_answers_that_come_in_a_bunch_are_not_taken_for_a_stall():
    there = (found := record()).both.there
    there[12:] = [dataclasses.replace(there[-1], number=each.number) for each in there[12:]]
    assert examine(found).both_rate == pytest.approx(MB)


def test_a_leg_that_the_other_end_hears_of_late_goes_on_but_not_for_ever():
    prompt = record().both
    late = Leg(prompt.here, prompt.there[-5:])
    assert is_over(prompt, 5, 5) and not is_over(prompt, 4, 5)
    assert not is_over(late, 9, 5) and is_over(late, 10, 5) and is_over(Leg(), 10, 5)


def test_a_copy_goes_by_its_direction_and_training_by_the_slower():
    *_, times = results(record())
    packed = load.of_size(1000 * MB).packed_bytes
    assert (times.download, times.upload) == pytest.approx((packed / 25 / MB, packed / MB), rel=0.1)
    assert (times.training.ddp_step, times.training.hivemind_round) == pytest.approx([packed / MB] * 2, rel=0.01)
    assert times.training.averaging_finish == pytest.approx(250 * COARSE_BYTES, rel=0.15)
    assert times.training.averaging_round < 250 * SPARSE_BYTES  # a slow link gets a smaller change


def test_a_slow_start_is_paid_once():
    (*_, prompt), (*_, late) = results(record()), results(record(late=1.6))
    assert late.download - prompt.download == pytest.approx(1.6)


def test_where_the_processor_limits_the_codec_is_not_counted_on():
    local = results(record(size=10**12)._replace(is_local=True))
    assert local[2].download > 10**12 / 25 / MB and "expect at least" in report.as_text(*local)


def test_the_sizes_of_changes_are_those_of_the_method():
    method = Method([torch.zeros(count := 1 << 18)], Averaging())
    sizes = method.largest_message, method.last_message_size
    assert sizes == pytest.approx((SPARSE_BYTES * count, COARSE_BYTES * count), rel=0.05)


@pytest.mark.parametrize("dtype", load.PACKED)
def test_the_sizes_of_gradients_are_those_of_the_codec(dtype):
    values = torch.randn(100_000, dtype=getattr(torch, dtype), generator=torch.Generator().manual_seed(0))
    encoded = Codec().encode(values.view(torch.uint8).numpy().data, Element.of(values.dtype))
    assert len(encoded) / len(values) == pytest.approx(load.PACKED[dtype], rel=0.05)


def test_a_copy_counts_all_files_and_training_only_the_weights(tmp_path):
    save_file({"w": torch.randn(500_000).bfloat16(), "ids": torch.arange(10)}, tmp_path / "model.safetensors")
    torch.save({"state": torch.zeros(250_000)}, tmp_path / "optimizer.pt")
    found = load.of_checkpoint(tmp_path)
    assert (found.weights, found.weight_bytes) == (500_000, MB)
    assert (found.file_bytes, found.packed_bytes) == pytest.approx((2 * MB, 0.67 * MB), rel=0.05)


def test_tied_weights_count_once_and_an_optimizer_not_at_all(tmp_path):
    tied = torch.randn(1000)
    torch.save({"model": {"a": tied, "b": tied}, "optimizer": {"moment": torch.randn(1000)}}, tmp_path / "x.pt")
    assert load.of_checkpoint(tmp_path / "x.pt").weights == 1000


MODEL, MOMENTS = {"w": torch.randn(1000)}, {"state": {0: {"exp_avg": torch.randn(1000)}}}
OTHER = {"w": torch.randn(1000)}


@pytest.mark.parametrize(
    ("files", "weights"),
    [
        ({"x.pt": {"model": MODEL, "opt": MOMENTS}}, 1000),
        ({"x.pt": {"state": {"model": MODEL, "optimizer": OTHER}}}, 1000),
        ({"x.pt": {"model": MODEL, "model_ema": OTHER}}, 1000),
        ({"x.pt": {"ema": MODEL}}, 1000),
        ({"model.pt": MODEL, "optimizer.pt": MOMENTS}, 1000),
        ({"step_1.pt": MODEL, "step_2.pt": OTHER}, 1000),
        ({"checkpoint-1/model.safetensors": MODEL, "checkpoint-2/model.safetensors": OTHER}, 1000),
        ({"unet/m.safetensors": MODEL, "unet/m.fp16.safetensors": {"w": MODEL["w"].half()}}, 1000),
        ({"unet/m.safetensors": MODEL, "vae/m.safetensors": {"w": torch.randn(500)}}, 1500),
    ],
)
def test_training_counts_each_model_once(tmp_path, files, weights):
    for name, state in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (torch.save if name.endswith(".pt") else save_file)(state, tmp_path / name)
    found = load.of_checkpoint(tmp_path)
    assert (found.weights, found.weight_bytes) == (weights, 4 * weights)


@pytest.mark.parametrize("text", ["", "words " * 1000])
def test_files_without_weights_get_times_only_for_copies(tmp_path, text):
    (tmp_path / "data.txt").write_text(text)
    found = results(record()._replace(load=load.of_checkpoint(tmp_path)))
    assert "A copy to here" in report.as_text(*found) and "DDP" not in report.as_text(*found)
    assert report.as_json(*found)["seconds"]["ddp_step"] is None


def test_not_checked_is_not_no():
    unseen, seen = results(record(loss=None, bbr=None, queue=0)), results(record(bbr=False))
    assert report.as_text(*unseen).count("not checked") == 4 and "not known" in report.as_text(*unseen)
    assert "not checked" not in report.as_text(*seen) and "here: no, there: no" in report.as_text(*seen)
    keys = "upload_loss", "remote_bbr", "upload_limit"
    assert [report.as_json(*unseen)[key] for key in keys] == [None] * 3
    assert [report.as_json(*seen)[key] for key in keys] == [0, False, "link"]


def test_the_loss_of_a_full_link_is_given_as_a_bound():
    full, lossy = (report.as_text(*results(record(loss=0.02, bbr=False, queue=queue))) for queue in (0.02, 0))
    assert full.count("up to 1.9") == 2 and "1.9" in lossy and "up to 1.9" not in lossy


def test_a_peers_numbers_must_be_counts():
    with pytest.raises(ValueError, match="out of range"):
        dataclasses.replace(next(readings(1, 1)), clock=-1)


def test_only_options_that_bench_has_are_advised():
    paths = "direct", "relayed", "ssh"
    texts = [report.as_text(*results(record(path=path, loss=0.01, bbr=False, queue=0))) for path in paths]
    assert "BBR copes with loss" in texts[0] and "upload sets its pace" in texts[0]
    error = report.with_own_remedies(f"no path to peer 3fa9c2 worked:\n  - {_NO_RELAY}")
    assert "the ticket names no relay" in error and "relay=" not in error
    options = {name for option in typer.main.get_command(app).commands["bench"].params for name in option.opts}
    assert {"--relay", "--listen"} <= set(re.findall(r"--[a-z-]+", " ".join([*texts, error]))) <= options
