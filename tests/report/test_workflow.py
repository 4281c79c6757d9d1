"""The example workflow's shell steps, run against a local repository in place of GitHub."""

import os
import shlex
import subprocess

import pytest
import yaml

from tests.support import IPUBENCH, ROOT

JOBS = yaml.safe_load((ROOT / "examples/github/throughput.yml").read_text())["jobs"]


@pytest.mark.slow
def test_the_history_grows_with_each_push(tmp_path, tiny):
    def shell(script, folder=tmp_path, **variables):
        script = f'ipubench() {{ {shlex.join(IPUBENCH)} "$@"; }}\n{script}'
        variables = {**os.environ, "PYTHONPATH": str(ROOT / "app"), **variables}
        done = subprocess.run(
            ["bash", "-ec", script], cwd=folder, env=variables, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    shell("git init origin")
    runners = []
    for push in (1, 2, 3):
        commit = f"git add . && git -c user.name=a -c user.email=a@b commit -qm {push} && git rev-parse HEAD"
        sha = shell(f"cp {tiny} . && echo {push} >version && {commit}", tmp_path / "origin")
        runner = tmp_path / f"runner{push}"
        shell(f"git clone --depth 1 file://{tmp_path}/origin {runner}/checkout")
        variables = {"CONFIG": tiny.name, "RUNNER_TEMP": str(runner), "GITHUB_SHA": sha}
        variables.update(GITHUB_RUN_ATTEMPT="1", GITHUB_STEP_SUMMARY=str(runner / "summary"))
        runners.append((runner, variables))

    def run(steps, runner, variables):
        for step in steps:
            shell(step["run"].replace("in 1 2 3;", "in 1;"), runner / "checkout", **variables)

    steps = [
        step for step in JOBS["history"]["steps"] if "run" in step and not step["name"].startswith("Install")
    ]
    # The first two overlap: both fetch the history before either has pushed.
    for part, number in ((steps[:1], 0), (steps[:1], 1), (steps[1:], 0), (steps[1:], 1), (steps, 2)):
        run(part, *runners[number])
    assert "concurrency" not in JOBS["history"], "GitHub cancels a waiting job when a third one arrives"
    assert len(shell("git -C origin ls-tree --name-only throughput-history").split()) == 3
    assert "3 over 3 commits" in (runner / "summary").read_text()
    assert "Throughput by commit" in (runner / "checkout/history.html").read_text()


@pytest.mark.parametrize(
    ("verdict", "code", "warns"), [(0, 0, False), (1, 1, False), (3, 0, True), (5, 5, False)]
)
def test_an_inconclusive_gate_warns_and_only_the_others_fail(verdict, code, warns):
    (step,) = [step for step in JOBS["gate"]["steps"] if step.get("name") == "Gate"]
    script = f"ipubench() {{ return {verdict}; }}\n{step['run']}"
    done = subprocess.run(["bash", "-ec", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout.startswith("::warning")) == (code, warns)
