"""Kill a run of several ranks at random moments, and check that it ends with the bytes of an undisturbed one."""

import argparse
import contextlib
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FILES = ("model.safetensors", "ema.safetensors", "optimizer.safetensors")


def newest_step(checkpoints: Path) -> int:
    return max((int(path.name) for path in checkpoints.glob("[0-9]" * 7)), default=0)


def kill_once(command: list[str], chance: random.Random) -> None:
    """Kills every rank or only the first, before training starts or soon after."""
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as run:
        assert run.stderr is not None
        if chance.random() < 0.85 and not any("Training from step" in line for line in run.stderr):
            sys.exit("the run did not start again")
        time.sleep(chance.uniform(0, 0.25))
        if chance.random() < 0.5:
            run.kill()
            time.sleep(0.02)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(run.pid, signal.SIGKILL)


def main() -> None:
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("--nwm", default=str(ROOT / "target/release/nwm"))
    cli.add_argument("--device", default="auto")
    for flag, default in (("kills", 200), ("ranks", 2), ("seed", 0)):
        cli.add_argument(f"--{flag}", type=int, default=default)
    args = cli.parse_args()

    with tempfile.TemporaryDirectory() as results:
        settings = [f"results_dir={results}", "datasets.room.synth.trajectories=4", "batch_size=2", "epochs=1000000"]
        train = [args.nwm, "train", str(ROOT / "configs/quickstart.yaml"), "--eval-every=0", f"--nproc={args.ranks}"]
        train += [f"--device={args.device}", *(f"--set={setting}" for setting in settings)]
        shaken, calm = (Path(results, name, "checkpoints") for name in ("shaken", "calm"))
        chance, during_saves = random.Random(args.seed), 0
        for _ in range(args.kills):
            kill_once([*train, "--set=run_name=shaken", "--ckpt-every=2", "--max-steps=100000000"], chance)
            during_saves += any(shaken.glob(".partial-*"))

        steps = newest_step(shaken) + 3
        for name in ("shaken", "calm"):
            subprocess.run([*train, f"--set=run_name={name}", f"--max-steps={steps}"], check=True, capture_output=True)
        same = all((shaken / "latest" / file).read_bytes() == (calm / "latest" / file).read_bytes() for file in FILES)
        damaged = len(list(shaken.glob("*.damaged-*")))
        print(f"{args.kills} kills, {during_saves} in a save; {steps} steps; {damaged} damaged; same bytes: {same}")
        sys.exit(not same or damaged > 0)


if __name__ == "__main__":
    main()
