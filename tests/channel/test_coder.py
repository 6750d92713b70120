"""When a channel compresses, on simulated links."""

import types

import pytest

from p2psync._channel import coder as coder_module
from p2psync._channel.coder import Coder

MB = 10**6
TICK = 0.025
COST = 1 / 600  # seconds to encode a MB on one of two cores, which the peer's decoding shares


@pytest.fixture
def send(monkeypatch):
    """Returns the seconds, and whether each MB was encoded. `link` gives the MB/s at each MB."""
    spent, costs, sizes = [0.0], [], []

    def encode(*_):
        spent[0] += costs[-1]
        return range(sizes[-1])

    clocks = types.SimpleNamespace(perf_counter=lambda: spent[0], thread_time=lambda: spent[0])
    monkeypatch.setattr(coder_module, "time", clocks)
    monkeypatch.setattr(coder_module, "cpu_count", lambda: 2)
    monkeypatch.setattr(coder_module, "Codec", lambda: types.SimpleNamespace(encode=encode))

    def send(mode, link, *, megabytes=2000, ratio=0.66, near=True, crowd=1, cost=lambda _: COST):
        coder, now, ticked, carried, encoded = Coder(mode), 0.0, 0.0, 0, []
        coder.peers_mode, coder.is_near = "auto", near
        sizes.append(round(MB * ratio))
        for done in range(megabytes):
            costs.append(cost(done))
            encoded.append(pays := coder.pays)
            if pays:
                coder.encode(range(MB), None)
            now += max(ratio / link(done), costs[-1] * crowd) if pays else 1 / link(done)
            carried += MB
            if now - ticked >= TICK:
                coder.observe(carried, now - ticked, lanes=4, crowd=crowd)
                ticked, carried = now, 0
        return now, encoded

    return send


@pytest.mark.parametrize("near", [True, False])
@pytest.mark.parametrize(
    ("link", "ratio"), [(1, 0.84), (25, 0.66), (125, 0.84), (250, 0.66), (1000, 0.84), (3000, 0.66), (25, 0.01)]
)
def test_auto_is_about_as_fast_as_the_better_of_on_and_off(send, link, ratio, near):
    auto, on, off = (send(mode, lambda _: link, ratio=ratio, near=near)[0] for mode in ("auto", "on", "off"))
    assert auto < 1.1 * min(on, off)


def test_a_fast_near_link_never_pays_for_the_codec(send):
    assert not any(send("auto", lambda _: 1200, megabytes=20_000)[1])


def test_a_far_link_is_encoded_from_the_first_piece(send):
    assert all(send("auto", lambda _: 25, near=False)[1])


def test_a_link_that_slows_down_gets_the_codec(send):
    assert all(send("auto", lambda done: 1200 if done < 5000 else 25, megabytes=6000)[1][-400:])


def test_a_fast_link_is_not_taken_for_slow_because_several_channels_share_it(send):
    assert all(send("auto", lambda _: 120)[1][100:])
    assert not any(send("auto", lambda _: 120, crowd=10)[1][100:])


def test_the_codec_rests_when_it_is_what_slows_the_link_and_is_tried_again_later(send):
    _, encoded = send("auto", lambda _: 60, megabytes=4000, cost=lambda done: 0.05 if done < 1000 else COST)
    assert sum(encoded[:1000]) < 100 and all(encoded[-1000:])


@pytest.mark.parametrize(("ours", "theirs"), [("off", "on"), ("on", "off"), ("auto", "off"), ("off", "auto")])
def test_either_end_can_refuse_the_codec(ours, theirs):
    (coder := Coder(ours)).peers_mode = theirs
    assert not coder.pays
