import copy
import runpy
import sys

import pytest

from tests.support import Processes

ENDS_WHILE_SAMPLED = """
import time
from ipubench.probe.profiling.sampler import PhaseSampler

class SlowToFree:
    def __del__(self, sleep=time.sleep):
        sleep(0.1)

kept_until_shutdown = SlowToFree()
PhaseSampler(int).start()
"""


def test_a_script_that_ends_while_it_is_sampled_exits_normally(tmp_path):
    with Processes(tmp_path) as processes:
        code, output = processes.run([sys.executable, "-c", ENDS_WHILE_SAMPLED])
    assert code == 0, output


LOOP = """\
import copy, time, torch
from ipubench.probe.profiling.sampler import FunctionProfiler

def sharpen(row):
    time.sleep(0.01)
    return row

class Rows(list):
    def __getitem__(self, index):
        return sharpen(torch.ones(2))

class Slow:
    def __deepcopy__(self, _):
        time.sleep(0.01)

class Model(torch.nn.Linear):
    def forward(self, values):
        time.sleep(0.01)
        return super().forward(values).sum()

def train_step(is_first):
    model(next(batches)).backward()
    if is_first:
        profiler.start()
    time.sleep(0.01)

model, profiler = Model(2, 1), FunctionProfiler()
batches = iter(torch.utils.data.DataLoader(Rows(range(9))))
for step in range(4):
    train_step(step == 0)
    time.sleep(0.01)
    copy.deepcopy([Slow(), *range(20_000)])
costs = profiler.stop()
"""


def test_a_function_is_charged_for_its_libraries_but_not_for_the_user_s_other_functions(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(LOOP)
    costs = runpy.run_path(str(tmp_path / "train.py"))["costs"]
    found = {(cost.name.rpartition(".")[2], cost.file, cost.line) for cost in costs}
    functions = {"sharpen": 4, "__deepcopy__": 13, "forward": 17, "train_step": 21}
    assert {(name, "train.py", line) for name, line in functions.items()} <= found
    labels = [cost.label for cost in costs]
    assert "time.sleep(0.01) (train.py:31)" in labels, "the loop has no function, so its statement is named"
    assert any(cost.name == "deepcopy" and copy.__file__.endswith(cost.file.lstrip("./")) for cost in costs)
    assert not [label for label in labels if "_deepcopy_list" in label or "dataloader.py" in label]


BEFORE_A_LONG_CALL = """\
import hashlib, random, time
from ipubench.probe.profiling.sampler import PhaseSampler

def pause():
    start = time.perf_counter()
    time.sleep(0.002)
    return time.perf_counter() - start

sampler, paused, draw = PhaseSampler(int), 0, random.Random(0)
sampler.start()
for step in range(150):
    paused += pause()
    hashlib.pbkdf2_hmac("sha256", b"", b"", draw.randrange(20_000, 50_000))
charged = sum(row.seconds for row in sampler.stop() if row.place.name == "pause")
"""


def test_a_long_call_into_c_takes_no_time_from_the_function_before_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(BEFORE_A_LONG_CALL)
    found = runpy.run_path(str(tmp_path / "train.py"))
    assert found["charged"] == pytest.approx(found["paused"], rel=0.4)
