"""Time what users wait for, in nwm and then in PyTorch, and print the table of docs/performance.md.

PyTorch runs on a GPU if it finds one, and so does nwm. A row's peer is the faster of eager and compiled.
"""

import argparse
import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
GOALS, CONTEXT, HORIZONS = 4, 4, 5
PRESETS = {"S/2": (12, 384), "B/2": (12, 768), "L/2": (24, 1024), "XL/2": (28, 1152)}
IMAGE_GFLOP = {"encode": 208.0, "decode": 476.0, "perceptual": 12.1}
AVX2_ONLY = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}


@dataclass(frozen=True)
class Timing:
    per_second: float
    peak_gib: float = 0


@dataclass(frozen=True)
class Row:
    """Rates of one thing, which takes `gflop` of products."""

    work: str
    ours: Timing
    peer: Timing
    gflop: float

    def text(self, limit: float) -> str:
        ours, peer = self.ours, self.peer
        memory = f"{ours.peak_gib:.2f} / {peer.peak_gib:.2f}" if ours.peak_gib and peer.peak_gib else ""
        cells = [f"{ours.per_second:.3g}", f"{peer.per_second:.3g}", f"{ours.per_second / peer.per_second:.2f}x"]
        return " | ".join(
            ["", self.work, *cells, f"{ours.per_second * self.gflop / limit:.0%} of {limit:.0f}", memory, ""]
        ).strip()


def measure(*command: object, environment: dict[str, str] | None = None) -> Timing:
    """Memory is the process's peak on the host."""
    arguments = [str(part) for part in command]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, env=os.environ | (environment or {})) as process:
        assert process.stdout is not None
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        raise subprocess.CalledProcessError(status, arguments)
    return Timing(json.loads(output.splitlines()[-1])["samples_per_sec"], usage.ru_maxrss / 2**20)


class Race:
    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        self.args, self.folder = args, folder
        self.peer = functools.cache(self._peer)

    def flags(self, model: str | None, batch_size: int) -> list[str]:
        sizes = [f"--batch-size={batch_size}", f"--image-size={self.args.image_size}", f"--steps={self.args.steps}"]
        return sizes + [f"--model=CDiT-{model}"] * bool(model)

    def ours(self, job: str, *flags: str, environment: dict[str, str] | None = None) -> Timing:
        return measure(self.args.nwm, "bench", job, *flags, "--json", environment=environment)

    def _peer(self, job: str, *flags: str, avx2: bool = False) -> Timing:
        script = ROOT / "reference" / ("peer_images.py" if job in IMAGE_GFLOP else "peer_bench.py")
        # Upstream's recipe is compiled.
        modes = [[]] if self.args.eager else [["--compile"]] if "--vae" in flags else [[], ["--compile"]]
        timings = [
            measure(sys.executable, script, job, *flags, *it, environment=AVX2_ONLY if avx2 else {}) for it in modes
        ]
        return max(timings, key=lambda timing: timing.per_second)

    def forward_gflop(self, model: str) -> float:
        (depth, width), tokens = PRESETS[model], (self.args.image_size // 16) ** 2
        return depth * 2 * tokens * width * ((14 + 2 * CONTEXT) * width + 2 * (1 + CONTEXT) * tokens) / 1e9

    def image_gflop(self, job: str) -> float:
        return IMAGE_GFLOP[job] * (1 if job == "perceptual" else (self.args.image_size / 224) ** 2)

    def train(self) -> Iterator[Row]:
        for model in self.args.models or ["S/2", "B/2"]:
            flags = self.flags(model, self.args.batch_size)
            timings = self.ours("train", *flags), self.peer("train", *flags)
            yield Row(f"Training samples, {model}", *timings, 3 * self.forward_gflop(model))

    def recipe(self) -> Iterator[Row]:
        flags = self.flags(model := self.model, self.args.batch_size)
        timings = self.ours("train", *flags), self.peer("train", *flags, "--vae")
        yield Row(f"Training samples, {model}, against the VAE in the step", *timings, 3 * self.forward_gflop(model))

    def sample(self) -> Iterator[Row]:
        for model in self.args.models or ["S/2", "XL/2"]:
            for batch_size, goals in ((1, 1), (2, GOALS)):
                flags = self.flags(model, batch_size)
                ours = self.ours("sample", *flags, f"--set=datasets.bench.goals_per_obs={goals}")
                peer = self.peer("sample", *flags, f"--goals={goals}")
                yield Row(f"Denoising, {model}, {batch_size * goals} at once", ours, peer, self.forward_gflop(model))

    def images(self) -> Iterator[Row]:
        for job, work in (("encode", "VAE encoding"), ("decode", "VAE decoding"), ("perceptual", "`perceptual`")):
            flags = self.flags(None, 8 if job == "perceptual" else 2)
            yield Row(work, self.ours(job, *flags), self.peer(job, *flags), self.image_gflop(job))

    def avx2(self) -> Iterator[Row]:
        library, flags = self.folder / "without_avx512.so", self.flags(self.model, self.args.batch_size)
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, ROOT / "scripts/without_avx512.c"], check=True)
        hiding = {"LD_PRELOAD": str(library)} if "avx512f" in Path("/proc/cpuinfo").read_text() else {}
        timings = self.ours("train", *flags, environment=hiding), self.peer("train", *flags, "--fp32", avx2=True)
        yield Row(f"Training samples, {self.model}, AVX2 only", *timings, 3 * self.forward_gflop(self.model))

    def commands(self) -> Iterator[Row]:
        """By the wall clock, from start to exit. PyTorch would take hours over the suites, so its parts are added up."""
        model, size, steps, cases = self.model, self.args.batch_size, 100, 2
        dataset = {"room": {"synth": {"trajectories": 2, "frames": 70, "width": 320}}}
        config = {"run_name": "race", "model": f"CDiT-{model}", "batch_size": size, "datasets": dataset}
        (self.folder / "config.yaml").write_text(json.dumps(config | {"image_size": self.args.image_size}))
        self.timed("data", "encode", "config.yaml")
        seconds, _ = self.timed("train", "config.yaml", f"--max-steps={steps}", "--eval-every=0")
        peer, forward = self.peer("train", *self.flags(model, size), "--vae"), self.forward_gflop(model)
        ours = Timing(steps * size * GOALS / seconds)
        yield Row(f"`nwm train` of {steps} steps, {model}, against the VAE in the step", ours, peer, 3 * forward)

        def peer_rate(calls: int, **images: int) -> Timing:
            seconds = calls / self.peer("sample", *self.flags(model, 2), f"--goals={GOALS}").per_second
            for job, count in images.items():
                seconds += count / self.peer(job, *self.flags(None, 8 if job == "perceptual" else 2)).per_second
            return Timing(1 / seconds)

        def gflop(calls: int, **images: int) -> float:
            return calls * forward + sum(count * self.image_gflop(job) for job, count in images.items())

        # Both predict each horizon twice, for the shuffled baseline.
        seconds, protocol = self.timed("eval", "logs/race", "--suite=time", f"--samples={cases}")
        images = {"encode": CONTEXT, "decode": 2 * HORIZONS, "perceptual": 3 * HORIZONS + 1}
        peer, work = peer_rate(2 * HORIZONS * 250, **images), gflop(2 * HORIZONS * protocol["steps"], **images)
        yield Row("`nwm eval --suite time` cases, against 250 DDPM steps", Timing(cases / seconds), peer, work)

        frames = sorted(self.folder.glob("logs/worlds/*/frames/walk_00001/?.jpg"))
        seconds, _ = self.timed("plan", "logs/race", "--goal", frames[-1], "--context", *frames[:CONTEXT])
        moves = 120 * 3 * 8
        peer, work = peer_rate(moves * 250, encode=moves * CONTEXT, decode=moves), gflop(3 * 64 * 5, encode=CONTEXT + 1)
        yield Row("`nwm plan`, against upstream's search", Timing(1 / seconds), peer, work)

    def peak(self, avx2: bool) -> float:
        program, flags = self.folder / "peak", ["-O2", "-fopenmp", "-mavx2" if avx2 else "-march=native"]
        subprocess.run(["cc", *flags, "-o", program, ROOT / "scripts/peak.c"], check=True)
        return float(subprocess.check_output(program))

    @property
    def model(self) -> str:
        return (self.args.models or ["S/2"])[0]

    def timed(self, *arguments: object) -> tuple[float, dict[str, int]]:
        """With the command's protocol, if it has one."""
        command, start = [self.args.nwm, *map(str, arguments), "--json"], time.perf_counter()
        output = subprocess.run(command, cwd=self.folder, check=True, stdout=subprocess.PIPE).stdout
        return time.perf_counter() - start, json.loads(output).get("protocol", {})


def main() -> None:
    groups = ["train", "sample", "images", "commands", "avx2"]
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("--rows", nargs="+", choices=[*groups, "recipe"], default=groups)
    cli.add_argument("--nwm", type=os.path.abspath, default=str(ROOT / "target/release/nwm"))
    cli.add_argument("--models", nargs="+", choices=PRESETS)
    for flag, default in (("batch-size", 2), ("image-size", 224), ("steps", 5)):
        cli.add_argument(f"--{flag}", type=int, default=default)
    cli.add_argument(
        "--limit", type=float, help="the hardware's bf16 GFLOP/s; by default a CPU's, measured at each row"
    )
    cli.add_argument("--eager", action="store_true", help="never compile the peer, which is quick and flatters nwm")
    args = cli.parse_args()

    print("| Work | nwm, a second | PyTorch | Gain | Share of the limit in GFLOP/s | GiB, nwm / PyTorch |")
    print("| --- | --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        race = Race(args, Path(folder))
        for group in args.rows:
            for row in getattr(race, group)():
                print(row.text(args.limit or race.peak(avx2=group == "avx2")), flush=True)


if __name__ == "__main__":
    main()
