"""Each tuned set of kernels beside the reference, and inputs for both."""

from collections import namedtuple
from itertools import product

import numpy as np
import torch

from stage.cache.layout import PageLayout
from stage.kernels.base import NO_WINDOW, AttentionSpec, KVPool, LinearKind, QKNorm
from stage.kernels.quantization import FP8
from stage.kernels.reference import ReferenceKernels
from tests.support.devices import gpu

PATHS = ["numba", "triton"]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
KINDS = [f"{path} {str(dtype).removeprefix('torch.')}" for path, dtype in product(PATHS, DTYPES)]
TRITON_16_BITS = "triton bfloat16"

AttentionSpan = namedtuple("AttentionSpan", "start stop plane pages")


def both(kind):
    """The tuned kernels, and the reference."""
    torch.manual_seed(0)
    path, _, name = kind.partition(" ")
    dtype = getattr(torch, name or "float32")
    if path == "triton":
        return gpu.device().kernels(dtype), ReferenceKernels(dtype)
    from stage.kernels.cpu import CpuKernels

    return CpuKernels(dtype), ReferenceKernels(dtype)


def is_interpreted(kind):
    return kind.startswith("triton") and not gpu.IS_REAL


def rounding(kernels, *stored):
    """Two roundings of the coarsest type in which these kernels multiply such weights or KV.

    The CPU multiplies integers by integers, so there even float32 is rounded to int16.
    """
    is_cpu = type(kernels).__name__ == "CpuKernels"
    are_integers = any(not each.is_floating_point for each in stored)
    return max(2**-13 if is_cpu and are_integers else 1e-5, 2 * torch.finfo(kernels.dtype).eps)


def assert_close(actual, expected, tolerance=None):
    """Equal up to the last bit or two of the type, on values of about 1."""
    tolerance = tolerance or max(1e-5, 2 * torch.finfo(expected.dtype).eps)
    torch.testing.assert_close(actual.cpu(), expected, atol=tolerance, rtol=tolerance)


def assert_same_rows(actual, expected, tolerance):
    """Equal up to a share of each row's largest value.

    The reference keeps widened weights in float32, where a kernel may round them to its own type.
    """
    actual = actual.sum(dim=0).to(expected.dtype) if actual.dim() == 3 else actual  # of a branch
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    errors = (actual.cpu().float() - expected.float()).abs().amax(dim=1)
    shares = errors / expected.float().abs().amax(dim=1)
    assert shares.max() <= tolerance


def mixtures(
    kind, count, hidden, width, routing, activation=LinearKind.SILU_GATED, has_biases=False
):
    """The tuned experts and the reference's, each as a function of tensors on the host."""
    pair = both(kind)
    weights = [
        (torch.randn(2 * width, hidden) / hidden**0.5, torch.randn(hidden, width) / width)
        for _ in range(count)
    ]

    biases = (3 * torch.randn(count, 2 * width), torch.randn(count, hidden)) if has_biases else None

    def on(kernels):
        own = routing._replace(
            bias=None if routing.bias is None else routing.bias.to(kernels.device)
        )
        made = kernels.experts(iter(weights), count, own, activation, biases)
        return lambda *given: made(*(x.to(kernels.device, kernels.dtype) for x in given)).cpu()

    return pair[0], *map(on, pair)


class Paged:
    """A pool of the tuned kernels beside one of the reference. Both start out as NaN.

    With 8-bit KV, RoPE makes only quarter turns. Those are exact, so both round the same keys.
    """

    def __init__(
        self,
        kind,
        heads,
        kv_heads,
        head_dim,
        pages,
        window=NO_WINDOW,
        layers=4,
        kv_dtype=None,
        shards=1,
    ):
        self.kernels = both(kind)
        stored = kv_dtype or self.kernels[0].dtype
        self.tolerance = rounding(self.kernels[0], stored)
        self.width = (heads + 2 * kv_heads) * head_dim
        shape = pages + 1, *PageLayout(layers, kv_heads, head_dim, stored.itemsize, shards).shape
        angles = torch.rand(2, 16 * pages, head_dim // 2) * 7
        table = torch.stack([angles.cos(), angles.sin()], dim=2)
        if kv_dtype:
            turns = angles.round() * torch.pi / 2
            table = torch.stack([turns.cos(), turns.sin()], dim=2).round()
        self.pools = [
            KVPool(
                each.allocate_pages(shape, stored).view(torch.uint8).fill_(255).view(stored),
                torch.full((1, 5, pages), pages, dtype=torch.int32, device=each.device),
                table.to(each.device),
                heads,
                tuple({window, NO_WINDOW}),
            )
            for each in self.kernels
        ]
        self.norm_weights, self.spec = None, AttentionSpec(0.8 * head_dim**-0.5, window, 1)
        self.padding = 3 if kind.startswith("triton") else 0

    def random_rows(self, spans):
        rows = sum(span.stop - span.start for span in spans)
        return torch.randn(rows, self.width).to(self.kernels[0].dtype)

    def attend(self, spans, qkv, layer=1):
        """The outputs of both."""
        outputs, tables = [], list(dict.fromkeys(tuple(span.pages) for span in spans))
        packed = np.array([(*span[:3], tables.index(tuple(span.pages))) for span in spans], "int32")
        is_decode = len(qkv) == len(tables)
        for kernels, pool, padding in zip(self.kernels, self.pools, (self.padding, 0), strict=True):
            for slot, table in enumerate(tables):
                pool.page_tables[0, slot, : len(table)] = torch.tensor(table)
            padded = torch.cat([qkv, qkv.new_ones(padding, self.width)]).to(kernels.device)
            built = kernels.build_attn_metadata(pool, packed, len(padded), is_decode)
            attend = kernels.attention(pool, torch.from_numpy(built).to(kernels.device), is_decode)
            weights = self.norm_weights
            qk_norm = None if weights is None else QKNorm(weights.to(kernels.device), 1e-2)
            fields = self.spec._replace(qk_norm=qk_norm)
            spec = fields._make(x.to(kernels.device) if torch.is_tensor(x) else x for x in fields)
            outputs.append(attend(padded, layer, spec)[: len(qkv)])
        return outputs

    def copy_kv(self, copies, layers):
        for kernels, pool in zip(self.kernels, self.pools, strict=True):
            kernels.copy_kv(pool, torch.tensor(copies).to(kernels.device, torch.int32), layers)

    def assert_attends(self, spans, layer=1):
        assert_close(*self.attend(spans, self.random_rows(spans), layer), self.tolerance)

    def assert_same_pages(self):
        """Up to the order within a head's block."""
        blocks = [pool.pages[:-1].flatten(4).cpu() for pool in self.pools]
        if self.pools[0].is_quantized:
            codes = [each.view(torch.uint8) for each in blocks]
            if blocks[0].dtype == FP8:  # which has two zeros
                codes = [each.where(each != 0x80, 0) for each in codes]
            assert torch.equal(*(each.sort().values for each in codes))
        else:
            assert_close(*(each.nan_to_num(nan=99).sort().values for each in blocks))
