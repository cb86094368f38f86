"""Run by test_distributed.py: two gloo ranks, in which rank 1 alone meets trouble. Each rank saves what it saw."""

import copy
import sys
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel

import nanhunt
from tests.capture.situations import Net, make_batch

SCENARIOS = ("skip", "raise", "scaler", "no_sync", "loss only", "after the cap", "two updates")


def train(scenario, rank, folder):
    torch.manual_seed(0)
    net = Net()
    model = DistributedDataParallel(net, find_unused_parameters=scenario == "raise")
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**19, enabled=scenario == "scaler")
    on_failure = "raise" if scenario == "raise" else "skip"
    watch = nanhunt.watch(net, optimizer, folder, scaler, on_failure, max_captures=1)
    bad_steps = {8, 9} if scenario == "after the cap" else {8}
    states, raised = [], []
    for index in range(12):
        batch = make_batch(2 * index + rank)
        is_bad = rank == 1 and index in bad_steps
        if is_bad and scenario != "loss only":
            batch["x"][3, 0] = torch.inf
        updates = scenario != "no_sync" or index % 2
        try:
            with watch.step(batch), nullcontext() if updates else model.no_sync():
                for _ in range(1 + (scenario == "two updates")):
                    with torch.autocast("cpu", torch.float16, enabled=scenario == "scaler"):
                        loss = F.mse_loss(model(batch["x"]), batch["y"])
                    if is_bad and scenario == "loss only":
                        loss = loss + torch.inf
                    scaler.scale(loss).backward()
                    dist.all_reduce(loss.detach().clone())  # as for a log line
                    if updates:
                        scaler.step(optimizer)
                        scaler.update()
                        optimizer.zero_grad()
        except nanhunt.NonFiniteStep as error:
            raised.append(str(error))
        states.append(copy.deepcopy([dict(net.named_parameters()), optimizer.state_dict()["state"]]))
    finite = all(buffer.isfinite().all() for buffer in net.buffers())
    return {
        "states": states,
        "raised": raised,
        "failures": watch.failures,
        "finite": finite,
        "scale": scaler.get_scale(),
    }


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    torch.set_num_threads(1)
    dist.init_process_group("gloo", (folder / "meet").as_uri(), timedelta(seconds=120), world_size=2, rank=rank)
    torch.save({name: train(name, rank, folder / name) for name in SCENARIOS}, folder / f"seen{rank}.pt")
    dist.destroy_process_group()
