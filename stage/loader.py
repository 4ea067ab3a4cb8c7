"""From settings and a checkpoint to a warm engine."""

import time
from collections.abc import Callable
from dataclasses import replace

import torch

from stage.api import PAGE_TOKENS, Request, SamplingParams, SetupError
from stage.buffers import Buffers
from stage.cache.layout import KVLayers, PageLayout
from stage.cache.sizing import longest_request, pool_pages
from stage.connector import Connector
from stage.engine import Engine
from stage.kernels.base import Kernels
from stage.kernels.cpu import CpuKernels, fastest_dtype
from stage.kernels.reference import ReferenceKernels
from stage.models import family, weights
from stage.models.base import random_gate
from stage.models.checkpoint import Checkpoint
from stage.runner import ModelRunner
from stage.scheduler.scheduler import Scheduler
from stage.scheduler.shape import Shape, loop_limits
from stage.settings import StageSettings

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_KERNELS: dict[str, Callable[[torch.dtype], Kernels]] = {
    "tuned": CpuKernels,
    "reference": ReferenceKernels,
}
_PROBE_ROWS = 32


class Stage:
    """A loaded model with its pool. `settings` has a value wherever the given ones said auto."""

    def __init__(self, checkpoint: Checkpoint, settings: StageSettings, memory: int) -> None:
        if settings.dtype == "auto":
            settings = replace(settings, dtype=fastest_dtype())
        model_type = family(checkpoint.config["model_type"])
        config = model_type.read_config(checkpoint.config)
        dtype, stored = _DTYPES[settings.dtype], _DTYPES.get(config.stored_dtype, torch.float32)

        loops = settings.loops or config.loops
        if loops > 1 and not model_type.is_looped:
            raise SetupError(f"--loops {loops} needs a looped model; leave it out for a dense one")
        self.limits = loop_limits(settings, loops, model_type.has_gate)
        planes = 1 if settings.kv_layout == "shared" else loops
        layers = KVLayers(config.prelude_layers, config.layers, planes, config.coda_layers)
        layout = PageLayout(layers.total, config.kv_heads, config.head_dim, dtype.itemsize)

        weight_bytes = config.parameters * min(dtype.itemsize, stored.itemsize)
        pages = pool_pages(layout, settings, weight_bytes, memory)
        self.shape = Shape(pages, loops, config.coda_cost, config.guess_costs(dtype.itemsize))
        self.max_model_len = longest_request(settings.max_model_len, config.context, pages)
        self.settings = replace(
            settings,
            device="cpu",
            loops=loops,
            kv_tokens=pages * PAGE_TOKENS,
            max_model_len=self.max_model_len,
        )

        is_dummy = settings.load_format == "dummy"
        source = weights.dummy(stored) if is_dummy else weights.stored(checkpoint)
        loaded = weights.Weights(source, _KERNELS[settings.kernels](dtype))
        self.model = model = model_type(config, loaded)
        weights.release_freed_memory()
        is_random = settings.exit_mode == "random_lookahead"
        gate = random_gate(model.state_width) if is_random else model.gate
        self.buffers = Buffers(model, layout, pages, self.max_model_len, settings)
        self.runner = ModelRunner(model, layers, self.buffers, gate)
        # KV means the same to two engines only if they agree on all of this.
        self.signature = {
            "dtype": settings.dtype,
            "loops": str(loops),
            "page layout": f"{settings.kv_layout} {layout.shape}",
            "weights fingerprint": f"{loaded.checksum:08x}",
            "model config": str(config),
        }

    def start(self, connector: Connector) -> Engine:
        """Run every kernel once, so that none compiles under a request, and return an engine."""
        self._time(connector, prompt_len=1, max_tokens=1)
        if self.settings.speculate and self.settings.ridge_rows is None:
            rows = min(_PROBE_ROWS, self.max_model_len)
            one, many = (min(self._time(connector, n, 0) for _ in range(2)) for n in (1, rows))
            self.settings = replace(self.settings, ridge_rows=max(1, round(rows * one / many, 1)))
        return self._engine(connector)

    def _time(self, connector: Connector, prompt_len: int, max_tokens: int) -> float:
        """Run one request in an engine of its own, which leaves nothing cached or counted."""
        engine, began = self._engine(connector), time.perf_counter()
        engine.add(Request("warm-up", (0,) * prompt_len, SamplingParams(max_tokens)))
        while engine.requests:
            engine.step()
        return time.perf_counter() - began

    def _engine(self, connector: Connector) -> Engine:
        scheduler = Scheduler(self.settings, self.shape, self.buffers)
        return Engine(scheduler, self.runner, connector, self.max_model_len, self.limits)
