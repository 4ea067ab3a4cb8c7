"""Reads an adapter's tensors as a delta for each matrix, under the names that families use."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from stage.api import SetupError
from stage.loading.adapter_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, AdapterConfig, AdapterFiles
from stage.loading.tensors import Rename

_KEY = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
_WRAPPED = ".base_layer"  # PEFT wraps a module once more for each of its parameters
_STACKS = "gate_up_proj", "up_proj", "down_proj"  # in the order in which it wraps them
_OLDER_NAMES = {"block_sparse_moe": "mlp", "w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}

Shapes = Mapping[str, tuple[int, int]]  # of the matrices that may be adapted, by `plain_name`


class Delta(NamedTuple):
    """The change of a matrix is `scale * b @ a`."""

    a: Tensor
    b: Tensor
    scale: float


def plain_name(name: str) -> str:
    """Return one name for a matrix that versions of transformers call differently."""
    return ".".join(_OLDER_NAMES.get(word, word) for word in name.split("."))


def read_deltas(
    files: AdapterFiles, rename: Rename, shapes: Shapes, max_rank: int, has_tower: bool
) -> dict[str, Delta]:
    """Return each delta that can change an output, or raise `SetupError`."""
    config, deltas = AdapterConfig.read(files.config), dict[str, Delta]()
    base = config.base_model_name_or_path
    other_base = "check that it is for this model" + (f" (it names {base:.200})" if base else "")
    for module, (a, b) in _read_pairs(files.weights).items():
        target = _target(config, module)
        name = plain_name(rename(target.removesuffix(".weight")) or target)
        for own, delta in _unstacked(name, a, b, config, target, shapes):
            if own not in shapes:
                if delta.b.any() and (has_tower or not own.startswith("vision.")):
                    raise SetupError(_explain_no_place(target, own, other_base))
                continue
            if (shape := (len(delta.b), delta.a.shape[1])) != shapes[own]:
                sizes = f"is {list(shape)}, but the model's matrix is {list(shapes[own])}"
                raise SetupError(f"its delta of {target} {sizes}; {other_base}")
            if (rank := len(delta.a)) > max_rank:
                raise SetupError(
                    f"its rank is {rank} on {target}, but --max-lora-rank is {max_rank}; raise that"
                )
            deltas[own] = delta
    kinds = set(map(_without_layer, deltas)) if config.has_all_layers else set()
    for name in shapes.keys() - deltas.keys():
        if _without_layer(name) in kinds:
            raise SetupError(f"it has no weights for {name}; {other_base}")
    return deltas


def _read_pairs(content: bytes) -> dict[str, tuple[Tensor, Tensor]]:
    """Return each module's A and B."""
    try:
        tensors = safetensors.torch.load(content)
    except (SafetensorError, KeyError) as error:
        raise SetupError(f"its {ADAPTER_WEIGHTS} cannot be read ({error})") from None
    halves = defaultdict[str, dict[str, Tensor]](dict)
    for key, tensor in sorted(tensors.items()):
        if not ((found := _KEY.fullmatch(key)) and tensor.ndim == 2 and tensor.is_floating_point()):
            raise SetupError(
                f"its tensor {key:.200} is no lora_A.weight or lora_B.weight of a projection; "
                "write it with save_pretrained, or merge it if it changes the embedding or the head"
            )
        if not tensor.float().isfinite().all():
            raise SetupError(f"its tensor {key} is not finite")
        halves[found[1]][found[2]] = tensor
    for module, pair in halves.items():
        if len(pair) == 1 or len(pair["A"]) != pair["B"].shape[1]:
            raise SetupError(f"its lora_A and lora_B of {module} are no pair of one rank")
    if not halves:
        raise SetupError(f"its {ADAPTER_WEIGHTS} has no tensors")
    return {module: (pair["A"], pair["B"]) for module, pair in halves.items()}


def _target(config: AdapterConfig, module: str) -> str:
    """Return the module or the parameter that a pair belongs to, as the config would name it."""
    owner, depth = module.replace(_WRAPPED, ""), module.count(_WRAPPED)
    names = (f"{owner}.{each}" for each in (_STACKS if owner.endswith(".experts") else ["weight"]))
    if len(parameters := list(filter(config.targets_parameter, names))) > depth:
        return parameters[-1 - depth]
    if not config.targets(module):
        raise SetupError(f"it has weights for {module}, which its {ADAPTER_CONFIG} does not target")
    return module


def _unstacked(
    name: str, a: Tensor, b: Tensor, config: AdapterConfig, target: str, shapes: Shapes
) -> Iterator[tuple[str, Delta]]:
    """Yield a pair's one delta, or that of each matrix in a stack of experts."""
    (rank, scale), (owner, _, kind) = config.rank_and_scale(target), name.rpartition(".")
    count = len(a) // rank if owner.endswith(".experts") else 1
    if len(a) != count * rank or not count:
        raise SetupError(f"its rank on {target} is {len(a)}, but its {ADAPTER_CONFIG} says {rank}")
    if not owner.endswith(".experts"):
        yield name, Delta(a, b, scale)
        return
    for index in range(count):
        expert, own_a, own_b = f"{owner}.{index}", a[index * rank :][:rank], b[:, index::count]
        if kind == "gate_up_proj" and f"{expert}.{kind}" not in shapes:
            for half, rows in zip(("gate_proj", "up_proj"), own_b.tensor_split(2), strict=True):
                yield f"{expert}.{half}", Delta(own_a, rows, scale)
        else:
            yield f"{expert}.{kind}", Delta(own_a, own_b, scale)


def _explain_no_place(target: str, name: str, other_base: str) -> str:
    if name.startswith("vision."):
        return (
            f"it changes the tower ({target}), which is not supported; pass --language-model-only"
        )
    if name == "lm_head":
        return "it changes lm_head, which is not supported; merge it into its base, and serve that"
    experts = ", and that stage.lora_experts is on" * (".experts." in name)
    return f"it changes {target}, which is no projection here; {other_base}{experts}"


def _without_layer(name: str) -> str:
    return re.sub(r"\.\d+\.", ".", name, count=1)
