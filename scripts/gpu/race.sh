#!/usr/bin/env bash
# Usage: scripts/gpu/race.sh [options of scripts/compare_speed.py]
# Times a CDiT-XL/2 training step beside PyTorch: eager, compiled, and compiled with the VAE in the step.
set -euo pipefail
source "$(dirname "$0")/unpack.sh"
PYTHONPATH=$scratch/python${PYTHONPATH:+:$PYTHONPATH} python3 scripts/compare_speed.py --nwm "$nwm" \
  --model CDiT-XL/2 --batch-size 16 --jobs train --peers eager compiled vae "$@"
