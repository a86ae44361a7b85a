"""A real language model that loads and answers quickly."""

import json
import shutil

import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS = 4


def saved_to(folder, noise=0.0):
    """Save the model's first layers with relative `noise` on the weights, and return the folder."""
    try:
        whole = snapshot_download(
            NAME, allow_patterns=["*.json", "*.txt", "*.safetensors"], ignore_patterns=["*/*"]
        )
    except OSError:
        pytest.skip(f"{NAME} cannot be downloaded")
    shutil.copytree(whole, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": LAYERS}))
    torch.manual_seed(0)
    weights = {
        name: weight * (1 + noise * torch.randn_like(weight))
        for name, weight in load_file(f"{whole}/model.safetensors").items()
        if not name.startswith("model.layers.") or int(name.split(".")[2]) < LAYERS
    }
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return str(folder)
