"""A patch must hold to the end of the run, and through a resume. What the scripts gain is a planted sleep."""

import subprocess
import sys
import textwrap
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from ipubench.analysis.tune.search import CandidateSearch
from ipubench.jobs.script.job import ScriptJob
from ipubench.jobs.script.tuning import speedups as tuning
from ipubench.jobs.script.tuning.losses import Rejected
from ipubench.jobs.script.tuning.to_the_end import compare, short_run
from ipubench.jobs.trial import OutOfTime
from ipubench.probe import startup
from ipubench.probe.profiling.findings import Survey
from ipubench.probe.speedups import channels_last, threads
from ipubench.probe.speedups.proposal import Change, Proposal
from tests.analysis.repositories import write
from tests.analysis.test_patch import on_a_gpu
from tests.analysis.test_tune_script import only, printed, project, script, tune  # noqa: F401

slow = pytest.mark.slow
# ruff: noqa: F811
CONVOLUTIONS = """\
import argparse, time
import torch
from torch import nn
parser = argparse.ArgumentParser()
parser.add_argument("--channels-last", action="store_true")
args = parser.parse_args()
{setup}
model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Tanh(), nn.Conv2d(8, 8, 3))
if args.channels_last:
    model.to(memory_format=torch.channels_last)
optimizer = torch.optim.AdamW(model.parameters(), {options})
loader = torch.utils.data.DataLoader(torch.randn(400, 3, 8, 8), 4)
for epoch in range(4):
    for batch in loader:
        output = model(batch)
        time.sleep({pause} * output.is_contiguous() + 0.005)
        output.square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.save(model.state_dict(), "last.pt")
{ending}
"""


def convolutions(setup="", options="", pause=0.03, ending=""):
    return {"train.py": CONVOLUTIONS.format(setup=setup, options=options, pause=pause, ending=ending)}


@slow
@pytest.mark.skipif(torch.__version__ < "2.4", reason="fused AdamW came to the CPU with torch 2.4")
def test_a_resume_that_spoils_the_update_is_caught_and_our_channels_last_resumes_right(tmp_path):
    setup = "import sys\nif sys.flags.optimize: import channels_last; channels_last.enable()"
    write(tmp_path, convolutions(setup, "fused=True", pause=0))
    write(tmp_path, {"channels_last.py": Path(channels_last.__file__).read_text().partition("# The rest")[0]})
    job, deadline = (
        ScriptJob("script", tmp_path, command=[sys.executable, "train.py"]),
        time.monotonic() + 200,
    )
    plain = short_run(job, tmp_path, "plain", "plain", deadline, 99)
    ours = short_run(replace(job, variables={"PYTHONOPTIMIZE": "1"}), tmp_path, "ours", "plain", deadline, 99)
    compare(plain, ours, "rounding", True)
    assert ours.resumed.distance < 0.01 and ours.resumed.layout == plain.resumed.layout
    weights = short_run(
        replace(job, command=[*job.command, "--channels-last"]), tmp_path, "own", "plain", deadline, 99
    )
    with pytest.raises(Rejected, match="after resuming"):
        compare(plain, weights, "rounding", True)


@slow
@pytest.mark.parametrize(
    "ending", ["", "nn.utils.parameters_to_vector(model.parameters())"], ids=["flag", "repaired"]
)
def test_the_script_s_own_flag_is_used_unless_it_breaks_the_end(cli, project, only, monkeypatch, ending):
    only("channels_last")
    monkeypatch.setattr("ipubench.jobs.script.tuning.surveyed.SMALLEST_SAVING", 0)
    # Newer versions of torch flatten with `reshape`.
    ending = ending and f"{ending}; model[0].weight.view(-1); torch.jit.script(model)"
    setup = "if hasattr(torch.backends.cudnn, 'conv'): torch.backends.cuda.matmul.fp32_precision = 'tf32'"
    write(project, convolutions(setup, ending=ending))
    done = tune(cli, "--write-patch=fast.patch")
    assert done.json["outcome"] == "faster" and "over the whole run" in done.out, done.out
    command = printed(done, "run")
    assert ("--channels-last" in command, bool(done.json["patch"])) == (not ending, bool(ending))
    if ending:
        subprocess.run(printed(done, "apply it"), check=True)
    subprocess.run(command, check=True)


@slow
def test_channels_last_is_tried_again_with_freed_memory_kept_if_it_loses(cli, project, only, monkeypatch):
    only("channels_last")
    monkeypatch.setattr("ipubench.jobs.script.tuning.surveyed.SMALLEST_SAVING", 0)
    text = convolutions()["train.py"].replace("* output.is_contiguous()", "* (not output.is_contiguous())")
    write(project, {"train.py": text})
    done = tune(cli)
    tried = [set(row["tried"]) for row in done.json["trials"][1:]]
    assert tried == [{"channels_last"}, {"channels_last", "keep_freed_memory"}], done.out
    assert done.json["changes"] == {}


@slow
def test_a_new_module_goes_beside_a_script_that_changes_its_import_path(cli, project, only, monkeypatch):
    only("channels_last")
    monkeypatch.setattr("ipubench.jobs.script.tuning.surveyed.SMALLEST_SAVING", 0)
    text = convolutions("import os, sys; sys.path.insert(0, os.getcwd())", ending="1 / 0")["train.py"]
    write(
        project,
        {"src/train.py": text.replace("channels-last", "nhwc").replace("args.channels_last", "args.nhwc")},
    )
    done = cli("tune", "--steps=24", "--write-patch=fast.patch", "--", sys.executable, "src/train.py")
    assert done.json["outcome"] == "faster", done.out
    subprocess.run(printed(done, "apply it"), check=True)
    assert (project / "src/channels_last.py").exists()
    assert any("unpatched" in note and "ZeroDivisionError" in note for note in done.json["notes"]), done.out


def test_channels_last_leaves_other_convolutions_and_the_weights_alone(monkeypatch):
    monkeypatch.setattr(torch.nn.Conv2d, "forward", torch.nn.Conv2d.forward)
    flat, deep, images = torch.nn.Conv2d(3, 4, 3), torch.nn.Conv3d(2, 2, 1), torch.randn(2, 3, 8, 8)
    before = deep(flat(images)[None])
    channels_last.enable()
    deep(flat(images)[None]).sum().backward()
    assert torch.allclose(deep(flat(images)[None]), before, atol=1e-5) and not flat(images).is_contiguous()
    assert flat.weight.is_contiguous() and flat.weight.grad.is_contiguous() and flat(images[0]).dim() == 3


@slow
@pytest.mark.parametrize(
    ("epochs", "reason"), [(12, "a later epoch loads other data"), (10**6, "it may break what train.py")]
)
def test_workers_do_not_persist_where_a_late_epoch_changes_the_dataset(cli, project, only, epochs, reason):
    only("workers")
    text = script()["train.py"].replace("range(1000)", f"range({epochs})")
    text = text.replace("+ random.random()", "+ random.random() * getattr(self, 'augments', 1)")
    write(project, {"train.py": text + "    loader.dataset.augments = epoch < 9\n"})
    done = tune(cli)
    assert "persistent" not in (done.json["patch"] or ""), done.out
    assert any(reason in row["reason"] for row in done.json["instructions"]), done.out


@slow
def test_a_cost_that_the_run_does_not_repay_is_left_out(cli, project, only, monkeypatch, tmp_path):
    write(project, {"train.py": script(load=0)["train.py"].replace("range(1000)", "range(10)")})
    slow_start = """
    sleep, calls = time.sleep, []
    def faster(seconds):
        calls.append(sleep(10) if len(calls) == 8 else None)
    """
    real = startup.write_startup

    def write_startup(folder):
        real(folder)
        text = f"import time\n{textwrap.dedent(slow_start)}\ndef enable():\n    time.sleep = faster\n"
        write(tmp_path / folder, {"_ipubench_probe/speedups/compiles.py": text})

    monkeypatch.setattr("ipubench.probe.startup.write_startup", write_startup)
    only(planted=[Proposal(0.5, [Change("compiles", True, "Compile.", [], "arithmetic")])])
    done = tune(cli)
    (advice,) = done.json["instructions"]
    assert "the run has at most 120" in advice["reason"] and done.json["changes"] == {}, done.out


@slow
def test_what_was_found_is_delivered_when_no_time_is_left_to_confirm_it(cli, project, only, monkeypatch):
    def late(*_):
        raise OutOfTime("the script", 0)

    only("workers")
    write(project, script())
    with monkeypatch.context() as patch:
        patch.setattr(CandidateSearch, "confirm", late)
        done = tune(cli)
    assert "num_workers" in done.json["instructions"][0]["text"] and "0 pairs" not in done.out
    assert "gained in their trials" in done.out and "measured  " not in done.out
    with monkeypatch.context() as patch:
        patch.setattr(tuning.SpeedupTuner, "_confirm_patch", lambda *_: ("faster", None))
        again = cli(*printed(done, "go on with")[1:])
    assert "resuming" in again.out and again.json["trials"] == done.json["trials"] and again.json["patch"], (
        again.out
    )


def test_one_thread_is_tried_where_the_threads_wait_for_cores():
    job = on_a_gpu("train.py")
    job = replace(job, facts=replace(job.facts, device="cpu"), cores=2)
    for waited, counts in ((0.0, [2]), (0.6, [2, 1])):
        surveyed = replace(job, survey=Survey(seconds=1, threads=64, core_wait_seconds=waited))
        assert [proposal.changes[0].value for proposal in threads.propose(surveyed)] == counts
