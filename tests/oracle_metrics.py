"""The metrics' own packages, for tests/cli/metrics.rs. A job works in the current folder and prints JSON."""

import contextlib
import json
import os
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file

PAIRS = [[Image.open(f"{side}/{path.name}") for side in "ab"] for path in sorted(Path("a").glob("*.png"))]


def tensors(side):
    return torch.stack([torch.tensor(np.array(pair[side])).permute(2, 0, 1) / 255 for pair in PAIRS])


def torch_cache():
    """Where torchvision looks before it downloads."""
    os.environ["TORCH_HOME"] = "torch"
    Path("torch/hub/checkpoints").mkdir(parents=True)
    return Path("torch/hub/checkpoints")


def ssim():
    from skimage.metrics import structural_similarity

    return np.mean([structural_similarity(*map(np.array, pair), channel_axis=2) for pair in PAIRS])


def lpips():
    import lpips
    from torchvision.models import alexnet

    cache = torch_cache()
    weights = alexnet().state_dict()
    for name, tensor in weights.items():
        tensor.mul_(2.5 if name.endswith("weight") else 1)
    torch.save(weights, cache / "alexnet-owt-7be5be79.pth")
    shutil.copy(Path(lpips.__file__).parent / "weights/v0.1/alex.pth", cache)
    return lpips.LPIPS(net="alex")(tensors(0) * 2 - 1, tensors(1) * 2 - 1).mean().item()


def fid():
    from torcheval.metrics import FrechetInceptionDistance
    from torchvision.models import inception_v3

    real = load_file(hf_hub_download("timm/inception_v3.tv_in1k", "model.safetensors"))
    weights = inception_v3(init_weights=False).state_dict() | real
    path = torch_cache() / "inception_v3_google-0cc3c7bd.pth"
    torch.save(weights, path, _use_new_zipfile_serialization=False)
    metric = FrechetInceptionDistance(feature_dim=2048)
    features = [metric.model(tensors(side)).double() for side in (0, 1)]
    # Its own formula, in float64: in float32 the roots of 2,000 eigenvalues that should be zero add up.
    moments = [moment for rows in features for moment in (rows.mean(0), rows.T.cov())]
    return metric._calculate_frechet_distance(*moments).item()


def dreamsim():
    from dreamsim import PerceptualModel, dreamsim
    from dreamsim.config import dreamsim_args
    from dreamsim.feature_extraction.vision_transformer import DINOHead, vit_base
    from peft import LoraConfig, get_peft_model

    def dino(*_):
        model = vit_base()
        model.load_state_dict(load_file(hf_hub_download("timm/vit_base_patch16_224.dino", "model.safetensors")))
        return model

    torch.hub.load = dino
    Path("models").mkdir()
    head = DINOHead(768, 2048)
    student = {f"module.head.{name}": tensor for name, tensor in head.state_dict().items()}
    torch.save(
        {"student": student | {"module.head.last_layer.weight": torch.ones(1)}}, "models/dino_vitb16_pretrain.pth"
    )
    for name in ("clip", "open_clip"):
        model = vit_base()
        model.pos_drop = torch.nn.LayerNorm(768)
        # Small embeddings make the norms' epsilon matter.
        weights = {key: it + 0.05 * torch.randn(it.shape) * (it.dim() == 1) for key, it in model.state_dict().items()}
        weights |= {key: 0.003 * it for key, it in weights.items() if "embed" in key or key == "cls_token"}
        weights |= {key: 3 * it for key, it in weights.items() if "attn" in key}
        weights["proj"] = torch.randn(512, 768).T
        torch.save({"state_dict": weights}, f"models/{name}_vitb16_pretrain.pth.tar")
    ensemble = PerceptualModel(**dreamsim_args["model_config"]["ensemble"], device="cpu")
    lora = LoraConfig(r=16, lora_alpha=2, target_modules=["qkv"], init_lora_weights=False)
    get_peft_model(ensemble, lora).save_pretrained("models/ensemble_lora")
    model, prepare = dreamsim(device="cpu")
    return np.mean([model(*map(prepare, pair)).item() for pair in PAIRS])


def paths():
    """ATE and RPE of each plan of an evaluation, and the index that it drew."""
    from evo import main_ape, main_rpe
    from evo.core.metrics import PoseRelation, Unit
    from evo.core.trajectory import PosePath3D

    def path(waypoints):
        positions = np.array(waypoints) * [1, 1, 0] / float(sys.argv[2])
        return PosePath3D(positions, np.tile([1.0, 0, 0, 0], (len(positions), 1)))

    errors = []
    for file in sorted(Path("scores/room/plan").glob("*/plan.json")):
        plan = json.loads(file.read_text())
        pair, part = (path(plan["true_waypoints"]), path(plan["waypoints"])), PoseRelation.translation_part
        results = main_ape.ape(*pair, part), main_rpe.rpe(*pair, part, delta=1, delta_unit=Unit.frames)
        errors.append([result.stats["rmse"] for result in results])
    return {
        "errors": np.mean(errors, 0).tolist(),
        "index": pickle.loads(Path("scores/room/navigation_eval.pkl").read_bytes()),
    }


if __name__ == "__main__":
    # lpips and torcheval are older than this PyTorch, which no longer has TorchScript or loads old files unasked.
    os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"
    torch.jit.script = lambda function: function
    torch.manual_seed(0)
    with torch.no_grad(), contextlib.redirect_stdout(sys.stderr):
        result = globals()[sys.argv[1]]()
    print(json.dumps(result))
