import torch
from common import Ledger, Net, Rows
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

torch.distributed.init_process_group("gloo")
rows = Rows(37)
loader = torch.utils.data.DataLoader(rows, batch_size=4, sampler=torch.utils.data.DistributedSampler(rows))
model = fully_shard(Net(), mesh=init_device_mesh("cpu", (2,)))
optimizer = Ledger.follow(torch.optim.AdamW(model.parameters(), 0.01))
for _ in range(10_000):
    for at, batch in enumerate(loader, 1):
        model(**batch)["loss"].backward()
        if at % 2 == 0 or at == len(loader):
            optimizer.step()
            optimizer.zero_grad()
