#!/usr/bin/env bash
# Usage: scripts/gpu/check.sh [cuda|cpu]
# The hardware check. Every stage runs whatever happened before it, and their time limits add up to under 5 minutes.
set -uo pipefail
device=${1:-cuda}
source "$(dirname "$0")/unpack.sh"
summary=""

stage() {
  local name=$1 limit=$2 started=$SECONDS verdict=ok
  shift 2
  echo "== $name"
  timeout --kill-after=1 "$limit" "$@" 2>&1 || verdict=FAILED
  summary+=$(printf '\n%-7s%s (%d s of %d)' $verdict "$name" $((SECONDS - started)) "$limit")
}

# 20 steps in one go must give the same bytes as 10 steps twice.
resume() {
  local run
  for run in whole:20 halves:10 halves:20; do
    "$nwm" train configs/quickstart.yaml --device "$device" --engine fused --max-steps "${run#*:}" \
      --set results_dir="$scratch" --set run_name="${run%:*}" --set eval.samples=2 \
      --set datasets.room.synth.trajectories=10 || return
  done
  cmp "$scratch"/{whole,halves}/checkpoints/latest/ema.safetensors
}
export -f resume
export nwm device scratch

fused=(--device "$device" --engine fused)
size=(--model CDiT-XL/2 --batch-size 16)
[ "$device" = cuda ] || size=(--image-size 64)
stage "start-up check" 25 "$nwm" doctor "${fused[@]}"
stage "each operation, the VAE and the evaluator" 85 "$nwm" doctor --operations "${fused[@]}"
stage "parity, fused engine" 25 "$nwm" doctor --parity tests/parity "${fused[@]}"
stage "a short run with a resume" 45 bash -c resume
stage "time for each operation" 45 "$nwm" bench train --profile "${size[@]}" "${fused[@]}"
stage "parity, burn engine" 60 "$nwm" doctor --parity tests/parity --device "$device" --engine burn

echo "== summary$summary"
[[ $summary != *FAILED* ]]
