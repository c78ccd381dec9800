#!/usr/bin/env bash
# Builds convtune in place, and runs the tests and benchmarks that need a GPU. It uses no network,
# and ends within nine minutes. docs/command-line.md lists what it leaves in OUT_DIR.
set -uo pipefail

if [[ $# -ne 1 || $1 == -* ]]; then
  echo "usage: bench/gpu_check.sh OUT_DIR" >&2
  exit 2
fi
mkdir -p "$1" && out=$(cd "$1" && pwd) || exit 2
cd "$(dirname "$0")/.." || exit 2
python=$(command -v "${PYTHON:-python3}") || { echo "No Python found. Set PYTHON." >&2; exit 2; }
export PYTHONPATH=$PWD/python${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1

total_seconds=525
grace_seconds=5
status=0
# Results of an earlier run must not pass for this one's.
rm -f "$out"/{gpu,resnet50,densenet121,host_time,layers}.json "$out/densenet121.png"
: >"$out/report.txt" && : >"$out/tests.txt" || exit 2
trap 'say "Interrupted."; [[ -n ${running:-} ]] && kill -INT "$running"; wait; exit 130' INT TERM

say() { echo "$*" | tee -a "$out/report.txt"; }
left() { echo $((total_seconds - SECONDS)); }

# step NAME SECONDS LOG COMMAND...
# At its deadline a step is interrupted before it is killed, so that it can save what it has.
step() {
  local name=$1 limit=$2 log=$out/$3 start=$SECONDS offset code
  shift 3
  ((limit > $(left))) && limit=$(left)
  say "== $name"
  if ((limit <= 0)); then
    say "== $name: FAILED, no time was left"
    status=1
    return 1
  fi
  offset=$(wc -c <"$log")
  timeout --signal=INT --kill-after=$grace_seconds $limit "$@" >>"$log" 2>&1 &
  running=$!
  wait "$running"
  code=$?
  running=
  tail -c +$((offset + 1)) "$log"
  case $code in
    0) say "== $name: ok, $((SECONDS - start)) s" ;;
    124 | 137) say "== $name: FAILED, stopped after $((SECONDS - start)) s" ;;
    *) say "== $name: FAILED with status $code, $((SECONDS - start)) s" ;;
  esac
  ((code == 0)) || status=1
  return $code
}

# gpu_tests NAME SECONDS MARKERS
gpu_tests() {
  step "$1" "$2" tests.txt "$python" -m pytest tests/gpu -m "$3" -v -ra -p no:cacheprovider
  say "$(tail -n 1 "$out/tests.txt")"
}

# benchmark MODEL SECONDS [ARGUMENT...]
benchmark() {
  local model=$1 limit=$2
  shift 2
  step "benchmark of $model" "$limit" report.txt "$python" bench/workspace_caps.py "$model" \
    --batch 64 --caps 32MiB,max --steps 10 --conv-time --json "$out/$model.json" "$@"
  step "targets for $model" 10 report.txt "$python" bench/gpu_targets.py "$out/$model.json"
}

finish() {
  say "== $( ((status == 0)) && echo "No step failed" || echo "Some steps FAILED"), $SECONDS s"
  exit $status
}

build=build/gpu_check
step configure 60 tests.txt cmake -S . -B $build -G Ninja -DCMAKE_BUILD_TYPE=Release \
  --log-level=WARNING -DCMAKE_LIBRARY_OUTPUT_DIRECTORY="$PWD/python/convtune" \
  -DPython_EXECUTABLE="$python" -Dpybind11_DIR="$("$python" -m pybind11 --cmakedir)"
step build 420 tests.txt cmake --build $build
# A CUDA fault fails every later test in its process.
gpu_tests "GPU tests" 110 "not may_fault"
gpu_tests "GPU tests of odd views and a full GPU" 60 may_fault

# Only a plain answer of no counts. If torch is broken, the steps below say how.
has_gpu=$(timeout 20 "$python" -c "from convtune._torch import cuda; print(cuda.is_available())")
if [[ $has_gpu == False ]]; then
  step doctor 60 report.txt "$python" -m convtune doctor
  say "There is no GPU here, so the tests that need one skip, and nothing was timed."
  finish
fi

step doctor 30 report.txt "$python" -m convtune doctor --output "$out/gpu.json"
step "planning with and without a handle" 40 report.txt \
  "$python" bench/planning_gap.py resnet50 --gpus "$out/gpu.json" h100
benchmark resnet50 110
step "host time" 30 report.txt \
  "$python" bench/host_time.py --device cuda --rounds 9 --json "$out/host_time.json"
# The reported layers get whatever DenseNet's many searches leave, and 50 seconds at least.
benchmark densenet121 $(($(left) - 55)) --plot "$out/densenet121.png"
step "reported layers" "$(left)" report.txt "$python" bench/layers.py --case-seconds 12 \
  --seconds $(($(left) > 20 ? $(left) - 15 : 5)) --json "$out/layers.json"
finish
