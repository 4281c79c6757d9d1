import deepspeed
import torch
from common import Ledger, Net, Rows

torch.distributed.init_process_group("gloo")
model = Net()
groups = [{"params": [weight for weight in model.parameters() if weight.dim() == dim]} for dim in (1, 2)]
config = {
    "train_micro_batch_size_per_gpu": 4,
    "gradient_accumulation_steps": 2,
    "zero_optimization": {"stage": 2},
}
engine, _, loader, _ = deepspeed.initialize(
    model=model, optimizer=torch.optim.AdamW(groups, 0.01), training_data=Rows(37), config=config
)
for _ in range(10_000):
    for batch in loader:
        engine.backward(engine(**batch)["loss"])
        if engine.is_gradient_accumulation_boundary():
            Ledger.updated()
        engine.step()
