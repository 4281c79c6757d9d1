import torch
from common import Ledger
from fastai.callback.core import Callback
from fastai.data.core import DataLoaders, TfmdDL
from fastai.learner import Learner


class Count(Callback):
    def after_step(self):
        Ledger.samples = len(self.xb[0])
        Ledger.updated()


loaders = (
    TfmdDL([(torch.randn(4), torch.randn(1)) for _ in range(rows)], bs=4, num_workers=0) for rows in (37, 10)
)
Learner(DataLoaders(*loaders), torch.nn.Linear(4, 1), torch.nn.functional.mse_loss, cbs=Count()).fit(1000)
