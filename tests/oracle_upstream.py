"""Checkpoints in upstream's layout, for tests/cli/upstream.rs. A job works in the current folder and prints JSON."""

import argparse
import json
import os
import sys
from pathlib import Path

import cdit
import torch
from safetensors.torch import load_file, save_file

DIMS = cdit.Dims(depth=2, width=24, heads=2, context=2, side=8, patch=4, channels=3)
LATEST = "out/run/checkpoints/latest.pth.tar"


class Trap:
    """Unpickling this would make a folder."""

    def __reduce__(self):
        return os.mkdir, ("executed",)


def optimizer(weights):
    return torch.optim.AdamW([tensor.requires_grad_() for tensor in weights.values()], lr=2e-3, weight_decay=0)


def forward(weights):
    """One call on inputs that the Rust side can make too, channels last."""
    context, noisy = (torch.arange(n * 192.0).mul(0.7).sin().view(n, 8, 8, 3).permute(0, 3, 1, 2) for n in (2, 1))
    action, level, time = torch.tensor([[0.5, -0.2, 0.1]]), torch.tensor([400]), torch.tensor([0.25])
    with torch.no_grad():
        return cdit.forward(weights, DIMS, noisy, level, action, context[None], time)[:, :3].permute(0, 2, 3, 1)


def save():
    weights, ema = cdit.random_weights(DIMS), cdit.random_weights(DIMS)
    adamw = optimizer(weights)
    for _ in range(3):
        for tensor in weights.values():
            tensor.grad = torch.randn_like(tensor) * 0.01
        adamw.step()
    ema["x_embedder.proj.weight"] = ema["x_embedder.proj.weight"].contiguous(memory_format=torch.channels_last)
    checkpoint = {
        "model": {f"_orig_mod.{name}": tensor.detach() for name, tensor in weights.items()},
        "ema": ema,
        "opt": adamw.state_dict(),
        "args": argparse.Namespace(config="config.yaml", epochs=300),
        "epoch": 1,
        "train_steps": 12,
        "scaler": {"scale": 65536.0, "_growth_tracker": 3},
    }
    Path(LATEST).parent.mkdir(parents=True)
    torch.save(checkpoint, LATEST)
    torch.save(checkpoint | {"args": Trap()}, "trapped.pth.tar")
    torch.save(
        {"ema": {name: tensor.bfloat16() for name, tensor in ema.items()}},
        "old.pth",
        _use_new_zipfile_serialization=False,
    )
    save_file({"output": forward(ema).contiguous()}, "expected.safetensors")


def step():
    """How far our next step is from PyTorch's, given the gradient that our first moments show."""
    before, folder = torch.load(LATEST, weights_only=False), "out/run/checkpoints/0000013"
    model, ema, moments = (load_file(f"{folder}/{name}.safetensors") for name in ("model", "ema", "optimizer"))
    weights = {name.removeprefix("_orig_mod."): tensor.clone() for name, tensor in before["model"].items()}
    adamw = optimizer(weights)
    adamw.load_state_dict(before["opt"])
    for name, tensor in weights.items():
        tensor.grad = (moments[f"exp_avg.{name}"] - 0.9 * adamw.state[tensor]["exp_avg"]) / 0.1
    adamw.step()

    def error(found, expected):
        return ((found - expected).norm() / expected.norm()).item()

    errors = []
    for name, tensor in weights.items():
        start = before["model"][f"_orig_mod.{name}"]
        errors.append(error(model[name] - start, tensor - start))
        errors.append(error(moments[f"exp_avg_sq.{name}"], adamw.state[tensor]["exp_avg_sq"]))
        errors.append(error(ema[name], before["ema"][name].lerp(tensor, 1e-4)))
    assert all(torch.equal(tensor, ema[name]) for name, tensor in load_file("shared.safetensors").items())
    save_file({"output": forward(ema).contiguous()}, "expected.safetensors")
    return max(errors)


if __name__ == "__main__":
    torch.manual_seed(0)
    print(json.dumps(globals()[sys.argv[1]]()))
