"""A user's dataset and models for the simulated GPU."""

import torch

from tests.gpu import simulator

KERNEL_SECONDS = 0.05


class Data(list):
    def __init__(self, config):
        super().__init__(torch.ones(64, 2))


class Model(torch.nn.Linear):
    def __init__(self, config):
        super().__init__(2, 1)
        self.percent = config["workload"]["params"].get("percent", 10)

    def forward(self, values):
        simulator.allocate(self.percent)
        self.percent = 0
        simulator.launch(KERNEL_SECONDS)
        return super().forward(values).mean()


class WithModelOutput(Model):
    def forward(self, values):
        from transformers.modeling_outputs import SequenceClassifierOutput

        return SequenceClassifierOutput(logits=super().forward(values))
