"""From settings and a checkpoint to a warm engine."""

from collections.abc import Callable
from dataclasses import replace

import torch

from stage.api import Request, SamplingParams
from stage.cache.layout import PAGE_TOKENS, PageLayout
from stage.cache.sizing import longest_request, pool_pages
from stage.connector import Connector
from stage.engine import Engine
from stage.kernels.base import Kernels
from stage.kernels.cpu import CpuKernels
from stage.kernels.cpu.linear import is_native
from stage.kernels.reference import ReferenceKernels
from stage.models import family, weights
from stage.models.checkpoint import Checkpoint
from stage.runner import ModelRunner
from stage.scheduler.scheduler import Scheduler
from stage.settings import StageSettings

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_KERNELS: dict[str, Callable[[torch.dtype], Kernels]] = {
    "tuned": CpuKernels,
    "reference": ReferenceKernels,
}


class Stage:
    """A loaded model with its pool. `settings` has a value wherever the given ones said auto."""

    def __init__(self, checkpoint: Checkpoint, settings: StageSettings, memory: int) -> None:
        if settings.dtype == "auto":
            settings = replace(
                settings, dtype="bfloat16" if is_native(torch.bfloat16) else "float32"
            )
        model_type = family(checkpoint.config["model_type"])
        config = model_type.read_config(checkpoint.config)
        dtype, stored = _DTYPES[settings.dtype], _DTYPES.get(config.stored_dtype, torch.float32)

        layout = PageLayout(config.kv_layers, config.kv_heads, config.head_dim, dtype.itemsize)
        weight_bytes = config.parameters * min(dtype.itemsize, stored.itemsize)
        self.pages = pool_pages(layout, settings.kv_tokens, weight_bytes, memory)
        self.max_model_len = longest_request(settings.max_model_len, config.context, self.pages)
        self.settings = replace(
            settings,
            device="cpu",
            kv_tokens=self.pages * PAGE_TOKENS,
            max_model_len=self.max_model_len,
        )

        is_dummy = settings.load_format == "dummy"
        source = weights.dummy(stored) if is_dummy else weights.stored(checkpoint)
        loaded = weights.Weights(source, _KERNELS[settings.kernels](dtype))
        self.model = model_type(config, loaded)
        self.runner = ModelRunner(
            self.model, layout, self.pages, settings.max_num_seqs, self.max_model_len
        )
        # KV means the same to two engines only if they agree on all of this.
        self.signature = {
            "dtype": settings.dtype,
            "loops": str(config.loops),
            "page layout": str(layout.shape),
            "weights fingerprint": f"{loaded.checksum:08x}",
            "model config": str(config),
        }

    def start(self, connector: Connector) -> Engine:
        """An engine that has run every kernel once, so that none compiles under a request."""
        scheduler = Scheduler(self.settings, self.pages, self.model.config.loops)
        engine = Engine(scheduler, self.runner, connector, self.max_model_len)
        engine.add(Request("warm-up", (0,), SamplingParams(min(2, self.max_model_len - 1))))
        while engine.requests:
            engine.step()
        return engine
