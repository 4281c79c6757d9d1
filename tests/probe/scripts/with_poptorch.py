import os
import time

import poptorch
import torch
from common import Ledger, seconds


class Model(torch.nn.Linear):
    def forward(self, x):
        return poptorch.identity_loss(super().forward(x).square().mean(), reduction="none")


options = poptorch.Options().deviceIterations(2)
options.Training.gradientAccumulation(3)
mode = poptorch.DataLoaderMode[os.environ.get("MODE", "Sync")]
rows = torch.utils.data.TensorDataset(torch.randn(100, 4))
loader = poptorch.DataLoader(options, rows, batch_size=2, mode=mode)
model = Model(4, 1)
training = poptorch.trainingModel(model, options, poptorch.optim.SGD(model.parameters(), 0.01))
for _ in range(1000):
    for (x,) in loader:
        time.sleep(seconds("FORWARD_SECONDS"))
        training(x)
        Ledger.samples = len(x)
        Ledger.updated()
