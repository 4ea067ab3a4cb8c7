"""What the integer formats share: numbers packed into 32-bit words, zero points, input orders."""

from dataclasses import replace

import torch
from torch import Tensor

from stage.api import SetupError
from stage.kernels.quantization import QuantizedWeight
from stage.loading.quantized.base import Part, Scheme


def words(count: int, bits: int) -> int:
    """Return the number of words that hold `count` numbers."""
    return -(-count * bits // 32)


def as_bytes(packed: Tensor) -> Tensor:
    """Split each row's words into bytes, the lowest first."""
    return packed.flatten().contiguous().view(torch.uint8).view(len(packed), -1)


def unpack(packed: Tensor, bits: int) -> Tensor:
    """Return each row's numbers as uint8, from the lowest bits of its first word on."""
    pairs = as_bytes(packed)
    return pairs if bits == 8 else torch.stack([pairs & 15, pairs >> 4], dim=2).flatten(1)


def group_index_part(inputs: int) -> Part:
    return Part(dict.fromkeys(["I32", "I64"], ((inputs,),)), is_optional=True)


def integer_weight(
    scheme: Scheme,
    inputs: int,
    values: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    g_idx: Tensor | None = None,
) -> QuantizedWeight:
    """Build the leanest weight from rows of bytes, which may be padded, and each input's group."""
    values = values[:, : inputs * scheme.bits // 8].contiguous()
    weight = QuantizedWeight(values, scales.contiguous(), scheme.group_size(inputs), scheme.bits)
    if zeros is not None and (zeros != weight.default_zero).any():
        weight = replace(weight, zeros=zeros.contiguous())
    return weight if g_idx is None else _sorted_by_group(weight, g_idx.long())


def _sorted_by_group(weight: QuantizedWeight, g_idx: Tensor) -> QuantizedWeight:
    """Move the columns of each group next to each other."""
    in_order = torch.arange(len(g_idx)) // weight.group_size
    if torch.equal(g_idx, in_order) or (g_idx == -1).all():  # -1 means that it was never set
        return weight
    groups, order = g_idx.sort(stable=True)
    if not torch.equal(groups, in_order):
        raise SetupError(f"its g_idx does not make groups of the group size {weight.group_size}")
    values = weight.unpacked().index_select(1, order)
    if weight.bits == 4:
        values = values[:, 0::2] | values[:, 1::2] << 4
    return replace(weight, values=values, input_order=order.int())
