"""`python -m tests.docs.python_blocks PAGE...` runs their Python blocks, among the names that they take as given."""

import contextlib
import os
import sys
import threading
from pathlib import Path

import torch

import p2psync
from tests.distributed.ranks import take_seat
from tests.docs.pages import fragments


class Enough(Exception):
    """Ends a block that would run for ever."""


class Model(torch.nn.Linear):
    def forward(self, batch):
        return type("Output", (), {"loss": super().forward(batch).square().mean()})


def new_run():
    model = Model(4, 4)
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def enough(*_):
    raise Enough


def given(block, stack):
    """A peer to fetch from, which serves what the block expects of it, and the block's own objects."""
    donor, node = (stack.enter_context(p2psync.Node()) for _ in range(2))
    theirs = new_run()
    if 'include="model"' in block:
        p2psync.TrainingSync(donor, **theirs)
    else:
        donor.publish(theirs["model"].state_dict())
    names = {"p2psync": p2psync, "node": node, "donor": donor, "evaluate": enough, **new_run()}
    names |= dict.fromkeys(["ticket", "donor_ticket"], donor.ticket)
    names["receiver_ticket"] = node.ticket
    if "init_process_group" in block:
        start_other_rank(donor, node, stack, is_first="join=" in block)
    for word, more in (("lightning", for_lightning), ("torchft", for_torchft), ("cuda", for_cuda)):
        if word in block:
            names |= more(stack)
    return names


def start_other_rank(donor, node, stack, *, is_first):
    arguments = (donor, None, 2) if is_first else (donor, node.ticket)
    threading.Thread(target=take_seat, args=arguments, daemon=True).start()
    stack.callback(torch.distributed.destroy_process_group)


def for_lightning(stack):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = Model(4, 4)

        def training_step(self, batch, number):
            return self.layer(batch).loss if number < 2 else enough()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    return {"model": Module(), "loader": torch.utils.data.DataLoader(torch.ones(8, 4), 2), "peers": None}


def for_torchft(stack):
    from torchft import ProcessGroupGloo
    from torchft.coordination import LighthouseServer

    lighthouse = LighthouseServer(bind="127.0.0.1:0", min_replicas=1)
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    options = {"pg": ProcessGroupGloo(), "load_state_dict": enough, "min_replica_size": 1, "rank": 0, "world_size": 1}
    options |= {"hostname": "127.0.0.1", "store_addr": "127.0.0.1", "store_port": store.port}
    options["lighthouse_addr"] = f"http://127.0.0.1:{lighthouse.address().rpartition(':')[2]}"
    return {"state_dict": dict, "manager_options": options, "servers": (lighthouse, store)}


def for_cuda(stack):
    import pytest

    from tests.staging import fixtures

    fixture = fixtures.fake_driver.__wrapped__(stack.enter_context(pytest.MonkeyPatch.context()))
    next(fixture)
    return {"fixture": fixture}


if __name__ == "__main__":
    for page in map(Path, sys.argv[1:]):
        for block in fragments(page):
            with contextlib.ExitStack() as stack, contextlib.suppress(Enough):
                names = given(block, stack)
                try:
                    exec(compile(block, page, "exec"), names)
                finally:
                    for node in names.values():
                        if isinstance(node, p2psync.Node):
                            node.close()
            print("ran a block", flush=True)
    os._exit(0)  # hivemind's and torchft's servers were never shut down
