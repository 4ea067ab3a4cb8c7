"""Attention over latent KV, and its indexer, on each tuned path against the reference."""

import numpy as np
import pytest
import torch

from stage.cache.layout import PageLayout
from stage.kernels.base import NO_WINDOW, KeyNorm, KVPool, LatentShape, SharedKey
from tests.support.devices.kernels import KINDS, PATHS, assert_close, both, is_interpreted

PAGES = 20  # of each of two sequences
# The spans of each pass, as (start, stop, slot). The longest context has several chunks and splits.
PASSES = [[(0, 1, 0), (0, 18, 1)], [(18, 19, 1), (299, 300, 0)], [(300, 304, 0)]]


class Latent:
    """A pool of the tuned kernels beside the reference's, both with the same random tokens.

    RoPE makes only quarter turns, which are exact, so that both choose the same tokens.
    """

    def __init__(self, kind, shape):
        self.kernels, self.shape = both(kind), shape
        if is_interpreted(kind):  # a larger GPU, so that contexts are split
            self.kernels[0].context.processors = 8
        self.dtype = self.kernels[0].dtype
        pages = self.random(2 * PAGES + 1, *PageLayout(2, 1, shape.width, 0, vectors=1).shape)
        tables = torch.cat([torch.randperm(2 * PAGES), torch.full([PAGES], 2 * PAGES)]).int()
        turns = torch.randint(4, (1, 16 * PAGES, shape.rope_dim // 2)) * torch.pi / 2
        given = pages, tables.view(1, 3, -1), torch.stack([turns.cos(), turns.sin()], 2).round()
        self.pools = [
            KVPool(*(x.to(each.device, copy=True) for x in given), 1, (NO_WINDOW,))
            for each in self.kernels
        ]

    def random(self, *shape):
        return torch.randn(shape).to(self.dtype)

    def run(self, spans, queries, key, norm, call):
        """Return what `call` gives for each of the two, from its attention and its inputs."""
        spans, rope, results = (
            np.array([(a, b, 0, s) for a, b, s in spans], "int32"),
            self.shape.rope_dim,
            [],
        )
        for kernels, pool in zip(self.kernels, self.pools, strict=True):
            own, own_key, *weights = (x.to(kernels.device) for x in (queries, key, *norm))
            built = kernels.build_attn_metadata(pool, spans, len(key), is_decode=False)
            attention = kernels.attention(pool, torch.from_numpy(built).to(kernels.device), False)
            key_norm = KeyNorm(*[*weights, None][:2], 1e-2)
            inputs = SharedKey(own[..., :-rope], own[..., -rope:], own_key[:, 8:], key_norm)
            results.append(call(attention, inputs).cpu())
        return results

    def attend(self, spans, heads, chosen=None, edit=lambda key: None):
        rows, width = sum(b - a for a, b, _ in spans), self.shape.rank + self.shape.rope_dim
        queries, key = self.random(rows, heads, width), self.random(rows, 8 + width)
        edit(key)

        def call(attention, inputs):
            own = None if chosen is None else chosen.to(inputs.key.device)
            return attention.attend_latent(inputs, 1, width**-0.5, own)

        return self.run(spans, queries, key, [1 + torch.randn(self.shape.rank) / 4], call)

    def choose(self, spans, weights=None):
        rows, (*_, heads, dim, top_k) = sum(b - a for a, b, _ in spans), self.shape
        weights = self.random(rows, heads) if weights is None else weights

        def call(attention, inputs):
            return attention.choose_tokens(inputs, weights.to(inputs.key.device), 1, top_k)

        queries, key = self.random(rows, heads, dim), self.random(rows, 8 + dim)
        return self.run(spans, queries, key, torch.randn(2, dim), call)

    def assert_same_pages(self):
        assert_close(*(pool.pages.cpu() for pool in self.pools))


@pytest.mark.parametrize(("heads", "rank", "rope_dim"), [(3, 40, 6), (70, 128, 16)])
@pytest.mark.parametrize("kind", KINDS)
def test_latent_attention_equals_the_reference(kind, heads, rank, rope_dim):
    latent = Latent(kind, LatentShape(rank, rope_dim))
    for spans in PASSES:
        assert_close(*latent.attend(spans, heads))
    latent.assert_same_pages()


@pytest.mark.parametrize("kind", KINDS)
def test_the_indexer_chooses_the_tokens_of_the_reference_and_only_those_are_read(kind):
    latent = Latent(kind, LatentShape(24, 8, index_heads=20, index_dim=20, top_k=13))
    for spans in PASSES:
        ours, chosen = latent.choose(spans)
        assert torch.equal(ours, chosen)
        assert_close(*latent.attend(spans, 2, chosen))
    latent.assert_same_pages()
    others = torch.tensor([token for token in range(300) if token not in chosen])
    for pool in latent.pools:
        pool.pages[pool.page_tables[0, 0, others // 16], :, 1, :, :, others % 16] = torch.nan
    assert_close(*latent.attend(spans, 2, chosen))


@pytest.mark.parametrize("kind", PATHS)
def test_among_tokens_of_equal_score_the_earliest_are_chosen(kind):
    """With one head of negative weight, about half the tokens have the highest score, 0."""
    latent = Latent(kind, LatentShape(24, 8, index_heads=1, index_dim=8, top_k=13))
    ours, chosen = latent.choose(PASSES[2], -torch.ones(4, 1))
    assert torch.equal(ours, chosen) and chosen.max() < 100


@pytest.mark.parametrize("kind", PATHS)
def test_a_nan_reaches_the_rows_after_it_and_not_those_before(kind):
    out, _ = Latent(kind, LatentShape(24, 8)).attend(
        [(0, 20, 0)], 2, edit=lambda key: key[17, 9].fill_(torch.nan)
    )
    assert out.flatten(1).isfinite().all(dim=1).tolist() == [True] * 17 + [False] * 3
