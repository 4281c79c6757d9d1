import torch
from accelerate import Accelerator
from common import Ledger, Net, loaders

accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)
model = Net()
optimizer = Ledger.follow(torch.optim.SGD(model.parameters(), 0.01))
model, optimizer, train, validation = accelerator.prepare(model, optimizer, *loaders())
for _ in range(1000):
    model.train()
    for batch in train:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()
    model.eval()
    for batch in validation:
        with torch.no_grad():
            model(**batch)
