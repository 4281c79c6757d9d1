"""Trains a small character-level GPT on one text file."""

import argparse
import math
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, default="data/input.txt")
parser.add_argument("--output", type=Path, default="output")
parser.add_argument("--max-steps", type=int, default=2000)
parser.add_argument("--batch-size", type=int, default=8)
parser.add_argument("--accumulation", type=int, default=2)
parser.add_argument("--block-size", type=int, default=64)
parser.add_argument("--width", type=int, default=192)
parser.add_argument("--layers", type=int, default=4)
parser.add_argument("--heads", type=int, default=4)
parser.add_argument("--lr", type=float, default=1e-3)
parser.add_argument("--eval-interval", type=int, default=50)
parser.add_argument("--eval-batches", type=int, default=10)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

torch.manual_seed(args.seed)
device = "cuda" if torch.cuda.is_available() else "cpu"
args.output.mkdir(exist_ok=True)

text = args.data.read_text()
vocab = {char: index for index, char in enumerate(sorted(set(text)))}
tokens = torch.tensor([vocab[char] for char in text])
boundary = int(0.9 * len(tokens))
splits = {"train": tokens[:boundary], "val": tokens[boundary:]}


def get_batch(split):
    data = splits[split]
    starts = torch.randint(len(data) - args.block_size, (args.batch_size,))
    windows = torch.stack([data[start : start + args.block_size + 1] for start in starts]).to(device)
    return windows[:, :-1], windows[:, 1:]


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.projection = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x):
        batch, length, width = x.shape
        qkv = self.qkv(self.attention_norm(x)).view(batch, length, 3, self.heads, width // self.heads)
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.projection(attended.transpose(1, 2).reshape(batch, length, width))
        return x + self.mlp(self.mlp_norm(x))


class GPT(nn.Module):
    def __init__(self, vocab_size, block_size, width, layers, heads):
        super().__init__()
        self.token_embedding = nn.Embedding(vocab_size, width)
        self.position_embedding = nn.Embedding(block_size, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocab_size, bias=False)

    def forward(self, inputs, targets):
        positions = torch.arange(inputs.size(1), device=inputs.device)
        x = self.blocks(self.token_embedding(inputs) + self.position_embedding(positions))
        logits = self.head(self.norm(x))
        return logits, F.cross_entropy(logits.flatten(0, 1), targets.flatten())


@torch.no_grad()
def estimate_loss(split):
    model.eval()
    losses = [model(*get_batch(split))[1].item() for _ in range(args.eval_batches)]
    model.train()
    return sum(losses) / len(losses)


def lr_factor(step, warmup=100):
    return min((step + 1) / warmup, 0.55 + 0.45 * math.cos(math.pi * step / args.max_steps))


model = GPT(len(vocab), args.block_size, args.width, args.layers, args.heads).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, betas=(0.9, 0.95), weight_decay=0.1)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lr_factor)
best_loss = math.inf

for step in range(1, args.max_steps + 1):
    for _ in range(args.accumulation):
        inputs, targets = get_batch("train")
        logits, loss = model(inputs, targets)
        (loss / args.accumulation).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad(set_to_none=True)

    if step % 10 == 0:
        print(f"step {step}: loss {loss.item():.4f}")
    if step % args.eval_interval == 0:
        val_loss = estimate_loss("val")
        print(f"step {step}: validation loss {val_loss:.4f}")
        if val_loss < best_loss:
            best_loss = val_loss
            torch.save({"step": step, "model": model.state_dict()}, args.output / "best.pt")
