"""Gives a random checkpoint an MTP layer, and computes that layer's drafts with transformers."""

import re

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

from tests.support.models.families import save_family

_QWEN = (
    {"num_hidden_layers": 1, "layer_types": ["full_attention"], "mlp_only_layers": []},
    "mtp.layers.",
    ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"],
)
_AROUND = "enorm", "hnorm", "eh_proj"


def _after(layers, **changes):
    names = [f"model.layers.{layers}.{name}" for name in (*_AROUND, "shared_head.norm")]
    return (
        {"num_hidden_layers": 1, "first_k_dense_replace": 0} | changes,
        f"model.layers.{layers}",
        names,
    )


# What makes a family a model of only that layer, where its tensors go, and the names around it.
DRAFTING = {
    "qwen3_next": _QWEN,
    "qwen3_5_text": _QWEN,
    "nemotron_h": (
        {"layers_block_type": ["full_attention", "moe"]},
        "mtp.layers.",
        [*(f"mtp.layers.0.{name}" for name in _AROUND), "mtp.layers.1.final_layernorm"],
    ),
    "deepseek_v3": _after(2),
    "glm4_moe": _after(2),
    "glm_moe_dsa": _after(3, indexer_types=["full"]),
}


class Drafting:
    def __init__(self, folder, family, **changes):
        own_changes, prefix, names = DRAFTING[family]
        self.model = save_family(folder, family, **changes)
        self._layer = save_family(folder / "layer", family, **changes | own_changes).base_model
        self._offset = int("qwen" in family)
        self._eps = getattr(self.model.config, "rms_norm_eps", 1e-5)
        self._norms, self._projection = 1 + torch.randn(2, 64) / 5, torch.randn(64, 128) / 8
        stored, weights = (
            load_file(each / "model.safetensors") for each in (folder / "layer", folder)
        )
        for name, weight in stored.items():
            if found := re.fullmatch(r"\w+\.layers\.(\d)(\..*)", name):
                weights[prefix + found[1] * prefix.endswith(".") + found[2]] = weight
            elif re.fullmatch(r"\w+\.norm(_f)?\.weight", name):
                weights[f"{names[3]}.weight"] = weight
        for name, weight in zip(names, [*self._norms, self._projection], strict=False):
            weights[f"{name}.weight"] = weight.clone()
        save_file(weights, folder / "model.safetensors", {"format": "pt"})

    @torch.inference_mode()
    def logprobs(self, text, drafts):
        """Return those of the token after `drafts`, which follow a text. The first row is zeros."""
        hidden = self.model.base_model(torch.tensor([text[:-1]])).last_hidden_state[0]
        embedded = self.model.get_input_embeddings()(torch.tensor([*text[1:], *drafts]))
        for _ in range(len(drafts) + 1):
            pairs = zip((embedded[: len(hidden)], hidden), self._norms + self._offset, strict=True)
            joined = torch.cat(
                [functional.rms_norm(x, [64], w, self._eps) for x, w in pairs], dim=1
            )
            inputs = functional.pad(joined @ self._projection.T, (0, 0, 1, 0))
            output = self._layer(inputs_embeds=inputs[None], use_cache=False).last_hidden_state[
                0, -1:
            ]
            hidden = torch.cat([hidden, output])
        return self.model.lm_head(output)[0].log_softmax(dim=0)
