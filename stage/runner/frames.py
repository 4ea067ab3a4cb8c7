"""The room for one frame on a device, and the tower's steps on it.

Step n finishes layer n - 1 and stores the KV of layer n, in a small pool of the tower's own. So a
step can be taken a few tokens at a time. The first step begins with the patches' embeddings, and
the last ends with those of the tokens.
"""

import torch
from torch import Tensor

from stage.cache.layout import PageLayout, pages_for
from stage.kernels.base import NO_WINDOW, AttentionSpec, KVPool, ModelShape
from stage.models.vision.config import TowerConfig
from stage.models.vision.tower import Tower

_KV_LAYERS = 2  # one that a step reads, and one that it writes


def piece_tokens(config: TowerConfig, max_rows: int) -> int:
    return min(config.max_tokens, max(1, max_rows // config.token_patches))


def attention_shape(config: TowerConfig) -> ModelShape:
    shape = ModelShape(config.heads, config.heads, config.head_dim, False, 0, config.head_dim**-0.5)
    return shape._replace(has_reach=True, rotates_by_row=True)


def room_bytes(config: TowerConfig, element: int) -> int:
    """Return the size of a `FrameRoom` whose activations have elements of so many bytes."""
    patch = config.hidden * (torch.float32.itemsize + (1 + 2 * _KV_LAYERS) * element)
    outputs = (1 + len(config.deepstack)) * config.outputs * element
    return config.max_tokens * (config.token_patches * patch + outputs)


class FrameRoom:
    def __init__(self, tower: Tower, max_rows: int) -> None:
        self.tower, config, kernels = tower, tower.config, tower.kernels
        patches, device = config.max_tokens * config.token_patches, kernels.device
        self._states = torch.empty(patches, config.hidden, device=device)
        self._queries = torch.empty_like(self._states, dtype=kernels.dtype)
        count = 1 + len(config.deepstack)
        self._outputs = self._queries.new_empty(count, config.max_tokens, config.outputs)
        # What the language model adds to each row of a pass after its first layers.
        self.deepstack = torch.zeros(count - 1, max_rows, config.outputs, device=device)
        layout = PageLayout(_KV_LAYERS, config.heads, config.head_dim, kernels.dtype.itemsize)
        pages = kernels.allocate_pages((pages_for(patches), *layout.shape), kernels.dtype)
        table = torch.arange(len(pages), dtype=torch.int32, device=device).view(1, 1, -1)
        rows = piece_tokens(config, max_rows) * config.token_patches
        cos_sin = torch.tensor([[1.0], [0.0]]).repeat(1, rows, 1, config.head_dim // 2).to(device)
        self.kv = KVPool(
            pages, table, cos_sin, config.heads, (NO_WINDOW,), has_reach=True, rotates_by_row=True
        )
        self._spec, pairs = AttentionSpec(attention_shape(config).scale), config.head_dim // 4
        self._frequencies = (1 / config.rope_theta ** (torch.arange(pairs) / pairs)).to(device)

    def encode(
        self,
        attn_metadata: Tensor,
        places: Tensor,
        pixels: Tensor,
        step: int,
        first: int,
        sizes: tuple[int, int],
    ) -> None:
        """Take a step on the patches at these places, from the token `first` on."""
        tower, config, spec = self.tower, self.tower.config, self._spec
        rows = slice(start := first * config.token_patches, start + len(places))
        tokens = slice(first, rows.stop // config.token_patches)
        state, attention = (
            self._states[rows],
            tower.kernels.attention(self.kv, attn_metadata, False),
        )
        if step:
            attended = attention.attend(self._queries[rows], (step - 1) % _KV_LAYERS, spec)
            tower.layers[step - 1].finish(state, attended)
        else:
            state.copy_(tower.embed(pixels, places, sizes))
        if step - 1 in config.deepstack:
            output = 1 + config.deepstack.index(step - 1)
            self._outputs[output, tokens] = tower.merge(state, output)
        if step == config.layers:
            self._outputs[0, tokens] = tower.merge(state, 0)
            return
        if config.rope_theta:
            angles = (places[:, :, None] * self._frequencies).flatten(1)
            self.kv.cos_sin_cache[0, : len(places)] = torch.stack([angles.cos(), angles.sin()], 1)
        qkv = tower.layers[step].project(state)
        self._queries[rows] = attention.store(qkv, step % _KV_LAYERS, spec)

    def place(self, first: int, row: int, count: int) -> Tensor:
        """Return the embeddings of some tokens, and ready their deepstack for rows of a pass."""
        self.deepstack[:, row : row + count] = self._outputs[1:, first : first + count]
        return self._outputs[0, first : first + count].float()
