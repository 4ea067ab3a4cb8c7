"""The trials of linear layers, embeddings and experts.

Their inputs are drawn on the card and the reference runs there too, since a CPU would take long
over an LM head.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import cycle, islice

import torch
from torch import Tensor

from stage.kernels.base import Kernels, Routing
from stage.kernels.gpu import TritonKernels
from stage.kernels.gpu.experts import Experts
from stage.kernels.gpu.linear import Linear
from stage.kernels.gpu.linear.weights import DeviceWeight
from stage.kernels.gpu.trials.base import Check, Random, Trial, Work, Workload, in_turn
from stage.kernels.quantization import FP8, QuantizedWeight, Weight
from stage.kernels.reference import route

_REFERENCE_OUTPUTS = 8192  # at a time, since the reference widens its weights to float32
_DISTINCT_EXPERTS = 7  # that a check draws and then repeats
_NUDGES, _NUDGE = 16, 1e-3  # how often and how far logits are moved in the search for near ties


def linear_trials(kernels: TritonKernels) -> Iterator[Trial]:
    """Time a class of rows at its limit, or the last at four times the limit before it."""
    alike = defaultdict(list)
    for linear in kernels.linears:
        limits = linear.row_limits
        for below, rows in zip((0, *limits), (*limits, 4 * limits[-1]), strict=True):
            alike[rows, linear.operation(rows), below].append(linear)
    for (rows, name, below), linears in sorted(alike.items()):
        check = partial(_linear_check, linears[0], below + 13)
        yield Trial(name, linears[0].candidates(rows), check, partial(_linears, linears, rows))


def lookup_trials(kernels: TritonKernels) -> Iterator[Trial]:
    for table in [each for each in kernels.embeddings if each.weight.format]:
        yield Trial(
            f"lookup in {table.weight.description}", ["Triton"], partial(_lookup_check, table)
        )


def experts_trials(kernels: TritonKernels) -> Iterator[Trial]:
    alike = defaultdict(list)
    for mixture in kernels.mixtures:
        few, many = mixture.row_limits
        for below, rows in ((0, few // 2), (few, many), (many, 8 * many)):
            alike[rows, mixture.operation(rows), below].append(mixture)
    for (rows, name, below), mixtures in sorted(alike.items()):
        first = mixtures[0]
        check = partial(_experts_check, first, kernels.dtype, below + 3)
        workload = partial(_mixtures, mixtures, kernels.dtype, rows)
        variant = f", with {first.routing._replace(bias=None)}"
        yield Trial(name, first.candidates(rows), check, workload, variant)


def random_weight(random: Random, like: DeviceWeight, max_outputs: int | None = None) -> Weight:
    """Return a weight of the same shape and format, which keeps the size of its inputs."""
    (outputs, inputs), form = like.shape, like.format
    outputs = min(outputs, max_outputs or outputs)
    if form is None:
        return random(outputs, inputs).mul_(inputs**-0.5)
    group_size = form.group_size or inputs
    groups = outputs, -(-inputs // group_size)
    values = random.bytes(256, outputs, inputs * form.bits // 8)
    if form.is_fp8:
        values = values.masked_fill_(values & 127 == 127, 0).view(FP8)  # which were NaN
    scales = (1 + random(*groups, dtype=torch.float32).abs()) * inputs**-0.5 / 2**form.bits
    row_scales = None
    if form.scale_dtype == FP8:  # whose normal numbers begin at 1/64
        scales, row_scales = 1024 * scales, (2 + random(outputs, 1).float().tanh()) / 2048
    order = random(inputs, dtype=torch.float32).argsort().int() if form.is_reordered else None
    return QuantizedWeight(
        values=values,
        scales=scales.to(form.scale_dtype),
        group_size=group_size,
        bits=form.bits,
        zeros=random.bytes(2**form.bits, *groups) if form.has_zeros else None,
        input_order=order,
        allows_fp8_inputs=form.allows_fp8_inputs,
        row_scales=row_scales,
    )


def skewed_logits(random: Random, rows: int, count: int, routing: Routing) -> Tensor:
    """Return a router's logits under which some experts get many times their share, as is usual."""
    dtype = torch.float32 if routing.is_sigmoid else None
    return random(rows, count, dtype=dtype) + random(count, dtype=dtype)


def _without_near_ties(logits: Tensor, routing: Routing, random: Random) -> Tensor:
    """Put a clear row in the place of each one whose choice of experts a rounding could change."""
    chosen, is_clear = route(logits, routing)[0].sort().values, torch.ones_like(logits[:, 0]).bool()
    for _ in range(_NUDGES):
        nudge = _NUDGE * random(*logits.shape, dtype=torch.float32)
        is_clear &= (route(logits + nudge, routing)[0].sort().values == chosen).all(dim=1)
    return logits.where(is_clear[:, None], logits.index_select(0, is_clear.int().argmax()[None]))


def _linear_check(like: Linear, rows: int) -> Check:
    random, (outputs, inputs) = Random(like.context.device, like.dtype), like.weight.shape
    weight, x = random_weight(random, like.weight), random(rows, inputs)
    bias = None if like.bias is None else random(outputs)

    def check(kernels: Kernels) -> Work:
        if isinstance(kernels, TritonKernels) or bias is not None or like.kind.has_activation:
            linear = kernels.linear(weight, bias, like.kind)
            return lambda: [out.sum(dim=0) if (out := linear(x)).dim() == 3 else out]
        starts = range(0, outputs, _REFERENCE_OUTPUTS)
        slices = [weight[at : at + _REFERENCE_OUTPUTS] for at in starts]
        return lambda: [torch.cat([kernels.linear(w, None, like.kind)(x) for w in slices], dim=1)]

    return check


def _linears(linears: list[Linear], rows: int) -> Workload:
    first = linears[0]
    x = Random(first.context.device, first.dtype)(rows, first.weight.shape[1])
    return in_turn(linears, rows, lambda linear: linear(x))


def _lookup_check(like: Linear) -> Check:
    table = random_weight(Random(like.context.device, like.dtype), like.weight, _REFERENCE_OUTPUTS)
    tokens = torch.tensor([len(table) - 1, 0, 0], device=like.context.device)

    def check(kernels: Kernels) -> Work:
        embedding = kernels.embedding(table)
        return lambda: [embedding.lookup(tokens)]

    return check


def _experts_check(like: Experts, dtype: torch.dtype, rows: int) -> Check:
    random = Random(like.context.device, dtype)
    x = random(rows, like.down.shape[0])
    logits = skewed_logits(random, rows, like.count, like.routing)
    distinct = [
        (random_weight(random, like.gate_up), random_weight(random, like.down))
        for _ in range(min(like.count, _DISTINCT_EXPERTS))
    ]

    routing, biases = like.routing, None
    if routing.bias is not None:
        routing = routing._replace(bias=random(like.count, dtype=torch.float32) / 8)
        logits = _without_near_ties(logits, routing, random)
    if like.biases:
        biases = random(*like.biases[0].shape), random(*like.biases[1].shape)

    def check(kernels: Kernels) -> Work:
        weights = islice(cycle(distinct), like.count)
        experts = kernels.experts(weights, like.count, routing, like.activation, biases)
        return lambda: [experts(x, logits)]

    return check


def _mixtures(mixtures: list[Experts], dtype: torch.dtype, rows: int) -> Workload:
    first = mixtures[0]
    random = Random(first.context.device, dtype)
    x = random(rows, first.down.shape[0])
    logits = skewed_logits(random, rows, first.count, first.routing)
    return in_turn(mixtures, rows, lambda mixture: mixture(x, logits))
