#!/usr/bin/env bash
# Runs the GPU tests and benchmarks within ten minutes, and ends with one table for a report.
# It installs and downloads nothing.
# It uses $PYTHON, or else .venv, or else python3. Name parts to run only those.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-$([ -x .venv/bin/python ] && echo .venv/bin/python || echo python3)}
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1
limit_s=0
chosen=("$@") checks=() status=0
# The benchmarks append their rows of the table to this file.
CHECK_GPU_FIGURES=$(mktemp)
export CHECK_GPU_FIGURES
trap 'rm -f "$CHECK_GPU_FIGURES"' EXIT

# part NAME SECONDS "PACKAGES" PYTHON_ARGUMENTS...
part() {
  local name=$1 seconds=$2 packages=$3 missing began=$SECONDS outcome=passed
  shift 3
  limit_s=$((limit_s + seconds))
  [[ ${#chosen[@]} == 0 || " ${chosen[*]} " == *" ${name%% *} "* ]] || return 0
  missing=$(lacking $packages)
  [[ $name == ranks* && $machine == *"| card | 1 x "* ]] && missing="a second GPU"
  if [ -n "$missing" ]; then
    checks+=("| $name | skipped, for lack of $missing |")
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
  checks+=("| $name | $outcome in $((SECONDS - began)) s |")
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
  if [[ " stage handoff cluster ranks " != *" $name "* ]]; then
    echo "check_gpu: there is no part $name; name stage, handoff, cluster or ranks" >&2
    exit 2
  fi
done
if [ -n "$(lacking torch)" ] || ! machine=$("$python" - <<'END'
import platform, sys, torch
from importlib.metadata import distributions

if not torch.cuda.is_available():
    sys.exit(1)
card = torch.cuda.get_device_properties(0)
found = {str(each.metadata["Name"]).lower(): each.version for each in distributions()}
versions = {"Python": platform.python_version(), "CUDA": torch.version.cuda}
versions |= {name: found[name] for name in ("torch", "triton", "nixl", "pdloop") if name in found}
about = f"sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB"
print(f"| card | {torch.cuda.device_count()} x {card.name}, {about} |")
print("| versions |", ", ".join(f"{name} {number}" for name, number in versions.items()), "|")
END
); then
  echo "check_gpu: $python has no torch that finds a GPU; name another in PYTHON" >&2
  exit 1
fi

stage="torch triton numpy safetensors transformers"
# The benchmark comes first, since its start checks every kernel that a real model uses.
part "stage benchmark" 150 "$stage" scripts/bench/gpu/kernels.py
part "handoff" 30 "torch numpy nixl" scripts/bench/gpu/reads.py
# Without conftest.py, whose clusters need every package.
part "stage tests" 180 "$stage pytest llguidance" -m pytest -q --noconftest -k triton \
  tests/stage/devices/test_triton_engine.py tests/stage/kernels/test_operations.py \
  tests/stage/kernels/test_low_bits.py
tests="$stage pdloop pytest pytest-timeout hypothesis httpx openai anthropic"
part "cluster tests" 55 "$tests" -m pytest -q tests/pd/host/test_gpus.py -k "not ranks_2"
part "cluster benchmark" 95 "$stage pdloop" scripts/bench/gpu/cluster.py
part "ranks" 80 "$tests" -m pytest -q tests/pd/host/test_gpus.py -k ranks_2

printf '\n## Report\n\n| what | result |\n|---|---|\n'
printf '%s\n' "$machine" "${checks[@]}"
cat "$CHECK_GPU_FIGURES"
exit $status
