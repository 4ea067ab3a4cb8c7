"""The reference for recurrent layers, which goes token by token."""

import torch
from torch import Tensor
from torch.nn import functional

from stage.kernels import states
from stage.kernels.states import RecurrentShape, RecurrentSpec, StatePool


def recur(
    pool: StatePool,
    state_rows: Tensor,
    projected: Tensor,
    rates: Tensor,
    layer: int,
    spec: RecurrentSpec,
) -> Tensor:
    shape, outputs = pool.layout.shape, []
    inputs, gates = projected.float().tensor_split([shape.channels], dim=1)
    matrices = history = torch.empty(0)
    for row, described in enumerate(state_rows.tolist()):
        table = pool.tables[described[states.SLOT]]
        if not described[states.OFFSET]:
            places = _places(pool, table[described[states.SOURCE]], layer)
            matrices, history = (pool.words[at] for at in places)
            if described[states.IS_START]:
                matrices, history = torch.zeros_like(matrices), torch.zeros_like(history)
        window = torch.cat([history, inputs[row, None]])
        mixed = functional.silu((window * spec.conv_weight).sum(dim=0) + spec.conv_bias)
        matrices, output = _step(shape, spec, matrices, mixed, rates[row].float())
        history = window[1:]
        outputs.append(output)
        if (target := described[states.TARGET]) != states.NO_BLOCK:
            of_matrices, of_history = _places(pool, table[target], layer)
            pool.words[of_matrices], pool.words[of_history] = matrices, history
    return _gated_norm(shape, spec, torch.stack(outputs), gates).to(projected.dtype)


def _step(
    shape: RecurrentShape, spec: RecurrentSpec, matrices: Tensor, mixed: Tensor, rates: Tensor
) -> tuple[Tensor, Tensor]:
    heads, group = shape.value_heads, shape.value_heads // shape.key_heads
    widths = [shape.key_dim, shape.key_dim, shape.head_width]
    q, k, v = mixed.view(shape.key_heads, -1).split_with_sizes(widths, dim=1)
    q, k, v = q.repeat_interleave(group, 0), k.repeat_interleave(group, 0), v.reshape(heads, -1)
    steps = functional.softplus(rates[:heads] + spec.step_bias)
    matrices = matrices * (spec.log_decay * steps).exp()[:, None, None]
    if shape.is_delta:
        q, k = (x * (x.square().sum(1, keepdim=True) + states.UNIT_EPS).rsqrt() for x in (q, k))
        q = q * shape.key_dim**-0.5
        update = rates[heads:, None].sigmoid() * (v - (k[:, None] @ matrices)[:, 0])
    else:
        update = steps[:, None] * v
    matrices = matrices + k[:, :, None] * update[:, None]
    return matrices, ((q[:, None] @ matrices)[:, 0] + spec.skip[:, None] * v).flatten()


def _gated_norm(shape: RecurrentShape, spec: RecurrentSpec, x: Tensor, gates: Tensor) -> Tensor:
    """The delta rule normalises each value head and then gates. Mamba gates, then each key head."""

    def normalised(x: Tensor, width: int) -> Tensor:
        groups = functional.rms_norm(x.view(len(x), -1, width), [width], eps=spec.eps)
        return groups.flatten(1) * spec.norm_weight

    if shape.is_delta:
        return normalised(x, shape.value_dim) * functional.silu(gates)
    return normalised(x * functional.silu(gates), shape.head_width)


def _places(pool: StatePool, pages: Tensor, layer: int) -> list[tuple[Tensor, Tensor]]:
    """Return the pages and words of a layer's matrices, and of its convolution's last inputs."""
    layout, shape = pool.layout, pool.layout.shape
    words = layer * layout.layer_words + torch.arange(layout.layer_words)
    within = words % layout.run_words + layout.part_words * torch.arange(layout.shards)[:, None]
    both = torch.stack([pages[words // layout.run_words].expand_as(within), within])
    first = layout.key_heads * layout.group * layout.key_dim * layout.value_dim
    matrices = both[..., :first].reshape(2, -1, layout.key_dim, layout.value_dim)
    history = both[..., first : first + (shape.taps - 1) * shape.channels // layout.shards]
    history = history.view(2, layout.shards, shape.taps - 1, -1).transpose(1, 2).flatten(2)
    return [(each[0], each[1]) for each in (matrices, history)]
