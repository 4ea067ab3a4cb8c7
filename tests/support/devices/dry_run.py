"""A real model's engine on tensors that have no values, compiling each kernel that it launches.

`python -m tests.support.devices.dry_run CAPABILITY PART:DTYPE...` prints what happened as JSON. A
part is `launches`, a model type, or a set of candidates. It is a process of its own because Triton
either interprets or compiles. A read of a value on the host, or a shape that depends on one, raises
on such tensors.
"""

import json
import re
import sys
import tempfile
from functools import partial
from itertools import count, cycle
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from scripts.bench.lib.compiling import MachineCode, compile_launches, constants
from stage.api import Frame, Request, SamplingParams
from stage.devices.gpu import GpuDevice
from stage.kernels.base import LatentShape, LinearKind, ModelShape, Routing
from stage.kernels.gpu import trials
from stage.kernels.quantization import FP8
from stage.kernels.states import RecurrentShape, StateLayout
from stage.layers.weight_loader import WeightLoader
from tests.support.devices import libraries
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
    "gpt_oss": _llama(2880, 2880, 2, 64, 8, 64, 201088) | {"num_local_experts": 32},
    "deepseek_v32": _llama(7168, 18432, 2, 128, 128, 64, 129280)
    | {"qk_nope_head_dim": 128, "v_head_dim": 128, "index_n_heads": 64}
    | {"n_routed_experts": 256, "moe_intermediate_size": 2048, "first_k_dense_replace": 1},
    "dory": _llama(2560, 7168, 4, 16, 4, 256, 131072) | {"n_input_layers": 1, "n_output_layers": 1},
    "ministral3": _llama(4096, 14336, 1, 32, 8, 128, 131072),
    "qwen3_5_moe_text": _llama(2048, 1, 2, 16, 2, 256, 248320)
    | {"full_attention_interval": 2, "num_experts": 256},
    "nemotron_h": _llama(4096, 2688, 3, 32, 2, 128, 131072)
    | {"hybrid_override_pattern": "M*E", "n_routed_experts": 512, "moe_latent_size": 1024}
    | {"moe_intermediate_size": 2688, "moe_shared_expert_intermediate_size": 5376},
}
_TOWER = {"hidden_size": 1152, "intermediate_size": 4304}
MODELS["gemma3"] = {  # whose frame is smaller than the published one, to fit the small batches
    "text_config": MODELS["gemma3_text"] | {"model_type": "gemma3_text"},
    "vision_config": _TOWER
    | {"num_hidden_layers": 2, "num_attention_heads": 16, "patch_size": 14, "image_size": 224},
    "mm_tokens_per_image": 16,
}
MODELS["qwen3_vl"] = {
    "text_config": _llama(4096, 12288, 2, 32, 8, 128, 151936) | {"model_type": "qwen3_vl_text"},
    "vision_config": _TOWER | {"depth": 2, "deepstack_visual_indexes": [0]},
}
SETTINGS = {"qwen3_5_moe_text": {"speculate": 2, "proposer": "mtp", "ridge_rows": 1000}}
SETTINGS["qwen3_5_moe_text"] |= {"enable_lora": True, "max_loras": 1}
SETTINGS["nanbeige"] = {"logprobs_mode": "processed_logprobs"}
LAUNCHED = {
    "bfloat16": ["ouro", "nanbeige", "qwen3", "qwen3_moe", "gemma3_text", "huginn_raven"],
    "float16": ["ouro", "nanbeige", "qwen3", "huginn_raven"],
    "float32": ["qwen3_moe"],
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
    """Chooses each operation's last candidate."""

    def tune(self, kernels, shape, budget_s, ranks):
        for trial in trials.for_model(kernels, shape):
            kernels.context.choices[trial.operation] = trial.candidates[-1]


def load(folder, cuda, **settings):
    return local.load(folder, DryGpu(cuda, 2**34, 1), load_format="dummy", **settings)


def _valueless(self, name, *shape):
    """In place of `WeightLoader.tensor`."""
    return torch.empty(shape, device="meta")


def launches(capability, dtype, launched, model_types):
    """Start each model and serve two requests. Return the kernels that compiled only for those."""
    late = []
    for model_type in model_types:
        config = MODELS[model_type]
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(config | {"model_type": model_type}))
            Path(folder, "preprocessor_config.json").write_text('{"do_resize": true}')
            settings = {"dtype": dtype, "max_num_batched_tokens": 17} | SETTINGS.get(model_type, {})
            stage = load(Path(folder), DryCuda(capability), **settings)
        warm = {each.hash for each in launched}
        requests = [Request(str(n), (1,) * n, EVERYTHING) for n in (1, 20)]
        engine = stage.create_engine(local.NoPeers())
        local.run(engine, requests)
        if "vision_config" in config:
            see_a_frame(engine, stage.vision)
        late += {each.name for each in launched if each.hash not in warm}
    return late


def see_a_frame(engine, vision):
    frame, step = Frame(b"frame", 1, 4, 4), engine.step

    def step_with_pixels():
        if engine.scheduler.encoder.missing:
            engine.scheduler.encoder.receive(frame.hash, bytes(3 * 16 * vision.token_side**2))
        return step()

    engine.step = step_with_pixels
    local.run(engine, [Request("image", (1, *[vision.token] * 16, 1), EVERYTHING, media=(frame,))])


def try_candidates(cuda, kernels, shape, operations, is_tried=lambda: True):
    """Capture what the tuner would check and time, for the operations whose names begin so."""
    for trial in trials.for_model(kernels, shape):
        for candidate in trial.candidates if trial.operation.startswith(operations) else ():
            if isinstance(candidate, str) or is_tried():
                kernels.context.choices[trial.operation] = candidate
                cuda.capture(trial.make_check()(kernels), None)
                trial.make_workload and cuda.capture(trial.make_workload(), None)


def plain_candidates(cuda, dtype):
    """Try every candidate for Llama-8B's heads, one of its matmuls, and Qwen3's experts."""
    kernels = DryGpu(cuda, 2**34, 1).kernels(dtype)
    pair = torch.empty(1536, 2048, device="meta"), torch.empty(2048, 768, device="meta")
    layers = [
        kernels.linear(torch.empty(28672, 4096, device="meta"), None, LinearKind.SILU_GATED),
        kernels.experts([pair] * 128, 128, Routing(8, True), LinearKind.SILU_GATED),
        kernels.norm(torch.empty(2048), 1e-5),
    ]
    try_candidates(cuda, kernels, ModelShape(32, 8, 128, False, 128256), "")
    del layers


def low_bit_candidates(names, cuda, dtype):
    """Share the matmul's tiles out among these formats, and try each other low-bit kernel."""
    kinds, shape = cycle(LinearKind), ModelShape(32, 8, 128, True, 8, page_shards=4)
    for number, name in enumerate(names):
        kernels, turns = DryGpu(cuda, 2**34, 1).kernels(dtype), count(number)
        layers = [kernels.linear(random_weight(name, 512, 512), None, next(kinds))]
        if number < 2:
            pair = random_weight(name, 512, 512), random_weight(name, 512, 256)
            layers += [kernels.experts([pair] * 2, 2, Routing(1, True), LinearKind.SILU_GATED)]
            kernels.embeddings.add(layers[0])
        operations = (*LinearKind, "mixture", "lookup")
        try_candidates(cuda, kernels, shape, operations, lambda turns=turns: next(turns) % 5 == 0)
    kv_dtypes = (FP8, torch.int8) if dtype == torch.bfloat16 else (torch.int8, FP8)
    for kv_dtype, operations in zip(kv_dtypes, [("decode", "KV copy"), "prompt"], strict=True):
        first = partial(next, iter([True]), False)
        try_candidates(cuda, kernels, shape._replace(kv_dtype=kv_dtype), operations, first)


def latent_candidates(cuda, dtype):
    """Try every candidate for DeepSeek V3.2's attention, on one of eight ranks, and its indexer."""
    latent = LatentShape(512, 64, 64, 128, 2048)
    shape = ModelShape(16, 1, latent.width, False, 8, latent=latent)
    try_candidates(cuda, DryGpu(cuda, 2**34, 1).kernels(dtype), shape, ("attention", "indexer"))


def recurrent_candidates(cuda, dtype):
    """Try Qwen3.5's Gated DeltaNet, and Nemotron-H-56B's Mamba-2, which has the largest heads."""
    for shard in RecurrentShape(2, 4, 128, 128, 4, True), RecurrentShape(1, 32, 256, 64, 4, False):
        shape = ModelShape(8, 1, 128, False, 8, states=StateLayout.of(shard, 1, 2**17))
        try_candidates(cuda, DryGpu(cuda, 2**34, 1).kernels(dtype), shape, "recurrence")


def adapter_candidates(cuda, dtype):
    for rank in (16, 256):
        shape = ModelShape(8, 1, 128, False, 8, adapter_rank=rank)
        kernels = DryGpu(cuda, 2**34, 1).kernels(dtype)
        (trial,) = (t for t in trials.for_model(kernels, shape) if "adapters" in t.operation)
        cuda.capture(trial.make_check()(kernels), None)


def spills_in_loops(kernel):
    """Only loops that multiply on tensor cores count, so other kernels need no disassembly."""
    if "mma" not in kernel.asm["ptx"]:
        return 0
    code = MachineCode(kernel)
    return code.spilled_bytes and sum(loop.spills for loop in code.loops)


def describe(kernel):
    before_wait = kernel.asm["ttgir"].rpartition("griddepcontrol.wait")[0]
    return {
        "name": kernel.name,
        "cubin": len(kernel.asm["cubin"]),
        "shared": kernel.metadata.shared,
        "tensor_columns": kernel.metadata.tmem_size or 0,
        "pdl": kernel.metadata.launch_pdl,
        "waits": "griddepcontrol.wait" in kernel.asm["ptx"],
        "is_plain": constants(kernel).get("FORMAT", ...) is None,
        "early_float_loads": len(re.findall(r" tt\.load .*ptr<b?f\d+>", before_wait)),
        "early_copies": "cp.async" in kernel.asm["ptx"].rpartition("griddepcontrol.wait")[0],
        "spills": spills_in_loops(kernel),
    }


def main(capability, *parts):
    launched, WeightLoader.tensor = compile_launches(int(capability)), _valueless
    capability, late = divmod(int(capability), 10), []
    libraries.stand_in_for_torch()
    libraries.install_flash(pytest.MonkeyPatch())
    for part, dtype in (each.split(":") for each in parts):
        if part == "launches":
            late += launches(capability, dtype, launched, LAUNCHED[dtype])
        elif part in MODELS:
            late += launches(capability, dtype, launched, [part])
        else:
            CANDIDATES[part](DryCuda(capability), getattr(torch, dtype))
    kernels = [describe(each) for each in {each.hash: each for each in launched}.values()]
    print(json.dumps({"triton": triton.__version__, "late": late, "kernels": kernels}))


MAIN_FORMATS = "fp8 by row", "int4 by 32 reordered"
CANDIDATES = {
    "plain": plain_candidates,
    "adapters": adapter_candidates,
    "latent": latent_candidates,
    "recurrent": recurrent_candidates,
    "low-bits": partial(low_bit_candidates, MAIN_FORMATS),
    "all-low-bits": partial(low_bit_candidates, dict.fromkeys([*MAIN_FORMATS, *FORMATS])),
}

if __name__ == "__main__":
    main(*sys.argv[1:])
