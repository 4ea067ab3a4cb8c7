"""A real model's engine on tensors that have no values, compiling each kernel that it launches.

`python -m tests.support.devices.dry_run CAPABILITY` prints what happened as JSON. It is a process
of its own because Triton either interprets or compiles. A read of a value on the host, or a shape
that depends on one, raises on such tensors.
"""

import json
import sys
import tempfile
from itertools import cycle, product
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget

from stage.api import Request, SamplingParams
from stage.devices.gpu import GpuDevice
from stage.kernels.base import LinearKind, ModelShape, Routing
from stage.kernels.gpu import matmul, trials
from stage.kernels.quantization import FP8
from stage.layers.weight_loader import WeightLoader
from tests.support.devices.low_bits import FORMATS, random_weight
from tests.support.engines import local


def _llama(hidden, wide, layers, heads, kv_heads, head_dim, vocab):
    return {
        "hidden_size": hidden,
        "intermediate_size": wide,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "vocab_size": vocab,
    }


MODELS = {
    "ouro": _llama(2048, 5632, 24, 16, 16, 128, 49152) | {"total_ut_steps": 4},
    "nanbeige": _llama(3072, 10752, 22, 48, 8, 128, 166144) | {"num_loops": 2},
    "qwen3": _llama(576, 1536, 30, 9, 3, 64, 49152) | {"tie_word_embeddings": True},
    "qwen3_moe": _llama(2048, 6144, 2, 32, 4, 128, 151936),
    "gemma3_text": _llama(2560, 10240, 6, 8, 4, 256, 262208) | {"sliding_window": 1024},
    "huginn_raven": {"n_embd": 5280, "n_heads": 55, "intermediate_size": 17920, "qk_bias": True}
    | {"n_layers_in_prelude": 2, "n_layers_in_recurrent_block": 4, "n_layers_in_coda": 2}
    | {"mean_recurrence": 32, "block_size": 4096, "vocab_size": 65536},
}
EVERYTHING = SamplingParams(
    max_tokens=3, top_k=5, top_p=0.5, logprobs=2, prompt_logprobs=2, repetition_penalty=2
)


class DryCuda(TorchDispatchMode):
    """Nothing runs, so copies to the host leave their targets as they are."""

    device = torch.device("meta")
    processors = 132

    def __init__(self, capability=(9, 0)):
        super().__init__()
        self.capability = capability
        self.captured = self.replayed = 0
        self._is_capturing = False

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if self._is_capturing:  # a graph would keep the host's value of this moment
            tensors = [each for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)]
            assert all(each.is_meta for each in tensors), f"{operation} takes a host tensor"
        elif operation is torch.ops.aten.copy_.default and args[0].device != args[1].device:
            assert args[2:] == (True,), "a copy waits for the device"
            return args[0] if args[0].is_meta else args[0].zero_()
        return operation(*args, **kwargs or {})

    def pinned(self, size):
        return torch.zeros(size, dtype=torch.uint8)

    def free_and_total(self):
        return 80 * 2**30, 80 * 2**30

    def peak(self, work):
        return 0

    def held(self):
        return 0

    def launch(self, work):
        with self:
            work()

    def event(self):
        return SimpleNamespace(query=lambda: False, synchronize=lambda: None)

    def graph_pool(self):
        return None

    def capture(self, work, pool):
        self._is_capturing = True
        try:
            with self:
                outputs = work()
        finally:
            self._is_capturing = False
        self.captured += 1

        def replay():
            self.replayed += 1
            return outputs

        return replay


class DryGpu(GpuDevice):
    """Launches what the tuner would check and time, and chooses each operation's last candidate."""

    tries_all = None  # the candidates of the operations whose names begin with this

    def tune(self, kernels, shape, budget_s, ranks):
        for trial in trials.for_model(kernels, shape):
            is_tried = self.tries_all is not None and trial.operation.startswith(self.tries_all)
            for candidate in trial.candidates[0 if is_tried else -1 :]:
                kernels.context.choices[trial.operation] = candidate
                if is_tried:
                    trial.check(kernels)
                    trial.prepare and trial.prepare()()


def load(folder, cuda, **settings):
    return local.load(folder, DryGpu(cuda, 2**34, 1), load_format="dummy", **settings)


def _valueless(self, name, *shape):
    """In place of `WeightLoader.tensor`."""
    return torch.empty(shape, device="meta")


def compile_launches(capability):
    """From now on. Return the kernels so far, by what they were compiled for."""
    target, compiled = GPUTarget("cuda", capability, 32), {}
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: target,
    )
    triton.runtime.driver.set_active(driver)
    run = triton.JITFunction.run

    def only_compile(self, *args, warmup, **kwargs):
        kernel = run(self, *args, warmup=True, **kwargs)
        compiled[kernel.hash] = kernel

    triton.JITFunction.run = only_compile
    return compiled


def check_low_bits(cuda):
    """Launch each tile of the matmul with one of the formats, and each other low-bit kernel."""
    kernels, names = DryGpu(cuda, 2**34, 1).kernels(torch.bfloat16), cycle(FORMATS)
    x = torch.empty(200, 512, dtype=kernels.dtype, device=kernels.device)
    kinds = cycle(LinearKind)
    for rows, tile in [*zip(cycle([1, 64]), matmul.TILES), *product([200], matmul.MANY_ROW_TILES)]:
        linear = kernels.linear(random_weight(next(names), 512, 512), None, next(kinds))
        kernels.context.choices[linear.operation(rows)] = tile
        linear(x[:rows])
    pairs = [(random_weight(next(names), 512, 512), random_weight(next(names), 512, 256))] * 2
    kernels.experts(pairs, 2, Routing(1, True), LinearKind.SILU_GATED)(x[:1], x[:1, :2])
    kernels.embedding(random_weight("fp8 by row", 512, 512)).lookup(x[0].long())
    for kv_dtype, operations in [(FP8, ("decode", "KV copy")), (torch.int8, "prompt")]:
        shape = ModelShape(32, 8, 128, True, 8, kv_dtype=kv_dtype, page_shards=4)
        for trial in trials.for_model(kernels, shape):
            if trial.operation.startswith(operations):
                trial.check(kernels)


def main(capability, dtypes=("bfloat16", "float16")):
    compiled, WeightLoader.tensor = compile_launches(int(capability)), _valueless
    report = {"late": []}
    for (model_type, config), dtype in product(MODELS.items(), dtypes):
        if model_type in ("qwen3_moe", "gemma3_text") and dtype != dtypes[0]:
            continue
        DryGpu.tries_all = {"ouro": "", "qwen3_moe": "mixture"}.get(model_type)
        DryGpu.tries_all = DryGpu.tries_all if dtype == dtypes[0] else None
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(config | {"model_type": model_type}))
            stage = load(
                Path(folder),
                DryCuda(divmod(int(capability), 10)),
                dtype=dtype,
                max_num_batched_tokens=17,
            )
        warm = set(compiled)
        requests = [Request(str(n), (1,) * n, EVERYTHING) for n in (1, 20)]
        local.run(stage.create_engine(local.NoPeers()), requests)
        report["late"] += [compiled[key].name for key in compiled.keys() - warm]
    check_low_bits(DryCuda(divmod(int(capability), 10)))
    report["kernels"] = [
        {"name": each.name, "cubin": len(each.asm["cubin"]), "shared": each.metadata.shared}
        | {"waits": "griddepcontrol.wait" in each.asm["ptx"], "pdl": each.metadata.launch_pdl}
        | {"early_loads": each.asm["ttgir"].rpartition("griddepcontrol.wait")[0].count(" tt.load ")}
        | {"weight_tensors": str(each.src.signature.get("weight")).count("*")}
        | {"early_copies": "cp.async" in each.asm["ptx"].rpartition("griddepcontrol.wait")[0]}
        for each in compiled.values()
    ]
    print(json.dumps(report))


if __name__ == "__main__":
    main(sys.argv[1])
