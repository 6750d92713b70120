"""Two torchft replicas train together. One is killed, starts afresh, and heals from the other through p2psync.

Needs `pip install ".[torchft]"`. torchft's own servers listen on every interface.
"""

from __future__ import annotations

import hashlib
import multiprocessing
import os
import secrets
import time
from datetime import timedelta
from multiprocessing.connection import Connection

import torch
import torch.distributed as dist
from torch import nn
from torchft import DistributedDataParallel, Manager, Optimizer, ProcessGroupGloo
from torchft.coordination import LighthouseServer

from p2psync.torchft import Transport

KILL_AT, STEPS_AFTER = 5, 5
TIMEOUT = timedelta(seconds=20)


def train(replica: int, lighthouse: str, news: Connection) -> None:
    torch.manual_seed(time.time_ns())  # every replica starts with other weights, and sees other data
    model = nn.Sequential(nn.Linear(64, 1024), nn.GELU(), nn.Linear(1024, 1024), nn.GELU(), nn.Linear(1024, 64))
    adam = torch.optim.AdamW(model.parameters())

    def state_dict() -> dict:
        return {"model": model.state_dict(), "optimizer": adam.state_dict()}

    def load_state_dict(state: dict) -> None:
        model.load_state_dict(state["model"])
        adam.load_state_dict(state["optimizer"])
        report = transport.last_report
        print(f"replica {replica} healed to step {report.step}: {report.total_bytes:,} bytes", flush=True)

    transport = Transport(state_dict=state_dict, listen="127.0.0.1:0")
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    manager = Manager(
        pg=ProcessGroupGloo(timeout=TIMEOUT),
        load_state_dict=load_state_dict,
        state_dict=state_dict,
        checkpoint_transport=transport,
        min_replica_size=1,
        replica_id=f"replica{replica}",
        rank=0,
        world_size=1,
        hostname="127.0.0.1",
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=lighthouse,
        timeout=TIMEOUT,
    )
    wrapped, optimizer = DistributedDataParallel(manager, model), Optimizer(manager, adam)
    while True:
        optimizer.zero_grad()
        batch = torch.randn(16, 64)
        nn.functional.mse_loss(wrapped(batch), batch).backward()
        optimizer.step()
        tensors = [*model.parameters(), *(t for state in adam.state.values() for _, t in sorted(state.items()))]
        digest = hashlib.sha256(b"".join(tensor.detach().numpy().tobytes() for tensor in tensors)).hexdigest()
        news.send((manager.current_step(), manager.num_participants(), digest))
        time.sleep(0.1)


def main() -> None:
    os.environ["P2PSYNC_KEY"] = secrets.token_hex(32)  # the same on every replica, and so not in the metadata
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    lighthouse = LighthouseServer(bind="127.0.0.1:0", min_replicas=1, join_timeout_ms=1000, heartbeat_timeout_ms=2000)
    address = f"http://127.0.0.1:{lighthouse.address().rpartition(':')[2]}"
    context = multiprocessing.get_context("spawn")

    def start(replica: int) -> tuple[multiprocessing.Process, Connection]:
        ours, theirs = context.Pipe()
        process = context.Process(target=train, args=(replica, address, theirs), daemon=True)
        process.start()
        theirs.close()
        return process, ours

    def after_steps_together(news: Connection, count: int) -> tuple[int, str]:
        while count:
            step, participants, digest = news.recv()
            count -= participants == 2
        return step, digest

    (survivor, survivors_news), (victim, news) = start(0), start(1)
    step, _ = after_steps_together(news, KILL_AT)
    victim.kill()
    print(f"replica 1 was killed at step {step}", flush=True)
    reborn, news = start(1)
    step, digest = after_steps_together(news, STEPS_AFTER)
    while (report := survivors_news.recv())[0] < step:
        pass
    for process in (survivor, reborn):
        process.kill()
    lighthouse.shutdown()
    if report[2] != digest:
        raise SystemExit(f"at step {step} the replicas differ")
    print(f"at step {step} the replicas are bit-identical, in weights and optimizer state")


if __name__ == "__main__":
    main()
