#!/usr/bin/env bash
# Sets everything up and runs the tests. Takes the options of pytest.
# They run in parallel, unless a file is named or -n0 is given.
set -euo pipefail
source "$(dirname "$0")/setup.sh" dev
cd "$root"
# The tests start hundreds of processes, and each would compile every module again.
unset PYTHONDONTWRITEBYTECODE
# One worker more than cores, since many tests mostly wait. A few are enough, and spare memory.
workers=$(($(nproc) < 6 ? $(nproc) + 1 : 6))
parallel=(--numprocesses "$workers" --dist loadfile --no-loadscope-reorder)
for argument; do
  case $argument in -*) ;; *.py | *.py::*) parallel=(--dist loadfile) ;; esac
done
exec .venv/bin/pytest "${parallel[@]}" "$@"
