"""What "auto" does first, on simulated links."""

import pytest

from p2psync._fetch.codec_choice import CodecChoice

MB = 10**6
COST = 1 / 300  # seconds for a MB, at both ends together, with two cores to spend


def fetch(mode, link, *, megabytes=500, ratio=0.66, round_trip=0.001, deltas=False):
    """Returns the seconds, and whether each MB was encoded. `link` gives the MB/s at each MB."""
    choice, now, encoded = CodecChoice(mode, round_trip, now=0.0, size=megabytes * MB, deltas=deltas), 0.0, []
    for done in range(megabytes):
        encoded.append(encode := choice.encode)
        now += max(ratio / link(done), COST / 2) if encode else 1 / link(done)
        choice.record(now, encoded=encode, raw=MB, wire=round(MB * ratio) if encode else MB, seconds=COST * encode)
    return now, encoded


def test_a_fast_near_link_never_pays_for_the_codec():
    assert not any(fetch("auto", lambda _: 1200, megabytes=20_000)[1])


@pytest.mark.parametrize("link", [1, 25, 125, 250, 1000, 3000])
def test_starting_raw_is_about_as_fast_as_the_better_of_on_and_off(link):
    auto, on, off = (fetch(mode, lambda _: link, megabytes=2000)[0] for mode in ("auto", "on", "off"))
    assert auto < 1.1 * min(on, off)


def test_with_bases_a_few_chunks_show_whether_deltas_are_worth_it():
    assert all(fetch("auto", lambda _: 1200, ratio=0.01, deltas=True)[1])
    assert sum(fetch("auto", lambda _: 1200, ratio=0.84, deltas=True)[1]) == 4
    assert sum(fetch("auto", lambda _: 25, ratio=0.84, deltas=True)[1]) > 490


def test_a_link_that_slows_down_gets_the_codec():
    assert all(fetch("auto", lambda done: 1200 if done < 5000 else 25, megabytes=5500)[1][-400:])


@pytest.mark.parametrize("far_or_small", [{"round_trip": 0.1}, {"megabytes": 20}])
def test_other_fetches_are_encoded_from_the_first_chunk(far_or_small):
    assert all(fetch("auto", lambda _: 25, **far_or_small)[1])
