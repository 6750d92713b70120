"""Seeded random programs of collectives and messages, on views of a few buffers that overlap at random."""

import random

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

STEPS = 25
ORDERED = [ReduceOp.SUM, ReduceOp.MIN, ReduceOp.MAX]
# Integers wrap round alike in any order of adding, and whole floats are added exactly.
OPS = {
    torch.float64: ORDERED,
    torch.int64: [*ORDERED, ReduceOp.PRODUCT, ReduceOp.BXOR],
    torch.uint8: [*ORDERED, ReduceOp.BAND, ReduceOp.BOR],
}
KINDS = [
    *("all_reduce", "all_reduce_coalesced", "reduce", "broadcast", "all_gather", "all_gather_into_tensor"),
    *("gather", "scatter", "reduce_scatter_tensor", "all_to_all_single", "barrier", "message", "ring"),
]


def view(rng, memory, count, is_contiguous=False):
    step = 1 if is_contiguous else rng.choice([1, 1, 2, 3])
    start = rng.randrange(len(memory) - count * step + 1)
    return memory[start : start + count * step : step]


def draw(rng, memories, size, me, longest):
    """What one step gives to a rank: the tensor that it reads, the one that it writes, and the call that takes them.

    Every rank draws the same numbers.
    """
    kind, memory = rng.choice(KINDS), rng.choice(memories)
    count, op = rng.choice([1, 2, 5, longest]), rng.choice(OPS[memory.dtype])
    if kind == "reduce_scatter_tensor" and torch.__version__ < "2.7":  # whose gloo adds, whatever it is told
        op = ReduceOp.SUM
    root, other = rng.sample(range(size), 2)
    one, two, many = view(rng, memory, count), view(rng, memory, count), view(rng, memory, count * size)
    flat, tag, is_root = view(rng, memory, count * size, is_contiguous=True), rng.randrange(3), me == root
    splits = [[rng.randrange(count + 1) for _ in range(size)] for _ in range(size)]
    sent, received = splits[me], [row[me] for row in splits]

    def ring(x, y, group, async_op):
        ops = [dist.P2POp(dist.isend, x, None, group, tag, group_peer=(me + 1) % size)]
        return dist.batch_isend_irecv([*ops, dist.P2POp(dist.irecv, y, None, group, tag, group_peer=(me - 1) % size)])

    def message(x, y, group, async_op):
        if is_root:
            return dist.isend(x, group=group, tag=tag, group_dst=other)
        return dist.irecv(y, group=group, tag=tag, group_src=root) if me == other else None

    def rows(tensor):
        return list(tensor.chunk(size))

    return kind, *{
        "all_reduce": (one, one, lambda x, y, **on: dist.all_reduce(y, op, **on)),
        "all_reduce_coalesced": (many, many, lambda x, y, **on: dist.all_reduce_coalesced(rows(y), op, **on)),
        "reduce": (one, one if is_root else None, lambda x, y, **on: dist.reduce(x, op=op, group_dst=root, **on)),
        "broadcast": (one, one, lambda x, y, **on: dist.broadcast(y, group_src=root, **on)),
        "all_gather": (one, many, lambda x, y, **on: dist.all_gather(rows(y), x, **on)),
        "all_gather_into_tensor": (one, flat, lambda x, y, **on: dist.all_gather_into_tensor(y, x, **on)),
        "gather": (one, many, lambda x, y, **on: dist.gather(x, rows(y) if is_root else None, group_dst=root, **on)),
        "scatter": (many, one, lambda x, y, **on: dist.scatter(y, rows(x) if is_root else None, group_src=root, **on)),
        "reduce_scatter_tensor": (many, one, lambda x, y, **on: dist.reduce_scatter_tensor(y, x, op, **on)),
        "all_to_all_single": (
            many[: sum(sent)],
            flat[: sum(received)],
            lambda x, y, **on: dist.all_to_all_single(y, x, received, sent, **on),
        ),
        "barrier": (one, None, lambda x, y, **on: dist.barrier(**on)),
        "message": (one, two, message),
        "ring": (one, two, ring),
    }[kind]


def wait(works):
    for work in works if isinstance(works, list) else [works] * (works is not None):
        work.wait()


def run(seed, groups, *, is_reference):
    """`groups` maps ranks to their group. Returns this rank's buffers at the end.

    Gloo keeps no order and misreads strides, so as the reference it gets copies, and is waited for after each call.
    """
    rng, rank, longest = random.Random(seed), dist.get_rank(), 7 if seed % 10 else 70_001
    numbers = torch.Generator().manual_seed(100 * seed + rank)
    memories = [torch.randint(100, [13 * longest], generator=numbers).to(dtype) for dtype in OPS]
    works, messages = [], None
    for _ in range(STEPS):
        ranks, is_async = rng.choice(list(groups)), rng.random() < 0.8
        me = ranks.index(rank) if rank in ranks else 0
        kind, source, target, call = draw(rng, memories, len(ranks), me, longest)
        if rank not in ranks:
            continue
        if is_reference:
            x = source.clone(memory_format=torch.contiguous_format)
            y = x if target is source or target is None else target.clone(memory_format=torch.contiguous_format)
            wait(call(x, y, group=groups[ranks], async_op=True))
            if target is not None:
                target.copy_(y)
        elif kind in ("message", "ring"):  # these keep no order among themselves
            wait(messages)
            messages = call(source, target, group=groups[ranks], async_op=True)
        else:
            works.append(call(source, target, group=groups[ranks], async_op=is_async))
    for work in [messages, *works]:
        wait(work)
    return memories
