#!/usr/bin/env bash
# Runs the GPU tests and benchmarks within ten minutes, and ends with one table for a report.
# It downloads nothing. What this Python lacks comes from the archive of scripts/pack_wheels.py,
# if there is one, and goes into a temporary folder.
# It uses $PYTHON, or else .venv, or else python3. Name parts to run only those.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-$([ -x .venv/bin/python ] && echo .venv/bin/python || echo python3)}
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1
unset TORCH_ALLOW_TF32_CUBLAS_OVERRIDE # some images set it, and the tests need a true float32
# The parts reserve 570 of these seconds. The others are for unpacking and for finding the GPU.
deadline_s=590
chosen=("$@") checks=() status=0
declare -A missing
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
# The benchmarks append their rows of the table to this file.
export CHECK_GPU_FIGURES=$scratch/figures
touch "$CHECK_GPU_FIGURES"

# each_part COMMAND calls COMMAND NAME SECONDS "PACKAGES" PYTHON_ARGUMENTS... for each part.
each_part() {
  local stage="torch triton numpy safetensors transformers"
  local tests="$stage pdloop pytest pytest-timeout hypothesis httpx openai anthropic"
  # The benchmark comes first, since its start checks every kernel that a real model uses.
  $1 "stage benchmark" 110 "$stage" scripts/bench/gpu/kernels.py
  $1 "handoff" 25 "torch numpy nixl" scripts/bench/gpu/reads.py
  $1 "stage operations" 130 "$stage" scripts/bench/gpu/operations.py
  # Without conftest.py, whose clusters need every package. Compiling takes most of their time.
  $1 "stage tests" 115 "$stage pytest pytest-xdist llguidance msgspec" -m pytest -q --noconftest \
    --numprocesses logical --maxprocesses 12 -k triton tests/stage/kernels/test_candidates.py \
    tests/stage/devices/test_triton_engine.py tests/stage/kernels/test_operations.py \
    tests/stage/kernels/test_low_bits.py
  $1 "cluster tests" 50 "$tests" -m pytest -q tests/pd/test_gpu_cluster.py -k "on_gpus and alone"
  $1 "cluster benchmark" 80 "$stage pdloop" scripts/bench/gpu/cluster.py
  $1 "ranks" 60 "$tests" -m pytest -q tests/pd/test_gpu_cluster.py -k "on_gpus and ranks_2"
}

is_chosen() {
  [[ ${#chosen[@]} == 0 || " ${chosen[*]} " == *" ${1%% *} "* ]]
}

reserve() {
  is_chosen "$1" || return 0
  missing[$1]=$(lacking $3)
  [[ $1 == ranks && $machine == *"| card | 1 x "* ]] && missing[$1]="a second GPU"
  [ -n "${missing[$1]}" ] || deadline_s=$((deadline_s - $2))
}

run() {
  local name=$1 seconds=$2 began=$SECONDS outcome=passed
  shift 3
  is_chosen "$name" || return 0
  if [ -n "${missing[$name]}" ]; then
    checks+=("| $name | skipped, for lack of ${missing[$name]} |")
    return
  fi
  printf '\n## %s\n\n' "$name"
  # A part may take all the time that later ones have not reserved, so a slow one starves none.
  deadline_s=$((deadline_s + seconds))
  # In the foreground, so that Ctrl-C reaches it. With SIGINT, a cluster stops its workers.
  timeout --foreground --signal INT --kill-after 5 \
    $((deadline_s > SECONDS ? deadline_s - SECONDS : 1)) "$python" "$@"
  case $? in
    0) ;;
    124 | 137) outcome="OUT OF TIME" status=1 ;;
    *) outcome=FAILED status=1 ;;
  esac
  checks+=("| $name | $outcome in $((SECONDS - began)) s |")
}

lacking() {
  local others=${PYTHONPATH#"$PWD"} # without the checkout, where an old build may have left metadata
  PYTHONPATH=${others#:} "$python" -P - "$@" <<'END'
import sys
from importlib.metadata import distributions

found = {str(each.metadata["Name"]).lower() for each in distributions()}
print(*(name for name in sys.argv[1:] if name not in found), sep=", ")
END
}

for name in "$@"; do
  if [[ " stage handoff cluster ranks " != *" $name "* ]]; then
    echo "usage: scripts/check_gpu.sh [stage] [handoff] [cluster] [ranks]; see docs/checking-a-gpu.md" >&2
    exit 2
  fi
done
if ! "$python" -W ignore -c 'import torch; assert torch.cuda.is_available()' 2>/dev/null; then
  echo "check_gpu: $python has no torch that finds a GPU; name another in PYTHON" >&2
  exit 1
fi
if [ -f .wheels/packages.tar.xz ]; then
  mkdir "$scratch/packages"
  "$python" scripts/pack_wheels.py --unpack "$scratch/packages" || exit 1
  PYTHONPATH=$PWD:$scratch/packages${PYTHONPATH#"$PWD"}
fi
machine=$("$python" - <<'END'
import platform, torch
from importlib.metadata import distributions

card = torch.cuda.get_device_properties(0)
found = {str(each.metadata["Name"]).lower(): each.version for each in [*distributions()][::-1]}
versions = {"Python": platform.python_version(), "CUDA": torch.version.cuda}
versions |= {name: found[name] for name in ("torch", "triton", "nixl", "pdloop") if name in found}
about = f"sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB"
print(f"| card | {torch.cuda.device_count()} x {card.name}, {about} |")
print("| versions |", ", ".join(f"{name} {number}" for name, number in versions.items()), "|")
END
) || exit 1

each_part reserve
each_part run

printf '\n## Report\n\n| what | result |\n|---|---|\n'
printf '%s\n' "$machine" "${checks[@]}"
cat "$CHECK_GPU_FIGURES"
if [[ "${checks[*]}" != *" s |"* ]]; then
  echo "check_gpu: every step was skipped" >&2
  exit 1
fi
exit $status
