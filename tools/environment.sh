# shellcheck shell=bash
# Sourced by run_benchmark.sh and run_tests.sh, with $root set to the checkout.
# `prepare REQUIREMENTS EXTRAS MODULE...` sets $python to an interpreter that can import those modules.

has_modules() {
    "$1" -c 'import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, sys.argv[1:])))' "${@:2}"
}

prepare() {
    local requirements="${root:?}/$1" extras=$2 pins stamp
    python=${PYTHON:-python3}
    if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 8))' 2>/dev/null; then
        echo "ipubench needs Python 3.8 or later; set PYTHON to such an interpreter" >&2
        exit 2
    fi
    if has_modules "$python" poptorch; then
        # PopTorch works with one torch only, so this takes the ranges, which leave that torch alone.
        has_modules "$python" "${@:3}" || "$python" -m pip install -e "$root$extras" >&2 || exit 2
        return
    fi
    pins=$(<"$requirements")
    # Lightning imports mpi4py wherever it is installed, and crashes if the machine has no MPI library.
    command -v mpirun >/dev/null || pins=$(grep -v '^mpi4py==' <<<"$pins")
    stamp="$root/.venv/installed-$(cat - "$root/pyproject.toml" <<<"$pins" | cksum | tr ' ' -)"
    if [ ! -e "$stamp" ]; then
        echo "Installing into $root/.venv; this takes a few minutes, once." >&2
        [ -x "$root/.venv/bin/pip" ] || "$python" -m venv "$root/.venv" >&2 || exit 2
        "$root/.venv/bin/python" -m pip install --quiet -r <(echo "$pins") -e "$root" >&2 || exit 2
        touch "$stamp"
    fi
    python="$root/.venv/bin/python"
}
