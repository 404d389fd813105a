"""Time `nwm bench` beside reference/peer_bench.py, one after the other, and print a Markdown table.

PyTorch runs on a GPU if it finds one, and so does nwm.
"""

import argparse
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PEERS = {"eager": [], "compiled": ["--compile"], "vae": ["--compile", "--vae"]}


@dataclass(frozen=True)
class Timing:
    samples_per_sec: float
    peak_bytes: int
    first_step_s: float


def measure(command: list[str]) -> Timing | None:
    """None if the command fails, as it may for lack of memory. Memory is the process's peak on the host."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout is not None
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        return None
    result = json.loads(output.splitlines()[-1])
    return Timing(result["samples_per_sec"], usage.ru_maxrss * 1024, result["first_step_s"])


def row(name: str, timing: Timing | None, ours: Timing | None) -> str:
    if timing is None:
        return f"| {name} | failed | | | |"
    gain = f"{ours.samples_per_sec / timing.samples_per_sec:.2f}x" if ours and ours is not timing else ""
    memory = f"{timing.peak_bytes / 2**30:.2f}"
    return f"| {name} | {timing.samples_per_sec:.2f} | {gain} | {memory} | {timing.first_step_s:.1f} |"


def main() -> int:
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("--nwm", default=str(ROOT / "target/release/nwm"))
    cli.add_argument("--jobs", nargs="+", choices=["train", "sample"], default=["train", "sample"])
    cli.add_argument("--peers", nargs="+", choices=PEERS, default=["eager", "compiled"])
    sizes = {"model": "CDiT-S/2", "batch-size": "2", "image-size": "224", "steps": "10"}
    for flag, default in sizes.items():
        cli.add_argument(f"--{flag}", dest=flag, default=default)
    args = cli.parse_args()
    flags = [f"--{flag}={getattr(args, flag)}" for flag in sizes]

    print("| Job | Samples a second | nwm's gain | Peak host memory (GiB) | First step (s) |")
    print("| --- | --- | --- | --- | --- |")
    timings = []
    for job in args.jobs:
        timings.append(ours := measure([args.nwm, "bench", job, *flags, "--json"]))
        print(row(f"`{job}`, nwm", ours, ours), flush=True)
        for peer in args.peers:
            timings.append(measure([sys.executable, str(ROOT / "reference/peer_bench.py"), job, *flags, *PEERS[peer]]))
            print(row(f"`{job}`, PyTorch {' '.join(PEERS[peer]) or 'eager'}", timings[-1], ours), flush=True)
    return int(None in timings)


if __name__ == "__main__":
    sys.exit(main())
