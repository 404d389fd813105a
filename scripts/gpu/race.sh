#!/usr/bin/env bash
# Usage: scripts/gpu/race.sh [options of scripts/compare_speed.py]
# Times a CDiT-XL/2 training step beside PyTorch: the faster of eager and compiled, and compiled with the VAE in the step.
set -euo pipefail
source "$(dirname "$0")/unpack.sh"
PYTHONPATH=$scratch/python${PYTHONPATH:+:$PYTHONPATH} python3 scripts/compare_speed.py --nwm "$nwm" \
  --models XL/2 --batch-size 16 --limit 798000 --rows train recipe "$@"
