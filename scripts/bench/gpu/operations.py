"""One GPU: attention, low-bit matmuls and experts, each as it is tuned, beside plain torch.

scripts/check_gpu.sh runs it. Torch has 16-bit weights and KV, and gets its routing and RoPE free.
"""

import argparse
import logging
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import linear, scaled_dot_product_attention, silu

from stage.devices.cuda import CudaRuntime
from stage.devices.tuning import Tuner
from stage.devices.tuning_cache import open_cache
from stage.kernels.base import LinearKind, ModelShape, Routing
from stage.kernels.gpu import TritonKernels, trials
from stage.kernels.gpu.attention import tiles
from stage.kernels.gpu.jit import LaunchContext
from stage.kernels.gpu.linear.weights import DeviceWeight
from stage.kernels.gpu.trials.attention import RandomPass
from stage.kernels.gpu.trials.base import Random
from stage.kernels.gpu.trials.matmuls import random_weight, skewed_logits
from stage.kernels.quantization import EIGHT_BIT_TYPES, Weight
from stage.kernels.weight_memory import WeightMemory

sys.path.append(str(Path(__file__).parents[1]))
from lib.formats import valueless_weight
from lib.tables import markdown, report

GATED = LinearKind.SILU_GATED
# Llama-8B's heads, and passes as (sequences, new tokens of each, all its tokens).
HEADS = ModelShape(heads=32, kv_heads=8, head_dim=128, qk_norm=False, vocab=8, scale=128**-0.5)
PASSES = [(1, 1, 65536), (64, 1, 1024), (1, 2048, 2048), (1, 16384, 16384)]
# Its gate and up, of which there are several copies, so that they do not stay in the cache.
GATE_UP, COPIES, MATMUL_ROWS = (2 * 14336, 4096), 4, (1, 2048)
# Qwen3-30B-A3B's experts.
EXPERTS, ROUTING, HIDDEN, WIDTH, EXPERT_ROWS = 128, Routing(8, True), 2048, 768, (64, 8192)


def mlp_input(x: Tensor, gate_up: Tensor) -> Tensor:
    gate, up = linear(x, gate_up).chunk(2, dim=1)
    return silu(gate) * up


@dataclass
class Bench:
    cuda: CudaRuntime
    dtype: torch.dtype
    deadline: float  # for the search. After it, an operation takes its first right candidate.

    def __post_init__(self) -> None:
        context = LaunchContext(self.cuda.device, self.cuda.processors, self.cuda.capability)
        self.kernels = TritonKernels(self.dtype, context)
        self.random = Random(self.cuda.device, self.dtype)

    def attention(self, kv_type: str, sequences: int, new: int, tokens: int) -> list[str]:
        shape = HEADS._replace(kv_dtype=EIGHT_BIT_TYPES.get(kv_type))
        chosen = self._tune(tiles.operation(shape, is_decode=new == 1), shape)
        drawn = RandomPass.draw(self.random, shape, [(tokens - new, tokens)] * sequences)
        begin, how = drawn.bind(self.kernels), {"is_causal": new > 1, "enable_gqa": True}
        q = self.random(sequences, shape.heads, new, shape.head_dim)
        layers = self.random(2, 2, sequences, shape.kv_heads, tokens, shape.head_dim)
        return self._row(
            f"attention of {sequences} x {new:,} of {tokens:,} tokens, {kv_type} KV",
            chosen,
            ours=lambda: drawn.attend(begin(), layers=2),
            plain=lambda: [scaled_dot_product_attention(q, k, v, **how) for k, v in layers],
            calls=2,
        )

    def matmul(self, form: str, rows: int) -> list[str]:
        weights = (self._weight(form, *GATE_UP) for _ in range(COPIES))
        layers = [self.kernels.linear(weight, None, GATED) for weight in weights]
        x, wide = self.random(rows, GATE_UP[1]), self.random(COPIES, *GATE_UP)
        return self._row(
            f"gate and up for {rows:,} rows, {form}",
            self._tune(layers[0].operation(rows)),
            ours=lambda: [layer(x) for layer in layers],
            plain=lambda: [mlp_input(x, weight) for weight in wide],
            calls=COPIES,
        )

    def experts(self, form: str, rows: int) -> list[str]:
        sides = (2 * WIDTH, HIDDEN), (HIDDEN, WIDTH)
        pair = tuple(self._weight(form, *each) for each in sides)
        mixture = self.kernels.experts([pair] * EXPERTS, EXPERTS, ROUTING, GATED)
        x, logits = self.random(rows, HIDDEN), skewed_logits(self.random, rows, EXPERTS, ROUTING)
        return self._row(
            f"experts for {rows:,} rows, {form}",
            self._tune(mixture.operation(rows)),
            ours=lambda: mixture(x, logits),
            plain=plain_experts(x, logits, *(self.random(EXPERTS, *each) for each in sides)),
            calls=1,
        )

    def _weight(self, form: str, outputs: int, inputs: int) -> Weight:
        like = valueless_weight(form, outputs, inputs)
        return random_weight(
            self.random, DeviceWeight.upload(like, WeightMemory(torch.device("meta")), self.dtype)
        )

    def _tune(self, operation: str, shape: ModelShape = HEADS) -> str:
        own = [t for t in trials.for_model(self.kernels, shape) if t.operation == operation]
        Tuner(self.cuda, self.kernels).tune(own, max(0, self.deadline - time.monotonic()))
        with open_cache(self.cuda, self.dtype) as cache:
            note = ", untuned for lack of time" * (cache.find(*own) is None)
        return f"{self.kernels.context.choices[operation]}{note}"

    def _row(
        self, name: str, chosen: str, ours: Callable, plain: Callable, calls: int
    ) -> list[str]:
        ours_us, plain_us = (self.cuda.seconds(work) / calls * 1e6 for work in (ours, plain))
        report(name, f"{ours_us:,.1f} µs, {ours_us / plain_us:.2f} of torch's, by {chosen}")
        return [
            name,
            f"{ours_us:,.1f}",
            f"{plain_us:,.1f}",
            f"{ours_us / plain_us:.2f}",
            chosen,
        ]


def plain_experts(x: Tensor, logits: Tensor, gate_up: Tensor, down: Tensor) -> Callable[[], Tensor]:
    """Return a loop over the chosen experts, whose rows are listed beforehand."""
    top, chosen = logits.topk(ROUTING.top_k)
    shares = top.softmax(dim=1)
    pairs = {each: torch.where(chosen == each) for each in chosen.unique().tolist()}

    def experts() -> Tensor:
        out = torch.zeros_like(x)
        for expert, (rows, ranks) in pairs.items():
            outputs = linear(mlp_input(x[rows], gate_up[expert]), down[expert])
            out.index_add_(0, rows, outputs * shares[rows, ranks, None])
        return out

    return experts


@torch.inference_mode()
def measure(cuda: CudaRuntime, dtype: str, tuning_budget: float) -> None:
    """The cases that matter most come first, since the search may end before the others."""
    bench = Bench(cuda, getattr(torch, dtype), time.monotonic() + tuning_budget)
    rows = []
    for kv_type, weights, experts in [
        ("16-bit", "FP8 by row", "unquantised"),
        ("fp8", "FP8 by 128", "FP8 by 128"),
        ("int8", "int4 by 128 with zeros", "int4 by 128 with zeros"),
    ]:
        rows += (bench.attention(kv_type, *each) for each in PASSES)
        rows += (bench.matmul(weights, each) for each in MATMUL_ROWS)
        rows += (bench.experts(experts, each) for each in EXPERT_ROWS)
    rows += (bench.matmul("int8 by row", each) for each in MATMUL_ROWS)
    print(markdown(["one layer's", "ours, µs", "torch, µs", "ratio", "candidate"], rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16"])
    parser.add_argument("--tuning-budget", type=float, default=70, metavar="SECONDS")
    options = vars(parser.parse_args())
    logging.getLogger(Tuner.__module__).addFilter(lambda record: "budget" not in record.msg)
    measure(CudaRuntime(), **options)
