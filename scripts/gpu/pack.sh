#!/usr/bin/env bash
# Usage: scripts/gpu/pack.sh [BINARY]
# Fills gpu-pack/ with what a machine without cargo or a network needs beside the tracked files, and puts both in
# target/nwm-gpu.tar. Builds the binary unless one is named. Needs zstd and pip.
set -euo pipefail
binary=$(realpath -m "${1:-$(dirname "$0")/../../target/release/nwm}")
cd "$(dirname "$0")/../.."
[ $# -gt 0 ] || cargo build --release

rm -rf gpu-pack
mkdir -p gpu-pack target
# The evaluator's weights are in the tree already, so the binary refers to them there.
zstd -q -15 -T0 --patch-from=eval/weights/dinov2-small.int8.safetensors "$binary" -o gpu-pack/nwm.zst
cp "$(command -v zstd)" gpu-pack/zstd
python3 -m pip download --quiet --disable-pip-version-check --no-deps --dest gpu-pack \
  "$(grep '^diffusers' .ci/requirements.txt)" importlib_metadata zipp

(git ls-files -z && find gpu-pack -type f -print0) | tar --null --files-from=- --transform='s,^,nwm/,' -cf target/nwm-gpu.tar
mebibytes=$(($(stat -c %s target/nwm-gpu.tar) >> 20))
echo "target/nwm-gpu.tar: $mebibytes MiB. On the GPU machine, run scripts/gpu/check.sh and scripts/gpu/race.sh."
[ "$mebibytes" -lt 64 ] || { echo "That is over the limit of 64 MiB." >&2; exit 1; }
