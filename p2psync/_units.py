"""Sizes and rates, as people write them."""

from __future__ import annotations

import re

from p2psync._text import printable

_AMOUNT = re.compile(
    r"(?P<number>(?:\d(?:_?\d){0,19}(?:\.\d+)?|\.\d+)(?:e\+?\d{1,2})?)\s*"
    r"(?:(?P<prefix>[kmgt])(?P<binary>i?))?(?P<unit>b|bits?|bytes?|)(?P<per_second>ps|\s*/\s*s(?:ec)?|)",
    re.IGNORECASE | re.ASCII,
)


def parse_size(text: str, option: str) -> int:
    """Bytes in `2GB`, `1.5 GiB`, `500M` or `4096`. Raises `ValueError`."""
    match = _match(text)
    if match and not match["per_second"] and _unit_bits(match) == 8 and (size := _amount(match)) >= 1:
        return round(size)
    raise ValueError(f"{option} takes a number of bytes, such as 500MB or 2GB, not '{printable(text)}'.")


def parse_rate(text: str, option: str) -> int:
    """Bytes a second in `10MB`, `10 MiB/s`, `80Mbit` or `80 Mbps`. Raises `ValueError`."""
    match = _match(text)
    if match and (bits := _unit_bits(match)) and (rate := _amount(match) * bits / 8) >= 1:
        return round(rate)
    raise ValueError(
        f"{option} takes a rate, such as 10MB for bytes a second or 80Mbit for bits, not '{printable(text)}'."
    )


def _match(text: str) -> re.Match[str] | None:
    return _AMOUNT.fullmatch(" ".join(text.split()))


def _amount(match: re.Match[str]) -> float:
    power = "kmgt".index(match["prefix"].lower()) + 1 if match["prefix"] else 0
    return float(float(match["number"]) * (1024 if match["binary"] else 1000) ** power)


def _unit_bits(match: re.Match[str]) -> int | None:
    """None where people mean either."""
    unit, per_second = match["unit"], match["per_second"]
    if unit.lower().startswith("bit") or (unit, per_second) == ("b", "ps"):
        return 1
    if unit == "b" and (match["prefix"] or "").isupper():  # Mb/s is a line's speed, but Mb is also a careless MB
        return 1 if per_second else None
    return None if per_second.lower() == "ps" and unit + per_second != "Bps" else 8
