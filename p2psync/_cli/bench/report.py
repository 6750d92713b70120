"""A measurement as text and as JSON. No I/O."""

from __future__ import annotations

import re
from collections.abc import Iterator

from p2psync._cli.bench.findings import Findings, Limit, Record
from p2psync._cli.bench.forecast import Forecast, Training, packs
from p2psync._net.connection import RELAYED, SSH
from p2psync._text import format_bytes

_LIMITS = {
    Limit.LINK: "the link",
    Limit.LOSS: "loss",
    Limit.CPU_HERE: "this machine's CPU",
    Limit.CPU_THERE: "the other machine's CPU",
    None: "not known",
}
_ANSWERS = {True: "yes", False: "no", None: "not checked"}
# An uplink this many times slower than its downlink is worth a remark.
_LOPSIDED = 3

_OTHER_OPTION = re.compile(r"--(?!(?:listen|announce|relay|ssh|remote-command)\b)[a-z]|\w=")
_WAYS = (
    "Any one of these is enough: swap the roles, so that the machine with an open port runs `p2psync bench --listen`; "
    "start that side with --relay, and the ticket of a `p2psync relay`; or go over SSH, with `p2psync bench HOST:`."
)


def as_json(record: Record, found: Findings, times: Forecast) -> dict[str, object]:
    training = times.training._asdict() if times.training else dict.fromkeys(Training._fields)
    return {
        "total_bytes": record.load.weight_bytes or record.load.file_bytes,
        "runs": 1,
        "p2psync_rate": found.down.rate,
        "plain_tcp_rate": record.plain_rate,
        "download_rate": found.down.rate,
        "upload_rate": found.up.rate,
        "two_way_rate": found.both_rate,
        "round_trip_ms": 1000 * record.round_trip,
        "path": record.path,
        "download_loss": found.down.loss,
        "upload_loss": found.up.loss,
        "download_limit": found.down.limit,
        "upload_limit": found.up.limit,
        "local_bbr": found.bbr_here,
        "remote_bbr": found.bbr_there,
        "seconds": {"download": times.download, "upload": times.upload, **training},
    }


def as_text(record: Record, found: Findings, times: Forecast) -> str:
    parts = _link(record, found), _times(record, found, times), advice(record.path, found)
    return "\n\n".join(filter(None, map("\n".join, parts)))


def _link(record: Record, found: Findings) -> Iterator[str]:
    def row(label: str, rate: float) -> str:
        return f"{label:<22}{_figure(rate * 8 / 1e6):>8}{_figure(rate / 1e6):>8}"

    yield f"{'':<22}{'Mbit/s':>8}{'MB/s':>8}{'Loss':>13}  Limited by"
    for label, way in (("Download", found.down), ("Upload", found.up)):
        at_most = "up to " if way.loss and way.limit is Limit.LINK else ""  # a full link drops packets itself
        loss = _ANSWERS[None] if way.loss is None else f"{at_most}{way.loss:.2%}"
        yield f"{row(label, way.rate)}{loss:>13}  {_LIMITS[way.limit]}"
    yield row("Each way at once", found.both_rate)
    if record.plain_rate is None:
        yield f"{'Plain TCP download':<22}  not measured: it takes a second open port"
    else:
        yield row("Plain TCP download", record.plain_rate)
    yield ""
    yield f"{'Round trip':<22}{_figure(1000 * record.round_trip)} ms"
    yield f"{'Path':<22}{record.path}" + (", on this machine" if record.is_local else "")
    yield f"{'BBR allowed':<22}here: {_ANSWERS[found.bbr_here]}, there: {_ANSWERS[found.bbr_there]}"


def _times(record: Record, found: Findings, times: Forecast) -> Iterator[str]:
    load, about = record.load, "about" if packs(found.down) or packs(found.up) else "at least"
    weights = f", with {_figure(load.weights / 1e6)} million weights" if load.weights else ""
    yield f"For {format_bytes(load.file_bytes)}{weights}, expect {about}:"
    rows = [("A copy to here", times.download, ""), ("A copy from here", times.upload, "")]
    if work := times.training:
        rows += [
            ("A DDP step", work.ddp_step, "besides its computing"),
            ("A hivemind round", work.hivemind_round, "besides its matchmaking"),
            ("An average=True round", work.averaging_round, "in the background, if steps are shorter"),
            ("Its finish()", work.averaging_finish, ""),
        ]
    yield from (f"{label:<22}{_duration(seconds):>8}  {remark}".rstrip() for label, seconds, remark in rows)


def advice(path: str, found: Findings) -> Iterator[str]:
    limits = found.down.limit, found.up.limit
    if path == SSH:
        yield "Only SSH got through, and what ssh itself holds back counts as the link."
        yield "With an open port on either side, `bench --listen` there measures a direct path."
    elif path == RELAYED:
        yield "The relay's link and CPU count as the link, and loss beyond it is not seen. An open port would avoid it."
    for limit, bbr, where in zip(limits, (found.bbr_there, found.bbr_here), ("the other", "this"), strict=True):
        if limit is Limit.LOSS and bbr is False and path != SSH:
            yield f"BBR copes with loss, but {where} machine refuses it. `p2psync doctor` there says who can allow it."
    (least, slower), (most, _) = sorted([(found.down.rate, "download"), (found.up.rate, "upload")])
    if most > _LOPSIDED * least:
        yield f"Training sends as much as it receives, so the {slower} sets its pace."


def with_own_remedies(error: str) -> str:
    """Why a peer cannot be reached, without the sentences that advise options of other commands."""
    lines = (re.split(r"(?<=\.) (?=[A-Z])", line) for line in error.splitlines())
    kept = (" ".join([first, *(each for each in rest if not _OTHER_OPTION.search(each))]) for first, *rest in lines)
    return "\n".join([*kept, _WAYS])


def _figure(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def _duration(seconds: float) -> str:
    for unit, scale, least in (("h", 3600, 2), ("min", 60, 2), ("s", 1, 1)):
        if seconds >= least * scale:
            return f"{seconds / scale:,.{int(seconds < 10 * scale)}f} {unit}"
    return f"{1000 * seconds:.{int(seconds < 0.01)}f} ms"
