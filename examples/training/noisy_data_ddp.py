"""Two samples hold Inf. One rank meets them, and both ranks must skip that step together."""

import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import nanhunt


def sensor_readings():
    readings = torch.randn(320, 10)
    labels = readings[:, :3].argmax(1)
    readings[197, 4] = readings[203, 0] = torch.inf
    return [{"id": f"sensor-{row}", "x": readings[row], "y": labels[row]} for row in range(320)]


def train(rank, meeting_place):
    dist.init_process_group("gloo", meeting_place, world_size=2, rank=rank)
    torch.manual_seed(0)
    data = sensor_readings()
    loader = DataLoader(data, batch_size=8, sampler=DistributedSampler(data, shuffle=False))
    model = DistributedDataParallel(nn.Sequential(nn.Linear(10, 32), nn.BatchNorm1d(32), nn.GELU(), nn.Linear(32, 3)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    watch = nanhunt.watch(model, optimizer, on_failure="skip")
    for batch in loader:
        with watch.step(batch, ids=batch["id"]):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(batch["x"]), batch["y"])
            loss.backward()
            optimizer.step()
    print(f"rank {rank} finished with loss {loss.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(train, (Path(folder, "meet").as_uri(),), nprocs=2)
