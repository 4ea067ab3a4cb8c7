"""The Triton kernels of recurrent layers: the convolution, the scan, and the gated norm.

A program of the scan keeps some columns of one head's matrix in registers, and goes through a
span. It takes chunks, as `cpu/recurrent/scan.py` describes, unless each row keeps its state.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from stage.kernels import states
from stage.kernels.gpu.jit import cdiv, helper, kernel, next_power_of_2
from stage.kernels.states import RecurrentShape, RecurrentSpec, StatePool

_CHUNK, _COLUMNS, _CHANNELS = 16, 32, 512
_MAX_SPANS = 64  # that have programs of their own; those then take the others in turn

FIELDS, FIRST_ROW, OFFSET = map(
    tl.constexpr, (states.STATE_FIELDS, states.FIRST_ROW, states.OFFSET)
)
LENGTH, IS_START, SLOT = map(tl.constexpr, (states.LENGTH, states.IS_START, states.SLOT))
SOURCE, TARGET, UNIT_EPS = map(tl.constexpr, (states.SOURCE, states.TARGET, states.UNIT_EPS))


class _Stored(NamedTuple):
    state_rows: Tensor
    words: Tensor
    tables: Tensor


def operation(shape: RecurrentShape) -> str:
    rule = "the delta rule" if shape.is_delta else "Mamba"
    return f"recurrence of {rule} with {shape.value_heads} heads of {shape[2:4]}"


def recur(
    pool: StatePool,
    state_rows: Tensor,
    projected: Tensor,
    rates: Tensor,
    layer: int,
    spec: RecurrentSpec,
    is_decode: bool,
) -> Tensor:
    """The output of padding rows is uninitialised."""
    assert projected.is_contiguous() and rates.is_contiguous()
    layout, shape, rows = pool.layout, pool.layout.shape, len(projected)
    width = shape.value_heads * shape.value_dim
    stored = _Stored(state_rows, pool.words, pool.tables)
    # A page's words, a slot's blocks, a block's pages, and the words of a part, a run and a layer.
    places = pool.words.shape[1], *pool.tables.shape[1:], *layout[-3:]
    matrices = layout.key_heads * layout.group * layout.key_dim * layout.value_dim
    mixed = projected.new_empty(rows, shape.channels, dtype=torch.float32)
    scanned, out = mixed.new_empty(rows, width), projected.new_empty(rows, width)
    _convolve[rows, cdiv(shape.channels, _CHANNELS)](
        *(mixed, projected, spec.conv_weight, spec.conv_bias, stored, layer, places),
        SIZES=(shape.channels, projected.shape[1], shape.channels // layout.shards, matrices),
        TAPS=shape.taps,
        BLOCK=_CHANNELS,
    )
    grid = min(rows, _MAX_SPANS), shape.value_heads, cdiv(shape.value_dim, _COLUMNS)
    for chunk in [1] if is_decode else [1, _CHUNK]:
        _scan[grid](
            *(scanned, mixed, rates, (spec.log_decay, spec.step_bias, spec.skip), stored),
            *(layer, rows, places),
            SIZES=(shape.value_heads, layout.group, *shape[2:4], layout.key_heads * layout.group),
            IS_DELTA=shape.is_delta,
            PADDED=max(_CHUNK, next_power_of_2(shape.key_dim)),
            COLUMNS=_COLUMNS,
            CHUNK=chunk,
            PRECISION="ieee" if projected.dtype == torch.float32 else "tf32",
            num_warps=4 if chunk == 1 else 8,
            num_stages=1,
        )
    group = shape.value_dim if shape.is_delta else shape.head_width
    _gated_norm[rows, width // group](
        *(out, scanned, projected, spec.norm_weight, spec.eps),
        *(width, shape.channels, group, next_power_of_2(group), shape.is_delta),
    )
    return out


@helper
def _field(stored: tl.tuple, row: tl.tensor, COLUMN: tl.constexpr) -> tl.tensor:
    return tl.load(stored.state_rows + row * FIELDS + COLUMN)


@helper
def _locate(
    stored: tl.tuple,
    first: tl.tensor,
    block: tl.tensor,
    shard: tl.tensor,
    word: tl.tensor,
    mask: tl.tensor,
    PLACES: tl.constexpr,
) -> tl.tensor:
    """Return where some words of a shard lie, in a block of the span that begins at `first`."""
    table = stored.tables + (_field(stored, first, SLOT) * PLACES[1] + block) * PLACES[2]
    page = tl.load(table + word // PLACES[4], mask, 0).to(tl.int64)
    return stored.words + page * PLACES[0] + shard * PLACES[3] + word % PLACES[4]


@helper
def _silu(x: tl.tensor) -> tl.tensor:
    return x / (1 + tl.exp(-x))


@helper
def _input(
    at: tl.tensor,
    raw: tl.tensor,
    stored: tl.tuple,
    first: tl.tensor,
    history: tl.tuple,
    PLACES: tl.constexpr,
    SIZES: tl.constexpr,
) -> tl.tensor:
    """Return the convolution's input at a place in a span, or from the state if that is below 0."""
    shard, end, mask = history
    is_stored = mask & (at < 0) & (_field(stored, first, IS_START) == 0)
    word = end + tl.minimum(at, 0) * SIZES[2]
    source = _locate(stored, first, _field(stored, first, SOURCE), shard, word, is_stored, PLACES)
    new = tl.load(raw + at.to(tl.int64) * SIZES[1], mask & (at >= 0), 0).to(tl.float32)
    return new + tl.load(source, is_stored, 0)


@kernel
def _convolve(
    mixed: tl.tensor,
    projected: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    stored: tl.tuple,
    layer: tl.tensor,
    PLACES: tl.constexpr,
    SIZES: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Only the program of a span's first row touches its state, so it takes the rows that read it.

    `SIZES` are the channels, a row of `projected`, a shard's channels, and its matrices' words.
    """
    row, channel = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    offset, length = _field(stored, row, OFFSET), _field(stored, row, LENGTH)
    mask = channel < SIZES[0]
    first, shard = row - offset, channel // SIZES[2]
    word = layer * PLACES[5] + SIZES[3] + channel % SIZES[2]
    raw = projected + first * SIZES[1] + channel
    history = shard, word + (TAPS - 1) * SIZES[2], mask
    count = tl.where(offset == 0, tl.minimum(length, TAPS - 1), (offset >= TAPS - 1).to(tl.int32))
    for turn in range(count):
        total = tl.load(bias + channel, mask, 0)
        for tap in tl.static_range(TAPS):
            at = offset + turn + (tap + 1 - TAPS)
            value = _input(at, raw, stored, first, history, PLACES, SIZES)
            total += value * tl.load(weight + tap * SIZES[0] + channel, mask, 0)
        tl.store(mixed + (row + turn) * SIZES[0] + channel, _silu(total), mask)
    # The first state may overwrite the one that is read, so it is written last.
    written = tl.where(_field(stored, row, TARGET) >= 0, length, tl.minimum(length, 1))
    for back in range(tl.where(offset == 0, written, 0)):
        last = length - 1 - back
        block = _field(stored, first + last, TARGET)
        for tap in tl.static_range(TAPS - 1):
            value = _input(last + (tap + 2 - TAPS), raw, stored, first, history, PLACES, SIZES)
            target = _locate(stored, first, block, shard, word + tap * SIZES[2], mask, PLACES)
            tl.debug_barrier()
            tl.store(target, value, mask)


@kernel
def _scan(
    out: tl.tensor,
    mixed: tl.tensor,
    rates: tl.tensor,
    weights: tl.tuple,
    stored: tl.tuple,
    layer: tl.tensor,
    rows: tl.tensor,
    PLACES: tl.constexpr,
    SIZES: tl.constexpr,
    IS_DELTA: tl.constexpr,
    PADDED: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """`SIZES` are the value heads, those of a key head, the two dimensions, and a shard's heads."""
    head, column = tl.program_id(1), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    element, shard = tl.arange(0, PADDED)[:, None], head // SIZES[4]
    word = layer * PLACES[5] + (head % SIZES[4] * SIZES[2] + element) * SIZES[3]
    is_element, is_column = element < SIZES[2], column < SIZES[3]
    for span in range(tl.program_id(0), rows, tl.num_programs(0)):
        first = _field(stored, span, FIRST_ROW).to(tl.int64)
        is_chunked = _field(stored, tl.maximum(first, 0), TARGET) < 0
        if (first >= 0) & (is_chunked == (CHUNK > 1)):
            block, length = _field(stored, first, SOURCE), _field(stored, first, LENGTH)
            source = _locate(stored, first, block, shard, word, is_element, PLACES) + column
            has_state = _field(stored, first, IS_START) == 0
            state = tl.load(source, is_element & is_column & has_state, 0)
            for at in range(0, length, CHUNK):
                own = at + tl.arange(0, CHUNK)[:, None]
                row, is_row = first + own, own < length
                q, k, v = _load_vectors(mixed, row, is_row, head, column, SIZES, IS_DELTA, PADDED)
                decays, strengths = _load_rates(rates, weights, row, is_row, head, SIZES, IS_DELTA)
                if CHUNK == 1:
                    state, sums = _step(state, q, k, v, decays, strengths, IS_DELTA)
                else:
                    state, sums = _chunk(state, q, k, v, decays, strengths, IS_DELTA, PRECISION)
                sums += tl.load(weights[2] + head) * v
                outputs = out + (row * SIZES[0] + head) * SIZES[3] + column
                tl.store(outputs, sums, is_row & is_column)
                block = _field(stored, first + tl.minimum(at + CHUNK, length) - 1, TARGET)
                if block >= 0:
                    target = _locate(stored, first, block, shard, word, is_element, PLACES)
                    tl.store(target + column, state, is_element & is_column)


@helper
def _load_vectors(
    mixed: tl.tensor,
    row: tl.tensor,
    is_row: tl.tensor,
    head: tl.tensor,
    column: tl.tensor,
    SIZES: tl.constexpr,
    IS_DELTA: tl.constexpr,
    PADDED: tl.constexpr,
) -> tl.tuple:
    WIDTH: tl.constexpr = 2 * SIZES[2] + SIZES[1] * SIZES[3]
    own = mixed + (row * (SIZES[0] // SIZES[1]) + head // SIZES[1]) * WIDTH
    element = tl.arange(0, PADDED)[None, :]
    q = tl.load(own + element, is_row & (element < SIZES[2]), 0)
    k = tl.load(own + SIZES[2] + element, is_row & (element < SIZES[2]), 0)
    values = own + 2 * SIZES[2] + head % SIZES[1] * SIZES[3]
    if IS_DELTA:
        q *= tl.rsqrt((tl.sum(q * q, axis=1)[:, None] + UNIT_EPS) * SIZES[2])
        k *= tl.rsqrt(tl.sum(k * k, axis=1)[:, None] + UNIT_EPS)
    return q, k, tl.load(values + column, is_row & (column < SIZES[3]), 0)


@helper
def _load_rates(
    rates: tl.tensor,
    weights: tl.tuple,
    row: tl.tensor,
    is_row: tl.tensor,
    head: tl.tensor,
    SIZES: tl.constexpr,
    IS_DELTA: tl.constexpr,
) -> tl.tuple:
    """Return each row's log-decay, and its beta or step size. Both are 0 beyond the span."""
    own = rates + row * (2 * SIZES[0] if IS_DELTA else SIZES[0]) + head
    x = tl.load(own, is_row, 0).to(tl.float32) + tl.load(weights[1] + head)
    small = tl.exp(-tl.abs(x))  # whose digits 1 + small would lose
    rest = tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    steps = tl.where(is_row, tl.where(x < 0, 0, x) + rest, 0)
    strengths = steps
    if IS_DELTA:
        logits = tl.load(own + SIZES[0], is_row, 0).to(tl.float32)
        strengths = tl.where(is_row, 1 / (1 + tl.exp(-logits)), 0)
    return steps * tl.load(weights[0] + head), strengths


@helper
def _step(
    state: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    log_decay: tl.tensor,
    strength: tl.tensor,
    IS_DELTA: tl.constexpr,
) -> tl.tuple:
    state *= tl.exp(log_decay)
    if IS_DELTA:
        v -= tl.sum(tl.trans(k) * state, axis=0)[None, :]
    state += tl.trans(k) * (strength * v)
    return state, tl.sum(tl.trans(q) * state, axis=0)[None, :]


@helper
def _chunk(
    state: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    log_decays: tl.tensor,
    strengths: tl.tensor,
    IS_DELTA: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tuple:
    index = tl.arange(0, q.shape[0])
    row, earlier = index[:, None], index[None, :]
    # Each log-decay between two rows is a sum of its own, since a difference would lose digits.
    between = tl.cumsum(tl.where(earlier < row, log_decays, 0), axis=0)
    decays, from_start = tl.exp(between), tl.exp(tl.cumsum(log_decays, axis=0))
    to_end = tl.exp(tl.sum(tl.where(earlier > row, tl.trans(log_decays), 0), axis=1))[:, None]
    weights = tl.where(earlier <= row, decays * _sliced_dot(q, tl.trans(k), PRECISION), 0)
    sums = from_start * _sliced_dot(q, state, PRECISION)
    if IS_DELTA:
        products = strengths * decays * _sliced_dot(k, tl.trans(k), PRECISION)
        updates = strengths * (v - from_start * _sliced_dot(k, state, PRECISION))
        inverse = tl.where(earlier < row, -products, 0)
        for solved in range(2, q.shape[0]):
            own = tl.sum(tl.where(row == solved, inverse, 0), axis=0)
            own += tl.sum(own[:, None] * inverse, axis=0)
            inverse = tl.where(row == solved, own[None, :], inverse)
        updates += tl.dot(inverse, updates, input_precision=PRECISION)
    else:
        updates = strengths * v
    sums += tl.dot(weights, updates, input_precision=PRECISION)
    added = tl.dot(tl.trans(k), to_end * updates, input_precision=PRECISION)
    return state * tl.exp(tl.sum(log_decays)) + added, sums


@helper
def _sliced_dot(a: tl.tensor, b: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Multiply in slices of the inner dimension, so that no warp has to hold the whole of `a`."""
    SLICES: tl.constexpr = b.shape[0] // 16
    left = tl.permute(tl.reshape(a, a.shape[0], SLICES, 16), 1, 0, 2)
    return tl.sum(tl.dot(left, tl.reshape(b, SLICES, 16, b.shape[1]), input_precision=PRECISION), 0)


@kernel
def _gated_norm(
    out: tl.tensor,
    scanned: tl.tensor,
    projected: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    GROUP: tl.constexpr,
    PADDED: tl.constexpr,
    GATES_LAST: tl.constexpr,
) -> None:
    row, within = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    column, mask = tl.program_id(1) * GROUP + within, within < GROUP
    x = tl.load(scanned + row * WIDTH + column, mask, 0)
    gates = tl.load(projected + row * (CHANNELS + WIDTH) + CHANNELS + column, mask, 0)
    gated = x * _silu(gates.to(tl.float32))
    if not GATES_LAST:
        x = gated
    scale = tl.rsqrt(tl.sum(x * x, axis=0) / GROUP + eps)
    tl.store(out + row * WIDTH + column, gated * scale * tl.load(weight + column, mask, 0), mask)
