import lightning
import torch
from common import Ledger, Net, Rows


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def training_step(self, batch):
        return self.net(**batch)["loss"]

    def configure_optimizers(self):
        return Ledger.follow(torch.optim.Adam(self.parameters(), 0.01))


trainer = lightning.Trainer(accelerator="cpu", strategy="ddp", devices=1, num_nodes=2, max_epochs=1000)
trainer.fit(Task(), torch.utils.data.DataLoader(Rows(37), batch_size=4))
