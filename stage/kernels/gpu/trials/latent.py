"""The trials of attention over latent KV and of its indexer, with inputs that the host draws."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from stage.kernels.base import Kernels, KeyNorm, LatentShape, ModelShape, SharedKey
from stage.kernels.gpu import TritonKernels
from stage.kernels.gpu.attention import latent
from stage.kernels.gpu.trials.base import EPS, HOST, LAUNCHES, Check, Random, Trial, Work, Workload
from stage.kernels.gpu.trials.pools import copy_pool, random_pool

_TIMED_SPANS = [(1023, 1024)] * 16
_LONGER = 300  # than the indexer's choice, for the longest of the checked contexts


def trials(kernels: TritonKernels, shape: ModelShape, sizes: LatentShape) -> Iterator[Trial]:
    def draw(device: torch.device, spans: list[tuple[int, int]], chooses: bool = False) -> Check:
        return _RandomPass(shape, sizes, spans, chooses).draw(Random(device, kernels.dtype))

    def make_workload() -> Workload:
        work = draw(kernels.device, _TIMED_SPANS)(kernels)
        return lambda: [work() for _ in range(LAUNCHES)]

    def make_check(chooses: bool = False) -> Check:
        """Few rows have their contexts split, and many do not."""
        longest = sizes.top_k + _LONGER - 3, sizes.top_k + _LONGER
        many = min(4 * kernels.context.processors, _LONGER)
        passes = [draw(HOST, [(0, rows), longest], chooses) for rows in (2, many)]

        def check(each: Kernels) -> Work:
            works = [one(each) for one in passes]
            return lambda: [result for work in works for result in work()]

        return check

    candidates = latent.candidates(kernels.context)
    yield Trial(latent.operation(shape), candidates, make_check, make_workload, f", as {sizes}")
    if sizes.top_k:
        yield Trial(f"indexer of {sizes}", ["Triton"], partial(make_check, chooses=True))


@dataclass(frozen=True)
class _RandomPass:
    """One layer of a pass, which either chooses its tokens or attends to them."""

    shape: ModelShape
    sizes: LatentShape
    spans: list[tuple[int, int]]
    chooses: bool

    def draw(self, random: Random) -> Check:
        (rank, rope, heads, width, top_k), spans = self.sizes, self.spans
        heads, width = (heads, width) if self.chooses else (self.shape.heads, rank + rope)
        pool = random_pool(random, self.shape, len(spans), max(stop for _, stop in spans))
        described = np.array([(*each, 0, slot) for slot, each in enumerate(spans)], np.int32)
        lengths = torch.tensor([at + 1 for start, stop in spans for at in range(start, stop)])
        latest = (lengths[:, None] - top_k).clamp(min=0) + torch.arange(top_k)
        rows = len(lengths)
        drawn = random(rows, heads, width), random(rows, width), random(rows, heads), latest.int()
        norm = random(2, width if self.chooses else rank, dtype=torch.float32)

        def check(kernels: Kernels) -> Work:
            own, device = copy_pool(kernels.device, pool), kernels.device
            queries, key, weights, chosen, (weight, bias) = (x.to(device) for x in (*drawn, norm))
            built = kernels.build_attn_metadata(own, described, rows, is_decode=False)
            attention = kernels.attention(own, torch.from_numpy(built).to(device), is_decode=False)
            key_norm = KeyNorm(weight, bias if self.chooses else None, EPS)
            inputs = SharedKey(queries[..., :-rope], queries[..., -rope:], key, key_norm)
            if self.chooses:
                return lambda: [attention.choose_tokens(inputs, weights, 1, top_k)]
            attend = partial(attention.attend_latent, inputs, 1, width**-0.5)
            return lambda: [attend(chosen if top_k else None).flatten(1)]

        return check
