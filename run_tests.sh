#!/usr/bin/env bash
# Sets up what is missing, then runs the tests; arguments go to pytest.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
# shellcheck source=tools/environment.sh
source "$root/tools/environment.sh"
prepare requirements-test.txt "[huggingface,test]" hypothesis kaldi_native_fbank pytest_timeout soxr xdist

cd "$root"
exec "$python" -m pytest -q --numprocesses 2 --dist worksteal "$@"
