"""Loads a checkpoint, sizes the KV pool, captures graphs and warms an engine up."""

import json
import logging
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from stage.api import (
    FINGERPRINT,
    PAGE_TOKENS,
    Namespace,
    NeedsRestart,
    Request,
    SamplingParams,
    SetupError,
)
from stage.cache.sizing import MemoryNeeds, resolve_max_model_len, tier_bytes
from stage.collectives import SINGLE_RANK, Collectives
from stage.connector import Connector
from stage.devices.base import Device, Stream
from stage.engine import Engine
from stage.kernels.base import ModelShape
from stage.kernels.quantization import EIGHT_BIT_TYPES
from stage.kernels.weight_memory import OTHER_FORM
from stage.layers.exit_gate import convergence_gate, random_gate
from stage.layers.weight_loader import WeightLoader
from stage.loading.adapter_files import AdapterFiles
from stage.loading.quantized.formats import find_format
from stage.loading.weight_reader import CHECKSUMS
from stage.models import model_class
from stage.models.base import Model
from stage.models.checkpoint import Checkpoint
from stage.models.config import ModelConfig
from stage.models.counting import count_parameters, guess_costs
from stage.runner import frames
from stage.runner.adapter_bank import AdapterBank, slots_bytes
from stage.runner.buffers import Buffers, row_width
from stage.runner.model_runner import ModelRunner
from stage.runner.page_plan import PagePlan
from stage.runner.programs import Programs
from stage.runner.ranks import Change, DropAdapter, Overwrite, Primary, Secondary
from stage.scheduler.exits import loop_limits
from stage.scheduler.profile import EngineProfile, TowerProfile
from stage.scheduler.scheduler import Scheduler
from stage.scheduler.sources.copier import CopyEnded
from stage.settings import EXPERTS_TOKEN_BUDGET, StageSettings
from stage.tiers.disk import DiskPages
from stage.tiers.folder import EntryFolder
from stage.tiers.group_copier import GroupCopier
from stage.tiers.rank_copier import RankCopier
from stage.weights import build_model, check_new_weights, open_weights

log = logging.getLogger(__name__)

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


class Stage:
    """One rank's share of a loaded model, with its KV pool.

    In `settings`, every auto has been resolved to a value, which is the same on all ranks.
    """

    settings: StageSettings
    max_model_len: int

    def __init__(
        self,
        checkpoint: Checkpoint,
        settings: StageSettings,
        device: Device,
        collectives: Collectives = SINGLE_RANK,
        peer_degrees: Iterable[int] = (),
        is_prefill: bool = False,
        joins_late: bool = False,
        weights: Path | None = None,
    ) -> None:
        """With `joins_late`, the cluster already serves, so the start does not depend on a disk.

        `weights` is the folder of an update, whose weights stand in for the checkpoint's.
        """
        self._joins_late = joins_late
        self._device, self._collectives, self._is_prefill = device, collectives, is_prefill
        self._degrees = collectives.partition.degree, *peer_degrees
        try:
            self._checkpoint = replace(checkpoint, overrides=settings.hf_overrides or {})
            self._load(self._checkpoint, replace(settings, device=device.name), weights)
        except SetupError as error:
            if settings.hf_overrides and "config.json" in str(error):
                raise SetupError(f"with --hf-overrides applied, {error}") from None
            raise
        except torch.OutOfMemoryError as error:
            numbers = ". ".join(str(error).split(". ")[:3])
            raise SetupError(
                f"too little GPU memory ({numbers}); lower --max-num-batched-tokens, "
                "--max-num-seqs or --gpu-memory-utilization"
            ) from None

    def create_engine(
        self, connector: Connector, report: Callable[[int, int], None] = lambda *_: None
    ) -> Engine:
        """Run every kernel once, so that none compiles under a request, and return an engine.

        `report` gets the number of kernels that are compiled, and that of all to be compiled.
        """
        runner, trial = self.runner, (1, min(2, self.max_model_len - 1))
        copier = GroupCopier(self._create_copier, self.buffers.newest_state, self._collectives)

        def engine(profile: EngineProfile | None = None, disk: DiskPages | None = None) -> Engine:
            profile = profile or replace(self.profile, host_pages=0)
            scheduler = Scheduler(self.settings, profile, copier, connector, disk)
            scheduler.can_serve = self._can_serve
            return Engine(scheduler, runner, connector)

        def warm_up() -> None:
            self._time_request(engine(), *trial)
            runner.try_tower(max_rows=1)

        # This first trial tells no other rank.
        self._device.compile(warm_up, report)
        if self._collectives.partition.degree > 1:
            runner = ModelRunner(
                self._programs, Primary(self._programs, self._stream, self._collectives)
            )
        warm_up()
        step_s = self._time_request(engine(), *trial) / trial[1]
        if self.settings.speculate and self.settings.ridge_rows is None:
            rows = min(self._device.probe_rows, self.max_model_len)
            times = [self._time_request(engine(), length, 0) for length in (1, 1, rows, rows)]
            one, many = min(times[:2]), min(times[2:])
            self.settings = replace(self.settings, ridge_rows=max(1, round(rows * one / many, 1)))
        return engine(replace(self.profile, step_s=step_s), self._disk)

    def create_secondary(self) -> Secondary:
        """Return what any rank but the first runs in place of an engine."""
        copier = self._create_copier(self._collectives.report)
        return Secondary(self._programs, self._stream, copier, self._apply)

    def check_weights(self, folder: Path) -> int:
        return check_new_weights(self.model, self._checkpoint, self.settings, folder)

    def change(self, change: Change) -> Future[Any] | None:
        """Change the weights or the adapters on all ranks. No batch may use what is replaced.

        A new adapter is ready, or is refused, when the future that this returns is done.
        """
        self._collectives.broadcast(change)
        return self._apply(change)

    def _apply(self, change: Change) -> Future[Any] | None:
        match change:
            case Overwrite(folder):
                self._overwrite(Path(folder))
            case AdapterFiles() if self._adapters:
                return self._adapters.add(change)
            case DropAdapter(adapter) if self._adapters:
                self._adapters.drop(adapter)
        return None

    def _overwrite(self, folder: Path) -> None:
        model, ranks = self.model, self._collectives
        opened = self._checkpoint, self.settings, torch.float32, model.kernels, ranks, folder
        config, loader, _ = open_weights(*opened)
        build_model(type(model), config, loader)
        if self._adapters and loader.adapted and not self._adapters.fits(loader.adapted):
            raise NeedsRestart(OTHER_FORM)
        self._sign(loader)
        if self._disk:
            self._disk.set_meaning(self._meaning | self.signature)

    def _can_serve(self, namespace: Namespace) -> bool:
        has_adapter = not namespace.adapter or namespace.adapter in (self._adapters or ())
        return has_adapter and namespace.weights in (0, self.fingerprint)

    def _load(self, checkpoint: Checkpoint, settings: StageSettings, weights: Path | None) -> None:
        device, ranks, partition = self._device, self._collectives, self._collectives.partition
        if settings.dtype == "auto":
            settings = replace(settings, dtype=device.fastest_dtype())
        model_type = model_class(checkpoint.config["model_type"])
        config = model_type.read_config(checkpoint.config)
        dtype, stored = _DTYPES[settings.dtype], _DTYPES.get(config.stored_dtype, torch.float32)

        loops = settings.loops or config.loops
        if loops > 1 and not model_type.is_looped:
            raise SetupError(f"--loops {loops} needs a looped model; leave it out for a dense one")
        self.limits = loop_limits(settings, loops, model_type.has_gate)
        settings = replace(settings, loops=loops, swap_space=settings.swap_share)
        planes = 1 if settings.kv_layout == "shared" else loops
        kv_dtype = EIGHT_BIT_TYPES.get(settings.kv_cache_dtype)
        config.check_kv_dtype(settings.kv_cache_dtype)

        kernels = device.kernels(dtype)
        config, loader, limit = open_weights(checkpoint, settings, stored, kernels, ranks, weights)
        if limit and not partition.rank:
            log.warning("only text is served, since %s", limit)
        settings = replace(settings, proposer="mtp") if config.has_draft_layer else settings
        config.check_degree(partition.degree, loader.input_multiple)
        heads = len(partition.of(config.num_heads))
        plan = PagePlan.of(config, planes, (dtype, kv_dtype or dtype), partition, self._degrees)
        self._plan, self.page_cut, groups, layout = plan, plan.cut, plan.groups, plan.layout
        state_pages = settings.state_blocks * groups.state_pages
        page_bytes = partition.degree * layout.page_bytes
        host_bytes = tier_bytes("--kv-offloading-size", settings.kv_offloading_size, page_bytes)
        folder = None
        if settings.kv_disk_path:
            disk_bytes = tier_bytes("--kv-disk-size", settings.kv_disk_size, page_bytes)
            folder = EntryFolder(settings.kv_disk_path, disk_bytes)
            if not self._joins_late:
                folder.check()
        self.parameters = own = count_parameters(model_type, config, ranks)
        whole = count_parameters(model_type, config) if partition.degree > 1 else own
        counts = whole.layers, whole.head
        wide = loader.parameter_bytes(dtype.itemsize, *counts)
        narrow = loader.parameter_bytes(min(dtype.itemsize, stored.itemsize), *counts)
        row_bytes = row_width(model_type, config) * torch.float32.itemsize
        in_tower = tower.parameters if (tower := config.tower) else 0
        self.vision = tower.priced(own.active) if tower else None
        needs = MemoryNeeds(
            weights=own.size(wide) + in_tower * dtype.itemsize,
            narrow_weights=own.size(narrow) + in_tower * min(dtype.itemsize, stored.itemsize),
            frames=frames.room_bytes(tower, dtype.itemsize) if tower else 0,
            page=len(groups.paged) * layout.page_bytes,
            row=len(groups.paged) * row_bytes,
            offloaded=host_bytes // partition.degree,
            states=state_pages * (layout.page_bytes + row_bytes),
        )
        # A model that cannot fit is refused here, before the long wait for its weights.
        estimate = self._size_pool(settings, needs, config.max_positions)

        self.model = build_model(model_type, config, loader)
        self._adapters = None
        if loader.adapted:
            needs = replace(needs, adapters=slots_bytes(loader.adapted, settings))
            estimate = self._size_pool(settings, needs, config.max_positions)
            self._adapters = AdapterBank(self.model, loader.adapted, settings, device.host_memory)
        shape = _model_shape(config, plan, heads, settings)
        device.tune(self.model.kernels, shape, settings.tuning_budget_s, ranks)

        budget = self._choose_budget(settings, estimate, needs)
        settings = replace(settings, max_num_batched_tokens=budget)
        self.settings = self._size_pool(settings, needs, config.max_positions)
        assert self.settings.kv_tokens and self.settings.max_model_len
        self.max_model_len = self.settings.max_model_len
        pages = self.settings.kv_tokens // PAGE_TOKENS * len(groups.paged) + state_pages
        self.profile = EngineProfile(
            pages=pages,
            max_model_len=self.max_model_len,
            limits=self.limits,
            groups=groups,
            costs=guess_costs(config, own, narrow, layout, heads),
            short_context=config.short_context_within(self.max_model_len),
            page_bytes=page_bytes,
            host_pages=host_bytes // page_bytes,
        )
        if tower:
            piece = frames.piece_tokens(tower, self.settings.max_rows)
            self.profile = replace(
                self.profile, tower=TowerProfile(tower.layers + 1, piece, tower.sees_ahead)
            )
        self._programs, self._stream, self.runner = self._build(self.settings, pages)
        self.buffers = self._programs.buffers
        if not partition.rank:
            self._log_limits(config, has_given_length=settings.max_model_len is not None)
        self._sign(loader)
        self._open_disk(folder, config)

    def _log_limits(self, config: ModelConfig, has_given_length: bool) -> None:
        if not has_given_length and self.max_model_len < config.max_positions:
            log.info(
                "the KV pool holds %d tokens, so requests are limited to that and not to the "
                "model's %d; raise --kv-tokens for longer ones",
                self.max_model_len,
                config.max_positions,
            )
        for warning in _warnings(self._checkpoint, self.model, self.settings):
            log.warning("%s", warning)

    def _open_disk(self, folder: EntryFolder | None, config: ModelConfig) -> None:
        checkpoint, plan, partition = self._checkpoint, self._plan, self._collectives.partition
        # Within LongRoPE's short context, no page's namespace says which factors it was made with.
        self._meaning = {
            "config.json": json.dumps(checkpoint.config, sort_keys=True),
            "is always short": str(self.max_model_len <= config.short_context),
        }
        meaning, page = self._meaning | self.signature, (plan.cut, plan.part_bytes)
        self._disk = DiskPages(folder, meaning, *page, partition) if folder else None
        if self._disk and not (self._joins_late or partition.rank):
            self._disk.resume()

    def _sign(self, loader: WeightLoader) -> None:
        """KV means the same to two engines, of whatever degrees, only if they agree on all this."""
        settings, config, plan = self.settings, self.model.config, self._plan
        page = f"{plan.whole.shape} {plan.cut}" if plan.states else plan.whole.shape
        shares = self._collectives.exchange([loader.checksum])
        self.fingerprint = sum(each for (each,) in shares) % CHECKSUMS
        self.signature = {
            "dtype": settings.dtype,
            "weight type": loader.weight_type,
            "KV type": settings.kv_cache_dtype,
            "loops": str(settings.loops),
            "page layout": f"{settings.device} {settings.kernels} {settings.kv_layout} {page}",
            FINGERPRINT: f"{self.fingerprint:016x}",
            "model config": str(config),
            "attention": f"{zlib.crc32(str(config.attention).encode()):08x}",
        }

    def _choose_budget(
        self, settings: StageSettings, estimate: StageSettings, needs: MemoryNeeds
    ) -> int:
        """Return the most tokens in a batch, after measuring the memory that such batches need.

        A larger default is taken only if the pool still holds a chunk and any required length.
        """

        def profile(budget: int) -> None:
            trial = replace(estimate, max_num_batched_tokens=budget)
            self._device.profile_memory(lambda: self._build(trial, pages=0, is_trial=True))

        is_open = settings.max_num_batched_tokens is None and self._is_prefill
        if is_open and self.model.config.experts and self._on_all_ranks(self._device.is_large()):
            profile(EXPERTS_TOKEN_BUDGET)
            pool = 0
            with suppress(SetupError):
                pool = self._device.size_kv_pool(settings, needs).kv_tokens or 0
            if self._on_all_ranks(pool >= max(EXPERTS_TOKEN_BUDGET, settings.max_model_len or 0)):
                return EXPERTS_TOKEN_BUDGET
        profile(settings.token_budget)
        return settings.token_budget

    def _on_all_ranks(self, holds: bool) -> bool:
        return all(each for (each,) in self._collectives.exchange([int(holds)]))

    def _size_pool(self, settings: StageSettings, needs: MemoryNeeds, limit: int) -> StageSettings:
        """Ranks share their page tables, so all take the smallest of their pools."""
        fitted = self._device.size_kv_pool(settings, needs)
        assert fitted.kv_tokens
        (kv_tokens,) = min(self._collectives.exchange([fitted.kv_tokens]))
        max_model_len = resolve_max_model_len(settings.max_model_len, limit, kv_tokens)
        return replace(fitted, kv_tokens=kv_tokens, max_model_len=max_model_len)

    def _build(
        self, settings: StageSettings, pages: int, is_trial: bool = False
    ) -> tuple[Programs, Stream, ModelRunner]:
        model = self.model
        assert settings.max_model_len
        gate = model.gate
        if settings.exit_mode == "random_lookahead":
            gate = random_gate(model.state_width(model.config), model.kernels.device)
        elif settings.exit_mode == "convergence":
            gate = convergence_gate(model.config.hidden_size)
        buffers = Buffers(model, self._plan, pages, settings.max_model_len, settings)
        if self._adapters:
            self._adapters.create_entries(settings.max_rows)
        layers, mode = self._plan.layers, settings.logprobs_mode
        programs = Programs(model, layers, buffers, gate, mode, self._adapters)
        runner = ModelRunner(programs, stream := self._device.create_stream(settings.max_rows))
        runner.capture_graphs(settings.max_num_seqs, settings.speculate, only_largest=is_trial)
        return programs, stream, runner

    def _time_request(self, engine: Engine, prompt_len: int, max_tokens: int) -> float:
        """Run one request in an engine of its own, which leaves nothing cached or counted."""
        began = time.perf_counter()
        engine.add(Request("warm-up", (0,) * prompt_len, SamplingParams(max_tokens)))
        while engine.requests or not engine.idle:
            for output in engine.step():
                if output.error:
                    raise SetupError(
                        f"a trial request failed, since {output.error}; the weights hold NaN or "
                        f"infinity, or overflow in {self.settings.dtype}; check the checkpoint"
                    )
        return time.perf_counter() - began

    def _create_copier(self, report: Callable[[CopyEnded], None]) -> RankCopier:
        profile, buffers = self.profile, self.buffers
        host_pages = profile.host_pages + self.settings.swap_pages(profile.pages)
        pages, states = buffers.kv.pages, buffers.rows
        return RankCopier(self._device, pages, states, host_pages, self._disk, report)


def _model_shape(
    config: ModelConfig, plan: PagePlan, heads: int, settings: StageSettings
) -> ModelShape:
    layout, tower = plan.layout, config.tower
    return ModelShape(
        heads=heads,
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
        states=plan.states,
        has_reach=bool(tower and tower.sees_ahead),
        rotates_by_row=bool(tower and tower.rope_sections),
        tower=frames.attention_shape(tower) if tower else None,
        adapter_rank=settings.max_lora_rank * settings.enable_lora,
    )


def _warnings(checkpoint: Checkpoint, model: Model, settings: StageSettings) -> Iterator[str]:
    """Yield what the user may not expect of a model that can be served."""

    def meaning(source: Checkpoint) -> object:
        return model.read_config(source.config), find_format(source.config, source.read)

    for key in checkpoint.overrides.keys() - {"model_type", "eos_token_id"}:
        others = {name: value for name, value in checkpoint.overrides.items() if name != key}
        with suppress(SetupError):
            if meaning(replace(checkpoint, overrides=others)) == meaning(checkpoint):
                yield f"{key} in --hf-overrides changes nothing; check its name and its value"
    if model.overflows_float16 and settings.dtype == "float16":
        yield "this family's activations may overflow in float16; prefer --dtype bfloat16"
