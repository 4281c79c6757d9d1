"""Start-up, validation, saving and hangs. Times come from sleeps, and their bounds allow for a busy machine."""

import json
import shlex
import sys
import threading
from http.server import HTTPServer
from pathlib import Path

import pytest
import torch

from ipubench.jobs.script.whole_run import hangs
from tests.analysis.repositories import new_repository, write
from tests.jobs.script.loops import COMMAND, cosine, line_of, script
from tests.probe.trackers import recorder
from tests.support import IPUBENCH, Processes

slow = pytest.mark.slow
TORCHRUN = sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"


def watch(cli, *flags, text=None, **parts):
    Path("train.py").write_text(text or script(**parts))
    return cli("watch", "--steps=10", *flags, *COMMAND)


def about(seconds):
    return pytest.approx(1.2 * seconds, abs=0.3 * seconds)


def test_an_epoch_has_its_steps_validation_and_saving_and_the_run_its_total(cli):
    parts = {"score": "time.sleep(0.08)", "save": "time.sleep(1)", "start_up": "time.sleep(2)"}
    done = watch(cli, scheduler=cosine(50), **parts)
    run = done.json["whole_run"]
    assert (run["steps_per_epoch"], run["steps"]) == (200, 10_000)
    assert (run["validation_seconds"], run["checkpoint_seconds"]) == (about(0.8), about(1))
    assert run["epoch_seconds"] == pytest.approx(1.8 + 200 * run["per_step"]["steps"], rel=0.2)
    assert run["total_seconds"] == pytest.approx(run["start_up_seconds"] + 50 * run["epoch_seconds"])
    assert run["samples_per_sec"] == pytest.approx(80_000 / run["total_seconds"])
    starts = {each["where"]: each["seconds"] for each in run["functions"] if each["part"] == "start_up"}
    assert starts["build_index (train.py:7)"] == about(2)
    assert "for 50 epochs" in done.out and not Path("last.pt").exists()


def test_by_default_a_tenth_of_a_long_run_is_measured(cli):
    Path("train.py").write_text(script(epochs=8))
    done = cli("watch", *COMMAND)
    assert (done.json["plan"]["steps"], done.json["samples"]) == (160, 160 * 8)
    assert len(done.json["step_seconds"]) == 160


@slow
@pytest.mark.parametrize("scheduler", ["None", cosine(10)])
def test_the_length_is_unknown_without_a_scheduler_that_agrees_with_the_loop(cli, scheduler):
    done = watch(cli, scheduler=scheduler)
    run = done.json["whole_run"]
    assert (run["total_seconds"], run["samples_per_sec"]) == (None, None) and run["epoch_seconds"] > 2
    assert "its length is unknown" in done.out and "was not reached" in done.out


@slow
def test_a_long_validation_is_sampled_and_scaled_even_if_its_batches_grow_slower(cli):
    done = watch(cli, validation_batches=1000, score="time.sleep(0.001 * len(outputs))")
    assert done.json["whole_run"]["validation_seconds"] == about(500) and "scaled" in done.out


@slow
def test_validation_in_every_fifth_epoch_counts_a_fifth(cli):
    done = watch(cli, after_epoch="if epoch % 5 != 4: continue", score="time.sleep(0.1)")
    assert done.json["whole_run"]["validation_seconds"] == about(0.2)


@pytest.mark.parametrize(
    "batches", [pytest.param(50, marks=slow, id="short epoch"), pytest.param(100_000, id="long epoch")]
)
def test_a_crash_in_the_first_save_is_found(cli, batches):
    done = watch(cli, batches=batches, save="open('missing/last.pt', 'w')")
    assert done.code == 5 and "first epoch's end" in done.err and "FileNotFoundError" in done.err


@slow
@pytest.mark.parametrize(
    "parts",
    [
        {"after_epoch": "assert step % len(train) == 0", "batches": 100_000},
        {"after_epoch": "torch.zeros(step).view(len(train), -1)"},
        {
            "after_validation": "torch.cat(outputs).view(8 * 80)",
            "score": "time.sleep(0.1)",
            "validation_batches": 80,
        },
    ],
)
def test_a_script_that_needs_whole_epochs_is_not_blamed(cli, parts):
    done = watch(cli, **parts)
    assert done.code == 0 and "cannot have its epoch or its validation ended early" in done.out


@slow
def test_a_barely_trained_model_is_not_uploaded_by_the_script_or_by_its_wrapper(cli):
    with HTTPServer(("127.0.0.1", 0), recorder.Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        connection = f"http.client.HTTPConnection('127.0.0.1', {server.server_port})"
        upload = f"import http.client; {connection}.request('PUT', '/model', b'weights')"
        done = watch(cli, save=upload)
        assert done.code == 0 and "That was refused" in done.out
        Path("train.py").write_text(script(epochs=2))
        python = shlex.quote(sys.executable)
        done = cli(
            "watch", "--steps=10", "--", "sh", "-c", f"{python} train.py; {python} -c {shlex.quote(upload)}"
        )
        assert done.json["whole_run"]["steps"] == 400 and not recorder.requests
        server.shutdown()


@slow
def test_no_epoch_is_ended_early_where_its_checkpoint_would_be_kept(cli):
    done = watch(cli, "--in-place")
    assert done.json["whole_run"]["epoch_seconds"] is None and not Path("last.pt").exists()


TRAINER = """
import time, torch, transformers
class Model(torch.nn.Linear):
    def forward(self, x, labels):
        time.sleep(0.01 if self.training else 0.1)
        return {"loss": super().forward(x).square().mean()}
data = [{"x": torch.randn(4), "labels": 0}] * 8000
arguments = transformers.TrainingArguments(
    "out", num_train_epochs=2, eval_strategy="steps", eval_steps=250, save_steps=500, report_to="none"
)
transformers.Trainer(Model(4, 1), arguments, train_dataset=data, eval_dataset=data[:40]).train()
time.sleep(1.5)
"""
LIGHTNING = """
import time, torch, lightning
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
    def training_step(self, x):
        time.sleep(0.01)
        return self.layer(x).square().mean()
    def validation_step(self, x):
        time.sleep(0.1)
        self.layer(x)
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)
loader = torch.utils.data.DataLoader(torch.randn(8000, 4), 8)
trainer = lightning.Trainer(max_epochs=2, val_check_interval=250, limit_val_batches=5, logger=False)
trainer.fit(Model(), loader, loader)
time.sleep(1.5)
"""


@slow
@pytest.mark.parametrize("text", [TRAINER, LIGHTNING], ids=["trainer", "lightning"])
def test_a_trainer_gives_its_length_and_what_it_does_every_so_many_steps(cli, text, monkeypatch):
    monkeypatch.delenv("PYTHONPATH")  # transformers would take datasets/ for the library of that name
    done = watch(cli, text=text)
    run = done.json["whole_run"]
    assert (run["steps_per_epoch"], run["steps"], done.json["task"]) == (1000, 2000, "train")
    assert run["validation_seconds"] == about(4 * 0.5) and run["checkpoint_seconds"] > 0
    assert run["ending_seconds"] > 1.2 and "not reached" not in done.out


@slow
def test_lightning_s_callbacks_get_their_metrics_in_an_epoch_that_is_ended_early(cli):
    stops = "callbacks=[lightning.pytorch.callbacks.EarlyStopping('score', patience=9)]"
    text = LIGHTNING.replace("val_check_interval=250", stops).replace("max_epochs=2", "max_epochs=5")
    done = watch(
        cli, text=text.replace("        self.layer(x)\n", "        self.log('score', self.layer(x).sum())\n")
    )
    assert done.code == 0 and done.json["whole_run"]["validation_seconds"] == about(0.5), done.out + done.err


@slow
def test_diagnose_names_the_lines_in_validation_and_start_up_whatever_its_budget(cli):
    parts = {
        "score": "time.sleep(0.02 * len(outputs))",
        "start_up": "time.sleep(12)",
        "scheduler": cosine(50),
    }
    Path("train.py").write_text(text := script(batches=20, **parts))
    done = cli("diagnose", "--max-seconds=36", *COMMAND)
    first, second = done.json["causes"][:2]
    assert (first["kind"], first["where"]) == ("validation", f"score (train.py:{line_of(text, '0.02 *')})")
    assert (second["kind"], second["where"]) == ("start_up", "build_index (train.py:7)")
    assert first["run_percent"] == pytest.approx(65, abs=12) and "healthy" not in done.out


@slow
@pytest.mark.parametrize("part, slowed", [("validation", "score"), ("checkpoint", "save")])
def test_a_gate_names_the_part_that_slowed(cli, tmp_path, part, slowed):
    new_repository(tmp_path, {"train.py": script(batches=100)})
    write(
        tmp_path,
        {"train.py": script(batches=100, **{slowed: f"time.sleep({0.05 if slowed == 'score' else 0.5})"})},
    )
    done = cli("gate", "--base=HEAD", "--no-explain", *COMMAND)
    assert done.code == 1 and done.json["whole_run"]["part"] == part and f"{part} slowed" in done.out
    assert done.json["change_percent"] == pytest.approx(-31, abs=9)


def test_a_killed_script_s_step_and_memory_are_given(cli):
    done = watch(cli, "--steps=50", each_step="if step == 31: os.kill(os.getpid(), 9)")
    assert done.code == 5 and "after step 30" in done.err and "its memory had reached" in done.err


def test_a_hang_is_reported_with_its_step_and_the_stacks_of_the_script_and_its_workers(cli, monkeypatch):
    monkeypatch.setattr(hangs, "_LEAST_SECONDS", 1)
    monkeypatch.setattr(hangs, "_OVER_LONGEST", 2)
    text = script(workers=2, each_step="if step == 31: os.read(os.pipe()[0], 1)")
    done = watch(cli, "--steps=50", text=text)
    assert done.code == 5 and "stopped after step 30" in done.err
    assert f"<module> (train.py:{line_of(text, 'os.read')})" in done.err
    assert done.err.count("worker of rank 0") == done.err.count("_worker_loop") == 1


@slow
@pytest.mark.skipif(not hasattr(torch.distributed, "all_gather_single"), reason="it came with torch 2.13")
@pytest.mark.parametrize("name, sizes", [("all_gather_single", (2, 1)), ("reduce_scatter_single", (1, 2))])
def test_the_newest_collectives_are_timed_as_waits(cli, name, sizes):
    tensors = ", ".join(f"torch.ones({size})" for size in sizes)
    step = f"time.sleep(0.05 * int(os.environ['RANK'])); torch.distributed.{name}({tensors})"
    Path("train.py").write_text(
        script(start_up="torch.distributed.init_process_group('gloo')", each_step=step)
    )
    done = cli("watch", "--steps=20", "--samples-per-step=8", "--", *TORCHRUN, "train.py")
    assert done.json["straggler"] == 1 and done.json["instances"][0]["peer_wait_seconds"] > 0.8


@slow
def test_the_rank_that_is_missing_from_a_collective_is_named(cli, monkeypatch):
    monkeypatch.setattr(hangs, "_LEAST_SECONDS", 5)
    monkeypatch.setattr(hangs, "_OVER_LONGEST", 2)
    step = "if step == 31: torch.distributed.barrier() if os.environ['RANK'] == '0' else time.sleep(999)"
    Path("train.py").write_text(
        script(start_up="torch.distributed.init_process_group('gloo')", each_step=step)
    )
    done = cli("watch", "--samples-per-step=8", "--", *TORCHRUN, "train.py")
    assert done.code == 5 and "Rank 1 did not enter the collective that rank 0 entered" in done.err
    assert "barrier (torch/distributed" in done.err and "after step 30" in done.err


PREDICTS = """
import torch
model = torch.nn.Sequential(torch.nn.Linear(4, 64), torch.nn.Linear(64, 2)).eval()
with torch.inference_mode():
    for x in torch.utils.data.DataLoader(torch.randn(8 * {batches}, 4), 8):
        torch.nn.Softmax(1)(model(x))
"""


def test_a_script_that_only_predicts_is_measured_without_running_to_its_end(cli):
    done = watch(cli, "--steps=100", text=PREDICTS.format(batches=10**6) + "raise SystemExit(1)")
    assert (done.json["task"], done.json["samples"], done.json["updates_applied"]) == ("inference", 800, 0)
    assert done.json["latency_percentiles"]["p99"] > 0
    assert done.json["flops_per_sample"] == (2 * 64 * 6 if torch.__version__ >= "2.1" else None)


@slow
def test_a_script_that_could_train_is_taken_for_inference_only_once_it_has_ended(cli):
    trains = "if {}:\n    optimizer = torch.optim.SGD(model.parameters(), 0.1)\n    "
    trains += "for x in torch.utils.data.DataLoader(torch.randn(300, 4), 3):\n"
    trains += "        model(x).sum().backward()\n        optimizer.step()\n"
    for goes_on, expected in ((True, ("train", 30)), (False, ("inference", 80))):
        done = watch(cli, text=PREDICTS.format(batches=200) + trains.format(goes_on))
        assert (done.json["task"], done.json["samples"]) == expected


@slow
@pytest.mark.exhaustive
def test_a_script_that_only_predicts_is_diagnosed_gated_and_tuned(cli, tmp_path):
    def sleeping(seconds):
        return f"import time\n{PREDICTS.format(batches=10**5)}        time.sleep({seconds})\n"

    new_repository(tmp_path, {"train.py": sleeping(0.005)})
    write(tmp_path, {"train.py": sleeping(0.02)})
    diagnosis = cli("diagnose", "--max-seconds=15", "--steps=300", *COMMAND).json
    assert diagnosis["task"] == "inference" and "sleep" in diagnosis["causes"][0]["where"]
    assert cli("gate", "--base=HEAD", "--no-explain", *COMMAND).code == 1
    assert cli("tune", "--max-seconds=40", *COMMAND).json["trials"][0]["samples_per_sec"] > 0


def test_the_script_gets_what_is_piped_to_ipubench(tmp_path):
    (tmp_path / "train.py").write_text(script().replace("batch_size=8", "batch_size=int(input())", 1))
    words = shlex.join([*IPUBENCH, "watch", "--steps=10", "--output=out.json", *COMMAND])
    with Processes(tmp_path) as processes:
        assert processes.run(["sh", "-c", f"echo 16 | {words}"])[0] == 0
    assert json.loads((tmp_path / "out.json").read_text())["samples"] == 160


def test_endless_input_is_refused_before_it_fills_the_disk(tmp_path):
    (tmp_path / "train.py").write_text(script())
    with Processes(tmp_path) as processes:
        code, output = processes.run(["sh", "-c", f"yes | {shlex.join([*IPUBENCH, 'diagnose', *COMMAND])}"])
    assert code == 2 and "over 256.0 MiB were piped in" in output
