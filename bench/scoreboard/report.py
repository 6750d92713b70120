"""The scoreboard as a Markdown table and as a chart."""

from __future__ import annotations

import statistics
from pathlib import Path
from typing import Any

HEADER = (
    "| Link and state | Contender | Seconds (range) | Mbit/s | On the wire | CPU s/GB | Peak MB: donor, joiner |\n"
    "|---|---|--:|--:|--:|--:|--:|"
)
_COLOURS = {
    "p2psync": "#0b63c5",
    "p2psync, warm": "#7fb2ea",
    "plain TCP": "#404040",
    "torchft HTTP": "#e08a00",
    "gloo": "#a0a0a0",
    "stock hivemind": "#b0457f",
}


def _median(contender: dict[str, Any], field: str) -> float:
    return float(statistics.median(attempt[field] for attempt in contender["attempts"]))


def _short(number: float) -> str:
    return f"{number:,.{0 if number >= 100 else 1 if number >= 3 else 2}f}"


def _mbit(link: dict[str, Any], seconds: float) -> float:
    return float(8 * link["bytes"] / seconds / 1e6)


def rows(link: dict[str, Any]) -> str:
    """A `~` marks a projected time. Such an attempt never held the whole state, so it has no bytes and no peak."""
    lines = []
    for contender in link["contenders"]:
        times = [attempt["seconds"] for attempt in contender["attempts"]]
        finished = all(attempt["finished"] for attempt in contender["attempts"])
        count = contender["setting"]
        setting = "" if count is None else f", {count} {contender['unit']}{'s' * (count > 1)}"
        spread = f" ({_short(min(times))}-{_short(max(times))})" if len(times) > 1 else ""
        peaks = ", ".join(f"{_median(contender, f'{side}_peak_mb'):,.0f}" for side in ("donor", "joiner"))
        cells = [
            "" if lines else f"**{link['title']}**; {link['bytes'] / 1e6:,.0f} MB",
            contender["name"] + setting,
            f"{'' if finished else '~'}{_short(statistics.median(times))}{spread}",
            _short(_mbit(link, statistics.median(times))),
            f"{_median(contender, 'wire_bytes') / link['bytes']:.2f}x" if finished else "",
            _short(_median(contender, "cpu_seconds_per_gb")),
            peaks if finished else "",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def draw(links: list[dict[str, Any]], path: Path) -> None:
    """A panel for each link, each with its own scale."""
    import matplotlib
    from matplotlib.figure import Figure

    columns = min(2, len(links))
    panel_rows = -(-len(links) // columns)
    figure = Figure(figsize=(5 * columns, 0.6 + 1.35 * panel_rows), layout="constrained")
    figure.suptitle("State received, in Mbit/s. Shaped links have a round trip of 100 ms.", fontsize=11)
    for number, link in enumerate(links):
        axes = figure.add_subplot(panel_rows, columns, number + 1)
        for contender in link["contenders"]:
            speeds = [_mbit(link, attempt["seconds"]) for attempt in contender["attempts"]]
            speed = _mbit(link, _median(contender, "seconds"))
            label = contender["name"] + " \u2020" * contender["encrypts"] + "\u2021" * contender["verifies"]
            spread = [[speed - min(speeds)], [max(speeds) - speed]]
            bar = axes.barh(label, speed, xerr=spread, color=_COLOURS[contender["name"]], error_kw={"lw": 0.8})
            if not all(attempt["finished"] for attempt in contender["attempts"]):
                bar[0].set(hatch="////", edgecolor="white")
            axes.bar_label(bar, [_short(speed)], padding=3, fontsize=8)
        axes.set_title(link["title"], fontsize=9, loc="left", fontweight="bold")
        if link["link_rate"]:
            axes.axvline(8 * link["link_rate"] / 1e6, color="black", linewidth=0.6, linestyle=":", zorder=0)
        axes.invert_yaxis()
        axes.margins(x=0.14)
        axes.tick_params(labelsize=8, length=0, labelbottom=False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("\u2020 encrypts    \u2021 verifies    hatched: projected    dotted: the link's rate", fontsize=8)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "p2psync"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
