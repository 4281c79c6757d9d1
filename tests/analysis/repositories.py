"""Real git repositories with a user's job that sleeps, so that its speed hardly depends on the machine."""

import subprocess

WORK = """\
import time
import torch

class Data(torch.utils.data.Dataset):
    def __init__(self, config):
        self.is_started = False
    def __len__(self): return {length}
    def __getitem__(self, index):
        if not self.is_started:  # each new worker has its own copy
            self.is_started = True
            time.sleep({start})
        time.sleep({load})
        return torch.ones(2)

class Model(torch.nn.Linear):
    def __init__(self, config):
        super().__init__(2, 1)
        self.calls = 0
    def forward(self, values):
        self.calls += 1
        time.sleep({compute})
        return super().forward(values).mean()
"""
CONFIG = """\
workload: {dataset: "work:Data", model: "work:Model"}
train_iterator: {batch_size: 1, num_workers: 1}
train_dataset: {dtype: FLOAT32}
benchmark: {backend: cpu, steps: 5}
"""
GATE = "gate", "--base", "HEAD", "--config", "bench.yaml", "--threshold", "20", "--no-explain"
FAST, SLOW = 0.03, 0.15


def git(folder, *words):
    settings = (
        "user.name=test",
        "user.email=test@example.com",
        "commit.gpgsign=false",
        "protocol.file.allow=always",
    )
    options = [word for setting in settings for word in ("-c", setting)]
    return subprocess.run(
        ["git", *options, *words], cwd=folder, check=True, capture_output=True, text=True
    ).stdout


def commit(folder, message="first"):
    git(folder, "add", "-A")
    git(folder, "commit", "-qm", message)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def work(load=0.0, compute=FAST, start=0.0, length=16):
    return WORK.format(load=load, compute=compute, start=start, length=length)


def write_work(folder, **delays):
    write(folder, {"work.py": work(**delays)})


def new_repository(folder, files, message="first"):
    write(folder, files)
    git(folder, "init", "-q")
    git(folder, "checkout", "-qb", "main")
    commit(folder, message)
    return folder


def snapshot(folder):
    return {
        path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()
    }
