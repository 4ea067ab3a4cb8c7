"""Works out what follows from a model's config and the settings, before a weight is read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch

from stage.api import PAGE_TOKENS, LoopLimits, SetupError
from stage.cache.sizing import MemoryNeeds, tier_bytes
from stage.collectives import Collectives
from stage.kernels.base import ModelShape
from stage.kernels.quantization import EIGHT_BIT_TYPES
from stage.layers.weight_loader import WeightLoader
from stage.loading.weight_reader import ParameterBytes
from stage.models.base import Model
from stage.models.config import ModelConfig
from stage.models.counting import Parameters, count_parameters, guess_costs
from stage.runner import frames
from stage.runner.buffers import row_width
from stage.runner.page_plan import PagePlan
from stage.scheduler.exits import loop_limits
from stage.scheduler.profile import EngineProfile, TowerProfile
from stage.settings import StageSettings

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def stored_dtype(config: ModelConfig) -> torch.dtype:
    return DTYPES.get(config.stored_dtype, torch.float32)


def resolve_loops(family: type[Model], config: ModelConfig, settings: StageSettings) -> LoopLimits:
    """Return the depths that requests may ask for."""
    loops = settings.loops or config.loops
    if loops > 1 and not family.is_looped:
        raise SetupError(f"--loops {loops} needs a looped model; leave it out for a dense one")
    return loop_limits(settings, loops, family.has_gate)


@dataclass(frozen=True)
class ModelPlan:
    """The sizes of one rank's share of a model, and of its pages."""

    family: type[Model]
    config: ModelConfig
    limits: LoopLimits
    pages: PagePlan
    degree: int
    heads: int
    parameters: Parameters
    wide: ParameterBytes  # if the weights are widened to the type of the activations
    narrow: ParameterBytes  # if they stay as they are stored
    host_bytes: int  # for cached pages, of all ranks together

    @classmethod
    def of(
        cls,
        family: type[Model],
        config: ModelConfig,
        limits: LoopLimits,
        settings: StageSettings,
        loader: WeightLoader,
        ranks: Collectives,
        degrees: Sequence[int],
    ) -> Self:
        """`degrees` are those of all the workers in the cluster."""
        partition, dtype = ranks.partition, DTYPES[settings.dtype]
        config.check_degree(partition.degree, loader.input_multiple)
        planes = 1 if settings.kv_layout == "shared" else limits.loops
        dtypes = dtype, EIGHT_BIT_TYPES.get(settings.kv_cache_dtype, dtype)
        pages = PagePlan.of(config, planes, dtypes, partition, degrees)
        own = count_parameters(family, config, ranks)
        whole = count_parameters(family, config) if partition.degree > 1 else own
        page_bytes = partition.degree * pages.layout.page_bytes
        return cls(
            family=family,
            config=config,
            limits=limits,
            pages=pages,
            degree=partition.degree,
            heads=len(partition.of(config.num_heads)),
            parameters=own,
            wide=loader.parameter_bytes(dtype.itemsize, whole.layers, whole.head),
            narrow=loader.parameter_bytes(_narrow_size(config, dtype), whole.layers, whole.head),
            host_bytes=tier_bytes("--kv-offloading-size", settings.kv_offloading_size, page_bytes),
        )

    @property
    def page_bytes(self) -> int:
        """Return the size of a page on all ranks together."""
        return self.degree * self.pages.layout.page_bytes

    def memory_needs(self, settings: StageSettings) -> MemoryNeeds:
        groups, tower, dtype = self.pages.groups, self.config.tower, DTYPES[settings.dtype]
        own, in_tower = self.parameters, tower.parameters if tower else 0
        page_bytes = self.pages.layout.page_bytes
        row_bytes = row_width(self.family, self.config) * torch.float32.itemsize
        return MemoryNeeds(
            weights=own.size(self.wide) + in_tower * dtype.itemsize,
            narrow_weights=own.size(self.narrow) + in_tower * _narrow_size(self.config, dtype),
            frames=frames.room_bytes(tower, dtype.itemsize) if tower else 0,
            page=len(groups.paged) * page_bytes,
            row=len(groups.paged) * row_bytes,
            offloaded=self.host_bytes // self.degree,
            states=settings.state_blocks * groups.state_pages * (page_bytes + row_bytes),
        )

    def engine_profile(self, settings: StageSettings) -> EngineProfile:
        """Return what the scheduler needs to know, once the pool has been sized."""
        assert settings.kv_tokens and settings.max_model_len
        config, groups, tower_profile = self.config, self.pages.groups, TowerProfile()
        if tower := config.tower:
            piece = frames.piece_tokens(tower, settings.max_rows)
            tower_profile = TowerProfile(tower.layers + 1, piece, tower.sees_ahead)
        kv_pages = settings.kv_tokens // PAGE_TOKENS * len(groups.paged)
        return EngineProfile(
            pages=kv_pages + settings.state_blocks * groups.state_pages,
            max_model_len=settings.max_model_len,
            limits=self.limits,
            groups=groups,
            costs=guess_costs(config, self.parameters, self.narrow, self.pages.layout, self.heads),
            short_context=config.short_context_within(settings.max_model_len),
            page_bytes=self.page_bytes,
            host_pages=self.host_bytes // self.page_bytes,
            tower=tower_profile,
        )

    def model_shape(self, settings: StageSettings) -> ModelShape:
        """Return what the tuner needs to know, to time kernels as this model calls them."""
        config, layout, tower = self.config, self.pages.layout, self.config.tower
        return ModelShape(
            heads=self.heads,
            kv_heads=layout.kv_heads,
            head_dim=layout.head_dim,
            qk_norm=config.qk_norm,
            vocab=config.vocab_size,
            scale=config.attention[0].scale,
            windows=config.windows,
            kv_dtype=EIGHT_BIT_TYPES.get(settings.kv_cache_dtype),
            page_shards=layout.shards,
            has_sinks=config.has_sinks,
            scales_queries=config.scales_queries,
            latent=config.latent.shape if config.latent else None,
            states=self.pages.states,
            has_reach=bool(tower and tower.sees_ahead),
            rotates_by_row=bool(tower and tower.rope_sections),
            tower=frames.attention_shape(tower) if tower else None,
            adapter_rank=settings.max_lora_rank * settings.enable_lora,
        )


def _narrow_size(config: ModelConfig, dtype: torch.dtype) -> int:
    return min(dtype.itemsize, stored_dtype(config).itemsize)
