"""`python -m tests.soak`: the long fault campaign."""

import argparse
import collections
from concurrent.futures import ThreadPoolExecutor

from tests.soak import campaign

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--transfers", type=int, default=1040, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="of the first arena; default: %(default)s")
    parser.add_argument("--arenas", type=int, default=8, help="run side by side; default: %(default)s")
    args = parser.parse_args()
    seeds, each = range(args.seed, args.seed + args.arenas), -(-args.transfers // args.arenas)
    total = collections.Counter()
    with ThreadPoolExecutor(args.arenas) as pool:
        runs = [pool.submit(campaign.run, seed, each) for seed in seeds]
    for seed, run in zip(seeds, runs, strict=True):
        if error := run.exception():
            print(f"seed {seed} FAILED: {error!r}", *getattr(error, "__notes__", ()), sep="\n")
            continue
        outcomes, before, after = run.result()
        total += outcomes
        for side, amounts in after.items():
            print(
                f"seed {seed}, {side}:", ", ".join(f"{what} {before[side][what]} -> {n}" for what, n in amounts.items())
            )
    for fault in campaign.FAULTS:
        print(
            f"{fault:<16}", ", ".join(f"{n} {outcome}" for (first, outcome), n in total.most_common() if first == fault)
        )
    print(f"{total.total()} transfers kept the promise.")
    raise SystemExit(any(run.exception() for run in runs))
