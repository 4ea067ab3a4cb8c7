"""Gives Triton's interpreter the arithmetic of a card: bfloat16, FP8 and paired multiply-adds.

The interpreter holds bfloat16 as integers and computes with those, and it rounds to FP8 wrongly.
Here such values pass through float32, and torch rounds them.
"""

from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

_TORCH_TYPES = {"bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn}
_BITS = {"bf16": torch.uint16, "fp8e4nv": torch.uint8}
_FMA = {
    f"fma.rn.{pair} $0, $1, $2, $3;": name for pair, name in [("bf16x2", "bf16"), ("f16x2", "fp16")]
}


def _is_narrow(handle):
    return handle.dtype.name in _TORCH_TYPES and handle.data.dtype != bool


def _widened(handle):
    if not _is_narrow(handle):
        return handle
    bits = torch.from_numpy(np.array(handle.data))
    return TensorHandle(bits.view(_TORCH_TYPES[handle.dtype.name]).float().numpy(), tl.float32)


def _rounded(values, dtype):
    if dtype.name == "fp16":
        return TensorHandle(values.astype(np.float16), dtype)
    rounded = torch.from_numpy(np.array(values, np.float32)).to(_TORCH_TYPES[dtype.name])
    return TensorHandle(rounded.view(_BITS[dtype.name]).numpy(), dtype)


def complete():
    builder = InterpreterBuilder
    cast, binary_op, dot = builder.cast_impl, builder.binary_op, builder.create_dot

    def convert(self, source, target, rounding=None):
        if target.scalar.name in _TORCH_TYPES:
            return _rounded(_widened(source).data, target.scalar)
        return cast(self, _widened(source), target)

    def compute(self, left, right, operator):
        if not _is_narrow(left):
            return binary_op(self, left, right, operator)
        result = binary_op(self, _widened(left), _widened(right), operator)
        return result if result.data.dtype == bool else _rounded(result.data, left.dtype)

    def assembly(self, text, constraints, operands, types, is_pure, pack):
        assert (constraints, pack) == ("=r,r,r,r", 2)
        assert {each.dtype.name for each in operands} == {_FMA[text]}
        return SimpleNamespace(get_result=lambda _: self.create_paired_fma(*operands))

    def multiply_add(self, *operands):
        a, b, c = (_widened(each).data.astype(np.float64) for each in operands)
        return _rounded(a * b + c, operands[0].dtype)

    builder.cast_impl = builder.create_fp_to_fp = convert
    builder.binary_op, builder.create_inline_asm = compute, assembly
    builder.create_paired_fma = multiply_add
    builder.create_dot = lambda self, a, b, *rest: dot(self, _widened(a), _widened(b), *rest)
    builder.get_bf16 = lambda self, value: _rounded([value], tl.bfloat16)
