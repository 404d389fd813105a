# Sourced by the other scripts. Moves to the project's root, and unpacks gpu-pack/ into $scratch, with the binary as $nwm.
cd "$(dirname "$0")/../.." || exit 1
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
nwm=$scratch/nwm
zstd=$(command -v zstd || { install -m 755 gpu-pack/zstd "$scratch/zstd" && echo "$scratch/zstd"; })
"$zstd" -q -d --long=31 --patch-from=eval/weights/dinov2-small.int8.safetensors gpu-pack/nwm.zst -o "$nwm" || exit 1
chmod +x "$nwm"
for wheel in gpu-pack/*.whl; do python3 -m zipfile -e "$wheel" "$scratch/python"; done
