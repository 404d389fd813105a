"""Time diffusers' VAE or transformers' DINOv2-S with random weights, in bf16. Prints one JSON line."""

import argparse
import json
import statistics
import time
from collections.abc import Callable

import torch


def network(job: str, size: int) -> tuple[Callable[[torch.Tensor], object], tuple[int, int, int]]:
    """With the shape of one input."""
    if job == "perceptual":
        from transformers import Dinov2Config, Dinov2Model

        model: torch.nn.Module = Dinov2Model(Dinov2Config(hidden_size=384, num_attention_heads=6))
        shape = (3, 224, 224)
    else:
        from diffusers import AutoencoderKL

        vae = AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 4,
            up_block_types=("UpDecoderBlock2D",) * 4,
            block_out_channels=(128, 256, 512, 512),
            layers_per_block=2,
        )
        model, shape = (vae.encoder, (3, size, size)) if job == "encode" else (vae.decoder, (4, size // 8, size // 8))
    return model.eval().bfloat16().to(memory_format=torch.channels_last), shape  # type: ignore[call-overload]


def main() -> None:
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("job", choices=["encode", "decode", "perceptual"])
    for flag, default in (("batch-size", 2), ("image-size", 224), ("steps", 5)):
        cli.add_argument(f"--{flag}", type=int, default=default)
    cli.add_argument("--compile", action="store_true")
    args = cli.parse_args()
    torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
    torch.set_grad_enabled(False)
    model, shape = network(args.job, args.image_size)
    model = torch.compile(model) if args.compile else model
    inputs = torch.randn(args.batch_size, *shape).bfloat16().contiguous(memory_format=torch.channels_last)

    def timed() -> float:
        start = time.perf_counter()
        model(inputs)
        if inputs.is_cuda:
            torch.cuda.synchronize()
        return time.perf_counter() - start

    seconds = [timed() for _ in range(2 + args.steps)]
    print(json.dumps({"samples_per_sec": args.batch_size / statistics.median(seconds[2:])}))


if __name__ == "__main__":
    main()
