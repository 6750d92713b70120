"""Groups of gloo ranks, each in a process of its own, that take commands from a test."""

import os
import traceback

import torch
import torch.distributed as dist

import p2psync
from tests.support import preloading


def main(kind, pipe, rank, size, store):
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "DS_ACCELERATOR": "cpu"}
    torch.set_num_threads(1)
    if kind.needs_a_group or size > 1:
        os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(size)}
        os.environ["LOCAL_WORLD_SIZE"] = str(size)
        dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=size)
    with p2psync.Node(listen="127.0.0.1:0") as node:
        me = kind(node, pipe)
        while True:
            method, args, options = pipe.recv()
            try:
                pipe.send(getattr(me, method)(*args, **options))
            except Exception:
                pipe.send(Crash(traceback.format_exc()))


class Crash(Exception):
    pass


class Side:
    """Calling a method calls it on all ranks, and gives their results."""

    def __init__(self, context, kind, store, size):
        self.pipes, theirs = zip(*(context.Pipe() for _ in range(size)), strict=True)
        self.processes = [
            context.Process(target=main, args=(kind, pipe, rank, size, store), daemon=True)
            for rank, pipe in enumerate(theirs)
        ]
        self.unanswered = 0
        for process, pipe in zip(self.processes, theirs, strict=True):
            process.start()
            pipe.close()

    def start(self, method, *args, **options):
        self.unanswered += 1
        self.send((method, args, options))

    def send(self, message):
        for pipe in self.pipes:
            pipe.send(message)

    def receive(self):
        messages = []
        for pipe in self.pipes:
            messages.append(pipe.recv())
            if isinstance(messages[-1], Crash):
                raise messages[-1]
        return messages

    def results(self):
        results = self.receive()
        self.unanswered -= 1
        return results

    def tell(self, message=None):
        self.send(message)
        return self.results()

    def end(self):
        for process in self.processes:
            process.kill()
            process.join()

    def __getattr__(self, method):
        def call(*args, **options):
            self.start(method, *args, **options)
            return self.results()

        return call


def sides_of(kind, tmp_path_factory):
    """For a fixture: a function from a size and a name to that group, started when it is first asked for."""
    context = preloading(kind.__module__, "p2psync._training", "torch._dynamo")
    sides = {}

    def get(size, name=""):
        if (size, name) in sides and sides[size, name].unanswered:  # a test has failed
            sides.pop((size, name)).end()
        if (size, name) not in sides:
            sides[size, name] = Side(context, kind, tmp_path_factory.mktemp("ranks") / "store", size)
        return sides[size, name]

    yield get
    for side in sides.values():
        side.end()
