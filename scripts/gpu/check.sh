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

# NCCL refuses two ranks on one GPU unless it takes them for two hosts.
two_ranks() {
  local rank processes port=$((20000 + $$ % 10000))
  for rank in 1 0; do
    RANK=$rank WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=$port NCCL_HOSTID=nwm-$rank NCCL_SOCKET_IFNAME=lo \
      "$nwm" train configs/quickstart.yaml --device "$device" --engine fused --max-steps 20 --set global_batch_size=8 \
      --set results_dir="$scratch" --set run_name=pair --eval-every 0 --set datasets.room.synth.trajectories=10 &
    processes[rank]=$!
  done
  wait "${processes[0]}" && wait "${processes[1]}" && python3 -c '
import json, sys
one, two = (json.loads(open(path).readlines()[-1])["loss"] for path in sys.argv[1:])
print("loss on one rank and on two:", one, two)
sys.exit(not abs(two / one - 1) < 0.02)' "$scratch"/{whole,pair}/metrics.jsonl
}
export -f resume two_ranks
export nwm device scratch

fused=(--device "$device" --engine fused)
size=(--model CDiT-XL/2 --batch-size 16)
[ "$device" = cuda ] || size=(--image-size 64)
stage "start-up check" 25 "$nwm" doctor "${fused[@]}"
stage "each operation, the VAE and the evaluator" 70 "$nwm" doctor --operations "${fused[@]}"
stage "parity, fused engine" 25 "$nwm" doctor --parity tests/parity "${fused[@]}"
stage "a short run with a resume" 45 bash -c resume
stage "two ranks on one device" 30 bash -c two_ranks
stage "time for each operation" 45 "$nwm" bench train --profile "${size[@]}" "${fused[@]}"
stage "parity, burn engine" 50 "$nwm" doctor --parity tests/parity --device "$device" --engine burn

echo "== summary$summary"
[[ $summary != *FAILED* ]]
