"""Time the PyTorch recipe on this machine's CPU or GPU. Prints one JSON line.

train:  one optimizer step (loss, backward, clip, AdamW, EMA). With --vae, frames are encoded
        inside the step, as facebookresearch/nwm does; without it, latents are given.
sample: one denoising call.
"""

import argparse
import json
import statistics
import time

import cdit
import torch

cli = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
cli.add_argument("job", choices=["train", "sample"])
cli.add_argument("--model", default="CDiT-S/2", choices=cdit.PRESETS)
cli.add_argument("--batch-size", type=int, default=2, help="observations")
cli.add_argument("--goals", type=int, default=4, help="of each observation")
cli.add_argument("--image-size", type=int, default=224)
cli.add_argument("--steps", type=int, default=5)
cli.add_argument("--fp32", action="store_true")
cli.add_argument("--compile", action="store_true")
cli.add_argument("--vae", action="store_true", help="needs diffusers; weights are random")
a = cli.parse_args()

GOALS = a.goals
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True
torch.set_default_device(device)
d = cdit.Dims(*cdit.PRESETS[a.model], side=a.image_size // 8)
n = a.batch_size * GOALS
p = {k: v.requires_grad_(a.job == "train") for k, v in cdit.random_weights(d).items()}
net = torch.compile(cdit.forward) if a.compile else cdit.forward
chain = cdit.Chain(device=device)
latents = torch.randn(a.batch_size, d.context + GOALS, d.channels, d.side, d.side)
action, rel_t = torch.randn(n, 3), torch.rand(n)
if a.job == "train":
    ema = [v.detach().clone() for v in p.values()]
    optimizer = torch.optim.AdamW(p.values(), lr=8e-5, weight_decay=0, fused=True)
elif not a.fp32:
    p = {k: v.bfloat16() for k, v in p.items()}
if a.vae:
    from diffusers import AutoencoderKL

    vae = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(128, 256, 512, 512),
        layers_per_block=2,
    ).requires_grad_(False)
    frames = torch.rand(a.batch_size * (d.context + GOALS), 3, a.image_size, a.image_size)


def step() -> None:
    with torch.autocast(device, torch.bfloat16, enabled=not a.fp32):
        z = vae.encode(frames).latent_dist.sample().view_as(latents) * 0.18215 if a.vae else latents
        context = z[:, : d.context].repeat_interleave(GOALS, 0)
        clean = z[:, d.context :].flatten(0, 1).float()
        level = torch.randint(0, cdit.TRAIN_LEVELS, (n,))

        def model(x: torch.Tensor, t: torch.Tensor) -> torch.Tensor:
            return net(p, d, x, t, action, context, rel_t)

        if a.job == "sample":
            model(clean, level)
            return
        mse, bound = cdit.loss(model, chain, clean, level, torch.randn_like(clean))
    optimizer.zero_grad()
    (mse + bound).mean().backward()
    torch.nn.utils.clip_grad_norm_(p.values(), 10.0)
    optimizer.step()
    with torch.no_grad():
        torch._foreach_lerp_(ema, list(p.values()), 1e-4)


def timed() -> float:
    start = time.perf_counter()
    step()
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


first, _ = timed(), timed()
seconds = statistics.median(timed() for _ in range(a.steps))
print(
    json.dumps(
        vars(a)
        | {
            "device": device,
            "torch": torch.__version__,
            "first_step_s": round(first, 2),
            "samples_per_sec": round(n / seconds, 3),
        }
    )
)
