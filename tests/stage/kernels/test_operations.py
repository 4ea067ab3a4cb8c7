"""Each operation of each tuned path is held to the plain torch reference."""

from dataclasses import replace
from itertools import product

import pytest
import torch

from stage.kernels import noise
from stage.kernels.base import (
    GATE_CURVES,
    NO_SLOT,
    NO_TOKEN,
    NO_WINDOW,
    Branch,
    LinearKind,
    Routing,
    SamplingMetadata,
    SamplingTables,
)
from tests.support.devices import gpu, replay
from tests.support.devices.kernels import (
    DTYPES,
    KINDS,
    PATHS,
    AttentionSpan,
    Paged,
    assert_close,
    assert_same_rows,
    both,
    is_interpreted,
    mixtures,
    rounding,
)

# isort: split
# Triton is imported only after `gpu` has chosen between compiling and interpreting.
from stage.kernels.gpu import sampling
from stage.kernels.gpu.trials import adapters

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("shape", [(64, 96, False), (37, 23, True)], ids=str)
@pytest.mark.parametrize("stored", DTYPES, ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_linear_equals_the_reference(kind, stored, shape):
    (tuned, plain), (outputs, inputs, biased) = both(kind), shape
    weight = (torch.randn(outputs, inputs) / inputs**0.5).to(stored)
    bias = torch.randn(outputs).to(stored) if biased else None
    ours, reference = (each.linear(weight, bias, LinearKind.PLAIN) for each in (tuned, plain))
    for rows in [*range(1, 15), 47, 48, 49, 130]:
        x = torch.randn(rows, inputs).to(tuned.dtype)
        assert_close(ours(x.to(tuned.device)), reference(x))


@pytest.mark.parametrize("kind", KINDS)
def test_the_deltas_of_adapters_equal_the_reference(kind):
    tuned, plain = both(kind)
    check = adapters.trial(16, tuned.dtype).make_check()
    assert_close(*check(tuned)(), *check(plain)())


@pytest.mark.parametrize("kind", KINDS)
def test_a_float32_linear_rounds_neither_its_weight_nor_its_outputs(kind):
    pair, weight = both(kind), torch.randn(37, 70)
    for kernels, rows in product(pair, (1, 50)):
        x = torch.randn(rows, 70).to(kernels.dtype)
        out = kernels.float32_linear(weight)(x.to(kernels.device))
        torch.testing.assert_close(out.cpu(), x.float() @ weight.T, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("stored", DTYPES, ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_embedding_equals_the_reference_as_a_table_and_as_a_head(kind, stored):
    tuned, plain = both(kind)
    weight, tokens = (torch.randn(150, 23) / 5).to(stored), torch.tensor([0, 149, 64, 63, 64])
    ours, reference = tuned.embedding(weight), plain.embedding(weight)
    x = torch.randn(3, 23).to(tuned.dtype)
    assert torch.equal(ours.lookup(tokens.to(tuned.device)).cpu(), reference.lookup(tokens))
    assert_close(ours(x.to(tuned.device)), reference(x))


@pytest.mark.parametrize("width", [7, 72, 576, 5280])
@pytest.mark.parametrize("kind", KINDS)
def test_norm_equals_the_reference(kind, width):
    tuned, plain = both(kind)
    weight = torch.randn(width).bfloat16()
    ours, reference = tuned.norm(weight, 1e-2), plain.norm(weight, 1e-2)
    residual, branch = torch.randn(5, width), torch.randn(5, width).to(tuned.dtype)
    ours_residual, ours_branch = residual.to(tuned.device, copy=True), branch.to(tuned.device)

    assert_close(ours(ours_branch), reference(branch))
    expected = reference(residual.clone(), Branch(branch))
    assert_close(ours(ours_residual, Branch(ours_branch)), expected)
    assert torch.equal(ours_residual.cpu(), residual + branch)


@pytest.mark.parametrize("is_post_norm", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_pair_of_norms_around_an_add_equals_the_reference(kind, is_post_norm):
    pair, results = both(kind), []
    weights, residual, output = torch.randn(2, 72), torch.randn(5, 72), torch.randn(5, 72)
    for kernels in pair:
        norm, inner = kernels.norm(weights[0], 1e-2), kernels.norm(weights[1], 1e-1)
        x, added = residual.to(kernels.device, copy=True), output.to(kernels.dtype)
        added = added.to(kernels.device, copy=True)
        results.append((norm(x, Branch(added, inner, is_post_norm)), x.to(kernels.dtype)))
    for ours, expected in zip(*results, strict=True):
        assert_close(ours, expected)


@pytest.mark.parametrize("parts", [1, 2, 4])
def test_a_triton_norm_adds_the_parts_of_a_branch(parts):
    tuned, plain = both("triton")
    weight, x, output = torch.randn(72), torch.randn(5, 72), torch.randn(parts, 5, 72)
    ours = tuned.norm(weight, 1e-2)(x.to(tuned.device, copy=True), Branch(output.to(tuned.device)))
    assert_close(ours, plain.norm(weight, 1e-2)(x, Branch(output.sum(dim=0))))


@pytest.mark.parametrize(("width", "activation"), [*product([45, 704], GATE_CURVES)])
@pytest.mark.parametrize("kind", KINDS)
def test_gated_equals_the_reference(kind, width, activation):
    tuned, plain = both(kind)
    gate_up = torch.randn(6, 2 * width)
    gate_up[0, :6] = torch.tensor([0, -200, 200, -30, 30, 1e-20])
    gate_up, same = gate_up.to(tuned.dtype), torch.eye(2 * width)
    ours, reference = (each.linear(same, None, activation) for each in (tuned, plain))
    assert_close(ours(gate_up.to(tuned.device)), reference(gate_up))


@pytest.mark.parametrize(
    "case",
    [(5, 37, 23, Routing(2, True)), (6, 64, 64, Routing(3, False), LinearKind.GELU_GATED)],
    ids=["odd", "whole panels"],
)
@pytest.mark.parametrize("kind", KINDS)
def test_experts_equal_the_reference(kind, case):
    """Logits tie, one expert is never chosen, and one takes more rows than fit in a block."""
    _, ours, reference = mixtures(kind, *case)
    for rows in (1, 7, 101):
        x, logits = torch.randn(rows, case[1]), torch.randn(rows, case[0]).round()
        logits[:, :2] = torch.tensor([-9, 3])
        assert_close(ours(x, logits), reference(x, logits))


@pytest.mark.parametrize(
    "routing",
    [
        Routing(3, True, True, 3, 2, 2.5, torch.linspace(0.3, -0.3, 12)),
        Routing(2, False, is_sigmoid=True, groups=4, top_groups=1),
        Routing(2, True, bias=torch.linspace(-0.2, 0.2, 12)),
    ],
    ids=["groups with a bias", "one group", "softmax with a bias"],
)
@pytest.mark.parametrize("kind", PATHS)
def test_each_routing_equals_the_reference(kind, routing):
    """The first row's logits all tie, and the second's sigmoids all underflow."""
    _, ours, reference = mixtures(kind, 12, 16, 16, routing)
    x, logits = torch.randn(9, 16), torch.randn(9, 12)
    logits[0], logits[1] = 0, -200
    assert_close(ours(x, logits), reference(x, logits))


@pytest.mark.parametrize("kind", [*PATHS, "numba bfloat16", "triton bfloat16"])
def test_experts_with_biases_and_a_clamp_equal_the_reference(kind):
    tuned, ours, reference = mixtures(
        kind, 3, 37, 23, Routing(2, True), LinearKind.CLAMPED_GATED, True
    )
    x, logits = 3 * torch.randn(20, 37), torch.randn(20, 3)
    assert_same_rows(ours(x, logits), reference(x, logits), rounding(tuned))


@pytest.mark.parametrize("kind", PATHS)
def test_a_weight_for_each_head_equals_the_reference(kind):
    pair, weights = both(kind), list(torch.randn(3, 37, 24).mT / 6)
    for rows in (1, 101):
        x = torch.randn(rows, 3, 40)
        assert_close(*(each.head_linear(weights)(x.to(each.device)[..., :37]) for each in pair))


@pytest.mark.parametrize("kind", KINDS)
def test_a_sink_counts_once_however_the_context_is_split(kind):
    """The queries also have scales, and a RoPE table of their own."""
    paged, pages = Paged(kind, 4, 2, 16, pages=72), torch.randperm(72).tolist()
    if is_interpreted(kind):  # a larger GPU, so that wide tiles are split too
        paged.kernels[0].context.processors = 4
    sinks, scales = torch.tensor([-50, 0, 7, 60.0]), 2 ** -torch.rand(64).round()
    paged.spec = paged.spec._replace(sinks=sinks, query_scales=scales, query_table=0)
    paged.pools = [replace(pool, has_sinks=True) for pool in paged.pools]
    for start, stop in [(0, 1), (1, 1100), (1100, 1101), (1101, 1106), (1106, 1140)]:
        paged.assert_attends([AttentionSpan(start, stop, 0, pages)])


@pytest.mark.parametrize(
    "routing", [Routing(2, True), Routing(2, True, True, 2, 1)], ids=["all", "groups"]
)
@pytest.mark.parametrize("kind", KINDS)
def test_a_row_of_nan_fails_alone_among_the_experts(kind, routing):
    _, ours, reference = mixtures(kind, 4, 16, 16, routing)
    x, logits = torch.randn(4, 16), torch.randn(4, 4)
    logits[0], logits[1, 3], x[2, 5] = torch.nan, torch.nan, torch.nan
    out = ours(x, logits)
    assert out[:3].isnan().all()
    assert_close(out[3:], reference(x[3:], logits[3:]))


@pytest.mark.parametrize(
    "shape", [(9, 3, 64), (4, 4, 32), (3, 3, 24), (7, 1, 8), (4, 2, 128), (20, 1, 96)], ids=str
)
@pytest.mark.parametrize("kind", KINDS)
def test_attention_equals_the_reference(kind, shape):
    """Chunks and single tokens at different depths, on scattered pages."""
    paged = Paged(kind, *shape, pages=40)
    spans = [
        AttentionSpan(0, 0, plane, pages)
        for plane, pages in zip([0, 2, 2, 0], torch.randperm(40).view(4, 10).tolist(), strict=True)
    ]
    for lengths in [(1, 15, 16, 70), (1, 1, 1, 1), (33, 1, 2, 80), (1, 1, 1, 1)]:
        spans = [
            span._replace(start=span.stop, stop=span.stop + length)
            for span, length in zip(spans, lengths, strict=True)
        ]
        paged.assert_attends(spans)
    paged.assert_same_pages()


@pytest.mark.parametrize("window", [1, 16, 37, 600, 10**6])
@pytest.mark.parametrize("kind", KINDS)
def test_attention_sees_its_window_of_a_context_that_is_long_enough_to_split(kind, window):
    paged, pages = Paged(kind, 2, 1, 16, pages=72, window=window), torch.randperm(72).tolist()
    if is_interpreted(kind):  # a larger GPU, so that wide tiles are split too
        paged.kernels[0].context.processors = 4
    for start, stop in [(0, 1100), (1100, 1101), (1101, 1106), (1106, 1140), (1140, 1141)]:
        paged.assert_attends([AttentionSpan(start, stop, 0, pages)])
    paged.spec = paged.spec._replace(window=NO_WINDOW)  # as another layer of the model may have
    for start, stop in [(1141, 1142), (1130, 1150)]:
        paged.assert_attends([AttentionSpan(start, stop, 0, pages)])


@pytest.mark.parametrize("kind", KINDS)
def test_attention_normalises_the_heads_of_q_and_k_as_the_reference_does(kind):
    paged = Paged(kind, 4, 2, 24, pages=2)
    paged.norm_weights = 1 + torch.randn(2, 24) / 4
    for start, stop in [(0, 20), (20, 21)]:
        paged.assert_attends([AttentionSpan(start, stop, 0, [1, 0])])
    paged.assert_same_pages()


@pytest.mark.parametrize("kind", KINDS)
def test_spans_of_one_sequence_see_each_other_within_a_pass(kind):
    """As the outputs that are replayed do."""
    paged, pages = Paged(kind, 2, 1, 16, pages=3), [2, 0, 1]
    paged.assert_attends(
        [AttentionSpan(a, b, 0, pages) for a, b in [(0, 3), (3, 4), (4, 35), (35, 36)]]
    )


@pytest.mark.parametrize("part", [slice(None), slice(40, 41)], ids=str)
@pytest.mark.parametrize("bad", [16, 17], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_a_nan_reaches_the_rows_after_it_and_not_those_before(kind, bad, part):
    """Their pages may go into the prefix cache."""
    paged, spans = Paged(kind, 1, 1, 16, pages=2), [AttentionSpan(0, 20, 0, [0, 1])]
    qkv = paged.random_rows(spans)
    qkv[bad, part] = torch.nan
    out, _ = paged.attend(spans, qkv)
    assert out.isfinite().all(dim=1).tolist() == [True] * bad + [False] * (20 - bad)


@pytest.mark.parametrize("bad", [0, 16, 32], ids=["q", "k", "v"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_nan_in_a_decoded_token_reaches_its_own_output(kind, bad):
    paged, spans = Paged(kind, 1, 1, 16, pages=1), [AttentionSpan(0, 1, 0, [0])]
    qkv = paged.random_rows(spans)
    qkv[0, bad] = torch.nan
    assert not paged.attend(spans, qkv)[0].isfinite().all()


@pytest.mark.parametrize("shape", [(4, 2, 24), (9, 9, 128)], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_the_exit_copy_equals_the_reference(kind, shape):
    paged, pages = Paged(kind, *shape, pages=2, layers=8), [1]
    for layer in (1, 2, 3, 4):
        paged.assert_attends([AttentionSpan(0, 3, 0, pages)], layer)
    paged.copy_kv([[1, 0, 1, 2], [1, 1, 3, 1], [1, 2, 3, 1], [2, 0, 0, 0]], layers=2)
    paged.assert_same_pages()
    paged.assert_attends([AttentionSpan(3, 4, 0, pages)], layer=6)


@pytest.mark.parametrize("kv_dtype", [None, torch.int8], ids=str)
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind.endswith(" float32")])
def test_a_page_of_several_shards_holds_each_head_where_the_reference_does(kind, kv_dtype):
    paged, pages = Paged(kind, 6, 6, 16, pages=2, kv_dtype=kv_dtype, shards=3), [1, 0]
    for layer in (0, 1):
        paged.assert_attends([AttentionSpan(0, 18, 0, pages)], layer)
        paged.assert_attends([AttentionSpan(18, 19, 0, pages)], layer)
    paged.copy_kv([[0, 1, 0, 1]], layers=2)
    paged.assert_same_pages()


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind.endswith(" float16")])
def test_a_page_may_lie_beyond_32_bit_offsets(kind):
    """Only the pages in use are touched, so on a CPU the pools take no memory."""
    paged, pages = Paged(kind, 2, 1, 16, pages=2, layers=2), [2**21 + 5, 0]
    paged.pools = [
        replace(
            pool, pages=kernels.allocate_pages((pages[0] + 2, *pool.pages.shape[1:]), kernels.dtype)
        )
        for kernels, pool in zip(paged.kernels, paged.pools, strict=True)
    ]
    assert paged.pools[0].pages[: pages[0]].numel() > 2**31
    paged.assert_attends([AttentionSpan(0, 1, 0, pages)], layer=0)
    assert paged.pools[0].pages[pages[0], 0].any()  # a load would wrap around as the store did
    paged.copy_kv([[pages[0], 0, 0, 1]], layers=1)
    paged.assert_attends([AttentionSpan(1, 20, 0, pages)], layer=1)


def sample(
    kernels, logits, hows, penalties=(1.0, 0.0, 0.0, NO_SLOT, NO_SLOT), tables=None, kept=None
):
    """Each row in its own way: (temperature, top-k, top-p, min-p). Row r has r % 3 drafts."""
    word = noise.seed_word(7)
    rows = [(*how, *penalties, noise.key(word, r), r % 3, r % 2) for r, how in enumerate(hows)]
    columns = (torch.tensor(column).to(kernels.device) for column in zip(*rows, strict=True))
    tables = tables or SamplingTables.allocate(1, logits.shape[1], "cpu")
    given = SamplingMetadata(*columns), SamplingTables(*(t.to(kernels.device) for t in tables))
    return [result.cpu() for result in kernels.sample(logits.to(kernels.device), *given, kept)]


@pytest.mark.parametrize(("vocab", "tile"), [(1003, 0), (20_000, 0), (20_000, 1)])
@pytest.mark.parametrize("kind", PATHS)
def test_sample_equals_the_reference(kind, vocab, tile):
    tuned, plain = both(kind)
    if kind == "triton":
        tuned.context.choices[sampling.operation(vocab)] = sampling.TILES[tile]
    hows = list(product([0.0, 1e-30, 0.7, 2.0], [0, 1, 20, 5000], [1.0, 0.8, 1e-9], [0.0, 0.05]))
    hows = hows[1 + tile :: 5] if vocab > 1003 else hows * (1 if is_interpreted(kind) else 40)
    logits = torch.randn(len(hows), vocab) * 3
    logits[::3] = logits[::3].bfloat16().float()  # so that tokens tie at the cuts
    (tokens, log_totals), expected = sample(tuned, logits, hows), sample(plain, logits, hows)
    assert torch.equal(tokens, expected[0])
    assert_close(log_totals, expected[1])


@pytest.mark.parametrize("slots", [(1, NO_SLOT), (NO_SLOT, 1), (1, 0)], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_penalties_drafts_and_masks_change_the_token_as_in_the_reference(kind, slots):
    tuned, plain = both(kind)
    masks = torch.randint(-(2**31), 2**31, (2, 3)).int() & ~1
    tables = SamplingTables(torch.randint(6, (2, 70)).int(), torch.randn(2, 70), masks)
    logits, hows = torch.randn(24, 70), [(0.0, 0, 1.0, 0.0), (0.8, 9, 0.9, 0.0)] * 12
    logits[:, :2] += 5  # the drafts, so that counting them matters
    logits, how = logits.to(tuned.dtype), (1.3, 0.4, 0.7, *slots)
    (tokens, log_totals), expected = (sample(k, logits, hows, how, tables) for k in (tuned, plain))
    unchanged = sample(plain, logits, hows)
    assert torch.equal(tokens, expected[0]) and not torch.equal(tokens, unchanged[0])
    assert_close(log_totals, logits.float().logsumexp(dim=1))


@pytest.mark.parametrize("vocab", [70, 5000])
@pytest.mark.parametrize("kind", PATHS)
def test_the_kept_logits_equal_the_reference_and_change_no_token(kind, vocab):
    pair, masks = both(kind), torch.randint(-(2**31), 2**31, (1, -(-vocab // 32))).int()
    tables = SamplingTables(torch.randint(6, (1, vocab)).int(), torch.randn(1, vocab), masks)
    hows = list(product([0.0, 0.7], [0, 20], [1.0, 0.8, 1e-9], [0.0, 0.05]))
    given = torch.randn(len(hows), vocab) * 2, hows, (1.3, 0.4, 0.7, 0, 0), tables
    kept = [torch.empty(len(hows), vocab, device=kernels.device) for kernels in pair]
    for kernels, own in zip(pair, kept, strict=True):
        assert torch.equal(sample(kernels, *given, own)[0], sample(kernels, *given)[0])
    torch.testing.assert_close(kept[0].cpu(), kept[1])


@pytest.mark.skipif(gpu.IS_REAL, reason="only the interpreter can count loads")
@pytest.mark.parametrize(
    ("how", "passes"), [((0.0, 0, 1.0), 1), ((1.0, 0, 0.9), 3.5), ((1.0, 20, 0.8), 4.5)], ids=str
)
def test_triton_sampling_takes_few_passes_over_the_vocabulary(how, passes, monkeypatch):
    (tuned, _), vocab, loads, load = both("triton"), 8192, [], sampling._load

    def counted(values, ids, length):
        loads.append(length == vocab)
        return load(values, ids, length)

    monkeypatch.setattr(replay, "is_on", False)
    monkeypatch.setattr(sampling, "_load", counted)
    sample(tuned, 3 * torch.randn(20, vocab), [(*how, 0.0)] * 20)
    assert passes - 1.5 < sum(loads) * sampling.TILES[0].tokens / vocab / 20 <= passes


@pytest.mark.parametrize("bad", [torch.nan, -torch.nan, torch.inf], ids=str)
@pytest.mark.parametrize("temperature", [0.0, 1.0])
@pytest.mark.parametrize("kind", PATHS)
def test_non_finite_logits_give_no_token_in_that_row_alone(kind, temperature, bad):
    for kernels in both(kind):
        logits = torch.randn(3, 50)
        logits[1, 17] = bad
        logits[2, :49] = -torch.inf
        tokens, _ = sample(kernels, logits, [(temperature, 5, 0.9, 0.0)] * 3)
        assert tokens[0] >= 0
        assert tokens[1:].tolist() == [NO_TOKEN, 49]


@pytest.mark.parametrize(
    "case",
    [
        ((1.0, 0, 1.0, 0.0), [0.4, 0.3, 0.2, 0.1]),
        ((0.5, 0, 1.0, 0.0), [16 / 30, 9 / 30, 4 / 30, 1 / 30]),
        ((1.0, 3, 1.0, 0.0), [4 / 9, 3 / 9, 2 / 9, 0]),
        ((1.0, 0, 0.65, 0.0), [4 / 7, 3 / 7, 0, 0]),
        ((1.0, 0, 1.0, 0.4), [4 / 9, 3 / 9, 2 / 9, 0]),
        ((0.5, 0, 1.0, 0.4), [16 / 25, 9 / 25, 0, 0]),
        ((1.0, 0, 1.0, 1.0), [1, 0, 0, 0]),
        ((1.0, 3, 0.75, 0.0), [4 / 7, 3 / 7, 0, 0]),
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", PATHS)
def test_samples_follow_the_distribution(kind, case):
    (tuned, plain), (how, expected) = both(kind), case
    logits = torch.tensor([0.4, 0.3, 0.2, 0.1]).log().repeat(40_000, 1)
    if is_interpreted(kind):  # too slow to count, so it must draw what the reference does
        ours, theirs = (sample(each, logits[:24], [how] * 24)[0] for each in (tuned, plain))
        assert torch.equal(ours, theirs)
    else:
        tokens, _ = sample(tuned, logits, [how] * len(logits))
        shares = tokens.bincount(minlength=4) / len(logits)
        torch.testing.assert_close(shares, torch.tensor(expected).float(), atol=0.01, rtol=0)
