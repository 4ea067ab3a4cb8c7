"""Checks each kernel against the reference on the user's card, and keeps the fastest right one."""

import logging
import math
import time
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from stage.api import SetupError
from stage.devices.cuda import CudaRuntime, Work
from stage.devices.tuning_cache import TuningCache, open_cache
from stage.kernels.gpu import TritonKernels
from stage.kernels.gpu.trials import Trial, reference_for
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
        The budget never cuts a check, which includes a capture.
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
        check, seconds = trial.make_check(), {}

        @lru_cache
        def expected(reference: ReferenceKernels) -> list[Tensor]:
            return [each.cpu() for each in check(reference)()]

        for candidate in trial.candidates:
            if cache.has_faulted(trial, candidate):
                log.warning(
                    "dropped candidate %s for the %s: it has faulted before",
                    candidate,
                    trial.operation,
                )
                continue
            self.kernels.context.choices[trial.operation] = candidate
            rows = expected(reference_for(candidate, self.kernels.dtype))
            try:
                self._check(check(self.kernels), rows)
                if not may_search or trial.make_workload is None or len(trial.candidates) == 1:
                    return candidate
                seconds[candidate] = self.cuda.seconds(trial.make_workload())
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
        """Return the error with which CUDA now answers, or "" if it still runs graphs."""
        try:
            self._check(lambda: [torch.ones(1, 1, device=self.cuda.device)], [torch.ones(1, 1)])
            self.cuda.event().synchronize()
        except RuntimeError as error:
            return str(error).partition("\n")[0]
        return ""

    def _check(self, work: Work, expected: list[Tensor]) -> None:
        """Run the work as serving will, in a graph, and raise unless its results are right."""
        replay = self.cuda.capture(work, self.cuda.graph_pool())
        for result, reference in zip(replay(), expected, strict=True):
            self._compare(result, reference.to(result.device))

    def _compare(self, result: Tensor, expected: Tensor) -> None:
        """Raise unless tokens are equal, and other values equal up to rounding."""
        share = max(_MIN_TOLERANCE, _ROUNDINGS * torch.finfo(self.kernels.dtype).eps)
        tolerance = share * expected.abs().amax(dim=1, keepdim=True) * expected.is_floating_point()
        errors = (result.float() - expected.float()).abs()
        if not (errors <= tolerance).all():
            raise ValueError(f"it differs from the reference by up to {errors.max():.3g}")
