import torch
from common import Ledger, Net, Rows
from transformers import Trainer, TrainingArguments

model = Net()
arguments = TrainingArguments(
    "out",
    use_cpu=True,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=3,
    num_train_epochs=1000,
    eval_strategy="steps",
    eval_steps=3,
    save_strategy="no",
    report_to=[],
)
optimizer = Ledger.follow(torch.optim.AdamW(model.parameters(), 0.01))
Trainer(model, arguments, train_dataset=Rows(37), eval_dataset=Rows(10), optimizers=(optimizer, None)).train()
