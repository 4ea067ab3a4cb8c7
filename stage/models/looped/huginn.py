"""Huginn: a prelude and a coda with attention, around a loop that is fed its input every time.

A token's state is the loop's latent `s` followed by the prelude's output `e`. The authors start `s`
as noise. Here it starts at zero, since noise would tie outputs to chunks, caches and workers.
"""

import torch
from torch import Tensor

from stage.kernels.base import Attention, Branch
from stage.layers.attention import LayerAttention
from stage.layers.mlp import load_mlp
from stage.layers.rope import Rope
from stage.layers.weight_loader import WeightLoader
from stage.loading.fields import RawConfig, flag, invalid, number, require, require_off, size
from stage.models.base import Model
from stage.models.config import ModelConfig, stored_dtype


class HuginnBlock:
    def __init__(self, config: ModelConfig, weights: WeightLoader, name: str) -> None:
        hidden, ffn = config.hidden_size, config.intermediate_size
        heads, head_dim = config.num_heads, config.head_dim
        self.norms = [weights.norm(f"{name}.norm_{n}", hidden, config.eps) for n in (1, 2, 3, 4)]
        self.o_proj = weights.split_by_input(f"{name}.attn.proj", hidden, hidden)
        self.mlp = load_mlp(weights, f"{name}.mlp", ffn, hidden, config.activation, ("fc", "proj"))
        self.spec = config.attention_spec(0)

        order, bias = config.attention[0].rope.element_order(head_dim, is_interleaved=True), None
        if config.qkv_bias:
            qk = weights.tensor(f"{name}.attn.qk_bias", 2, 1, heads, head_dim).flatten()
            bias = torch.cat([qk, qk.new_zeros(hidden)])
        self.qkv_proj = weights.split_fused_qkv(
            f"{name}.attn.Wqkv", (heads, heads), order, hidden, bias
        )

    def __call__(self, x: Tensor, add: Branch | None, attention: Attention, layer: int) -> Branch:
        """Add the previous block's branch and this block's first to `x`. Return the second."""
        before_attention, after_attention, before_mlp, after_mlp = self.norms
        output = self.o_proj(attention(self.qkv_proj(before_attention(x, add)), layer, self.spec))
        add = Branch(output, after_attention, is_post_norm=True)
        return Branch(self.mlp(before_mlp(x, add)), after_mlp, is_post_norm=True)


class Huginn(Model):
    is_looped = True

    def __init__(self, config: ModelConfig, weights: WeightLoader) -> None:
        super().__init__(config, weights)
        hidden = config.hidden_size
        self.embed_tokens, self.lm_head = weights.embedding_and_head(
            "transformer.wte", config.vocab_size, hidden, config.tie_embeddings
        )
        counts = {
            "prelude": config.prelude_layers,
            "core_block": config.num_layers,
            "coda": config.coda_layers,
        }
        self.prelude_blocks, self.core_blocks, self.coda_blocks = (
            [HuginnBlock(config, weights, f"transformer.{part}.{index}") for index in range(count)]
            for part, count in counts.items()
        )
        self.adapter = weights.replicated("transformer.adapter", hidden, 2 * hidden)
        self.norm = weights.norm("transformer.ln_f", hidden, config.eps)

    @staticmethod
    def weight_name(stored: str) -> str | None:
        return None if stored == "freqs_cis" else stored

    @staticmethod
    def state_width(config: ModelConfig) -> int:
        return 2 * config.hidden_size

    @staticmethod
    def read_config(raw: RawConfig) -> ModelConfig:
        require_off(raw, "bias")
        require(raw, "injection_type", "linear")
        hidden, heads = size(raw, "n_embd"), size(raw, "n_heads")
        if hidden % heads:
            raise invalid("n_heads", heads, "a number that divides n_embd")
        require(raw, "num_key_value_heads", heads)
        head_dim, layers = hidden // heads, size(raw, "n_layers_in_recurrent_block")
        prelude, coda = size(raw, "n_layers_in_prelude"), size(raw, "n_layers_in_coda")
        rope = Rope(number(raw, "rope_base", 50000), (1.0,) * (head_dim // 2))
        return ModelConfig(
            hidden_size=hidden,
            intermediate_size=size(raw, "intermediate_size"),
            prelude_layers=prelude,
            num_layers=layers,
            coda_layers=coda,
            loops=size(raw, "mean_recurrence"),
            num_heads=heads,
            num_kv_heads=heads,
            head_dim=head_dim,
            vocab_size=size(raw, "padded_vocab_size", size(raw, "vocab_size")),
            max_positions=size(raw, "block_size"),
            eps=number(raw, "norm_eps", 1e-6),
            attention=(LayerAttention(rope, head_dim**-0.5),) * (prelude + layers + coda),
            tie_embeddings=flag(raw, "tie_embeddings"),
            qkv_bias=flag(raw, "qk_bias"),
            stored_dtype=stored_dtype(raw),
        )

    def prelude(self, tokens: Tensor, attention: Attention | None) -> Tensor:
        x = self.embed_tokens.lookup(tokens) * self.config.hidden_size**0.5
        e = _run_blocks(self.prelude_blocks, x, attention)
        return torch.cat([torch.zeros_like(e), e], dim=1)

    def loop(self, state: Tensor, attention: Attention) -> Tensor:
        s = self.adapter(state.to(self.kernels.dtype)).float()
        s = _run_blocks(self.core_blocks, s, attention)
        return torch.cat([s, state[:, self.config.hidden_size :]], dim=1)

    def coda(self, state: Tensor, attention: Attention | None) -> Tensor:
        s = state[:, : self.config.hidden_size].contiguous()
        return self.norm(_run_blocks(self.coda_blocks, self.norm(s).float(), attention))


def _run_blocks(blocks: list[HuginnBlock], x: Tensor, attention: Attention | None) -> Tensor:
    assert attention is not None
    branch = None
    for layer, block in enumerate(blocks):
        branch = block(x, branch, attention, layer)
    assert branch and branch.norm
    return branch.norm(x, Branch(branch.output)).float()
