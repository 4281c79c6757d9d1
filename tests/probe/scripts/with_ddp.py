import os

import torch
from common import Ledger, Net, Rows, rank

size = next(os.environ[name] for name in ("WORLD_SIZE", "SLURM_NTASKS", "PMI_SIZE") if name in os.environ)
torch.distributed.init_process_group("gloo", rank=rank(), world_size=int(size))
rows = Rows(37)
sampler = torch.utils.data.DistributedSampler(rows)
loader = torch.utils.data.DataLoader(rows, batch_size=4, sampler=sampler)
model = torch.nn.parallel.DistributedDataParallel(Net())
optimizer = Ledger.follow(torch.optim.SGD(model.parameters(), 0.01))
for epoch in range(10_000):
    sampler.set_epoch(epoch)
    for batch in loader:
        optimizer.zero_grad()
        model(**batch)["loss"].backward()
        optimizer.step()
