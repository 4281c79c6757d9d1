import lightning
import torch
from common import Ledger, Net, loaders


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def training_step(self, batch):
        return self.net(**batch)["loss"]

    def validation_step(self, batch):
        self.log("loss", self.net(**batch)["loss"])

    def configure_optimizers(self):
        return Ledger.follow(torch.optim.Adam(self.parameters(), 0.01))


trainer = lightning.Trainer(
    accelerator="cpu", max_epochs=1000, accumulate_grad_batches=3, val_check_interval=5
)
trainer.fit(Task(), *loaders())
