"""DistributedDataParallel with phases that sleep. SLOW names rank 1's slower phase, and TROUBLE what befalls it."""

import os
import random
import signal
import time

import torch

torch.distributed.init_process_group("gloo")
rank, slow, trouble = torch.distributed.get_rank(), os.environ.get("SLOW"), os.environ.get("TROUBLE")
lengths = random.Random(rank)


def work(phase):
    extra = 0.012 * (rank == 1 and slow == phase)
    if slow == "varying" and phase == "forward":
        extra = lengths.choice([0, 0.04])
    time.sleep(0.005 + extra)


class Backward(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        work("backward")
        return gradient


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))

    def forward(self, x):
        work("forward")
        return Backward.apply(self.layers(x)).square().mean()


def collate(rows):
    work("loader_wait")
    return torch.stack(rows)


model = torch.nn.parallel.DistributedDataParallel(Net())
if rank == 1 and trouble == "set-up":
    raise FileNotFoundError("no data here")
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step, batch in enumerate(torch.utils.data.DataLoader(torch.randn(100_000, 4), 4, collate_fn=collate)):
    if rank == 1 and step == 8:
        if trouble == "error":
            raise ValueError("a bad sample")
        if trouble == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if trouble == "hang":
            time.sleep(600)
    loss = model(batch)
    loss.backward()
    optimizer.step()
    work("other")
    torch.distributed.all_reduce(loss.detach())
    with open("best.pt", "w") as file:
        file.write("overwritten")
