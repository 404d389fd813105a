"""Write one parity case: weights, inputs and every value that a correct CDiT must reproduce."""

import argparse
import json
from dataclasses import asdict

import cdit
import torch
from diffusers import DPMSolverMultistepScheduler
from safetensors.torch import save_file

LR, CLIP, EMA_DECAY, STEPS, SAMPLER_STEPS = 1e-3, 1.0, 0.9, 10, 8


@torch.no_grad()
def dpm_solver(model: cdit.Denoiser, x: torch.Tensor) -> torch.Tensor:
    """DPM-Solver++ by diffusers, whose default chain is the model's."""
    scheduler = DPMSolverMultistepScheduler()
    scheduler.set_timesteps(SAMPLER_STEPS)
    for level in scheduler.timesteps:
        x = scheduler.step(model(x, level.expand(len(x))).chunk(2, 1)[0], level, x).prev_sample
    return x


def build(d: cdit.Dims, batch: int, seed: int) -> dict[str, torch.Tensor]:
    torch.manual_seed(seed)
    p = {k: v.requires_grad_() for k, v in cdit.random_weights(d).items()}
    frame = (d.channels, d.side, d.side)
    clean, noise = torch.randn(batch, *frame), torch.randn(batch, *frame)
    # Samples share contexts, unevenly where the batch is odd.
    observation = torch.arange(batch) // 2
    context, action = torch.randn((batch + 1) // 2, d.context, *frame), torch.randn(batch, 3) * 3
    rel_t = torch.randint(-64, 65, (batch,)) / 128
    level = torch.randint(1, cdit.TRAIN_LEVELS, (batch,))
    if batch > 2:
        level[0] = 0
    step_noise, time = torch.randn(SAMPLER_STEPS, batch, *frame), torch.rand(batch)

    def model(weights: cdit.Weights) -> cdit.Denoiser:
        return lambda x, t: cdit.forward(weights, d, x, t, action, context[observation], rel_t)

    given = {"clean": clean, "noise": noise, "context": context, "observation": observation, "action": action}
    given |= {"rel_t": rel_t, "level": level, "time": time, "step_noise": step_noise}
    case = {f"input.{k}": v for k, v in given.items()}
    case |= {f"weight.{k}": v.detach().bfloat16() for k, v in p.items()}
    case["expect.forward"] = model(p)(noise, level)
    case["expect.ddpm"] = cdit.sample(model(p), cdit.Chain(SAMPLER_STEPS), noise, step_noise)
    case["expect.ddim"] = cdit.sample(model(p), cdit.Chain(SAMPLER_STEPS), noise, None)
    case["expect.dpm"] = dpm_solver(model(p), noise)
    case["expect.flow_mse"] = cdit.flow_loss(model(p), clean, time, noise)
    case["expect.euler"] = cdit.flow_sample(model(p), SAMPLER_STEPS, noise)

    chain, losses = cdit.Chain(), []
    ema = {k: v.detach().clone() for k, v in p.items()}
    optimizer = torch.optim.AdamW(p.values(), lr=LR, weight_decay=0)
    for step in range(STEPS):
        mse, bound = cdit.loss(model(p), chain, clean, level, noise)
        total = (mse + bound).mean()
        optimizer.zero_grad()
        total.backward()
        if step == 0:
            case |= {"expect.mse": mse, "expect.vb": bound}
            case |= {f"grad.{k}": v.grad.clone() for k, v in p.items() if v.grad is not None}
        torch.nn.utils.clip_grad_norm_(p.values(), CLIP)
        optimizer.step()
        for k, v in p.items():
            ema[k].lerp_(v.detach(), 1 - EMA_DECAY)
        losses.append(total.detach())
    case["expect.losses"] = torch.stack(losses)
    case["expect.ema_forward"] = model(ema)(noise, level)
    return {k: v.detach().contiguous() for k, v in case.items()}


if __name__ == "__main__":
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("out")
    for flag in ("depth", "width", "heads", "context", "side", "batch", "seed"):
        cli.add_argument(f"--{flag}", type=int, required=True)
    a = cli.parse_args()
    dims = cdit.Dims(a.depth, a.width, a.heads, a.context, a.side)
    settings = asdict(dims) | {
        "lr": LR,
        "grad_clip": CLIP,
        "ema_decay": EMA_DECAY,
        "steps": STEPS,
        "sampler_steps": SAMPLER_STEPS,
    }
    save_file(build(dims, a.batch, a.seed), a.out, {"case": json.dumps(settings)})
