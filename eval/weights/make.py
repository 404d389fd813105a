"""Write dinov2-small.int8.safetensors beside this script, from the published float32 weights.

Needs: pip install torch safetensors huggingface_hub
"""

import hashlib
from pathlib import Path

import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file
from torch import Tensor

SOURCE_SHA256 = "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1"
DEPTH, WIDTH, SOURCE_GRID, GRID = 12, 384, 37, 16
LAYER_PARTS = {
    "attention_norm": "norm1",
    "projection": "attention.output.dense",
    "mlp_norm": "norm2",
    "fc1": "mlp.fc1",
    "fc2": "mlp.fc2",
}


def positions(source: dict[str, Tensor]) -> Tensor:
    """Position embeddings at 224 px, with the class token folded into the first row."""
    table = source["embeddings.position_embeddings"][0]
    grid = table[1:].T.reshape(1, WIDTH, SOURCE_GRID, SOURCE_GRID)
    resized = F.interpolate(grid, size=(GRID, GRID), mode="bicubic").reshape(WIDTH, -1).T
    first = table[:1] + source["embeddings.cls_token"][0] - source["embeddings.patch_embeddings.projection.bias"]
    return torch.cat([first, resized])


def rename(source: dict[str, Tensor]) -> dict[str, Tensor]:
    """The tensors that models/src/dino.rs declares."""
    out = {"positions": positions(source)}
    for kind in ("weight", "bias"):
        out[f"patches.{kind}"] = source[f"embeddings.patch_embeddings.projection.{kind}"]
        out[f"norm.{kind}"] = source[f"layernorm.{kind}"]
        for index in range(DEPTH):
            ours, theirs = f"layers.{index}", f"encoder.layer.{index}"
            parts = [source[f"{theirs}.attention.attention.{part}.{kind}"] for part in ("query", "key", "value")]
            out[f"{ours}.qkv.{kind}"] = torch.cat(parts)
            out |= {f"{ours}.{new}.{kind}": source[f"{theirs}.{old}.{kind}"] for new, old in LAYER_PARTS.items()}
            out[f"{ours}.attention_gate"] = source[f"{theirs}.layer_scale1.lambda1"]
            out[f"{ours}.mlp_gate"] = source[f"{theirs}.layer_scale2.lambda1"]
    return out


def quantize(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Weight matrices become int8 with a scale for each row; the rest stays float32."""
    out = {}
    for name, tensor in tensors.items():
        if name.endswith("weight") and tensor.dim() > 1:
            rows = tensor.flatten(1)
            out[f"{name}.scale"] = scale = rows.abs().amax(1) / 127
            tensor = (rows / scale[:, None]).round().to(torch.int8)
        out[name] = tensor.contiguous()
    return out


if __name__ == "__main__":
    path = Path(hf_hub_download("facebook/dinov2-small", "model.safetensors"))
    if hashlib.sha256(path.read_bytes()).hexdigest() != SOURCE_SHA256:
        raise SystemExit(f"{path} is not the file that NOTICE names")
    save_file(quantize(rename(load_file(path))), Path(__file__).with_name("dinov2-small.int8.safetensors"))
