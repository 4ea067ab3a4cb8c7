"""Adapters that PEFT has written, and other weights for a checkpoint."""

import copy
import shutil
import warnings
from dataclasses import replace

import peft
import torch
from safetensors.torch import load_file, save_file

from stage.api import Namespace, Request, SamplingParams
from stage.loading.adapter_files import AdapterFiles
from tests.support.engines import local

TOWERS = r".*(vis|projector|connector).*"


def save_adapter(model, folder, seed=0, strength=0.1, **fields):
    """Save a random adapter of a model of transformers, and return PEFT's model."""
    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | fields)
    with warnings.catch_warnings(action="ignore"):
        adapted = peft.get_peft_model(copy.deepcopy(model), config).eval()
        for name, weight in adapted.named_parameters():
            if "lora_" in name:
                weight.data.normal_(0, strength)
        adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted


def save_looped_adapter(base, folder):
    """Save an adapter of a family that transformers lacks, and in `merged` PEFT's sum of both."""
    weights, skeleton = load_file(base / "model.safetensors"), torch.nn.Module()
    layers = [
        name.removesuffix(".weight")
        for name, weight in weights.items()
        if weight.ndim == 2 and not any(map(name.count, ("embed", "wte", "lm_head", "exit_gate")))
    ]
    for name in layers:
        (*path, last), parent, weight = name.split("."), skeleton, weights[f"{name}.weight"]
        for word in path:
            if not hasattr(parent, word):
                parent.add_module(word, torch.nn.Module())
            parent = getattr(parent, word)
        parent.add_module(last, torch.nn.Linear(*weight.shape[::-1], bias=False))
        getattr(parent, last).weight.data = weight
    merged = save_adapter(skeleton, folder, strength=0.05, target_modules=layers).merge_and_unload()
    shutil.copytree(base, folder / "merged")
    save_file(weights | merged.state_dict(), folder / "merged/model.safetensors")


def save_changed(source, folder, seed=1, edit=None):
    """Copy a checkpoint with noise on each of its floats, or else as `edit` changes its tensors."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    weights, generator = load_file(source / "model.safetensors"), torch.Generator()
    generator.manual_seed(seed)
    for name, weight in weights.items() if edit is None else ():
        if weight.is_floating_point() and weight.itemsize > 1:
            noise = 1 + torch.randn(weight.shape, generator=generator).clamp(-2, 2) / 5
            weights[name] = (weight * noise).to(weight.dtype)
    if edit:
        edit(weights)
    (folder / "model.safetensors").unlink()  # a worker may have it mapped
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def add(stage, folder):
    """Give a stage an adapter, and return its hash."""
    stage.weights.change(files := AdapterFiles.find(str(folder))).result()
    return files.id


def generate(engine, prompts, adapters, **params):
    """Each prompt's greedy tokens with its adapter, all run at once."""
    plain = Request("", (), SamplingParams(**{"temperature": 0, "max_tokens": 8} | params))
    requests = [
        replace(plain, id=str(n), prompt=tuple(prompt), namespace=Namespace(adapter=adapter))
        for n, (prompt, adapter) in enumerate(zip(prompts, adapters, strict=True))
    ]
    return [[output.token for output in outputs] for outputs in local.run(engine, requests)]
