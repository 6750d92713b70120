"""`python -m tests.soak`: transfers under faults, of which none may be wrong, torn or hung, or leak anything."""

import argparse
import collections
import resource
import time

from tests.soak.campaign import Campaign
from tests.soak.faults import FAULTS
from tests.soak.scenarios import SCENARIOS


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--transfers", type=int, default=5000, help="one for each receiver; default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    parser.add_argument("--arenas", type=int, default=10, help="how many run side by side; default: %(default)s")
    parser.add_argument("--scenario", choices=SCENARIOS, action="append", help="only this one; may be repeated")
    parser.add_argument("--fault", choices=FAULTS, action="append", help="only this first fault; may be repeated")
    return parser.parse_args()


def print_table(outcomes, column, names):
    for name in names:
        counts = collections.Counter()
        for key, count in outcomes.items():
            counts[key[2]] += count * (key[column] == name)
        print(f"{name:<16}", ", ".join(f"{count} {outcome}" for outcome, count in (+counts).most_common()))
    print()


def main():
    args, began = parse_arguments(), time.monotonic()
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 16384), most))  # for the proxies
    scenarios, faults = args.scenario or list(SCENARIOS), args.fault or list(FAULTS)
    if all(set(faults) <= set(SCENARIOS[name].immune) for name in scenarios):
        return "error: these faults have nothing to act on in these scenarios. Choose others."
    campaign = Campaign(args.seed, args.transfers, scenarios, faults)
    campaign.run(args.arenas)
    print_table(campaign.outcomes, 0, scenarios)
    print_table(campaign.outcomes, 1, faults)
    for what in campaign.usage[0][0] if campaign.usage else ():
        print(f"Most that a peer gained: {max(after[what] - before[what] for before, after in campaign.usage)} {what}")
    kept, seconds = campaign.outcomes.total(), time.monotonic() - began
    print(f"{kept} transfers in {campaign.trials} trials kept the promise, in {seconds:.0f} s.")
    print(f"Failures: {campaign.failures}")
    return campaign.failures > 0


if __name__ == "__main__":
    raise SystemExit(main())
