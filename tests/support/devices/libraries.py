"""Stand-ins for the calls into CUDA libraries. Each asserts what the library's source demands.

The sources are torch's `ScaledBlas.cpp`, `GroupedBlas.cpp` and `GroupMM.cu`, and FlashAttention's
`hopper/flash_api.cpp`. Given tensors without values, each only checks, and returns such a tensor.
"""

import sys
from itertools import pairwise
from types import SimpleNamespace

import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode

from stage.kernels.gpu import experts
from stage.kernels.gpu.attention import flash
from stage.kernels.gpu.linear import fp8_inputs
from stage.kernels.quantization import FP8

HALVES = torch.bfloat16, torch.float16


def is_aligned(*tensors):
    """Whether each begins at a multiple of 16 bytes, and so does each of its rows."""
    steps = ((x, step) for x in tensors for step in (x.storage_offset(), *x.stride()))
    return all(step == 1 or step * x.itemsize % 16 == 0 for x, step in steps)


def scaled_mm(a, b, scale_a, scale_b, bias=None, out_dtype=None):
    (rows, inputs), outputs, groups = a.shape, b.shape[1], len(scale_b)
    assert a.dtype == b.dtype == FP8 and scale_a.dtype == scale_b.dtype == torch.float32
    assert a.is_contiguous() and b.T.is_contiguous() and is_aligned(a, b)
    assert inputs == len(b) and inputs % 16 == outputs % 16 == 0
    assert out_dtype in HALVES and (
        bias is None or (bias.dtype, bias.shape) == (out_dtype, (outputs,))
    )
    assert (scale_a.shape, scale_b.shape) == ((rows, groups), (groups, outputs))
    assert scale_a.T.is_contiguous() and scale_b.is_contiguous()
    assert groups == 1 or (groups * 128 == inputs and rows % 4 == 0)
    wide_a = a.float() * scale_a.repeat_interleave(inputs // groups, dim=1)
    wide_b = b.float() * scale_b.repeat_interleave(inputs // groups, dim=0)
    return (wide_a @ wide_b + (0 if bias is None else bias)).to(out_dtype)


def grouped_mm(a, b, offs):
    """Anything but bfloat16 would take the fallback, which reads the offsets on the host."""
    assert a.dtype == b.dtype == torch.bfloat16 and is_aligned(a, b)
    assert a.is_contiguous() and b.mT.is_contiguous()  # so that a group may have any rows
    assert offs.dtype == torch.int32 and offs.shape == (len(b),) and len(b) < 1024
    assert b.shape[2] % 8 == 0, "the rows of the result would be padded"
    assert offs.is_meta or (offs.diff().ge(0).all() and offs[-1] == len(a))
    return torch._grouped_mm(a, b, offs)


def flash_attn_with_kvcache(
    q,
    k,
    v,
    *,
    cache_seqlens,
    page_table,
    cu_seqlens_q,
    max_seqlen_q,
    softmax_scale,
    causal,
    window_size,
):
    (_, heads, head_dim), (_, page_size, kv_heads, _) = q.shape, k.shape
    assert q.dtype == k.dtype == v.dtype and q.dtype in HALVES and is_aligned(q, k, v)
    assert q.stride(-1) == k.stride(-1) == v.stride(-1) == page_table.stride(-1) == 1
    assert k.shape == v.shape and k.shape[3] == head_dim <= 256 and heads % kv_heads == 0
    assert cache_seqlens.dtype == page_table.dtype == cu_seqlens_q.dtype == torch.int32
    assert cache_seqlens.is_contiguous() and cu_seqlens_q.is_contiguous()
    assert len(cache_seqlens) == len(page_table) == len(cu_seqlens_q) - 1
    assert type(max_seqlen_q) is int and causal and window_size in [(-1, -1), (window_size[0], 0)]
    out = q.new_full(q.shape, torch.nan)
    if q.is_meta:
        return out
    bounds = pairwise(cu_seqlens_q.tolist())
    for (start, stop), length, table in zip(bounds, cache_seqlens, page_table, strict=True):
        assert 0 <= stop - start <= max_seqlen_q and stop <= len(q)
        pages = table[: -(-length // page_size)]
        keys, values = (
            each[pages].flatten(0, 1)[:length].transpose(0, 1).float() for each in (k, v)
        )
        ages = torch.arange(length - (stop - start), length)[:, None] - torch.arange(length)
        is_seen = (ages >= 0) & ((ages <= window_size[0]) | (window_size[0] < 0))
        queries = q[start:stop].transpose(0, 1).float()
        out[start:stop] = scaled_dot_product_attention(
            queries, keys, values, is_seen, scale=softmax_scale, enable_gqa=True
        ).transpose(0, 1)
    return out


def stand_in_for_torch():
    fp8_inputs._scaled_mm, experts._grouped_mm = scaled_mm, grouped_mm


def install_flash(monkeypatch):
    interface = SimpleNamespace(flash_attn_with_kvcache=flash_attn_with_kvcache)
    monkeypatch.setitem(sys.modules, "flash_attn_interface", interface)
    monkeypatch.setattr(flash, "version", lambda: "3.0.0")


class CudaDivision(TorchDispatchMode):
    """Divides by a plain number as torch does on CUDA, by multiplying with its reciprocal."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        aten = torch.ops.aten
        if operation.overloadpacket in (aten.div, aten.div_, aten.true_divide) and not kwargs:
            x, divisor = args
            if x.is_floating_point() and not (torch.is_tensor(divisor) and divisor.dim()):
                product = (x.float() * (1 / torch.as_tensor(divisor).float())).to(x.dtype)
                return x.copy_(product) if operation.overloadpacket is aten.div_ else product
        return operation(*args, **kwargs or {})
