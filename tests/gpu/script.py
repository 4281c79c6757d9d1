"""A training script for the simulated GPU."""

TEMPLATE = """\
import time
import torch
from torch.utils.data import DataLoader
from tests.gpu import simulator

simulator.install()
simulator.allocate({percent})


class Rows(list):
    def __getitem__(self, index):
        time.sleep({load} / 2)
        return list.__getitem__(self, index)


class Model(torch.nn.Linear):
    def forward(self, rows):
        simulator.launch({kernel})
        return super().forward(rows).square().mean()


torch.manual_seed(0)
model = Model(2, 1).to("cuda")
optimizer = torch.optim.SGD(model.parameters(), 0.01)


def step(batch):
    loss = model(batch.to("cuda"))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss


{setup}
for batch in DataLoader(Rows(torch.randn(20_000, 2)), batch_size=2):
    loss = step(batch)
    {after_step}
"""


def script(kernel, load=0.0, percent=10, setup="", after_step="pass"):
    """`kernel` is a step's seconds on the device, and `load` those in the loader."""
    return TEMPLATE.format(kernel=kernel, load=load, percent=percent, setup=setup, after_step=after_step)
