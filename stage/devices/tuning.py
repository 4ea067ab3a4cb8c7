"""Checks each kernel against the reference on the user's card, and keeps the fastest right one."""

import logging
import math
import time
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from stage.api import SetupError
from stage.devices.cuda import CudaRuntime
from stage.devices.tuning_cache import TuningCache, open_cache
from stage.kernels.gpu import TritonKernels
from stage.kernels.gpu.trials import Trial
from stage.kernels.reference import ReferenceKernels

log = logging.getLogger(__name__)

# As shares of a row's largest value: a few roundings, or in float32 the error of a long sum.
_ROUNDINGS, _MIN_TOLERANCE = 4, 1e-4


@dataclass(frozen=True)
class Tuner:
    cuda: CudaRuntime
    kernels: TritonKernels

    @torch.inference_mode()
    def tune(self, trials: Iterable[Trial], budget_s: float | None) -> None:
        """Choose a candidate for each operation, from the cache or by a search.

        Once the budget is spent, the first right candidate serves, and a later start searches on.
        The budget never cuts a check.
        """
        deadline, unsearched = time.monotonic() + (math.inf if budget_s is None else budget_s), 0
        with open_cache(self.cuda, self.kernels.dtype) as cache:
            for trial in trials:
                if (choice := cache.find(trial)) is None:
                    may_search = time.monotonic() < deadline or len(trial.candidates) == 1
                    choice = self._choose(trial, may_search, cache)
                    if may_search:
                        cache.store(trial, choice)
                    unsearched += not may_search
                self.kernels.context.choices[trial.operation] = choice
        if unsearched:
            log.warning(
                "stage.tuning_budget_s ran out with %d operations checked but not tuned; "
                "the next start goes on, and `pdloop precompile` does them all",
                unsearched,
            )

    def _choose(self, trial: Trial, may_search: bool, cache: TuningCache) -> object:
        expected = [each.cpu() for each in trial.check(ReferenceKernels(self.kernels.dtype))]
        seconds = {}
        for candidate in trial.candidates:
            if cache.has_faulted(trial, candidate):
                log.warning(
                    "dropped candidate %s for the %s: it has faulted before",
                    candidate,
                    trial.operation,
                )
                continue
            self.kernels.context.choices[trial.operation] = candidate
            try:
                for result, reference in zip(trial.check(self.kernels), expected, strict=True):
                    self._compare(result.cpu(), reference)
                if not may_search or trial.prepare is None or len(trial.candidates) == 1:
                    return candidate
                seconds[candidate] = self.cuda.seconds(trial.prepare())
            except torch.OutOfMemoryError:
                raise  # which says nothing about the candidate
            except Exception as error:  # a compiler can fail in any way
                if fault := self._fault():
                    cache.store_fault(trial, candidate)
                    raise SetupError(
                        f"candidate {candidate} for the {trial.operation} faulted on the "
                        f"{self.cuda.name} ({fault}); start again, which will leave it out"
                    ) from None
                cause = str(error).strip().rpartition("\n")[2] or type(error).__name__
                log.warning(
                    "dropped candidate %s for the %s: %s", candidate, trial.operation, cause
                )
        if not seconds:
            raise SetupError(
                f"no kernel for the {trial.operation} works on the {self.cuda.name}, for the "
                "reasons in the warnings above; mend those, or use --device cpu"
            )
        return min(seconds, key=seconds.__getitem__)

    def _fault(self) -> str:
        """Return the error with which CUDA now answers every call, or "" if it still works."""
        try:
            self.cuda.event().synchronize()
        except RuntimeError as error:
            return str(error).partition("\n")[0]
        return ""

    def _compare(self, result: Tensor, expected: Tensor) -> None:
        """Raise unless tokens are equal, and other values equal up to rounding."""
        share = max(_MIN_TOLERANCE, _ROUNDINGS * torch.finfo(self.kernels.dtype).eps)
        tolerance = share * expected.abs().amax(dim=1, keepdim=True) * expected.is_floating_point()
        errors = (result.float() - expected.float()).abs()
        if not (errors <= tolerance).all():
            raise ValueError(f"it differs from the reference by up to {errors.max():.3g}")
