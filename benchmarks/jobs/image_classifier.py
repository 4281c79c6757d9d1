"""Trains a small CNN on folders of JPEG files, one folder for each class."""

import argparse
import json
import random
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageEnhance, ImageOps
from torch import nn
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
STD = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)


def random_resized_crop(image, size):
    scale = random.uniform(0.6, 1.0)
    width, height = int(image.width * scale), int(image.height * scale)
    left, top = random.randint(0, image.width - width), random.randint(0, image.height - height)
    return image.crop((left, top, left + width, top + height)).resize((size, size), Image.BICUBIC)


def color_jitter(image, strength=0.3):
    for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
        image = enhancer(image).enhance(random.uniform(1 - strength, 1 + strength))
    return image


class ImageFolder(Dataset):
    def __init__(self, root, size, train):
        self.classes = sorted(folder.name for folder in root.iterdir())
        self.files = sorted(root.glob("*/*.jpg"))
        self.size = size
        self.train = train

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        path = self.files[index]
        image = Image.open(path).convert("RGB")
        if self.train:
            image = random_resized_crop(color_jitter(image), self.size)
            if random.random() < 0.5:
                image = ImageOps.mirror(image)
        else:
            image = ImageOps.fit(image, (self.size, self.size))
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1).float() / 255
        return (pixels - MEAN) / STD, self.classes.index(path.parent.name)


def conv_block(in_channels, out_channels):
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
    )


class Net(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.features = nn.Sequential(conv_block(3, 32), conv_block(32, 64), conv_block(64, 128))
        self.pool = nn.AdaptiveAvgPool2d(2)
        self.classifier = nn.Linear(128 * 4, num_classes)

    def forward(self, images):
        return self.classifier(self.pool(self.features(images)).flatten(1))


@torch.no_grad()
def evaluate(model, loader, device):
    model.eval()
    correct = 0
    for images, labels in loader:
        correct += (model(images.to(device)).argmax(1) == labels.to(device)).sum().item()
    return correct / len(loader.dataset)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default="data")
    parser.add_argument("--output", type=Path, default="output")
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--image-size", type=int, default=64)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    random.seed(args.seed)
    torch.manual_seed(args.seed)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    args.output.mkdir(exist_ok=True)

    train_set = ImageFolder(args.data / "train", args.image_size, train=True)
    val_set = ImageFolder(args.data / "val", args.image_size, train=False)
    train_loader = DataLoader(train_set, args.batch_size, shuffle=True, num_workers=args.workers)
    val_loader = DataLoader(val_set, args.batch_size, num_workers=args.workers)
    model = Net(len(train_set.classes)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, weight_decay=0.05)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs)

    for epoch in range(args.epochs):
        model.train()
        progress = tqdm(train_loader, desc=f"epoch {epoch}")
        for images, labels in progress:
            images, labels = images.to(device), labels.to(device)
            logits = model(images)
            loss = F.cross_entropy(logits, labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

            metrics = {"loss": loss.item(), "accuracy": (logits.argmax(1) == labels).float().mean().item()}
            progress.set_postfix(metrics)
            with open(args.output / "metrics.jsonl", "a") as log:
                log.write(json.dumps({"epoch": epoch, **metrics}) + "\n")
        scheduler.step()

        print(f"epoch {epoch}: validation accuracy {evaluate(model, val_loader, device):.3f}")
        checkpoint = {"epoch": epoch, "model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(checkpoint, args.output / "last.pt")


if __name__ == "__main__":
    main()
