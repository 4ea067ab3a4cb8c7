#!/usr/bin/env bash
# Sets everything up and serves. Takes the options of `pdloop serve`.
set -euo pipefail
source "$(dirname "$0")/setup.sh" ""
exec "$root/.venv/bin/pdloop" serve "$@"
