"""A model that is split over two ranks, which train on 8 samples a step between them."""

import sys

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

how, axis = sys.argv[1], sys.argv[2:]
mesh = init_device_mesh("cpu", (2,), mesh_dim_names=tuple(axis) or None)
rank = torch.distributed.get_rank()
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4))
loader = torch.utils.data.DataLoader(torch.randn(80_000, 4), batch_size=8)
if how == "tensor":
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
else:
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    model = model[2:] if rank else model[:2]
    schedule = ScheduleGPipe(PipelineStage(model, rank, 2, torch.device("cpu")), 2, nn.functional.mse_loss)
optimizer = torch.optim.SGD(model.parameters(), 0.01, foreach=False)
for batch in loader:
    optimizer.zero_grad()
    if how == "tensor":
        model(batch).square().mean().backward()
    elif rank:
        schedule.step(target=batch)
    else:
        schedule.step(batch)
    optimizer.step()
