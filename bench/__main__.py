"""`python -m bench [ROW...]`: measure, and exit non-zero if a target is missed."""

from __future__ import annotations

import argparse
import dataclasses
import json
import sys
from pathlib import Path

from bench import (
    averaging,
    bases,
    checkpoints,
    compression,
    copying,
    distributed,
    drift,
    dropin,
    fleet,
    fleet_model,
    forecast,
    frameworks,
    local_lab,
    local_training,
    long_link,
    loopback,
    memory,
    nat,
    publish,
    replacement,
    scale,
    share,
    short_fetches,
    simulated_gpu,
    swarm,
    together,
    training,
    two_homes,
)
from bench.results import Result, Settings, Unavailable
from p2psync._cli.arguments import parse_size
from p2psync._cli.console import UsageError

ROWS = {
    "loopback": loopback.against_plain_tcp,
    "torchft": loopback.against_torchft,
    "hivemind": loopback.against_hivemind,
    "busy": loopback.busy_donor,
    "small": loopback.small_tensors,
    "lossy": long_link.lossy_link,
    "short": short_fetches.against_bare_streams,
    "no-bbr": long_link.bbr_refused,
    "no-bbr-nat": long_link.behind_nat,
    "polite": long_link.other_traffic,
    "slow-line": long_link.slow_line,
    "copy-link": copying.clean_link,
    "copy-lossy": copying.lossy_link,
    "copy-fast": copying.fast_link,
    "copy-short": copying.short_copies,
    "copy-files": copying.small_files,
    "forecast": forecast.home_line,
    "forecast-far": forecast.lossy_link,
    "forecast-ssh": forecast.ssh_alone,
    "publish": publish.repeated_publish,
    "memory": memory.peak_memory,
    "disk": checkpoints.from_disk,
    "disk-speed": checkpoints.disk_against_memory,
    "scale": scale.ten_times,
    "cpu": scale.cpu_by_stage,
    "nat": nat.matrix,
    "startup": nat.first_byte,
    "relayed": nat.relay_throughput,
    "idle": nat.idle_peers,
    "step": training.step_overhead,
    "pause": training.joiner_pause,
    "lora": training.lora_join,
    "held": together.held_on_a_home_link,
    "trainer": frameworks.attached_trainer,
    "reshard": frameworks.resharding,
    "hm-load": dropin.loopback,
    "hm-memory": dropin.memory,
    "hm-link": dropin.clean_link,
    "hm-lossy": dropin.lossy_link,
    "hm-moving": dropin.moving_run,
    "hm-homes": two_homes.cone_nats,
    "hm-relayed": two_homes.symmetric_nats,
    "avg-loopback": averaging.loopback,
    "avg-link": averaging.clean_link,
    "avg-lossy": averaging.lossy_link,
    "avg-cubic": averaging.without_bbr,
    "avg-codec": averaging.real_gradients,
    "avg-train": averaging.fine_tune,
    "local-gain": local_training.gain_with_adamw,
    "local-sgd": local_training.gain_with_sgd,
    "local-tune": local_training.gain_in_a_fine_tune,
    "local-slow": local_training.slow_links,
    "local-churn": local_training.churn,
    "local-race": local_training.race,
    "local-lab": local_lab.real_links,
    "dist-link": distributed.clean_link,
    "dist-lossy": distributed.lossy_link,
    "dist-bytes": distributed.two_ranks_each,
    "dist-small": distributed.small_collectives,
    "dist-overlap": distributed.calls_in_flight,
    "dist-rented": distributed.rented_machines,
    "dist-auto": distributed.automatic_codec,
    "dist-local": distributed.loopback,
    "dist-lora": distributed.lora_start,
    "dist-replace": replacement.replacement,
    "dist-ddp": distributed.fine_tune,
    "share-bytes": share.checkpoint_bytes,
    "share-step": share.step_time,
    "share-replace": share.replacement,
    "drift": drift.step_overhead,
    "donors": swarm.three_donors,
    "joiners": swarm.eight_joiners,
    "seeds": fleet.seeding_joiners,
    "followers": fleet.twelve_followers,
    "updates": fleet.small_updates,
    "full-gpu": simulated_gpu.full_gpu,
    "thousand": fleet_model.thousand_followers,
    "sizes": compression.sizes,
    "delta": compression.one_step,
    "base": bases.bytes_on_the_wire,
    "base-speed": bases.speed,
    "zipnn": compression.against_zipnn,
    "auto-fast": compression.auto_on_loopback,
    "auto-slow": compression.auto_on_shaped_links,
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench", description="Measure p2psync against its targets.")
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}; default: all")
    parser.add_argument("--size", default="1GB", help="the targets are set for the default, %(default)s")
    parser.add_argument("--runs", type=int, default=3, help="after the warm-up; default: %(default)s")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results here too")
    args = parser.parse_args()
    if unknown := [row for row in args.rows if row not in ROWS]:
        parser.error(f"no such row: {', '.join(unknown)}. The rows are {', '.join(ROWS)}.")
    if args.runs < 1:
        parser.error("--runs must be at least 1")
    try:
        settings = Settings(parse_size(args.size, "--size"), args.runs)
    except UsageError as error:
        parser.error(str(error))

    records, not_measured = [], {}
    print(f"{'row':<14}{'measured':<44}{'baseline':<36}{'ratio':>7}  target")
    for row in args.rows or ROWS:
        try:
            for result in ROWS[row](settings):
                print(f"{row:<14}{_line(result)}", flush=True)
                records.append({"row": row, **dataclasses.asdict(result), "met": result.met})
        except Unavailable as reason:
            print(f"{row:<14}NOT MEASURED: {reason}", flush=True)
            not_measured[row] = str(reason)
    if args.json:
        document = {**dataclasses.asdict(settings), "results": records, "not_measured": not_measured}
        args.json.write_text(json.dumps(document, indent=2) + "\n")
    return int(any(record["met"] is False for record in records))


def _number(value: float) -> str:
    return f"{value:>7,.{0 if value >= 100 else 1 if value >= 10 else 3}f}"


def _line(result: Result) -> str:
    measured = f"{result.what:<28}{_number(result.value)} {result.unit}"
    baseline = f"{result.against:<20}{_number(result.baseline)} {result.unit}"
    line = f"{measured:<43} {baseline:<36}{result.ratio:>6.3f}x"
    if result.met is None:
        return line
    bounds = (">=", result.at_least), ("<=", result.at_most)
    target = ", ".join(f"{sign} {bound}x" for sign, bound in bounds if bound is not None)
    return f"{line}  {target:<9} {'met' if result.met else 'MISSED'}"


if __name__ == "__main__":
    sys.exit(main())
