"""Small scripts with one kind of slowdown each. `SLOW` switches it on, and `SIZE` says how large it is.

With `--clock`, a script runs without ipubench, switches between the two, and prints what the slowdown costs. With
`--share`, it prints the share of its time that goes to waiting for batches or to `extra`, whichever is larger.
"""

from __future__ import annotations

import textwrap
from typing import NamedTuple

_SCRIPT = """\
import asyncio, gc, itertools, os, queue, subprocess, sys, threading, time
import numpy, torch
from multiprocessing.sharedctypes import RawValue

SLOW, SIZE = RawValue("b", {slow}), {size}
torch.manual_seed(0)
torch.set_num_threads(1)
model = torch.nn.Sequential(*(torch.nn.Linear(384, 384) for _ in range(4)))
optimizer = torch.optim.SGD(model.parameters(), 1e-4)
rows = torch.randn({rows}, 384)
batches = itertools.repeat(rows)
def extra(step):
    pass
{setup}
def train(steps, batches):
    start = time.perf_counter()
    for step, batch in zip(steps, batches):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        extra(step)
    return time.perf_counter() - start

if "--share" in sys.argv:
    spent, untimed, batches = [0, 0], extra, iter(batches)
    def timed(part, call, *arguments):
        start = time.perf_counter()
        result = call(*arguments)
        spent[part] += time.perf_counter() - start
        return result
    train(range(1, {lead_in}), batches)
    extra = lambda step: timed(0, untimed, step)
    seconds = train(range(1, 2 * {window} * {rounds} + 1), (timed(1, next, batches) for _ in itertools.count()))
    print("costs", 100 * max(spent) / seconds, flush=True)
    os._exit(0)
if "--clock" in sys.argv:
    seconds, batches = [0, 0], iter(batches)
    for SLOW.value in (0, 1, 1, 0) * {rounds}:
        train(range(1, {lead_in}), batches)
        seconds[SLOW.value] += train(range(1, {window} + 1), batches)
    print("costs", 100 * (1 - seconds[0] / seconds[1]), flush=True)
    os._exit(0)
train(itertools.count(1), batches)
"""


class Kind(NamedTuple):
    size: float
    """At which it costs about 15% on a Zen 5 core."""
    setup: str
    rows: int = 512
    lead_in: int = 3
    window: int = 12
    """The steps that `--clock` takes after each switch: untimed, and timed."""
    rounds: int = 8
    launcher: tuple[str, ...] = ()
    base_size: float = 0.0
    """The size at which it would cost nothing."""

    def script(self, slow: bool, size: float | None = None) -> str:
        fields = {**self._asdict(), "size": size or self.size, "setup": textwrap.dedent(self.setup).strip()}
        return _SCRIPT.format(slow=int(slow), **fields)


_READS_AHEAD = {"lead_in": 40, "window": 40, "rounds": 1}
KINDS = {
    "compute": Kind(
        930,
        """
        table = torch.randn(5000, 384)
        def extra(step):
            if SLOW.value:
                table[: int(SIZE)] @ model[0].weight.detach()
        """,
    ),
    "sleep": Kind(0.0038, "def extra(step):\n    if SLOW.value:\n        time.sleep(SIZE)"),
    "thread": Kind(
        0.0275,
        """
        ready = queue.Queue(2)
        def read():
            while True:
                time.sleep(SIZE if SLOW.value else 0.01)
                ready.put(rows)
        threading.Thread(target=read, daemon=True).start()
        batches = (ready.get() for _ in itertools.count())
        def extra(step):
            time.sleep(0.02)  # as if it waited for an accelerator
        """,
        rows=8,
        base_size=0.022,
        **_READS_AHEAD,
    ),
    "asyncio": Kind(
        0.0355,
        """
        loop = asyncio.new_event_loop()
        def read_ahead():
            async def read(due):
                await asyncio.sleep(due - time.monotonic())
                return rows
            due = 0
            while True:
                batch = loop.run_until_complete(read(due))
                due = time.monotonic() + (SIZE if SLOW.value else 0.03)  # the next request is under way
                yield batch
        batches = read_ahead()
        """,
        rows=128,
        base_size=0.03,
        rounds=3,
    ),
    "subprocess": Kind(
        0.0355,
        """
        READER = "import sys, time\\nfor line in sys.stdin: time.sleep(float(line)); print(flush=True)"
        reader = subprocess.Popen([sys.executable, "-c", READER], stdin=-1, stdout=-1, text=True)
        def read_ahead():
            for number in itertools.count():
                print(SIZE if SLOW.value else 0.03, file=reader.stdin, flush=True)
                if number > 1:
                    reader.stdout.readline()
                    yield rows
        batches = read_ahead()
        """,
        rows=128,
        base_size=0.03,
        rounds=3,
    ),
    "workers": Kind(
        0.165,
        """
        class Remote(torch.utils.data.Dataset):
            def __len__(self):
                return 10**6
            def __getitem__(self, index):
                time.sleep(SIZE if SLOW.value else 0.14)
                return rows
        batches = torch.utils.data.DataLoader(Remote(), batch_size=None, num_workers=2)
        """,
        base_size=0.14,
        lead_in=7,
        rounds=2,
    ),
    "timer": Kind(
        0.036,
        """
        flushed = time.time()
        def extra(step):
            global flushed
            if SLOW.value and time.time() - flushed > 0.2:
                time.sleep(SIZE)
                flushed = time.time()
        """,
        lead_in=10,
        window=60,
        rounds=4,
    ),
    "lock": Kind(
        0.031,
        """
        lock = threading.Lock()
        def upload():
            while True:
                time.sleep(numpy.random.uniform(0.05, 0.15))
                with lock:
                    time.sleep(SIZE if SLOW.value else 0)
        threading.Thread(target=upload, daemon=True).start()
        def extra(step):
            with lock:
                pass
        """,
        base_size=0.011,
        window=20,
        rounds=10,
    ),
    "page faults": Kind(
        13,
        """
        kept = [numpy.ones(2**17) for _ in range(int(SIZE))]
        def extra(step):
            for block in [numpy.empty(2**17) for _ in kept] if SLOW.value else kept:
                block[::512] = step
        """,
    ),
    "garbage collection": Kind(
        33_000,
        """
        gc.freeze()
        annotations = [{"boxes": []} for _ in range(int(SIZE))]
        def extra(step):
            if SLOW.value:
                gc.collect()
        """,
    ),
    "rare stall": Kind(
        0.95,
        "def extra(step):\n    if SLOW.value and step % 200 == 0:\n        time.sleep(SIZE)",
        window=200,
        rounds=1,
    ),
    "slow rank": Kind(
        0.0075,
        """
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
        def extra(step):
            if SLOW.value and torch.distributed.get_rank() == 1:
                time.sleep(SIZE)
        """,
        rounds=5,
        launcher=("-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2"),
    ),
}
