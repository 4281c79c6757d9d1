"""Output files are checked before the run, and never replace a file that ipubench did not write."""

import json
import os
import shlex
import shutil
import socket
import sys
import threading

import pytest

from ipubench.analysis.records import Tuning
from ipubench.cli import outputs
from ipubench.errors import InputError, RunError
from ipubench.report.kinds.tuning import trials_csv
from ipubench.results.records import read_record
from tests.analysis.stored import store
from tests.support import IPUBENCH, ROOT, Processes

FIXTURES = ROOT / "tests/fixtures"
RESULT = FIXTURES / "result_v1.json"
SOURCE = "import torch\n\nclass Net(torch.nn.Linear): ...\n"
FLAGS = [
    ("train", "--output"),
    ("train", "--profile"),
    ("plan", "--output"),
    ("diagnose", "--output"),
    ("report", "--output"),
    *((command, flag) for command in ("gate", "compare") for flag in ("--output", "--junit", "--markdown")),
    *(("tune", flag) for flag in ("--output", "--write-config", "--csv", "--html")),
]
needs_dev_full = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")


@pytest.fixture
def run(cli, tiny):
    """Runs a command with whatever inputs it needs."""
    inputs = {"compare": [RESULT, RESULT], "report": [RESULT], "gate": ["--self-test", "--config", tiny]}
    return lambda command, *words: cli(command, *inputs.get(command, ["--config", tiny]), *words)


@pytest.fixture
def shell(tmp_path):
    """Runs ipubench with a shell's redirections, and returns the exit code and the remaining output."""

    def call(line, **variables):
        with Processes(tmp_path) as processes:
            return processes.run(["sh", "-c", f"{shlex.join(IPUBENCH)} {line}"], **variables)

    store(tmp_path / "old.json"), store(tmp_path / "fast.json", 120), store(tmp_path / "slow.json", 50)
    return call


@pytest.mark.parametrize(("command", "flag"), FLAGS)
def test_no_output_replaces_a_source_file(run, tmp_path, command, flag):
    (tmp_path / "job.py").write_text(SOURCE)
    (tmp_path / "link").symlink_to("job.py")
    for name in ("job.py", "link"):
        done = run(command, flag, name)
        assert (done.code, done.out) == (2, "")
        assert f"{name} exists" in done.err and flag in done.err
    assert (tmp_path / "job.py").read_text() == SOURCE


@pytest.mark.parametrize(("command", "flag"), FLAGS)
@pytest.mark.parametrize(
    "name", ["x" * 300, f"new/{'x' * 300}/a", "tiny.yaml/a", "tiny.yaml/", "loop"], ids=len
)
def test_an_impossible_name_is_refused_before_the_run(run, tmp_path, command, flag, name):
    (tmp_path / "loop").symlink_to("loop")
    done = run(command, flag, name)
    assert (done.code, done.out) == (2, "") and "cannot write" in done.err
    assert sorted(os.listdir(tmp_path)) == ["loop", "tiny.yaml"]


@pytest.mark.parametrize(
    ("format", "text"),
    [
        (outputs.JSON, '{"schema_version": 1, "kind": "dataset"}'),
        (outputs.JSON, '{"traceEvents": []}'),
        (outputs.JUNIT, '<?xml version="1.0"?><testsuites><testsuite name="pytest"/></testsuites>'),
        (outputs.MARKDOWN, "# Notes\n### ipubench: pass\n"),
        (outputs.CSV, "status,seconds\nok,1\n"),
        (outputs.HTML, "<!DOCTYPE html>\n<title>Home</title>"),
        (outputs.TRACE, '{"traceEvents": [{"name": "aten::linear"}]}'),
        (outputs.TUNED_CONFIG, "extends: train\n"),
        *((format, RESULT.read_text()) for format in (outputs.MARKDOWN, outputs.TRACE, outputs.TUNE_STATE)),
    ],
    ids=lambda value: getattr(value, "suffix", ""),
)
def test_a_similar_file_with_another_origin_or_purpose_is_kept(tmp_path, format, text):
    (tmp_path / "file").write_text(text)
    with pytest.raises(InputError, match="will not be replaced"):
        outputs.check([], outputs.Output(tmp_path / "file", format, "--flag"))


@pytest.mark.parametrize(
    ("format", "text"),
    [
        *((outputs.JSON, path.read_text()) for path in sorted(FIXTURES.glob("*_v1.json"))),
        (outputs.TUNE_STATE, (FIXTURES / "tune_state_v1.json").read_text()),
        (outputs.CSV, trials_csv(read_record(FIXTURES / "tuning_v1.json", Tuning))),
        # How the files of the first release begin.
        (outputs.CSV, "instances,status,samples_per_sec,loader_wait_fraction,seconds,error\r\n"),
        (outputs.MARKDOWN, "### ipubench: pass: +0.0%\n"),
        (outputs.TUNED_CONFIG, "# Written by `ipubench tune`.\nextends: train\n"),
        (
            outputs.JUNIT,
            '<?xml version="1.0" encoding="UTF-8"?>\n'
            '<testsuites><testsuite failures="0" errors="0" skipped="0" tests="1" name="ipubench">',
        ),
    ],
    ids=lambda value: getattr(value, "suffix", ""),
)
def test_files_of_earlier_runs_are_replaced(tmp_path, format, text):
    output = outputs.Output(tmp_path / "file", format, "--flag")
    output.path.write_text(text)
    outputs.check([], output)
    outputs.publish([], (output, lambda: "new"))
    assert output.path.read_text() == "new"


def test_a_trailing_slash_or_a_folder_gets_default_names_and_can_be_used_again(run, tmp_path):
    for folder in ("new/deep/", "new/deep"):
        done = run("compare", "--output", folder, "--junit", folder, "--markdown", folder)
        assert "wrote new/deep/compare.xml" in done.out
        assert run("plan", "--output", folder).code == run("report", "--output", folder).code == 0
    expected = ["compare.json", "compare.md", "compare.xml", "plan.json", "report.html"]
    assert sorted(os.listdir(tmp_path / "new/deep")) == expected


def test_an_empty_file_is_replaced(run, tmp_path):
    (tmp_path / "tmp.x1").touch()
    assert run("plan", "--output=tmp.x1").code == 0
    assert json.loads((tmp_path / "tmp.x1").read_text())["kind"] == "plan"


def test_inputs_and_other_outputs_are_not_overwritten(cli, run, tmp_path):
    shutil.copy(RESULT, tmp_path / "old.json")
    assert "this command reads it" in cli("compare", "old.json", RESULT, "--output=old.json").err
    assert "--junit writes it too" in run("compare", "--junit=a", "--markdown=./a").err
    assert "both a file and the folder" in run("compare", "--junit=a", "--markdown=a/b").err
    (tmp_path / "base.yaml").write_text("# Written by `ipubench tune`.\nextends: tiny.yaml")
    (tmp_path / "child.yaml").write_text("extends: base.yaml")
    assert "this command reads it" in cli("tune", "--config=child.yaml", "--write-config=base.yaml").err
    (tmp_path / "tiny.tuned.state").write_text("notes")
    assert "tiny.tuned.state exists" in run("tune").err


def test_the_github_job_summary_is_appended_to(run, tmp_path, monkeypatch):
    summary = tmp_path / "step_summary"
    summary.write_text("## Earlier text\n")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(summary))
    run("compare", "--markdown", summary)
    assert summary.read_text().startswith("## Earlier text\n### ipubench: ")


def test_pipes_and_devices_are_written_to(run, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    received = []
    reader = threading.Thread(target=lambda: received.append((tmp_path / "pipe").read_text()), daemon=True)
    reader.start()
    run("compare", "--output=pipe", "--junit", os.devnull, "--markdown", os.devnull)
    reader.join(60)
    assert json.loads(received[0])["kind"] == "comparison"


def test_output_to_standard_output_is_pure_and_keeps_a_log(shell, tmp_path):
    (tmp_path / "log").write_text("earlier\n")
    code, errors = shell("compare --noise 1.5 old.json fast.json --output /dev/stdout >> log")
    earlier, result = (tmp_path / "log").read_text().split("\n", 1)
    assert (code, earlier, json.loads(result)["verdict"]) == (0, "earlier", "pass") and "pass" in errors


@needs_dev_full
def test_a_failed_write_loses_no_other_output(tmp_path, capsys):
    full, good = (outputs.Output.named(name, outputs.JSON, "", "") for name in ("/dev/full", f"{tmp_path}/a"))
    with pytest.raises(RunError, match="/dev/full: No space left"):
        outputs.publish(["summary"], (full, lambda: "text"), (good, lambda: "text"))
    assert (good.path.read_text(), capsys.readouterr().out) == ("text", "summary\n")


@needs_dev_full
@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("fast.json --output out.json >/dev/full 2>&1", 0),
        ("slow.json --output out.json >/dev/full", 1),
        ("fast.json >/dev/full", 5),
        ("absent.json 2>/dev/full", 2),
        ("fast.json --output out.json >&- 2>&-", 0),
    ],
)
def test_a_full_disk_under_the_log_never_reads_as_a_regression(shell, tmp_path, line, code):
    found, output = shell(f"compare --noise 1.5 old.json {line}")
    assert found == code and "Traceback" not in output
    assert (tmp_path / "out.json").exists() == ("--output" in line)


@pytest.mark.slow
@needs_dev_full
def test_train_keeps_its_result_when_the_log_is_on_a_full_disk(shell, tiny, tmp_path):
    assert shell(f"train --config {tiny.name} --output out.json >/dev/full 2>&1") == (0, "")
    assert json.loads((tmp_path / "out.json").read_text())["samples"] == 10


def test_a_later_run_replaces_the_result_in_a_folder_but_not_that_of_a_run_beside_it(tmp_path):
    def start():
        return outputs.Output.named(f"{tmp_path}/results/", outputs.JSON, "--output", "watch")

    start().write("earlier")
    runs = [threading.Thread(target=start().write, args=[f"run {number}"]) for number in range(3)]
    for act in (threading.Thread.start, threading.Thread.join):
        list(map(act, runs))
    written = {path.name: path.read_text() for path in (tmp_path / "results").iterdir()}
    assert sorted(written) == ["watch-2.json", "watch-3.json", "watch.json"]
    assert sorted(written.values()) == ["run 0", "run 1", "run 2"]


@pytest.mark.slow
def test_two_watches_at_once_keep_both_results(tmp_path):
    # Each script waits for the other, so the runs overlap however busy the machine is.
    (tmp_path / "train.py").write_text(
        "import socket, sys, torch\n"
        "socket.create_connection(('127.0.0.1', int(sys.argv[1]))).recv(1)\n"
        "optimizer = torch.optim.SGD((model := torch.nn.Linear(2, 1)).parameters(), 0.01)\n"
        "for batch in torch.utils.data.DataLoader(torch.ones(999, 2)):\n"
        "    model(batch).sum().backward()\n"
        "    optimizer.step()\n"
    )
    with socket.create_server(("127.0.0.1", 0)) as server, Processes(tmp_path) as processes:
        server.settimeout(120)
        words = "--output=results/", "--", sys.executable, "train.py", server.getsockname()[1]
        watches = [processes.start([*IPUBENCH, "watch", f"--steps={steps}", *words]) for steps in (5, 6)]
        for connection, _ in [server.accept() for _ in watches]:
            connection.close()
        printed = [watch.communicate(timeout=240)[0] for watch in watches]
    named = [tmp_path / text.rpartition("wrote ")[2].strip() for text in printed]
    assert [json.loads(path.read_text())["plan"]["steps"] for path in named] == [5, 6]


@pytest.mark.parametrize("format", [outputs.JUNIT, outputs.MARKDOWN, outputs.CSV, outputs.HTML])
def test_two_runs_that_report_into_one_folder_both_keep_their_report(tmp_path, format):
    runs = [outputs.Output.named(f"{tmp_path}/", format, "--flag", "gate") for _ in range(2)]
    paths = [run.write(text).path for run, text in zip(runs, ("regression", "pass"))]
    assert [path.name for path in paths] == [f"gate{format.suffix}", f"gate-2{format.suffix}"]
    assert [path.read_text() for path in paths] == ["regression", "pass"]
