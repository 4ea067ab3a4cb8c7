"""Loads a checkpoint, sizes the KV pool, captures graphs and warms an engine up."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from stage.api import Request, SamplingParams, SetupError
from stage.cache.sizing import MemoryNeeds, resolve_max_model_len, tier_bytes
from stage.collectives import SINGLE_RANK, Collectives
from stage.connector import Connector
from stage.devices.base import Device, Stream
from stage.engine import Engine
from stage.layers.exit_gate import convergence_gate, random_gate
from stage.layers.weight_loader import WeightLoader
from stage.loading.quantized.formats import find_format
from stage.models import model_class
from stage.models.base import Model
from stage.models.checkpoint import Checkpoint
from stage.runner.adapter_bank import AdapterBank, slots_bytes
from stage.runner.buffers import Buffers
from stage.runner.model_runner import ModelRunner
from stage.runner.programs import Programs
from stage.runner.ranks import Primary, Secondary
from stage.scheduler.profile import EngineProfile
from stage.scheduler.scheduler import Scheduler
from stage.scheduler.sources.copier import CopyEnded
from stage.settings import EXPERTS_TOKEN_BUDGET, StageSettings
from stage.startup.opening import build_model, open_weights
from stage.startup.plan import DTYPES, ModelPlan, resolve_loops, stored_dtype
from stage.startup.served_weights import ServedWeights
from stage.tiers.disk import DiskPages
from stage.tiers.folder import EntryFolder
from stage.tiers.group_copier import GroupCopier
from stage.tiers.rank_copier import RankCopier

log = logging.getLogger(__name__)


class Stage:
    """One rank's share of a loaded model, with its KV pool.

    In `settings`, every auto has been resolved to a value, which is the same on all ranks.
    """

    settings: StageSettings
    plan: ModelPlan
    weights: ServedWeights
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
            checkpoint = replace(checkpoint, overrides=settings.hf_overrides or {})
            self._load(checkpoint, replace(settings, device=device.name), weights)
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
            scheduler.can_serve = self.weights.can_serve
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
        return engine(replace(self.profile, step_s=step_s), self.weights.disk)

    def create_secondary(self) -> Secondary:
        """Return what any rank but the first runs in place of an engine."""
        copier = self._create_copier(self._collectives.report)
        return Secondary(self._programs, self._stream, copier, self.weights.apply)

    def _load(self, checkpoint: Checkpoint, settings: StageSettings, folder: Path | None) -> None:
        device, ranks = self._device, self._collectives
        settings, loader = self._open(checkpoint, settings, folder)
        plan, needs = self.plan, self.plan.memory_needs(settings)
        # What cannot work is refused here, before the long wait for the weights.
        disk_folder = self._find_disk(settings)
        estimate = self._size_pool(settings, needs)

        self.model, self._adapters = build_model(plan.family, plan.config, loader), None
        if loader.adapted:
            needs = replace(needs, adapters=slots_bytes(loader.adapted, settings))
            estimate = self._size_pool(settings, needs)
            self._adapters = AdapterBank(self.model, loader.adapted, settings, device.host_memory)
        device.tune(self.model.kernels, plan.model_shape(settings), settings.tuning_budget_s, ranks)

        budget = self._choose_budget(settings, estimate, needs)
        self.settings = self._size_pool(replace(settings, max_num_batched_tokens=budget), needs)
        self.profile = plan.engine_profile(self.settings)
        self.max_model_len = self.profile.max_model_len
        self._programs, self._stream, self.runner = self._build(self.settings, self.profile.pages)
        self.buffers = self._programs.buffers
        self.weights = ServedWeights(
            self.model, loader, self._adapters, checkpoint, self.settings, plan.pages, ranks
        )
        disk = disk_folder and self.weights.open_disk(disk_folder)
        if not ranks.partition.rank:
            self._log_limits(checkpoint, has_given_length=settings.max_model_len is not None)
            if disk and not self._joins_late:
                disk.resume()

    def _open(
        self, checkpoint: Checkpoint, settings: StageSettings, folder: Path | None
    ) -> tuple[StageSettings, WeightLoader]:
        """Make the plan. Return the settings as far as it resolves them, and the unread weights."""
        device, ranks = self._device, self._collectives
        family = model_class(checkpoint.config["model_type"])
        config = family.read_config(checkpoint.config)
        limits = resolve_loops(family, config, settings)
        config.check_kv_dtype(settings.kv_cache_dtype)
        dtype = device.fastest_dtype() if settings.dtype == "auto" else settings.dtype
        settings = replace(
            settings, dtype=dtype, loops=limits.loops, swap_space=settings.swap_share
        )
        config, loader, why_blind = open_weights(
            checkpoint, settings, stored_dtype(config), device.kernels(DTYPES[dtype]), ranks, folder
        )
        if why_blind and not ranks.partition.rank:
            log.warning("only text is served, since %s", why_blind)
        settings = replace(settings, proposer="mtp") if config.has_draft_layer else settings
        self.plan = ModelPlan.of(family, config, limits, settings, loader, ranks, self._degrees)
        self.vision = config.tower.priced(self.plan.parameters.active) if config.tower else None
        return settings, loader

    def _find_disk(self, settings: StageSettings) -> EntryFolder | None:
        if not settings.kv_disk_path:
            return None
        size = tier_bytes("--kv-disk-size", settings.kv_disk_size, self.plan.page_bytes)
        folder = EntryFolder(settings.kv_disk_path, size)
        if not self._joins_late:
            folder.check()
        return folder

    def _log_limits(self, checkpoint: Checkpoint, has_given_length: bool) -> None:
        if not has_given_length and self.max_model_len < self.plan.config.max_positions:
            log.info(
                "the KV pool holds %d tokens, so requests are limited to that and not to the "
                "model's %d; raise --kv-tokens for longer ones",
                self.max_model_len,
                self.plan.config.max_positions,
            )
        for warning in _warnings(checkpoint, self.model, self.settings):
            log.warning("%s", warning)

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

    def _size_pool(self, settings: StageSettings, needs: MemoryNeeds) -> StageSettings:
        """Ranks share their page tables, so all take the smallest of their pools."""
        fitted = self._device.size_kv_pool(settings, needs)
        assert fitted.kv_tokens
        (kv_tokens,) = min(self._collectives.exchange([fitted.kv_tokens]))
        limit = self.plan.config.max_positions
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
        buffers = Buffers(model, self.plan.pages, pages, settings.max_model_len, settings)
        if self._adapters:
            self._adapters.create_entries(settings.max_rows)
        layers, mode = self.plan.pages.layers, settings.logprobs_mode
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
        return RankCopier(self._device, pages, states, host_pages, self.weights.disk, report)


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
