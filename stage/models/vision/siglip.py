"""SigLIP, whose frames are squares of one size, with the projectors of Idefics3 and of Gemma 3."""

import math
from dataclasses import replace

from torch import Tensor

from stage.api import Vision
from stage.kernels.base import LinearKind
from stage.layers.weight_loader import WeightLoader
from stage.loading import fields
from stage.loading.fields import RawConfig, number, size
from stage.models.vision.config import Processor, TowerConfig
from stage.models.vision.tower import PROJECTOR, TOWER, Tower, TowerNames

_LANCZOS, _BILINEAR = 1, 2
_HALVES = (0.5,) * 3
_DEFAULTS = {"intermediate_size": 3072, "num_hidden_layers": 12, "image_size": 224}


class _Siglip(Tower):
    names = TowerNames(
        patches="embeddings.patch_embedding",
        positions="embeddings.position_embedding",
        layers="encoder.layers",
        norms=("layer_norm1", "layer_norm2"),
        qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        out="self_attn.out_proj",
        mlp=("mlp.fc1", "mlp.fc2"),
    )

    def __init__(self, config: TowerConfig, weights: WeightLoader) -> None:
        super().__init__(config, weights)
        self.norm = self.layer_norm(f"{TOWER}.post_layernorm", config.hidden)


def _read(
    own: RawConfig, processor: Processor, vision: Vision, merge: int, outputs: int
) -> TowerConfig:
    fields.require(own, "hidden_act", "gelu_pytorch_tanh")
    fields.require(own, "num_channels", 3)
    patch, side = size(own, "patch_size"), size(own, "image_size")
    if vision.frame_side != side or not merge or side // patch % merge or side < patch:
        raise fields.invalid("image_size", side, "the image processor's size, in whole tokens")
    return TowerConfig(
        vision=replace(vision, token_side=patch * merge),
        normalisation=processor.normalisation(_HALVES, _HALVES),
        hidden=size(own, "hidden_size"),
        intermediate=size(own, "intermediate_size"),
        layers=size(own, "num_hidden_layers"),
        heads=size(own, "num_attention_heads"),
        eps=number(own, "layer_norm_eps", 1e-6),
        patch=patch,
        merge=merge,
        grid=side // patch,
        outputs=outputs,
        max_tokens=(side // patch // merge) ** 2,
    )


class Idefics3Tower(_Siglip):
    """A token's patches are put side by side, and projected."""

    def __init__(self, config: TowerConfig, weights: WeightLoader) -> None:
        super().__init__(config, weights)
        name, inputs = f"{PROJECTOR}.modality_projection.proj", config.hidden * config.token_patches
        self._projection = weights.replicated(name, config.outputs, inputs)

    @staticmethod
    def read_config(raw: RawConfig, processor: Processor, outputs: int) -> TowerConfig:
        defaults = _DEFAULTS | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}
        vision = Vision(
            family="idefics3",
            token=size(raw, "image_token_id", 128257, least=0),
            token_side=0,
            resample=processor.resample(_LANCZOS),
            frame_side=processor.size("max_image_size.longest_edge", 364),
            longest_edge=processor.size("size.longest_edge", 1456) * processor.flag("do_resize"),
            splits=processor.flag("do_image_splitting"),
        )
        own = {**defaults, **fields.section(raw, "vision_config")}
        return _read(own, processor, vision, size(raw, "scale_factor", 2), outputs)

    def merge(self, state: Tensor, output: int) -> Tensor:
        return self._projection(self.norm(state).view(len(state) // self.config.token_patches, -1))


class Gemma3Tower(_Siglip):
    """A token's patches are averaged, normalised and projected."""

    def __init__(self, config: TowerConfig, weights: WeightLoader) -> None:
        super().__init__(config, weights)
        hidden, name = config.hidden, f"{PROJECTOR}.mm_input_projection_weight"
        self._token_norm = weights.norm(f"{PROJECTOR}.mm_soft_emb_norm", hidden, config.eps, 1)
        projection = weights.tensor(name, hidden, config.outputs).T.contiguous()
        self._projection = self.kernels.linear(projection, None, LinearKind.PLAIN)

    @staticmethod
    def read_config(raw: RawConfig, processor: Processor, outputs: int) -> TowerConfig:
        defaults = _DEFAULTS | {"hidden_size": 768, "num_attention_heads": 12, "patch_size": 16}
        own = {**defaults, **fields.section(raw, "vision_config")}
        processor.require("do_resize", True)
        processor.require("do_pan_and_scan", False)
        side, width = processor.size("size.height", 224), processor.size("size.width", 224)
        token = size(
            raw, "image_token_id", size(raw, "image_token_index", 262144, least=0), least=0
        )
        vision = Vision("gemma3", token, 0, processor.resample(_BILINEAR), side * (side == width))
        tokens = size(raw, "mm_tokens_per_image", 256)
        merge = size(own, "image_size") // size(own, "patch_size") // math.isqrt(tokens)
        if (config := _read(own, processor, vision, merge, outputs)).max_tokens != tokens:
            raise fields.unsupported("mm_tokens_per_image", tokens)
        return replace(config, sees_ahead=True)

    def merge(self, state: Tensor, output: int) -> Tensor:
        patches = self.norm(state).view(-1, self.config.token_patches, self.config.hidden)
        return self._projection(self._token_norm(patches.float().mean(dim=1)))
