"""What can befall a transfer. Each fault is given a trial that has yet to begin, and the time at which to strike."""

import functools
import resource
import signal

from tests.support import MIB

FAULTS = {}


def fault(plan):
    FAULTS[plan.__name__] = plan
    return plan


def _kill(trial, at, hosts):
    trial.replace(victim := trial.rng.choice(hosts))
    trial.outage(at, functools.partial(trial.kill, victim), functools.partial(trial.revive, victim), [victim])


@fault
def kill_donor(trial, at):
    _kill(trial, at, trial.donors)


@fault
def kill_receiver(trial, at):
    trial.on_disk = True
    _kill(trial, at, trial.receivers)


def _freeze(trial, at, hosts):
    victim = trial.rng.choice(hosts)

    def stop():
        victim.process.signal(signal.SIGSTOP)
        trial.frozen.add(victim)

    def go_on():
        victim.process.signal(signal.SIGCONT)

    trial.outage(at, stop, go_on, [victim], harmless_if_brief=True)


@fault
def freeze_donor(trial, at):
    _freeze(trial, at, trial.donors)


@fault
def freeze_receiver(trial, at):
    _freeze(trial, at, trial.receivers)


@fault
def reset(trial, at):
    for proxy in trial.proxies:
        trial.at(at, proxy.reset)


@fault
def black_hole(trial, at):
    """Nothing comes back from whoever is dialled."""
    for proxy in trial.proxies:
        trial.outage(at, functools.partial(setattr, proxy, "freeze_at", 0), proxy.thaw, trial.hosts, True)


@fault
def corruption(trial, at):
    direction = trial.rng.randrange(2)
    reach = trial.rng.choice([50, 600, MIB // 2 if direction else 2000])
    for proxy in trial.proxies:
        distances = [trial.rng.randrange(reach) for _ in range(trial.rng.randint(1, 2))]
        trial.at(at, functools.partial(proxy.flip, direction, distances))
        trial.mend.callback(proxy._flips[direction].clear)


@fault
def restart_relay(trial, at):
    """The donors have no port, and the receivers' ports answer nobody, so the relay is the only way."""
    for donor in trial.donors:
        trial.replace(donor, listen=None, announce=None)
    trial.relayed = True
    for host in set(trial.hosts) - set(trial.donors):
        trial.mend.enter_context(host.refusing())
    trial.outage(at, trial.arena.relay.kill, trial.arena.relay.start, trial.hosts)


def _limit(trial, at, victim, begin, end):
    """Half the time it is there from the start, which is when threads and descriptors are needed most."""
    trial.outage(trial.rng.choice([-1, at]), begin, end, [victim])


@fault
def full_disk(trial, at):
    victim, size, what = trial.rng.choice(trial.receivers), trial.rng.randrange(2 * MIB), resource.RLIMIT_FSIZE
    trial.on_disk = True
    _limit(trial, at, victim, lambda: victim.process.limit(what, size), lambda: victim.process.limit(what))


@fault
def few_descriptors(trial, at):
    victim, spare, what = trial.rng.choice(trial.hosts), trial.rng.randrange(-3, 6), resource.RLIMIT_NOFILE

    def begin():
        victim.process.limit(what, victim.process.count("fd") + spare)

    _limit(trial, at, victim, begin, lambda: victim.process.limit(what))


@fault
def few_threads(trial, at):
    """A node at rest has one thread beside the main one."""
    victim, count = trial.rng.choice(trial.hosts), trial.rng.randrange(2, 7)
    _limit(trial, at, victim, lambda: victim.process.limit_threads(count), lambda: victim.process.limit_threads())


@fault
def clock_jump(trial, at):
    for victim in trial.rng.sample(trial.hosts, trial.rng.randint(1, len(trial.hosts))):
        trial.at(at, lambda victim=victim: victim.process.jump_clocks())
        trial.harmed.add(victim)  # a handshake has a deadline


@fault
def ctrl_c(trial, at):
    trial.harmed.add(victim := trial.rng.choice(trial.receivers))
    trial.at(at, lambda: victim.process.signal(signal.SIGINT))


@fault
def raising_handler(trial, at):
    """A receiver's own thread mostly waits, so this is aimed at one of its calls, and not at a time."""
    trial.harmed.add(victim := trial.rng.choice(trial.receivers))
    moment = trial.rng.randint(1, trial.arena.moments[trial.name])
    trial.options[victim]["aim"] = trial.rng.choice([signal.SIGTERM, signal.SIGALRM]), moment


@fault
def timeout(trial, at):
    trial.harmed.add(victim := trial.rng.choice(trial.receivers))
    trial.options[victim]["timeout"] = at / (1 + trial.scenario.later_versions) / 2


@fault
def new_versions(trial, at):
    for _ in range(trial.rng.randint(1, 3)):
        trial.publish_at(at)
