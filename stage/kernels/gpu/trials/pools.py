"""The random KV pools on which attention is tried."""

from dataclasses import replace

import numpy as np
import torch

from stage.cache.layout import PageLayout, pages_for
from stage.kernels.base import KVPool, ModelShape
from stage.kernels.gpu.trials.base import Random
from stage.kernels.quantization import quantize_rows


def random_pool(random: Random, shape: ModelShape, sequences: int, tokens: int) -> KVPool:
    """Return a pool of two layers in which every sequence's pages are full and scattered.

    Where a last bit could change a result by much, RoPE makes only quarter turns, which are exact.
    """
    count, latent = pages_for(tokens), shape.latent
    layout = PageLayout(2, shape.kv_heads, shape.head_dim, 0, shape.page_shards, 1 if latent else 2)
    pages = random(sequences * count + 1, *layout.shape)
    order = [*np.random.default_rng(0).permutation(sequences * count), *[sequences * count] * count]
    tables = torch.tensor(order, dtype=torch.int32).view(1, -1, count).to(pages.device)
    pairs = (latent.rope_dim if latent else shape.head_dim) // 2
    angles = random(tokens, pairs, dtype=torch.float32)
    cos, sin = angles.cos(), angles.sin()
    rope = torch.stack([cos, sin], dim=1)
    if shape.kv_dtype or (latent and latent.top_k):
        rope = rope.sign() * torch.stack([cos.abs() >= sin.abs(), cos.abs() < sin.abs()], dim=1)
    pool = KVPool(pages, tables, rope[None], shape.heads, shape.windows, shape.has_sinks)
    pool = replace(pool, has_reach=shape.has_reach, rotates_by_row=shape.rotates_by_row)
    return _in_eight_bits(pool, shape.kv_dtype) if shape.kv_dtype else pool


def copy_pool(device: torch.device, pool: KVPool) -> KVPool:
    return replace(
        pool,
        pages=pool.pages.to(device, copy=True),
        page_tables=pool.page_tables.to(device),
        cos_sin_cache=pool.cos_sin_cache.to(device),
    )


def _in_eight_bits(pool: KVPool, dtype: torch.dtype) -> KVPool:
    layout = PageLayout(pool.layers, pool.kv_heads, pool.head_dim, dtype.itemsize, pool.shards)
    rounded = replace(pool, pages=pool.pages.new_empty(len(pool.pages), *layout.shape, dtype=dtype))
    for layer, vectors in enumerate(pool.pages.unbind(dim=2)):  # which bounds the float32 copies
        rounded.elements[:, :, layer], rounded.scales[:, :, layer] = quantize_rows(vectors, dtype)
    return rounded
