import numpy as np
import torch
import webdataset
from common import Ledger, Net

with webdataset.TarWriter("rows.tar") as shard:
    for key in range(37):
        shard.write({"__key__": str(key), "x.npy": np.ones(4, "float32"), "y.npy": np.ones(1, "float32")})
rows = webdataset.WebDataset("rows.tar", shardshuffle=False).decode().to_tuple("x.npy", "y.npy").batched(4)
model = Net()
optimizer = Ledger.follow(torch.optim.SGD(model.parameters(), 0.01))
for _ in range(1000):
    for x, labels in webdataset.WebLoader(rows, batch_size=None):
        optimizer.zero_grad()
        model(x, labels)["loss"].backward()
        optimizer.step()
