"""The other programs' side of tests/cli/references.rs. A job works in the current folder and prints JSON."""

import collections
import json
import pickle
import runpy
import sys
from pathlib import Path

import cdit
import frames
import numpy as np
import torch
from diffusers import AutoencoderKL
from PIL import Image
from safetensors.torch import load_file, save_file


@torch.no_grad()
def save_round_trip(vae, pixels):
    posterior = vae.encode(pixels).latent_dist
    tensors = {
        "pixels": pixels,
        "latents": posterior.mean * frames.LATENT_SCALE,
        "log_variances": (posterior.var * frames.LATENT_SCALE**2).log(),
        "decoded": vae.decode(posterior.mean).sample.clamp(-1, 1),
    }
    save_file({name: it.permute(0, 2, 3, 1).contiguous() for name, it in tensors.items()}, "expected.safetensors")


def real_frames():
    Image.open("kitti/40.jpg").resize((645, 301)).save("wide.jpg")
    Image.open("kitti/80.jpg").resize((150, 163)).save("tall.png")
    paths = ["kitti/0.jpg", "kitti/100.jpg", "wide.jpg", "tall.png"]
    vae = AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-ema")
    save_round_trip(vae, torch.stack([frames.prepare(path) for path in paths]))
    pairs = [(f"kitti/{at}.jpg", f"kitti/{at + gap}.jpg") for at in range(0, 80, 13) for gap in (1, 6, 37)]
    return {"paths": paths, "perceptual": {" ".join(pair): frames.perceptual(*pair) for pair in pairs}}


def small_vae():
    torch.manual_seed(0)
    vae = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        block_out_channels=(16, 24),
        norm_num_groups=4,
    )
    vae.save_pretrained("vae")
    save_round_trip(vae, torch.randint(0, 256, (3, 3, 20, 20)) / 127.5 - 1)


def parity_cases():
    Path("cases").mkdir()
    script = str(Path(cdit.__file__).with_name("make_parity.py"))
    for seed, sizes in enumerate([(1, 50, 2, 1, 6, 3), (3, 96, 4, 3, 10, 7), (1, 40, 5, 1, 2, 1)]):
        flags = zip(("depth", "width", "heads", "context", "side", "batch", "seed"), (*sizes, seed), strict=True)
        sys.argv = [script, f"cases/{seed}.safetensors", *(f"--{flag}={value}" for flag, value in flags)]
        runpy.run_path(script, run_name="__main__")


def exchange_files():
    shapes = cdit.shapes(cdit.Dims(depth=1, width=24, heads=2, context=2, side=8, patch=4, channels=3))
    for file in ("model", "ema"):
        weights = load_file(f"out/run/checkpoints/latest/{file}.safetensors")
        assert {name: tuple(tensor.shape) for name, tensor in weights.items()} == shapes
        assert all(tensor.dtype == torch.float32 for tensor in weights.values())

    forms = {
        "big_endian": lambda a: a.astype(">f4"),
        "half": lambda a: a.astype("f2"),
        "integers": lambda a: a.astype("i8"),
        "fortran": np.asfortranarray,
        "fortran_objects": lambda a: np.asfortranarray(a.astype(object)),
        "strided": lambda a: np.repeat(a, 2, axis=0)[::2],
        "rows": list,
        "integer_lists": lambda a: a.astype(int).tolist(),
    }
    position, yaw = np.array([[1.0, 2], [3, 4], [5, -6]]), np.array([-1.0, 0, 2])
    Path("pickles").mkdir()
    for name, form in forms.items():
        for protocol in range(2, 6):
            kind = collections.OrderedDict if protocol % 2 else dict
            poses = kind(note={"robot": "spot", "ids": {1}}, position=form(position), yaw=form(yaw))
            Path(f"pickles/{name}{protocol}.pkl").write_bytes(pickle.dumps(poses, protocol))

    ours = pickle.loads(Path("room/frames/walk_00000/traj_data.pkl").read_bytes())
    return [*ours["position"].astype("float")[11], ours["yaw"][11]]


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]]()))
