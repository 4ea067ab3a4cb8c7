#!/usr/bin/env bash
# Sets everything up and runs the tests. Takes the options of pytest.
set -euo pipefail
source "$(dirname "$0")/setup.sh" dev
cd "$root"
exec .venv/bin/pytest "$@"
