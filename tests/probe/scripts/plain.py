import os

import torch
from common import Ledger, Net, loaders

torch.manual_seed(0)
train, validation = loaders(shuffle=True, num_workers=int(os.environ.get("WORKERS", 0)))
model = Net()
optimizer = Ledger.follow(torch.optim.Adam(model.parameters(), 0.01))
try:
    for epoch in range(int(os.environ.get("EPOCHS", 1000))):
        model.train()
        for at, batch in enumerate(train, 1):
            model(**batch)["loss"].backward()
            if at % 3 == 0 or at == len(train):
                optimizer.step()
                optimizer.zero_grad()
        print("epoch", epoch, "of the script")
        torch.save(model.state_dict(), f"weights.{epoch % 100}.pt")
        model.eval()
        for batch in validation:
            with torch.no_grad():
                model(**batch)
finally:
    open("finally", "w").close()
