"""What `run_benchmark.sh` asks pip to install."""

import shutil
import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests.support import ROOT

# It stands for the environment's Python, and keeps the requirements that pip would have read.
RECORDER = '#!/bin/sh\n[ "$2" != pip ] || cat "$6" >"$(dirname "$0")/requested.txt"\n'


@pytest.mark.skipif(bool(find_spec("poptorch")), reason="beside PopTorch, no pinned versions are installed")
def test_mpi4py_is_installed_only_once_the_machine_has_mpi(tmp_path):
    for name in ("run_benchmark.sh", "requirements.txt", "pyproject.toml", "tools/environment.sh"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    programs = tmp_path / ".venv/bin"
    programs.mkdir(parents=True)
    for name in ("bash", "cat", "cksum", "dirname", "grep", "touch", "tr"):
        (programs / name).symlink_to(shutil.which(name))

    def add_program(name):
        (programs / name).write_text(RECORDER)
        (programs / name).chmod(0o755)

    def requested():
        variables = {"PATH": str(programs), "PYTHON": sys.executable}
        subprocess.run([tmp_path / "run_benchmark.sh", "--version"], env=variables, check=True)
        return (programs / "requested.txt").read_text().splitlines()

    add_program("pip")
    add_program("python")
    without_mpi = requested()
    add_program("mpirun")
    with_mpi = requested()
    assert with_mpi == (ROOT / "requirements.txt").read_text().splitlines()
    assert {line.split("==")[0] for line in set(with_mpi) - set(without_mpi)} == {"mpi4py"}
