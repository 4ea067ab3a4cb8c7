#!/usr/bin/env bash
# Runs the GPU tests and benchmarks within ten minutes. It installs and downloads nothing.
# It uses $PYTHON, or else .venv, or else python3. Name parts to run only those.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-$([ -x .venv/bin/python ] && echo .venv/bin/python || echo python3)}
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1
limit_s=0
chosen=("$@") outcomes=() status=0

# part NAME SECONDS "PACKAGES" PYTHON_ARGUMENTS...
part() {
  local name=$1 seconds=$2 packages=$3 missing began=$SECONDS outcome=passed
  shift 3
  limit_s=$((limit_s + seconds))
  [[ ${#chosen[@]} == 0 || " ${chosen[*]} " == *" ${name%% *} "* ]] || return 0
  missing=$(lacking $packages)
  if [ -n "$missing" ]; then
    outcomes+=("$name: skipped, for lack of $missing")
    return
  fi
  printf '\n## %s\n\n' "$name"
  # Each has its own seconds and those that earlier parts left, so a slow one starves no other.
  # In the foreground, so that Ctrl-C reaches it. With SIGINT, a cluster stops its workers.
  timeout --foreground --signal INT --kill-after 5 $((limit_s > SECONDS ? limit_s - SECONDS : 1)) \
    "$python" "$@"
  case $? in
    0) ;;
    124 | 137) outcome="OUT OF TIME" status=1 ;;
    *) outcome=FAILED status=1 ;;
  esac
  outcomes+=("$name: $outcome in $((SECONDS - began)) s")
}

lacking() {
  "$python" -I - "$@" <<'END'
import os, sys
from importlib.metadata import distributions

sys.path += os.environ["PYTHONPATH"].split(":")[1:]
found = {str(each.metadata["Name"]).lower() for each in distributions()}
print(*(name for name in sys.argv[1:] if name not in found), sep=", ")
END
}

for name in "$@"; do
  if [[ " stage handoff cluster " != *" $name "* ]]; then
    echo "check_gpu: there is no part $name; name stage, handoff or cluster" >&2
    exit 2
  fi
done
if [ -n "$(lacking torch)" ] || ! "$python" - <<'END'; then
import sys, torch

if not torch.cuda.is_available():
    sys.exit(1)
print(f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, torch {torch.__version__}")
END
  echo "check_gpu: $python has no torch that finds a GPU; name another in PYTHON" >&2
  exit 1
fi

stage="torch triton numpy safetensors transformers"
# Without conftest.py, whose clusters need every package.
part "stage tests" 270 "$stage pytest" -m pytest -q --noconftest -k triton \
  tests/stage/kernels/test_operations.py tests/stage/devices/test_triton_engine.py
part "stage benchmark" 90 "$stage" scripts/bench/gpu/kernels.py
part "handoff" 30 "torch numpy nixl" scripts/bench/gpu/reads.py
part "cluster tests" 60 "$stage pdloop pytest pytest-timeout hypothesis httpx openai" \
  -m pytest -q tests/pd/host/test_gpus.py
part "cluster benchmark" 140 "$stage pdloop" scripts/bench/gpu/cluster.py

printf '\n## Summary\n\n'
printf '%s\n' "${outcomes[@]}"
exit $status
