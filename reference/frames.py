"""What a correct build computes from image files: the oracle for frames, the VAE and `perceptual`.

perceptual A B    distance between two images under float32 DINOv2-S
roundtrip  A OUT  prepare A at 224 px, encode to the posterior mean, decode, save as OUT
"""

import argparse
import functools

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

LATENT_SCALE = 0.18215
IMAGENET_MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
IMAGENET_STD = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)


def _unit(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255


def prepare(path: str, size: int = 224) -> Tensor:
    """The largest centred 4:3 window, squeezed to size x size, in [-1, 1]."""
    image = Image.open(path).convert("RGB")
    w, h = image.size
    cw, ch = min(w, h * 4 // 3), min(h, w * 3 // 4)
    left, top = round((w - cw) / 2), round((h - ch) / 2)
    window = image.crop((left, top, left + cw, top + ch))
    return _unit(window.resize((size, size), Image.Resampling.BILINEAR)) * 2 - 1


@functools.cache
def _dino() -> torch.nn.Module:
    from transformers import Dinov2Model

    return Dinov2Model.from_pretrained("facebook/dinov2-small").eval()


@torch.no_grad()
def embed(path: str) -> Tensor:
    """The whole image at 224 x 224; its class token after the last norm, centred, of length 1."""
    pixels = _unit(Image.open(path).convert("RGB").resize((224, 224), Image.Resampling.BICUBIC))
    token = _dino()(((pixels - IMAGENET_MEAN) / IMAGENET_STD)[None]).last_hidden_state[0, 0]
    return F.normalize(token - token.mean(), dim=0)


def perceptual(a: str, b: str) -> float:
    return 1 - float(embed(a) @ embed(b))


@torch.no_grad()
def roundtrip(path: str) -> tuple[Tensor, Tensor]:
    """The scaled posterior mean [4,28,28], and what it decodes to [3,224,224] in [-1, 1]."""
    from diffusers import AutoencoderKL

    vae = AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-ema")
    mean = vae.encode(prepare(path)[None]).latent_dist.mean
    return mean[0] * LATENT_SCALE, vae.decode(mean).sample[0].clamp(-1, 1)


if __name__ == "__main__":
    cli = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    cli.add_argument("job", choices=["perceptual", "roundtrip"])
    cli.add_argument("paths", nargs=2)
    a = cli.parse_args()
    if a.job == "perceptual":
        print(f"{perceptual(*a.paths):.5f}")
    else:
        latent, frame = roundtrip(a.paths[0])
        Image.fromarray(((frame + 1) * 127.5).round().byte().permute(1, 2, 0).numpy()).save(a.paths[1])
        print(f"latent mean {latent.mean():.5f}, std {latent.std():.5f}")
