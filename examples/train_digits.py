"""An ordinary training script. Measure it with: ipubench watch -- python examples/train_digits.py"""

import torch
from digits import Digits, Reader
from torch.utils.data import DataLoader, Subset

torch.manual_seed(0)
digits = Digits({"train_dataset": {"random_seed": 0}})
training = DataLoader(Subset(digits, range(1000)), batch_size=16, shuffle=True)
validation = DataLoader(Subset(digits, range(1000, 1100)), batch_size=50)
model = Reader({"workload": {"params": {}}})
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

for epoch in range(5):
    model.train()
    for images, labels in training:
        optimizer.zero_grad()
        model(images, labels).backward()
        optimizer.step()
    model.eval()
    with torch.no_grad():
        losses = [model(images, labels) for images, labels in validation]
    print(f"epoch {epoch}: validation loss {sum(losses) / len(losses):.3f}")
