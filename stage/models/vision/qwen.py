"""The tower of Qwen3-VL and Qwen3.5. A frame is a whole image, in about its own shape."""

import math
from dataclasses import replace
from typing import ClassVar

from torch import Tensor
from torch.nn import functional

from stage.api import Vision
from stage.kernels.base import Linear
from stage.layers.rope import rope_fields
from stage.layers.weight_loader import WeightLoader
from stage.loading import fields
from stage.loading.fields import RawConfig, size
from stage.models.vision.config import Processor, TowerConfig
from stage.models.vision.tower import TOWER, Tower, TowerNames

_BICUBIC = 3
_MEAN, _STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_SPARE_ROWS = 16  # by which rounding may enlarge the most oblong frame, as rows of a square one


class Qwen3VLTower(Tower):
    names = TowerNames(
        patches="patch_embed.proj",
        positions="pos_embed",
        layers="blocks",
        norms=("norm1", "norm2"),
        qkv=("attn.qkv",),
        out="attn.proj",
        mlp=("mlp.linear_fc1", "mlp.linear_fc2"),
    )
    usual_sections: ClassVar[list[int]] = [24, 20, 20]

    def __init__(self, config: TowerConfig, weights: WeightLoader) -> None:
        super().__init__(config, weights)
        width, deep = config.hidden * config.token_patches, range(len(config.deepstack))
        self._mergers = [self._merger(f"{TOWER}.merger", config.hidden)]
        self._mergers += (self._merger(f"{TOWER}.deepstack_merger_list.{n}", width) for n in deep)

    @classmethod
    def read_config(cls, raw: RawConfig, processor: Processor, outputs: int) -> TowerConfig:
        own = fields.section(raw, "vision_config")
        fields.require(own, "hidden_act", "gelu_pytorch_tanh")
        fields.require(own, "in_channels", 3)
        fields.require(own, "out_hidden_size", outputs)
        patch, merge = size(own, "patch_size", 16), size(own, "spatial_merge_size", 2)
        repeats, positions = (
            size(own, "temporal_patch_size", 2),
            size(own, "num_position_embeddings", 2304),
        )
        agreed = {"patch_size": patch, "merge_size": merge, "temporal_patch_size": repeats}
        for name, value in (agreed | {"do_resize": True}).items():
            processor.require(name, value)
        most = processor.size("max_pixels", processor.size("size.longest_edge", 28 * 28 * 1280))
        least = processor.size("min_pixels", processor.size("size.shortest_edge", 56 * 56))
        token, side = size(raw, "image_token_id", 151655, least=0), patch * merge
        vision = Vision("qwen", token, side, processor.resample(_BICUBIC))
        deepstack, layers = fields.listed(own, "deepstack_visual_indexes"), size(own, "depth", 27)
        return TowerConfig(
            vision=replace(vision, areas=(min(least, most), most)),
            normalisation=processor.normalisation(_MEAN, _STD),
            hidden=size(own, "hidden_size", 1152),
            intermediate=size(own, "intermediate_size", 4304),
            layers=layers,
            heads=size(own, "num_heads", 16),
            eps=1e-6,
            patch=patch,
            merge=merge,
            grid=math.isqrt(positions),
            outputs=outputs,
            max_tokens=most // side**2 + _SPARE_ROWS * (math.isqrt(most) // side + 1),
            repeats=repeats,
            rope_theta=fields.number(fields.section(own, "rope_parameters"), "rope_theta", 10000),
            deepstack=cls.check_deepstack([8, 16, 24] if deepstack is None else deepstack, layers),
            rope_sections=cls._read_sections(fields.section(raw, "text_config")),
        )

    @staticmethod
    def check_deepstack(listed: list[int], layers: int) -> tuple[int, ...]:
        if listed != [layer for layer in range(layers) if layer in listed]:
            raise fields.invalid("deepstack_visual_indexes", listed, "rising layers of the tower")
        return tuple(listed)

    def merge(self, state: Tensor, output: int) -> Tensor:
        return self._mergers[output](state)

    @classmethod
    def _read_sections(cls, text: RawConfig) -> tuple[int, ...]:
        rope = rope_fields(text)
        if (kind := rope.get("rope_type") or rope.get("type")) == "longrope":
            raise fields.unsupported("RoPE type", kind)
        sections = fields.listed(rope, "mrope_section", 3) or cls.usual_sections
        return tuple(size({"mrope_section": each}, "mrope_section", least=0) for each in sections)

    def _merger(self, name: str, normalised: int) -> Linear:
        """Build an MLP over each token's patches, after a norm of so many elements at a time."""
        width = self.config.hidden * self.config.token_patches
        norm = self.layer_norm(f"{name}.norm", normalised)
        first = self.linear([f"{name}.linear_fc1"], width, width)
        last = self.linear([f"{name}.linear_fc2"], self.config.outputs, width)
        return lambda x: last(functional.gelu(first(norm(x.view(-1, normalised)).view(-1, width))))


class Qwen35Tower(Qwen3VLTower):
    usual_sections: ClassVar[list[int]] = [11, 11, 10]

    @staticmethod
    def check_deepstack(listed: list[int], layers: int) -> tuple[int, ...]:
        """It has none, whatever the config says."""
        return ()
