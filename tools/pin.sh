#!/usr/bin/env bash
# Rewrites the pinned requirements from pyproject.toml's ranges, for every supported Python. Needs uv.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# 2.0.1 is what PopTorch needs; 2.8 is the last release for Python 3.9.
torch="torch==2.0.1; python_version == '3.8'
torch==2.8.0; python_version == '3.9'
torch==2.13.0; python_version >= '3.10'"

pin() {
    {
        echo "# Written by tools/pin.sh."
        # CUDA's libraries are left to torch, which pins them itself, and only in its CUDA builds.
        uv pip compile pyproject.toml --universal --python-version 3.8 --no-header --no-annotate --quiet \
            --constraint <(echo "$torch") "${@:2}" | grep -vE '^(nvidia-|cuda-|triton|cmake|lit=)'
    } >"$1.new"
    mv "$1.new" "$1"
}

pin requirements.txt --extra huggingface --extra mpi
pin requirements-test.txt --extra huggingface --extra mpi --extra test --extra lint
