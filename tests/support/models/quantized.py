"""Writes a plain checkpoint in each quantised format, and beside it the dequantised model.

It shares no code with the readers, and packs numbers one place at a time.
"""

import json
import re
import shutil
import zlib
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.engines import local
from tests.support.models.checkpoints import edit_config

# The CPU multiplies integer weights by activations that are rounded to 16 bits.
TOLERANCE = 5e-3
LAYERS = r"(?!.*(vision_tower|\.gate$|exit_gate)).*(\.\d+\.|adapter)"
CHANNEL, TENSOR = (1, None), (None, None)


@dataclass(frozen=True)
class Way:
    """A way to store a layer. A side of `block` that is None covers the weight."""

    layout: str
    bits: int = 4
    block: tuple = (1, 16)
    is_symmetric: bool = True
    shuffle: str | None = None  # all layers of a "branch" share an input order, or each "layer" not
    scale_type: torch.dtype = torch.float32
    config: dict = field(default_factory=dict)  # added to the usual one

    @property
    def is_fp8(self):
        return "fp8" in self.layout

    @property
    def is_fp4(self):
        return "fp4" in self.layout


WAYS = {
    "fp8 by tensor": Way("fp8", 8, TENSOR),
    "fp8 by channel": Way("fp8", 8, CHANNEL),
    "fp8 in partial blocks": Way("fp8", 8, (24, 40)),
    "modelopt by tensor": Way("modelopt fp8", 8, TENSOR, config={"quant_algo": "FP8"}),
    "modelopt by channel": Way(
        "modelopt fp8", 8, CHANNEL, config={"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}
    ),
    "compressed fp8 by tensor": Way(
        "compressed fp8", 8, TENSOR, config={"format": "naive-quantized"}
    ),
    "compressed fp8 by channel": Way("compressed fp8", 8, CHANNEL),
    "compressed fp8 in blocks": Way("compressed fp8", 8, (32, 32)),
    "int8 by channel": Way("compressed", 8, CHANNEL),
    "int8 by tensor with zeros": Way("compressed", 8, TENSOR, is_symmetric=False),
    "packed int8 with zeros": Way("packed", 8, is_symmetric=False),
    "packed int4": Way("packed"),
    "packed int4 by tensor": Way("packed", block=TENSOR),
    "packed int4 by channel with zeros": Way("packed", block=CHANNEL, is_symmetric=False),
    "packed int4 reordered with zeros": Way("packed", is_symmetric=False, shuffle="branch"),
    "awq": Way("awq", is_symmetric=False),
    "gptq symmetric": Way("gptq"),
    "gptq": Way("gptq", is_symmetric=False),
    "gptq_v2": Way("gptq_v2", is_symmetric=False),
    "gptq int8": Way("gptq", 8, is_symmetric=False),
    "gptq with one group": Way("gptq", block=CHANNEL, is_symmetric=False),
    "gptq reordered in partial groups": Way("gptq", block=(1, 40), shuffle="branch"),
    "gptq reordered by layer": Way("gptq", is_symmetric=False, shuffle="layer"),
    "modelopt nvfp4": Way("modelopt nvfp4", config={"quant_algo": "NVFP4", "group_size": 16}),
    "compressed nvfp4": Way("nvfp4"),
    "compressed mxfp4": Way("mxfp4", block=(1, 32)),
}
MAIN_WAYS = "fp8 in partial blocks", "packed int4 reordered with zeros", "awq", "gptq int8"


def round_to(way, weight, name=""):
    """Return unsigned or FP8 values, a grid of scales and of zeros, and the dequantised weight."""
    outputs, inputs = weight.shape
    height, width = way.block[0] or outputs, way.block[1] or inputs
    g_idx = torch.arange(inputs) // width
    if way.shuffle:
        seed = zlib.crc32((name if way.shuffle == "layer" else name.rpartition(".")[0]).encode())
        g_idx = g_idx[torch.randperm(inputs, generator=torch.Generator().manual_seed(seed))]
    grid = -(-outputs // height), -(-inputs // width)
    blocks = (torch.arange(outputs) // height)[:, None] * grid[1] + g_idx
    low, high = (
        torch.zeros(grid).flatten().scatter_reduce(0, blocks.flatten(), weight.flatten(), how)
        for how in ("amin", "amax")
    )
    top = 2**way.bits - 1
    if way.is_symmetric:
        scales = torch.maximum(-low, high) / (448 if way.is_fp8 else top // 2)
        zeros = torch.full_like(scales, 0 if way.is_fp8 else 2 ** (way.bits - 1))
    else:
        scales = (high - low) / top
        zeros = (-low / scales).round()
        zeros[3::29], zeros[4::31] = 0, top  # the first GPTQ format stores 0 by borrowing
    scales = scales.to(way.scale_type)
    values = weight / scales.float()[blocks]
    if way.is_fp8:
        values = values.clamp(-448, 448).to(torch.float8_e4m3fn)
    else:
        values = (values.round() + zeros[blocks]).clamp(0, top).long()
    return SimpleNamespace(
        values=values,
        scales=scales.view(grid),
        zeros=zeros.view(grid).long(),
        g_idx=g_idx.int(),
        weight=(values.float() - zeros[blocks]) * scales.float()[blocks],
    )


def round_to_fp4(way, weight):
    """Return a layer's tensors and its dequantised weight."""
    groups = weight.view(len(weight), -1, way.block[1])
    peaks = groups.abs().amax(dim=2) / 6
    if way.layout == "mxfp4":
        exponents = peaks.log2().ceil()
        scales, stored = 2**exponents, {"weight_scale": (exponents + 127).byte()}
    else:
        whole = peaks.max() / 448
        stored = {"weight_scale": (peaks / whole).to(torch.float8_e4m3fn)}
        scales = stored["weight_scale"].float() * whole
        if way.layout == "nvfp4":
            stored |= {"weight_global_scale": 1 / whole[None], "input_global_scale": torch.ones(1)}
        else:
            stored |= {"weight_scale_2": whole, "input_scale": torch.tensor(0.5)}
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    codes = ((groups / scales[..., None]).abs()[..., None] - sizes).abs().argmin(dim=3)
    packed = pack((codes + 8 * (groups < 0)).flatten(1), 4).view(torch.uint8)
    stored["weight" if "modelopt" in way.layout else "weight_packed"] = packed
    return stored, (groups.sign() * sizes[codes] * scales[..., None]).flatten(1)


def stored_as(way, weight, name=""):
    """Return a layer's tensors and its dequantised weight."""
    if way.is_fp4:
        return round_to_fp4(way, weight)
    layer = round_to(way, weight, name)
    return tensors_of(way, layer), layer.weight


def pack(numbers, bits, order=None):
    """Pack each row into words. A word's n-th lowest number is the `order[n]`-th of its run."""
    count = 32 // bits
    numbers = torch.nn.functional.pad(numbers, (0, -numbers.shape[1] % count))
    order = order or range(count)
    return sum(numbers[:, each::count] * 2 ** (bits * n) for n, each in enumerate(order)).int()


def tensors_of(way, layer):
    values, scales, zeros, bits = layer.values, layer.scales, layer.zeros, way.bits
    if way.layout == "awq":
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        packed = {"qweight": pack(values.T, bits, order), "qzeros": pack(zeros.T, bits, order)}
        return packed | {"scales": scales.T}
    if "gptq" in way.layout:
        packed = {
            "qweight": pack(values, bits).T,
            "qzeros": pack(zeros.T - int(way.layout == "gptq"), bits),
        }
        return packed | {"scales": scales.T, "g_idx": layer.g_idx, "bias": torch.zeros(len(values))}
    if way.layout in ("fp8", "modelopt fp8"):
        scale = {"weight_scale_inv": scales} if way.block[1] else {"weight_scale": scales.squeeze()}
        return {"weight": values, "input_scale": torch.tensor(0.5)} | scale
    if way.block == TENSOR:
        scales, zeros = scales[0], zeros[0]
    stored, half = {"weight_scale": scales, "input_scale": torch.ones(1)}, 2 ** (bits - 1)
    if way.layout == "packed":
        stored |= {"weight_packed": pack(values, bits), "weight_shape": torch.tensor(values.shape)}
    else:
        stored["weight"] = values if way.is_fp8 else (values - half).to(torch.int8)
    if not way.is_symmetric:
        is_packed = way.layout == "packed" and way.block != TENSOR
        stored["weight_zero_point"] = pack(zeros.T, bits).T if is_packed else (zeros - half).char()
    return stored | ({"weight_g_idx": layer.g_idx} if way.shuffle else {})


def group_of(way, *targets):
    """Return one of the `config_groups` of compressed-tensors."""
    weights = {"num_bits": way.bits, "type": "float" if way.is_fp8 or way.is_fp4 else "int"}
    weights |= {"symmetric": way.is_symmetric, "actorder": way.shuffle and "group"}
    if way.block in (TENSOR, CHANNEL):
        weights["strategy"] = "tensor" if way.block == TENSOR else "channel"
    elif way.block[0] == 1:
        strategy = "tensor_group" if way.layout == "nvfp4" else "group"
        weights |= {"strategy": strategy, "group_size": way.block[1]}
    else:
        weights |= {"strategy": "block", "block_structure": way.block}
    return {"targets": targets, "weights": weights}


def config_of(way):
    sizes = {"bits": way.bits, "group_size": way.block[1] or -1}
    if way.layout == "awq":
        config = {"quant_method": "awq", "version": "gemm", "zero_point": True} | sizes
    elif "gptq" in way.layout:
        config = {"quant_method": "gptq", "checkpoint_format": way.layout} | sizes
        config |= {"sym": way.is_symmetric, "desc_act": bool(way.shuffle)}
    elif way.layout == "fp8":
        config = {"quant_method": "fp8", "weight_block_size": way.block[1] and way.block}
    elif "modelopt" in way.layout:
        config = {"quant_method": "modelopt"}
    else:
        kind = "pack" if way.layout == "packed" else "float" if way.is_fp8 else "int"
        kind = f"{way.layout}-pack" if way.is_fp4 else kind
        config = {"quant_method": "compressed-tensors", "format": f"{kind}-quantized"}
        config |= {"config_groups": {"group_0": group_of(way, "Linear")}, "ignore": ["lm_head"]}
    return config | way.config


def save_quantized(plain, parent, way, exceptions=None, **config):
    """Return the folders of the quantised and of the dequantised model.

    `exceptions` maps expressions for the ends of layers' names to other ways, or to None for plain.
    """
    rules = [*((f".*{end}$", own) for end, own in (exceptions or {}).items()), (LAYERS, way)]
    quantized, dequantized = {}, {}
    for key, weight in load_file(plain / "model.safetensors").items():
        name = key.removesuffix(".weight")
        own = next((own for pattern, own in rules if re.match(pattern, name)), None)
        if own and weight.dim() == 2 and name != key:
            parts, dequantized[key] = stored_as(own, weight, name)
            stored = {f"{name}.{part}": each for part, each in parts.items()}
            quantized = stored | quantized  # a real bias stays
        else:
            quantized[key] = dequantized[key] = weight
    folders = []
    for name, tensors in ("quantized", quantized), ("dequantized", dequantized):
        folders.append(shutil.copytree(plain, parent / name))
        save_tensors(folders[-1], tensors)
    edit_config(folders[0], quantization_config=config_of(replace(way, config=way.config | config)))
    return folders


def save_tensors(folder, tensors):
    dense = {n: each.clone(memory_format=torch.contiguous_format) for n, each in tensors.items()}
    save_file(dense, folder / "model.safetensors", {"format": "pt"})


def move_config(folder, name, rewrite=lambda config: config):
    """Move `quantization_config`, without its method, to a file of its own."""
    config = json.loads((folder / "config.json").read_text())
    moved = config.pop("quantization_config")
    del moved["quant_method"]
    (folder / name).write_text(json.dumps(rewrite(moved)))
    (folder / "config.json").write_text(json.dumps(config))


@torch.inference_mode()
def assert_logprobs(dequantized, prompt, tokens, logprobs):
    """Check that these are transformers' log-probs for the tokens, and the highest ones."""
    model = transformers.AutoModelForCausalLM.from_pretrained(dequantized, dtype=torch.float32)
    logits = model(torch.tensor([[*prompt, *tokens[:-1]]])).logits[0, len(prompt) - 1 :]
    theirs = logits.log_softmax(dim=-1)
    for expected in theirs[range(len(tokens)), tokens], theirs.amax(dim=1):
        torch.testing.assert_close(torch.tensor(logprobs), expected, atol=TOLERANCE, rtol=0)


def assert_serves(stage, dequantized, max_tokens=6):
    prompt = [(5 * i + 3) % 256 for i in range(35)]
    (tokens,) = local.generate(
        stage.create_engine(local.NoPeers()), [prompt], max_tokens=max_tokens
    )
    assert_logprobs(dequantized, prompt, [t.id for t in tokens], [t.logprob for t in tokens])
