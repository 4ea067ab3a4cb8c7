"""Random checkpoints of the looped families, and their arithmetic written out token by token."""

import json
import math
from collections import defaultdict
from types import SimpleNamespace

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.nn.functional import linear, silu

from stage.kernels.reference import ReferenceKernels
from stage.layers.weight_loader import WeightLoader
from stage.models import model_class
from tests.support.models.checkpoints import SIZES, VOCAB, save_tokenizer

_LLAMA = SIZES | {"head_dim": 24, "rms_norm_eps": 1e-6, "rope_theta": 1000.0}
CONFIGS = {
    "ouro": _LLAMA | {"total_ut_steps": 4},
    "nanbeige": _LLAMA | {"num_loops": 2},
    "huginn_raven": {"n_embd": 48, "n_heads": 2, "intermediate_size": 64, "vocab_size": VOCAB}
    | {"n_layers_in_prelude": 1, "n_layers_in_recurrent_block": 2, "n_layers_in_coda": 2}
    | {"mean_recurrence": 3, "block_size": 512, "norm_eps": 1e-6, "rope_base": 500}
    | {"qk_bias": True, "tie_embeddings": True},
}


def save_looped(folder, model_type, **changes):
    raw, tensors = CONFIGS[model_type] | {"model_type": model_type} | changes, {}

    def make(name, shape):
        is_norm = len(shape) == 1 and name.endswith("weight")
        tensor = 1 + 0.2 * torch.randn(shape) if is_norm else torch.randn(shape) / shape[-1] ** 0.5
        # Ouro's loops must change its state gently, or no draft would ever be right.
        return tensors.setdefault(name, tensor * 0.3 if "layernorm_2" in name else tensor)

    torch.manual_seed(0)
    source = SimpleNamespace(read=make, has=lambda name: False)
    kind = model_class(model_type)
    kind(kind.read_config(raw), WeightLoader(source, ReferenceKernels(torch.float32)))
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(raw))
    save_tokenizer(folder)
    return folder


def from_transformers_layers(folder):
    """Return Ouro or Nanbeige at full depth, as a loop over the layers of Qwen3 or of Llama."""
    raw = json.loads((folder / "config.json").read_text())
    stored, is_ouro = load_file(folder / "model.safetensors"), raw.pop("model_type") == "ouro"
    config = transformers.AutoConfig.for_model("qwen3" if is_ouro else "llama", **raw)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for index, layer in enumerate(model.model.layers if is_ouro else ()):
        attention, name = layer.self_attn, f"model.layers.{index}"
        attention.q_norm = attention.k_norm = torch.nn.Identity()
        for last, norm in (attention.o_proj, "input"), (layer.mlp, "post_attention"):
            weight = stored[f"{name}.{norm}_layernorm_2.weight"]
            last.register_forward_hook(
                lambda _, __, x, w=weight: torch.rms_norm(x, w.shape, w, config.rms_norm_eps)
            )
    assert not model.load_state_dict(stored, strict=False).missing_keys

    def looped(tokens):
        x = model.model.embed_tokens(tokens)
        for _ in range(raw["total_ut_steps" if is_ouro else "num_loops"]):
            x = model.model(inputs_embeds=x, use_cache=False).last_hidden_state
        return SimpleNamespace(logits=x @ stored["lm_head.weight"].T)

    looped.config = config
    return looped


class Naive:
    """One request, with a list of (key, value) for each KV layer. It shares no code with pdloop."""

    def __init__(self, folder, loops=None, shared_kv=False, converges=False):
        self.converges = converges
        self.c = c = json.loads((folder / "config.json").read_text())
        self.w = {name: w.float() for name, w in load_file(folder / "model.safetensors").items()}
        self.is_huginn = c["model_type"] == "huginn_raven"
        self.loops = loops or c.get("total_ut_steps") or c.get("num_loops") or c["mean_recurrence"]
        self.head_dim = c.get("head_dim") or c["n_embd"] // c["n_heads"]
        self.shared_kv, self.kv, self.position = shared_kv, defaultdict(dict), 0

    def generate(self, prompt, count, **exits):
        """The prompt's scores, and (token, depth, log-prob) for each greedy output."""
        steps = [self.feed(token) for token in prompt]
        scores = [float(step[0][token]) for step, token in zip(steps, prompt[1:], strict=False)]
        (logprobs, depth), outputs = steps[-1], []
        for _ in range(count):
            outputs.append((int(logprobs.argmax()), depth, float(logprobs.max())))
            logprobs, depth = self.feed(outputs[-1][0], **exits)
        return scores, outputs

    def feed(self, token, min_loops=2, max_loops=None, exit_threshold=1):
        x, staying = self.prelude(token), 1
        for depth in range(1, (max_loops or self.loops) + 1):
            before, x = x, self.loop(x, 1 if self.shared_kv else depth)
            if self.converges:
                if depth >= min_loops and (x - before).norm() / x.norm() < 1 - exit_threshold:
                    break
            elif exit_threshold < 1:
                staying *= 1 - self.lin("model.early_exit_gate", x).sigmoid()
                if depth >= min_loops and 1 - staying >= exit_threshold:
                    break
        for name, plane in list(self.kv):
            for deeper in range(depth + 1, self.loops + 1) if plane == depth else ():
                self.kv[name, deeper][self.position] = self.kv[name, depth][self.position]
        logits = self.coda(x)
        self.position += 1
        return logits.log_softmax(dim=0), depth

    def prelude(self, token):
        if not self.is_huginn:
            return self.w["model.embed_tokens.weight"][token]
        x = self.w["transformer.wte.weight"][token] * math.sqrt(self.c["n_embd"])
        self.e = self.blocks("prelude", "n_layers_in_prelude", x)
        return torch.zeros_like(x)

    def loop(self, x, plane):
        if self.is_huginn:
            x = self.lin("transformer.adapter", torch.cat([x, self.e]))
            return self.blocks("core_block", "n_layers_in_recurrent_block", x, plane)
        for name in (f"model.layers.{i}" for i in range(self.c["num_hidden_layers"])):
            h = self.norm(f"{name}.input_layernorm", x)
            q, k, v = (self.lin(f"{name}.self_attn.{part}_proj", h) for part in "qkv")
            h = self.lin(f"{name}.self_attn.o_proj", self.attend((name, plane), q, k, v))
            x = x + self.ouro_norm(f"{name}.input_layernorm_2", h)
            h = self.norm(f"{name}.post_attention_layernorm", x)
            h = silu(self.lin(f"{name}.mlp.gate_proj", h)) * self.lin(f"{name}.mlp.up_proj", h)
            h = self.lin(f"{name}.mlp.down_proj", h)
            x = x + self.ouro_norm(f"{name}.post_attention_layernorm_2", h)
        return x if self.c.get("skip_loop_final_norm") else self.norm("model.norm", x)

    def coda(self, x):
        if not self.is_huginn:
            x = self.norm("model.norm", x) if self.c.get("skip_loop_final_norm") else x
            return self.lin("lm_head", x)
        x = self.blocks("coda", "n_layers_in_coda", self.norm("transformer.ln_f", x))
        return self.lin("transformer.wte", self.norm("transformer.ln_f", x))

    def blocks(self, part, count, x, plane=None):
        for name in (f"transformer.{part}.{i}" for i in range(self.c[count])):
            q, k, v = self.lin(f"{name}.attn.Wqkv", self.norm(f"{name}.norm_1", x)).chunk(3)
            q_bias, k_bias = self.w[f"{name}.attn.qk_bias"].flatten(1)
            h = self.attend((name, plane), q + q_bias, k + k_bias, v)
            x = self.norm(f"{name}.norm_2", x + self.lin(f"{name}.attn.proj", h))
            gate, up = self.lin(f"{name}.mlp.fc", self.norm(f"{name}.norm_3", x)).chunk(2)
            x = self.norm(f"{name}.norm_4", x + self.lin(f"{name}.mlp.proj", silu(gate) * up))
        return x

    def attend(self, layer, q, k, v):
        q, k, v = (x.view(-1, self.head_dim) for x in (q, k, v))
        self.kv[layer][self.position] = torch.stack([self.rotate(k), v])
        seen = torch.stack(list(self.kv[layer].values()), dim=2)
        keys, values = seen.repeat_interleave(len(q) // len(k), dim=1)
        weights = (keys @ self.rotate(q)[..., None] / math.sqrt(self.head_dim)).softmax(dim=1)
        return (weights * values).sum(dim=1).flatten()

    def rotate(self, x):
        pairs, out = torch.arange(self.head_dim // 2), torch.empty_like(x)
        theta = self.c.get("rope_theta") or self.c["rope_base"]
        angles = self.position * theta ** (-2 * pairs / self.head_dim)
        u, v = (2 * pairs, 2 * pairs + 1) if self.is_huginn else (pairs, pairs + len(pairs))
        out[:, u] = x[:, u] * angles.cos() - x[:, v] * angles.sin()
        out[:, v] = x[:, v] * angles.cos() + x[:, u] * angles.sin()
        return out

    def lin(self, name, x):
        return linear(x, self.w[f"{name}.weight"], self.w.get(f"{name}.bias"))

    def norm(self, name, x):
        eps = self.c.get("rms_norm_eps") or self.c["norm_eps"]
        return self.w[f"{name}.weight"] * x / (x.square().mean() + eps).sqrt()

    def ouro_norm(self, name, x):
        return self.norm(name, x) if self.c["model_type"] == "ouro" else x
