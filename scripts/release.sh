#!/usr/bin/env bash
# Builds the archive and the wheel of this checkout's last commit into target/dist, and runs the quick start from each,
# and from `cargo install`, in an empty folder with no network. Needs maturin, and unshare with user namespaces or root.
set -euo pipefail
cd "$(dirname "$0")/.."
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$PWD/target}
dist=$CARGO_TARGET_DIR/dist
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
[ -z "$(git status --porcelain)" ] || { echo "commit your changes first" >&2; exit 1; }

cargo install --locked --git "file://$PWD" --root "$scratch/cargo" nwm
name=$("$scratch/cargo/bin/nwm" --version | tr ' ' -)-$(uname -m)-linux
mkdir -p "$dist" "$scratch/$name" "$scratch/archive"
cp -r "$scratch/cargo/bin/nwm" README.md CHANGELOG.md LICENSE eval/weights/NOTICE docs "$scratch/$name"
tar -czf "$dist/$name.tar.gz" -C "$scratch" "$name"
tar -xzf "$dist/$name.tar.gz" -C "$scratch/archive"

maturin build --release --locked --out "$scratch/wheel"
cp "$scratch"/wheel/*.whl "$dist"
python3 -m venv "$scratch/venv"
"$scratch/venv/bin/pip" install --quiet --no-index "$scratch"/wheel/*.whl

for nwm in "$scratch/cargo/bin/nwm" "$scratch/archive/$name/nwm" "$scratch/venv/bin/nwm"; do
  (
    cd "$(mktemp -d -p "$scratch")"
    "$nwm" init quickstart
    unshare --map-root-user --net "$nwm" train quickstart.yaml "$@" 2>log || { cat log; exit 1; }
    test -s logs/quickstart/report.html
  )
done
ls -l "$dist"
